"""An OOM report as text, for the job's stderr, `memwatch run` and `memwatch report`."""

from collections.abc import Iterator
from typing import Literal

from memwatch._record.oom import OomReport
from memwatch._sizes import format_size
from memwatch._table import size_table
from memwatch._text import format_duration, format_time, printable, sparkline

_SPARKLINE_WIDTH = 60


def describe_oom(report: OomReport, detail: Literal["verdict", "summary", "full"]) -> list[str]:
    """A summary gives the facts in a few lines. The full text gives them as tables, and leaves
    it to its caller to name the process.
    """
    if detail == "full":
        heading = f"OOM {report.number} at {format_time(report.unix_seconds)}"
    else:
        heading = f"Out of memory in {report.process.describe()}"
    lines = [f"{heading}: {report.describe_request()}."]
    if report.asked_by and detail != "verdict":
        lines.append(f"Asked by: {report.asked_by}.")
    if detail == "summary":
        lines += _facts_in_short(report)
    lines += [f"Verdict: {report.verdict}. {report.reason}", f"Next: {report.next_step}"]
    if detail == "full":
        lines += _facts_in_full(report)
    return [*map(printable, lines)]


def _facts_in_short(report: OomReport) -> Iterator[str]:
    def listed(sizes: dict[str, int] | None, limit: int = 20) -> str:
        shown = [(name, size) for name, size in (sizes or {}).items() if size][:limit]
        return ", ".join(f"{name} {format_size(size)}" for name, size in shown)

    gpu, libraries = f"GPU: {listed(report.parts)}.", listed(report.libraries)
    yield f"{gpu} Outside torch: {libraries}." if libraries else gpu
    if lines := listed(report.lines, 4):
        yield f"Lines: {lines}."
    for holding in report.holders[:3]:
        if 5 * holding.size_bytes >= report.holders[0].size_bytes:
            yield f"Largest: {format_size(holding.size_bytes)}, {holding.describe()}"


def _facts_in_full(report: OomReport) -> Iterator[str]:
    tables = {
        "The GPU": size_table(report.parts.items()),
        "Outside torch": size_table((report.libraries or {}).items()),
        "Watched processes on it": size_table(report.neighbours.items()),
        "Largest lines": size_table((report.lines or {}).items()),
        "Largest holders": report.holder_table(),
    }
    for title, table in tables.items():
        if table.rows:
            yield f"  {title}:"
            yield from table.lines(indent=4)
    if len(report.curve) > 1:
        peaks = [point[2] for point in report.curve]
        length = format_duration(report.curve[-1][0] - report.curve[0][0])
        yield f"  Allocated over the last {length}, up to {format_size(max(peaks))}:"
        yield f"    {sparkline(peaks, _SPARKLINE_WIDTH)}"
