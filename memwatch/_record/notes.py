"""The JSON files beside a record: profiles, OOM reports, answers, endings and contexts."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from memwatch._record.layout import BadRecordError
from memwatch._record.reader import open_plain_file
from memwatch._record.typed import from_json

MAX_BYTES = 1 << 20
DAMAGED = "cut short or damaged"
_VERSION = 1  # of every format so far
MAX_TEXT_LENGTH = 2000

_Note = TypeVar("_Note")


def encode_note(name: str, content: Any) -> bytes:
    heading = {"format": f"memwatch-{name}", "version": _VERSION}
    return json.dumps(heading | asdict(content)).encode()


def read_file(path: Path, owner: int | None) -> bytes:
    """`owner` is the record's, since anyone may have taken the name beside a record."""
    with open_plain_file(path) as (descriptor, status):
        if owner is not None and status.st_uid != owner:
            raise BadRecordError("not the same user's as its record")
        if status.st_size > MAX_BYTES:
            raise BadRecordError("larger than such a file can be")
        return os.pread(descriptor, status.st_size, 0)


def decode_note(name: str, kind: type[_Note], data: bytes | str) -> _Note:
    try:
        content = json.loads(data)
        is_ours = content["format"] == f"memwatch-{name}"
        if is_ours and content["version"] == _VERSION:
            return from_json(kind, content, MAX_TEXT_LENGTH)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadRecordError(DAMAGED) from error
    if not is_ours:
        raise BadRecordError(f"not a memwatch {name} file")
    raise BadRecordError(f"a newer format; this release reads version {_VERSION}")
