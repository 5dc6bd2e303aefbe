"""Chooses which of too many processes are shown in full, and sums up the others."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

from memwatch._report.jobs import Job
from memwatch._report.views import RUNNING, ProcessView
from memwatch._text import format_time, plural

_NEWEST_SHARE = 0.25
_RANKS_AT_FIRST = 2  # of each job, so that one large job does not push out all the others


def choose(jobs: Sequence[Job], limit: int) -> set[str]:
    """The UIDs of the newest, and then of the worst. Of equally bad ones, the newer."""

    def recency(view: ProcessView) -> float:
        """Running processes are equally new, or `top` would show others each second."""
        return math.inf if view.state == RUNNING else view.updated_seconds

    def badness(view: ProcessView) -> tuple[float, ...]:
        return *view.urgency(), recency(view)

    def foremost(job: Job) -> Iterable[ProcessView]:
        is_uneven = job.imbalance and job.imbalance.is_notable
        heaviest = [job.imbalance.heaviest.view] if job.imbalance and is_uneven else []
        return [job.processes[0], *heaviest, *job.processes[1:_RANKS_AT_FIRST]]

    everyone = [view for job in jobs for view in job.processes]
    newest = sorted(jobs, key=lambda job: max(map(recency, job.processes)), reverse=True)
    worst = sorted(jobs, key=lambda job: max(map(badness, job.processes)), reverse=True)
    turns = (
        (chain.from_iterable(map(foremost, newest)), round(limit * _NEWEST_SHARE)),
        (chain.from_iterable(map(foremost, worst)), limit),
        (sorted(everyone, key=badness, reverse=True), limit),
    )
    chosen: set[str] = set()
    for views, most in turns:
        for view in views:
            if len(chosen) >= most:
                break
            chosen.add(view.process.process_uid)
    return chosen


def count_troubles(views: Sequence[ProcessView]) -> dict[str, int]:
    """A process may have several."""
    return {
        "out_of_memory": sum(view.oom_count > 0 for view in views),
        "leaking": sum(view.is_leaking for view in views),
        "killed": sum(view.has_crashed for view in views),
        "wasteful": sum(view.is_wasteful for view in views),
        "running": sum(view.state == RUNNING for view in views),
    }


def describe_left_out(views: Sequence[ProcessView]) -> str:
    counts = count_troubles(views).items()
    among = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts if count)
    times = [view.updated_seconds for view in views]
    return (
        f"Left out: {plural(len(views), 'process')} ({among or 'none in trouble'}), last written "
        f"from {format_time(min(times))} to {format_time(max(times))}. The worst and the newest "
        "are shown. Choose others with --job or --pid, or raise --limit."
    )
