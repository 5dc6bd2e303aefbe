"""The geometry of the page's plots, which are inline SVG."""

from collections.abc import Sequence
from typing import NamedTuple

from memwatch._sizes import format_size
from memwatch._text import format_duration

WIDTH, HEIGHT = 300, 100
_COLUMNS = 150

Point = Sequence[int]  # a time, the floor, the peak allocated and the peak reserved


class Plot(NamedTuple):
    reserved: str  # each is the points of a polygon
    peak: str
    floor: str
    top: str
    length: str


def plot(points: Sequence[Point], top_bytes: int) -> Plot:
    """Thinned to the highest peak and the lowest floor in each column, so that no spike is lost."""
    start, length = points[0][0], max(1, points[-1][0] - points[0][0] + 1)
    columns: dict[int, list[Point]] = {}
    for point in points:
        columns.setdefault((point[0] - start) * _COLUMNS // length, []).append(point)
    lefts = [column * WIDTH / _COLUMNS for column in columns]
    edges = list(zip(lefts, [*lefts[1:], WIDTH], strict=True))

    def outline(values: list[int]) -> str:
        heights = (HEIGHT * (1 - min(1, value / max(1, top_bytes))) for value in values)
        steps = (f"{a:g},{y:.1f} {b:g},{y:.1f}" for (a, b), y in zip(edges, heights, strict=True))
        return f"0,{HEIGHT} {' '.join(steps)} {WIDTH},{HEIGHT}"

    return Plot(
        reserved=outline([max(point[3] for point in own) for own in columns.values()]),
        peak=outline([max(point[2] for point in own) for own in columns.values()]),
        floor=outline([min(point[1] for point in own) for own in columns.values()]),
        top=format_size(top_bytes),
        length=format_duration(length),
    )
