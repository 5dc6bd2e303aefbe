"""`memwatch report`, as plain text."""

from collections.abc import Iterator

from memwatch._record.oom import OomReport
from memwatch._report.choosing import describe_left_out
from memwatch._report.jobs import Job
from memwatch._report.survey import Survey
from memwatch._report.views import DeviceView, ProcessView
from memwatch._sizes import format_size
from memwatch._table import size_table
from memwatch._text import format_duration, format_time, plural, printable, sparkline

_SPARKLINE_WIDTH = 60
_LINES = 5


def as_text(survey: Survey) -> str:
    blocks = []
    for job, views in survey.shown_jobs():
        if len(job.processes) > 1:
            blocks.append("\n".join(describe_job(job, len(views))))
        blocks += ["\n".join(_process(view)) for view in views]
    left_out = describe_left_out(survey.left_out) if survey.left_out else ""
    notes = filter(None, [left_out, "\n".join(survey.describe_skipped())])
    return "\n\n".join([*(blocks or [survey.describe_nothing()]), *notes])


def describe_job(job: Job, shown_count: int) -> Iterator[str]:
    shown = f", {shown_count:,} of them shown" if shown_count < len(job.processes) else ""
    yield f"Job {job.describe()}{shown}"
    if not (imbalance := job.imbalance):
        return
    yield f"  {imbalance.describe()}"
    if imbalance.is_notable:
        peaks = [rank.device.peak_bytes for rank in job.ranks]
        yield f"  Peaks by rank: {sparkline(peaks, _SPARKLINE_WIDTH)}"
        if lines := imbalance.lines():
            yield f"  {imbalance.describe_lines()}:"
            yield from size_table(lines.items(), signed=True).lines(indent=4)


def _process(view: ProcessView) -> Iterator[str]:
    yield view.process.describe()
    yield f"  {view.describe_state()}"
    if view.host:
        yield f"  Host memory: {view.describe_host()}."
    for device in view.devices:
        yield from _device(device)
    if unreported := view.oom_count - len(view.ooms):
        yield f"  {plural(unreported, 'OOM')} without a report."
    for report in view.ooms:
        yield ""
        yield from _oom(report)


def _device(view: DeviceView) -> Iterator[str]:
    yield printable(f"  {view.device.name}: {view.describe_figures()}; {view.describe_trend()}.")
    if view.is_wasteful:
        yield f"    {view.describe_waste()}"
    if view.grown:
        yield "    Lines that keep growing:"
        yield from view.grown._table("line", _LINES).lines(indent=6)
    if view.peak_kinds:
        yield f"    The peak{view.peak._when() if view.peak else ''}:"
        yield f"      {view.describe_kinds()}"
    if view.peak:
        yield from view.peak._table("line", _LINES).lines(indent=6)
    if view.room:
        yield from (f"    {sentence}" for sentence in view.room.describe())
    if view.modules:
        yield "    By module:"
        yield from view.module_table(_LINES).lines(indent=6)


def _oom(report: OomReport) -> Iterator[str]:
    yield f"OOM {report.number} at {format_time(report.unix_seconds)}: {report.describe_request()}."
    yield from [printable(f"Asked by: {report.asked_by}.")] * bool(report.asked_by)
    yield report.describe_verdict()
    yield printable(f"Next: {report.next_step}")
    sections = {
        "The GPU": list(report.parts.items()),
        "Outside torch": list((report.libraries or {}).items()),
        "Watched processes on it": list(report.neighbours.items()),
        "Largest lines": list((report.lines or {}).items()),
        "Largest holders": [(h.describe(), h.size_bytes) for h in report.holders],
    }
    for title, rows in sections.items():
        if rows:
            yield f"  {title}:"
            yield from size_table(rows).lines(indent=4)
    if len(report.curve) > 1:
        peaks = [point[2] for point in report.curve]
        length = format_duration(report.curve[-1][0] - report.curve[0][0])
        yield f"  Allocated over the last {length}, up to {format_size(max(peaks))}:"
        yield f"    {sparkline(peaks, _SPARKLINE_WIDTH)}"
