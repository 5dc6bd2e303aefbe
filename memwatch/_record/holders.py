"""The question that `memwatch holders` puts to a job, and the file that the job answers in.

The question is the record's execute bit, which the kernel lets only its owner and root set.
"""

import json
import os
import stat
from dataclasses import asdict, dataclass
from pathlib import Path

from memwatch._record.layout import BadRecordError
from memwatch._record.oom import MAX_TEXT_LENGTH, Holding
from memwatch._record.reader import open_plain_file
from memwatch._record.typed import from_json

SUFFIX = ".holders"
VERSION = 1
MAGIC = b'{"format": "memwatch-holders"'
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Answer:
    unix_ns: int  # when the search ended
    holders: dict[str, list[Holding]]  # by device, the largest first
    is_complete: bool  # or time ran out
    has_graphs: bool  # and gradients, which cannot be read while a thread may be changing them
    failure: str | None


def ask(record: Path) -> None:
    with open_plain_file(record) as (descriptor, status):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode) | stat.S_IXUSR)


def withdraw(record: Path) -> None:
    with open_plain_file(record) as (descriptor, status):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode) & ~stat.S_IXUSR)


def encode(answer: Answer) -> bytes:
    return json.dumps({"format": "memwatch-holders", "version": VERSION, **asdict(answer)}).encode()


def read_answer(path: Path, owner: int) -> Answer:
    with open_plain_file(path) as (descriptor, status):
        if status.st_uid != owner:
            raise BadRecordError("not the same user's as its record")
        data = os.pread(descriptor, _MAX_BYTES, 0)
    try:
        content = json.loads(data)
        if content["version"] == VERSION:
            return from_json(Answer, content, MAX_TEXT_LENGTH)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadRecordError("cut short or damaged") from error
    raise BadRecordError(f"a newer format; this release reads version {VERSION}")
