"""`memwatch report --html`: one page that needs no other file."""

import time
from importlib.resources import files
from pathlib import Path

import jinja2

from memwatch._errors import MemwatchError
from memwatch._profile import flame_graph
from memwatch._report import plots
from memwatch._report.choosing import describe_left_out
from memwatch._report.survey import Survey
from memwatch._sizes import format_size
from memwatch._text import format_time, plural, printable


def as_html(survey: Survey) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(size=format_size, printable=printable)
    environment.globals.update(
        plural=plural, format_time=format_time, plots=plots, flame_graph=flame_graph.figure
    )
    # A job's ranks share one scale, so that the odd one out can be seen.
    tops: dict[tuple[int, bool], int] = {}
    jobs = survey.shown_jobs()
    for number, (_, views) in enumerate(jobs):
        for device in (device for view in views for device in view.devices):
            key = number, device.device.name == "cpu"
            tops[key] = max([tops.get(key, 0), *(s.peak_reserved_bytes for s in device.history)])
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    head = flame_graph.head(files(__package__).joinpath("plots.js").read_text("utf-8"))
    left_out = describe_left_out(survey.left_out) if survey.left_out else ""
    return template.render(
        head=head, survey=survey, jobs=jobs, tops=tops, left_out=left_out, now=time.time()
    )


def write_page(survey: Survey, path: Path) -> None:
    page = as_html(survey)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, "utf-8")
    except OSError as error:
        raise MemwatchError(f"Cannot write {path}: {error.strerror}.") from error
