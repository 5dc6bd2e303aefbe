"""Chooses which of too many processes are shown in full, and counts the troubles of the others."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

from memwatch._report.jobs import Job
from memwatch._report.views import RUNNING, ProcessView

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
        heaviest = [job.notable_imbalance.heaviest.view] if job.notable_imbalance else []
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
