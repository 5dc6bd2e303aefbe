"""What `memwatch top` draws."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from memwatch._report.survey import HEADLINE_FIGURES, RUNNING, DeviceView, ProcessView, Survey
from memwatch._sizes import format_size
from memwatch._text import plural, printable, sparkline

_BAR_WIDTH = 20
_WIDE = 110  # columns, from which there is room for everything


def as_table(survey: Survey, width: int, height: int | None = None) -> RenderableType:
    """With `height`, only as many of the worst rows as fit."""
    gpus = Table.grid(padding=(0, 2))
    for gpu in survey.gpus:
        filled = round(_BAR_WIDTH * gpu.used_bytes / max(1, gpu.capacity_bytes))
        bar = Text.assemble(("█" * filled, "blue"), ("░" * (_BAR_WIDTH - filled), "dim"))
        used = f"{format_size(gpu.used_bytes)} of {format_size(gpu.capacity_bytes)}"
        gpus.add_row(gpu.uuid[:12], bar, used, f"{format_size(gpu.free_bytes)} free")
    rows = [(view, device) for view in survey.processes for device in view.devices]
    if not rows:
        return Group(gpus, "No watched process is running. Start one with MEMWATCH=1.")
    room = len(rows) if height is None else max(1, height - len(survey.gpus) - 4)
    more = [f"and {plural(len(rows) - room, 'more row')}"] if len(rows) > room else []
    return Group(gpus, _processes(rows[:room], width), *more)


def _processes(rows: list[tuple[ProcessView, DeviceView]], width: int) -> Table:
    is_wide = width >= _WIDE
    spark_width = 20 if is_wide else 7
    table = Table(
        Column("job", no_wrap=True, max_width=max(8, width - (102 if is_wide else 69))),
        *(Column(name, no_wrap=True) for name in ["rank", "pid", "GPU"][: 3 if is_wide else 1]),
        Column("device", no_wrap=True),
        *(Column(name, justify="right", no_wrap=True) for name in HEADLINE_FIGURES),
        Column("last minute" if is_wide else "minute", no_wrap=True),
        Column("", no_wrap=True),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=0,
    )
    for view, device in rows:
        process, is_running = view.process, view.state == RUNNING
        figures = [device.figures.get(name) for name in HEADLINE_FIGURES.values()]
        peaks = [sample.peak_allocated_bytes for sample in device.history[-60:]]
        where = [process.rank, str(process.pid), device.device.uuid[4:12]][: 3 if is_wide else 1]
        table.add_row(
            *(Text(printable(text)) for text in (process.job_name, *where, device.device.name)),
            *("-" if size is None else format_size(size) for size in figures),
            Text(sparkline(peaks, spark_width), "blue"),
            _note(view, device),
            style=None if is_running else "dim",
        )
    return table


def _note(view: ProcessView, device: DeviceView) -> Text:
    if device.figures.get("ooms"):
        return Text("OOM", "bold red")
    if view.state != RUNNING:
        return Text("ended")
    return Text("leak" if device.leak_bytes_per_second else "", "yellow")
