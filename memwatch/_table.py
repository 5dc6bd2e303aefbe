"""The one model of a table. It is drawn as text or HTML, and escapes every cell for either."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from memwatch._sizes import format_size
from memwatch._text import printable


class Column(NamedTuple):
    title: str = ""
    is_number: bool = False  # aligned to the right
    is_optional: bool = False  # left out if all its cells are empty
    # The rest are for text, in a terminal's columns.
    gap: int = 2  # from the column on the left
    min_width: int = 0
    pad_limit: int | None = None  # a wider cell pushes the rest of its own row to the right
    max_width: int | None = None  # a wider cell is cut


class Cell(NamedTuple):
    text: str
    style: str = ""  # rich's name for a style in a terminal, or a CSS class on a page
    swatch: str = ""  # the colour of a square before the text, in HTML


SIZE = Column(is_number=True, min_width=len("1023.99 MiB"))
TEXT = Column()


class Table:
    """It has a heading if any column has a title."""

    def __init__(self, columns: Sequence[Column], rows: Iterable[Sequence[Cell | str]]) -> None:
        cells = [[_printable_cell(cell) for cell in row] for row in rows]
        shown = [
            number
            for number, column in enumerate(columns)
            if not column.is_optional or any(row[number].text for row in cells)
        ]
        self.columns = [columns[number] for number in shown]
        self.rows = [[row[number] for number in shown] for row in cells]
        titles = [_printable_cell(column.title) for column in self.columns]
        self._heading = [titles] if any(title.text for title in titles) else []

    def widths(self) -> list[int]:
        widths = []
        for number, column in enumerate(self.columns):
            cells = (row[number] for row in self._heading + self.rows)
            widest = max([column.min_width, *(_width_of(cell.text) for cell in cells)])
            widths.append(min(widest, column.max_width or column.pad_limit or widest))
        return widths

    def padded(self) -> list[list[Cell]]:
        """The heading and the rows, with each cell as wide as its column."""
        widths = self.widths()
        return [[*map(_fit, row, self.columns, widths)] for row in self._heading + self.rows]

    def lines(self, indent: int = 0) -> list[str]:
        gaps = [indent, *(column.gap for column in self.columns[1:])]
        return [
            "".join(" " * gap + cell.text for gap, cell in zip(gaps, row, strict=True)).rstrip()
            for row in self.padded()
        ]

    def html(self) -> str:
        """Its classes keep a notebook's MathJax off a name that has dollar signs."""
        heading = "".join(_html_row("th", row, self.columns) for row in self._heading)
        body = "".join(_html_row("td", row, self.columns) for row in self.rows)
        return (
            '<table class="tex2jax_ignore mathjax_ignore">'
            f"<thead>{heading}</thead><tbody>{body}</tbody></table>"
        )


def size_table(rows: Iterable[tuple[str, int]], *, signed: bool = False) -> Table:
    """The usual table. Each of `rows` is a name and its bytes, and the size is shown first."""
    return Table([SIZE, TEXT], ((format_size(size, signed=signed), name) for name, size in rows))


def _printable_cell(cell: Cell | str) -> Cell:
    if isinstance(cell, str):
        return Cell(printable(cell))
    return cell._replace(text=printable(cell.text))


def _width_of(text: str) -> int:
    """In a terminal, where a Chinese character takes two columns and a combining accent none."""
    if text.isascii():
        return len(text)
    spacing = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(each) in ("W", "F") else 1 for each in spacing)


def _fit(cell: Cell, column: Column, width: int) -> Cell:
    text = cell.text
    if column.max_width and _width_of(text) > width:
        while _width_of(text) >= width:
            text = text[:-1]
        text += "…"
    padding = " " * (width - _width_of(text))
    return cell._replace(text=padding + text if column.is_number else text + padding)


def _html_row(tag: str, row: Sequence[Cell], columns: Sequence[Column]) -> str:
    from html import escape  # here, since most jobs have no use for it

    cells = []
    for cell, column in zip(row, columns, strict=True):
        # Inline, since a notebook has no style sheet of memwatch's.
        align = "right; white-space: nowrap" if column.is_number else "left"
        attributes = f'class="{escape(cell.style)}" style="text-align: {align}"'
        swatch = f'<i style="background: {escape(cell.swatch)}"></i>' if cell.swatch else ""
        cells.append(f"<{tag} {attributes}>{swatch}{escape(cell.text)}</{tag}>")
    return f"<tr>{''.join(cells)}</tr>"
