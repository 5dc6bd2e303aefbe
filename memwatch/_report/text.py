"""`memwatch report`, as plain text."""

from collections.abc import Iterator

from memwatch._record.oom import OomReport
from memwatch._report.choosing import describe_left_out
from memwatch._report.jobs import Job
from memwatch._report.survey import Survey
from memwatch._report.views import DeviceView, ProcessView
from memwatch._sizes import format_size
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
    shown = f", {shown_count:,} of them shown" * (shown_count < len(job.processes))
    yield f"Job {job.describe()}{shown}"
    if not (imbalance := job.imbalance):
        return
    yield f"  {imbalance.describe()}"
    if imbalance.is_notable:
        peaks = [rank.device.peak_bytes for rank in job.ranks]
        yield f"  Peaks by rank: {sparkline(peaks, _SPARKLINE_WIDTH)}"
        lines = imbalance.lines()
        yield from [f"  {imbalance.describe_lines()}:"] * bool(lines)
        for line, size_bytes in lines.items():
            yield printable(f"  {format_size(size_bytes, signed=True):>13}  {line}")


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
        yield from (f"    {line}" for line in view.grown._table("line", _LINES))
    if view.peak_kinds:
        yield f"    The peak{view.peak._when() if view.peak else ''}:"
        yield f"      {view.describe_kinds()}"
    if view.peak:
        yield from (f"    {line}" for line in view.peak._table("line", _LINES))
    if view.room:
        yield from (f"    {sentence}" for sentence in view.room.describe())
    yield from ["    By module:"] * bool(view.modules)
    largest = sorted(view.modules.items(), key=lambda item: -item[1])[:5]
    for (module, phase), size_bytes in largest:
        yield printable(f"    {format_size(size_bytes):>13}  {module} {phase}".rstrip())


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
        yield from [f"  {title}:"] * bool(rows)
        yield from (printable(f"    {format_size(size):>11}  {name}") for name, size in rows)
    if len(report.curve) > 1:
        peaks = [point[2] for point in report.curve]
        length = format_duration(report.curve[-1][0] - report.curve[0][0])
        yield f"  Allocated over the last {length}, up to {format_size(max(peaks))}:"
        yield f"    {sparkline(peaks, _SPARKLINE_WIDTH)}"
