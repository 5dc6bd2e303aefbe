"""Joins timelines into one.

Each file has the wall clock's times and ids of its own, so joining is copying. But Perfetto would
silently take the next file for the rest of a cut packet, so only whole packets are copied.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from memwatch._errors import MemwatchError
from memwatch._record.layout import BadRecordError
from memwatch._record.reader import open_plain_file

SUFFIX = ".pftrace"

_VERSION = b"1"
_FORMAT = b"memwatch timeline, format "  # the shim ends a file's first packet with this
_PACKET = 0x0A
# A packet with no content, which only a merged file begins with.
_MERGED = bytes([_PACKET, 0])
_CHUNK_BYTES = 1 << 24


class Merge(NamedTuple):
    joined: list[str]
    cut: list[str]  # among those
    skipped: dict[str, str]  # file name -> why


def merge(folder: Path, output: Path) -> Merge:
    """`output` appears whole or not at all."""
    result = Merge([], [], {})
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix == SUFFIX)
        if output.exists() and _starts_like_a_timeline(output):
            raise MemwatchError(f"{output} is a process's own timeline. Choose another name.")
        with tempfile.TemporaryDirectory(prefix=".merging-", dir=output.parent) as scratch:
            with open(temporary := Path(scratch, output.name), "wb") as merged:
                merged.write(_MERGED)
                seen: dict[bytes, str] = {}
                for path in paths:
                    if not (output.exists() and path.exists() and path.samefile(output)):
                        _add(path, merged, seen, result)
            if not result.joined:
                reasons = "".join(f" {name!r} is {why}." for name, why in result.skipped.items())
                raise MemwatchError(f"There is no timeline to merge in {folder}.{reasons}")
            temporary.replace(output)
    except OSError as error:
        raise MemwatchError(f"Cannot merge {folder} into {output}: {error.strerror}.") from error
    return result


def _starts_like_a_timeline(path: Path) -> bool:
    with open(path, "rb") as file:
        head = file.read(4096)
    return _FORMAT in head and not head.startswith(_MERGED)


def _add(path: Path, merged: BinaryIO, seen: dict[bytes, str], result: Merge) -> None:
    try:
        with open_plain_file(path.resolve()) as (descriptor, _):
            file = open(os.dup(descriptor), "rb")  # noqa: SIM115
    except (OSError, BadRecordError) as error:
        result.skipped[path.name] = f"not readable ({getattr(error, 'strerror', None) or error})"
        return
    with file:
        head = file.read(1 << 14)
        start, end = next(_packets(head), (0, 0))
        _, is_ours, version = head[start:end].rpartition(_FORMAT)
        identity = head[start : start + 6]  # the packet's sequence id
        if head.startswith(_MERGED):
            result.skipped[path.name] = "a merged timeline already"
        elif not is_ours:
            result.skipped[path.name] = "not a memwatch timeline"
        elif version != _VERSION:
            result.skipped[path.name] = "of a newer format"
        elif seen.setdefault(identity, path.name) != path.name:
            result.skipped[path.name] = f"a copy of {seen[identity]!r}"
        else:
            result.joined.append(path.name)
            file.seek(0)
            if not _copy_whole_packets(file, merged):
                result.cut.append(path.name)


def _copy_whole_packets(file: BinaryIO, merged: BinaryIO) -> bool:
    """Returns whether that was all of the file."""
    data = b""
    while more := file.read(_CHUNK_BYTES):
        data, end = data + more, 0
        for _, end in _packets(data):  # noqa: B007
            pass
        if end == 0:
            return False
        merged.write(data[:end])
        data = data[end:]
    return not data


def _packets(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each packet's content starts and ends, up to the first that is cut or damaged."""
    place, size = 0, len(data)
    while place + 1 < size and data[place] == _PACKET:
        length, place = data[place + 1], place + 2
        if length >= 0x80:  # none of ours takes more than two bytes
            if place == size or data[place] >= 0x80:
                return
            length, place = length - 0x80 + (data[place] << 7), place + 1
        if place + length > size:
            return
        yield place, place + length
        place += length
