"""An OOM report's file. docs/record-format.md describes it."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from memwatch._record.layout import BadRecordError, Device, Process
from memwatch._record.reader import open_plain_file
from memwatch._record.typed import from_json
from memwatch._sizes import format_size
from memwatch._table import Table, size_table
from memwatch._text import plural, printable

SUFFIX = ".oom"
VERSION = 1
MAGIC = b'{"format": "memwatch-oom"'
_DAMAGED, _FOREIGN = "cut short or damaged", "not a memwatch OOM report"
_MAX_BYTES = 1 << 20
MAX_TEXT_LENGTH = 2000


@dataclass(frozen=True)
class Holding:
    size_bytes: int
    count: int
    shape: list[int] | None
    dtype: str | None
    held_by: str
    allocated_by: str | None

    @property
    def what(self) -> str:
        if self.shape is None:
            return plural(self.count, "tensor")
        each = f"{self.dtype}{self.shape}"
        return f"{self.count:,} x {each}" if self.count > 1 else each

    def describe(self) -> str:
        origin = f"; allocated by {self.allocated_by}" if self.allocated_by else ""
        return printable(f"{self.what}, held by {self.held_by}{origin}")


@dataclass(frozen=True)
class Heading:
    """Which OOM a report is about."""

    process: Process
    device: Device
    unix_seconds: int
    number: int  # among the device's OOMs in this process, from 1


_Part = TypeVar("_Part", bound=Heading)


@dataclass(frozen=True)
class OomReport(Heading):
    requested_bytes: int
    capacity_bytes: int
    limit_bytes: int | None
    parts: dict[str, int]  # they add up to the capacity
    neighbours: dict[str, int]
    holders: list[Holding]
    curve: list[list[int]]  # each is a time, the floor, the peak allocated and the peak reserved
    verdict: str
    reason: str
    next_step: str
    failed_library: str | None = None  # if it was not torch's allocator, and the request is unknown
    asked_by: str | None = None
    lacking_bytes: int | None = None
    lines: dict[str, int] | None = None  # those that hold the most
    libraries: dict[str, int] | None = None  # the known parts of what is outside torch

    def describe_request(self) -> str:
        limit = f", limited to {format_size(self.limit_bytes)}" if self.limit_bytes else ""
        gpu = f"{self.device.name} ({format_size(self.capacity_bytes)}{limit})"
        what = (
            f"{self.failed_library}'s own request"
            if self.failed_library
            else format_size(self.requested_bytes)
        )
        return printable(f"{gpu} refused {what}")

    def holder_table(self) -> Table:
        return size_table((holding.describe(), holding.size_bytes) for holding in self.holders)


def encode(report: OomReport) -> bytes:
    return json.dumps({"format": "memwatch-oom", "version": VERSION, **asdict(report)}).encode()


def read_heading(path: Path) -> Heading:
    return _read(path, Heading)


def read_report(path: Path) -> OomReport:
    report = _read(path, OomReport)
    if {len(point) for point in report.curve} - {4} or report.capacity_bytes <= 0:
        raise BadRecordError(_DAMAGED)
    return report


def _read(path: Path, kind: type[_Part]) -> _Part:
    with open_plain_file(path) as (descriptor, status):
        data = os.pread(descriptor, min(status.st_size, _MAX_BYTES), 0)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadRecordError(_DAMAGED if data.startswith(MAGIC) else _FOREIGN) from error
    if not isinstance(content, dict) or content.get("format") != "memwatch-oom":
        raise BadRecordError(_FOREIGN)
    if content.get("version") != VERSION:
        raise BadRecordError(f"a newer format; this release reads version {VERSION}")
    try:
        return from_json(kind, content, MAX_TEXT_LENGTH)
    except (ValueError, RecursionError) as error:
        raise BadRecordError(_DAMAGED) from error
