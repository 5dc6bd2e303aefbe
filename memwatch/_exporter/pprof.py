"""The profiles of a host's live processes, as one pprof profile."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from memwatch._profile import pprof
from memwatch._record import profile as stored
from memwatch._record.layout import BadRecordError
from memwatch._record.profile import Frame, Site
from memwatch._record.reader import read_folder

# Each has the same samples. As in Go, they differ in which value is shown first.
ROUTES = {"/debug/pprof/heap": "inuse_space", "/debug/pprof/allocs": "alloc_space"}
_MAX_SAMPLES = 16_000  # Pyroscope's limit
_OTHER = "(other)"


def encode_host(folder: Path, default_type: str) -> bytes:
    entries = [entry for entry in read_folder(folder).entries if entry.alive]
    view_count = 2 * sum(len(entry.record.figures) for entry in entries)
    room = max(1, _MAX_SAMPLES // max(1, view_count))
    groups: dict[str, list[pprof.Group]] = {"now": [], "allocated": []}
    for entry in entries:
        process = entry.record.process
        names = ("job_name", "job_id", "rank", "hostname", "pid")
        labels = {name: str(getattr(process, name)) for name in names}
        with suppress(OSError, BadRecordError):  # such as another user's, who has not shared it
            views = stored.read_profile(folder / (process.process_uid + stored.SUFFIX), entry.owner)
            latest = {(view.device, view.name): view for view in views}
            for device in entry.record.figures:
                for name, own in groups.items():
                    if view := latest.get((device.name, name)):
                        own.append(
                            ([*_largest(view.sites, room)], labels | {"device": view.device})
                        )
    return pprof.encode(groups["now"], time.time(), groups["allocated"], default_type)


def _largest(sites: tuple[Site, ...], room: int) -> Iterator[Site]:
    kept = room if len(sites) <= room else room - 1
    yield from sites[:kept]
    if rest := sites[kept:]:
        sums = sum(site.size_bytes for site in rest), sum(site.count for site in rest)
        yield Site(*sums, _OTHER, (Frame("", 0, _OTHER, False),), "", "", "other")
