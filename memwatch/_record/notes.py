"""Small JSON files that lie beside a record."""

import json
import os
from pathlib import Path
from typing import TypeVar

from memwatch._record.layout import BadRecordError
from memwatch._record.oom import MAX_TEXT_LENGTH
from memwatch._record.reader import open_plain_file
from memwatch._record.typed import from_json

_MAX_BYTES = 1 << 20

_Note = TypeVar("_Note")


def read_note(path: Path, owner: int, kind: type[_Note], version: int) -> _Note:
    """`owner` is the record's, since anyone may have taken the name beside it."""
    with open_plain_file(path) as (descriptor, status):
        if status.st_uid != owner:
            raise BadRecordError("not the same user's as its record")
        data = os.pread(descriptor, min(status.st_size, _MAX_BYTES), 0)
    try:
        content = json.loads(data)
        if content["version"] == version:
            return from_json(kind, content, MAX_TEXT_LENGTH)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadRecordError("cut short or damaged") from error
    raise BadRecordError(f"a newer format; this release reads version {version}")
