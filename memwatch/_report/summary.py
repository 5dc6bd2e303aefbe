"""What `memwatch run` ends with: a few lines, however many processes there were."""

import sys
from collections.abc import Iterable, Iterator

from memwatch._host.verdict import describe_trouble
from memwatch._profile.profile import Profile
from memwatch._record.oom_text import describe_oom, stderr_identity
from memwatch._report.jobs import group_into_jobs
from memwatch._report.survey import Survey
from memwatch._report.text import describe_job
from memwatch._report.views import DeviceView, ProcessView
from memwatch._sizes import format_size
from memwatch._table import terminal_width, wrap_list
from memwatch._text import plural, printable

_LINES = 5
_TROUBLES = 3  # of each kind


def summary_lines(survey: Survey) -> Iterator[str]:
    # A launcher imports torch, but allocates nothing.
    users = [v for v in survey.everyone() if v.oom_count or any(d.peak_bytes for d in v.devices)]
    if users:
        yield from _tensor_lines(users)
    else:
        yield _describe_no_tensors(survey)
        yield from _endings(own.view for own in survey.files.values())
    # A process that lived has printed its own verdict.
    killed = [view.account for view in survey.everyone() if view.was_oom_killed and view.account]
    if killed:
        largest = max(killed, key=lambda account: account.worst.total_bytes)
        yield from describe_trouble(largest, was_killed=True)


def _describe_no_tensors(survey: Survey) -> str:
    if not survey.files:
        return "No process of this command left a record, so its memory use is not known."
    if not any(own.entry for own in survey.files.values()):
        return "This command made no tensor on a watched device."
    records = plural(len(survey.files), "record")
    return f"This command left {records}, with no tensor on a watched device."


def _endings(views: Iterable[ProcessView]) -> Iterator[str]:
    for view in [view for view in views if view.signal or view.lacked_host_memory][:_TROUBLES]:
        yield f"{view.process.describe()}: {view.describe_state()}"


def _tensor_lines(users: list[ProcessView]) -> Iterator[str]:
    for job in [job for job in group_into_jobs(users) if len(job.processes) > 1][:_TROUBLES]:
        yield from describe_job(job, len(job.processes), _width())
    pairs = [(view, device) for view in users for device in view.devices]
    if pairs:
        view, device = max(pairs, key=lambda p: (not p[1].device.is_on_host, p[1].peak_bytes))
        among = f", the highest of {plural(len(users), 'process')}" * (len(users) > 1)
        yield f"{view.process.describe()}{among}"
        yield from _peak(device)
    for view, device in [pair for pair in pairs if pair[1].leak_bytes_per_second][:_TROUBLES]:
        yield printable(f"{view.process.describe()}: {device.device.name} was leaking.")
        yield from _rows(device.grown)
        if device.holders:
            yield "  What held them when the job was last searched:"
            yield from device.holder_table().lines(indent=2)
        if device.next_step and not view.ooms:  # an OOM has given its own
            yield printable(f"  Next: {device.next_step}")
    yield from _endings(users)
    yield from _verdicts(users)
    if rooms := [device.room for _, device in pairs if device.room]:
        yield from min(rooms, key=lambda room: room.batch_factor).describe()
        yield "`memwatch plan -- COMMAND` measures the largest batch, and what changes would save."


def _peak(view: DeviceView) -> Iterator[str]:
    when = view.peak._when() if view.peak else ""
    title = printable(f"{view.device.name}: a peak of {format_size(view.peak_bytes)}{when}")
    yield from wrap_list(title, _width())
    if view.peak_kinds:
        yield from wrap_list(f"  {view.describe_kinds()}", _width())
    yield from _rows(view.peak)


def _rows(profile: Profile | None) -> list[str]:
    return profile._table("line", _LINES).lines(indent=2, width=_width()) if profile else []


def _width() -> int | None:
    """What is left of stderr's width after the prefix that each line gets."""
    width = terminal_width(sys.stderr)
    return width and width - len("[memwatch] ")


def _verdicts(views: list[ProcessView]) -> Iterator[str]:
    """Each one once, since ranks tend to run out together, and none that a rank has shown here."""
    latest = {view.ooms[-1].verdict: view.ooms[-1] for view in reversed(views) if view.ooms}
    if count := sum(view.oom_count for view in views):
        yield f"{plural(count, 'OOM')} in {plural(sum(v.oom_count > 0 for v in views), 'process')}."
    here = stderr_identity()
    reports = [report for view in views for report in view.ooms]
    shown = {report.verdict for report in reports if here and report.printed_to == here}
    if shown:
        names = printable(", ".join(sorted(shown)))
        yield f"The cause ({names}) and its cure are above. `memwatch report` shows them again."
    for report in [each for each in latest.values() if each.verdict not in shown][:_TROUBLES]:
        yield from describe_oom(report, "verdict")
