"""The record's history: for the host and each device, a ring of seconds and a ring of minutes."""

import struct
import zlib
from typing import NamedTuple

from memwatch._record.statistics import UNKNOWN

# As in csrc/record/history.h.
_SAMPLE = struct.Struct("<II4q")  # checksum, time, values
_SECONDS = 900
_MINUTES = 1500
SERIES_BYTES = _SAMPLE.size * (_SECONDS + _MINUTES)


class DeviceSample(NamedTuple):
    unix_seconds: int
    floor_allocated_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    graph_pool_bytes: int | None


class HostSample(NamedTuple):
    unix_seconds: int
    available_bytes: int | None  # the whole machine's, at its lowest
    resident_bytes: int | None
    cgroup_used_bytes: int | None  # without cached files
    cgroup_limit_bytes: int | None


def decode_device(data: bytes) -> list[DeviceSample]:
    return [DeviceSample._make(row) for row in _decode(data) if None not in row[:4]]


def decode_host(data: bytes) -> list[HostSample]:
    return [HostSample._make(row) for row in _decode(data)]


def _decode(data: bytes) -> list[tuple[int | None, ...]]:
    """The oldest first: the minutes for as far back as there are no seconds, then the seconds."""
    split = _SECONDS * _SAMPLE.size
    seconds, minutes = _ring(data[:split]), _ring(data[split:SERIES_BYTES])
    older = [row for row in minutes if not seconds or row[0] + 60 <= seconds[0][0]]
    return [tuple(None if value <= UNKNOWN else value for value in row) for row in older + seconds]


def _ring(data: bytes) -> list[tuple[int, ...]]:
    """A sample that is unwritten, or is being written, has the wrong checksum."""
    whole = data[: len(data) - len(data) % _SAMPLE.size]
    return sorted(
        row[1:]
        for row in _SAMPLE.iter_unpack(whole)
        if row[1] and row[0] == zlib.crc32(_SAMPLE.pack(*row)[4:])
    )
