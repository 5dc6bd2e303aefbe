"""Measures one cell, and says what it did if that is worth saying."""

import linecache
from collections import Counter
from collections.abc import Iterator
from typing import Any

from memwatch._backends.spaces import watched_backends
from memwatch._job.intervals import Interval, Usage
from memwatch._job.profiles import profile
from memwatch._profile.profile import Profile
from memwatch._record.profile import Site
from memwatch._runtime import profiling
from memwatch._settings import current_settings
from memwatch._sizes import format_size
from memwatch._startup.enabling import enable
from memwatch._table import size_table
from memwatch._text import plural

_LEAST_BYTES = 16 << 20
_LINES = 3
_CODE_LENGTH = 80

# Each device's profile at the end of the last cell that used it.
_profiles: dict[str, Profile] = {}


class Cell:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._interval = Interval(watched_backends(current_settings()) if enable() else ())

    def end(self) -> Iterator[str]:
        for usage in self._interval.end():
            rise_bytes = usage.end["peak_allocated_bytes"] - usage.start["allocated_bytes"]
            kept_bytes, grown = usage.change("allocated_bytes"), _growth(usage)
            if max(rise_bytes, -kept_bytes) >= _LEAST_BYTES or usage.change("ooms"):
                yield _headline(usage, rise_bytes, kept_bytes)
            if kept_bytes >= _LEAST_BYTES and grown:
                yield from self._lines(grown, kept_bytes)

    def _lines(self, grown: Profile, kept_bytes: int) -> list[str]:
        sizes = Counter[str]()
        for site in grown.sites:
            sizes[self._name_of(site)] += site.size_bytes
        largest = [row for row in sizes.most_common(_LINES) if 20 * row[1] >= kept_bytes]
        return size_table(largest, signed=True).lines(indent=4)

    def _name_of(self, site: Site) -> str:
        """The innermost line of a cell, since IPython's names for those files mean nothing."""
        for frame in reversed(site.stack):
            if cell := self._shell.compile.format_code_name(frame.file):
                code = linecache.getline(frame.file, frame.line).strip()[:_CODE_LENGTH]
                return f"{cell[1]}, line {frame.line}: {code}"
        return site.line


def _growth(usage: Usage) -> Profile | None:
    is_changed = usage.change("allocations") or usage.change("allocated_bytes")
    if profiling.mode == "off" or not (is_changed or usage.space.name not in _profiles):
        return None
    earlier, now = _profiles.get(usage.space.name), profile(usage.space.name)
    _profiles[usage.space.name] = now
    if earlier is None:
        return None if usage.start["allocated_bytes"] else now
    return now - earlier


def _headline(usage: Usage, rise_bytes: int, kept_bytes: int) -> str:
    ooms = f", {plural(usage.change('ooms'), 'OOM')}" if usage.change("ooms") else ""
    return (
        f"[memwatch] {usage.space.name}: "
        f"peak {format_size(usage.end['peak_allocated_bytes'])} "
        f"({format_size(rise_bytes, signed=True)}), "
        f"{'freed' if kept_bytes < 0 else 'kept'} {format_size(abs(kept_bytes))}, "
        f"now {format_size(usage.end['allocated_bytes'])}{ooms}"
    )
