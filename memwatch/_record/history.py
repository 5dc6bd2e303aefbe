"""The record's history: for the host and each device, a ring of seconds and a ring of minutes."""

import struct
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from memwatch._record.statistics import UNKNOWN

# As in csrc/record/history.h.
_SAMPLE = struct.Struct("<II4q")  # checksum, time, values
_SECONDS = 900
_MINUTES = 1500
SERIES_BYTES = _SAMPLE.size * (_SECONDS + _MINUTES)
_RINGS = list(range(_SECONDS)), list(range(_SECONDS, _SECONDS + _MINUTES))
# One column of a whole series each.
_TIMES = struct.Struct("<" + "4xI32x" * (_SECONDS + _MINUTES))
_FLOORS = struct.Struct("<" + "8xq24x" * (_SECONDS + _MINUTES))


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


class Floors(NamedTuple):
    """A device's lowest allocated bytes, as columns, the oldest first."""

    unix_seconds: Sequence[int]
    allocated_bytes: Sequence[int]


def decode_device(data: bytes) -> list[DeviceSample]:
    return [DeviceSample._make(row) for row in _decode(data, last=None) if None not in row[:4]]


def decode_host(data: bytes, last: int | None = None) -> list[HostSample]:
    return [HostSample._make(row) for row in _decode(data, last)]


def floors_of(history: Sequence[DeviceSample]) -> Floors:
    return Floors([s.unix_seconds for s in history], [s.floor_allocated_bytes for s in history])


def skim_floors(data: bytes) -> Floors:
    """Far faster than decoding, since it verifies no checksum. For choosing what to decode."""
    data = _padded(data)
    times, floors = _TIMES.unpack(data), _FLOORS.unpack(data)
    places = _in_order(times)
    pick = itemgetter(*places, 0, 0)  # with fewer than two, it would give no tuple
    return Floors(pick(times)[:-2], pick(floors)[:-2])


def _padded(data: bytes) -> bytes:
    return data[:SERIES_BYTES].ljust(SERIES_BYTES, b"\0")


def _in_order(times: Sequence[int]) -> list[int]:
    """The places of the minutes for as far back as there are no seconds, then of the seconds.

    A time of 0 marks a sample that is to be left out.
    """
    time_at = times.__getitem__
    seconds, minutes = (
        ring[bisect_right(ring, 0, key=time_at) :]
        for ring in (sorted(places, key=time_at) for places in _RINGS)
    )
    if seconds:
        del minutes[bisect_right(minutes, times[seconds[0]] - 60, key=time_at) :]
    return minutes + seconds


def _decode(data: bytes, last: int | None) -> list[tuple[int | None, ...]]:
    """With `last`, of only so many of the newest samples."""
    data = _padded(data)
    times = _TIMES.unpack(data)
    if last is None:
        places = _in_order([time and time * _is_whole(data, n) for n, time in enumerate(times)])
    else:
        places = [place for place in _in_order(times)[-last:] if _is_whole(data, place)]
    rows = (_SAMPLE.unpack_from(data, place * _SAMPLE.size)[1:] for place in places)
    return [
        row if min(row) > UNKNOWN else tuple(None if each <= UNKNOWN else each for each in row)
        for row in rows
    ]


def _is_whole(data: bytes, place: int) -> bool:
    """A sample that is being written has the wrong checksum."""
    sample = data[place * _SAMPLE.size : (place + 1) * _SAMPLE.size]
    return zlib.crc32(sample[4:]) == int.from_bytes(sample[:4], "little")
