"""Formats names, counts and times for people to read."""

import re
import time
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

# What a terminal would obey, what would reorder a line, and what no encoding can carry.
_UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_BARS = "▁▂▃▄▅▆▇"  # a full block would touch the row above


def printable(text: str) -> str:
    return re.sub(_UNPRINTABLE, lambda found: found[0].encode("unicode_escape").decode(), text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{('es' if noun.endswith('s') else 's') * (count != 1)}"


def format_time(unix_seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_seconds))
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_age(seconds: float) -> str:
    """For a narrow column: 45s, 12m, 3h or 9d."""
    number, unit = format_duration(seconds).split()
    return number + unit[0]


def sparkline(values: Sequence[int], width: int, top: int = 0) -> str:
    """From zero to `top` or the highest value. Each bar is the highest that it stands for."""
    width = min(width, len(values))
    edges = [len(values) * index // width for index in range(width + 1)] if width else []
    highs = [max(values[start:end]) for start, end in pairwise(edges)]
    top = max([1, top, *highs])
    return "".join(_BARS[max(0, high) * (len(_BARS) - 1) // top] for high in highs)


def html_table(
    titles: Sequence[str], rows: Iterable[Sequence[str]], to_the_right: Collection[int]
) -> str:
    """For a notebook. Its classes keep MathJax off a name that has dollar signs."""
    from html import escape  # here, since most jobs have no use for it

    def row(tag: str, cells: Sequence[str]) -> str:
        styles = "text-align: left", "text-align: right; white-space: nowrap"
        inner = (
            f'<{tag} style="{styles[column in to_the_right]}">{escape(printable(text))}</{tag}>'
            for column, text in enumerate(cells)
        )
        return f"<tr>{''.join(inner)}</tr>"

    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><thead>{row("th", titles)}</thead>'
        f"<tbody>{''.join(row('td', cells) for cells in rows)}</tbody></table>"
    )
