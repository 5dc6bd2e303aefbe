"""How a process ended, where its record cannot say. docs/record-format.md describes the file."""

import json
import os
import signal
from dataclasses import asdict, dataclass
from pathlib import Path

from memwatch._record.layout import MAX_LABEL_LENGTH, BadRecordError
from memwatch._record.reader import open_plain_file
from memwatch._record.typed import from_json

SUFFIX = ".ending"
VERSION = 1
MAGIC = b'{"format": "memwatch-ending"'
EXEC, OS_EXIT, SIGNAL = "exec", "os._exit", "signal"
_MAX_BYTES = 4096


@dataclass(frozen=True)
class Ending:
    cause: str
    signal: str | None = None  # such as "SIGTERM"


def by_signal(number: int) -> Ending:
    names = {each.value: each.name for each in signal.Signals}
    return Ending(SIGNAL, names.get(number, f"signal {number}"))


def encode(ending: Ending) -> bytes:
    return json.dumps({"format": "memwatch-ending", "version": VERSION, **asdict(ending)}).encode()


def read_ending(path: Path, owner: int) -> Ending:
    """`owner` is the record's, since anyone may have taken the name beside it."""
    with open_plain_file(path) as (descriptor, status):
        if status.st_uid != owner:
            raise BadRecordError("not the same user's as its record")
        data = os.pread(descriptor, _MAX_BYTES, 0)
    try:
        content = json.loads(data)
        if (content["format"], content["version"]) == ("memwatch-ending", VERSION):
            return from_json(Ending, content, MAX_LABEL_LENGTH)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadRecordError("cut short or damaged") from error
    raise BadRecordError(f"another format; this release reads version {VERSION}")
