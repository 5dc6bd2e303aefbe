"""What the subcommands share in the way they print."""

from rich.console import Console

from memwatch._table import Table


def make_console() -> Console:
    """Paths and names are printed as they are, never read as markup or emoji codes."""
    return Console(markup=False, emoji=False, highlight=False)


def print_table(console: Console, table: Table) -> None:
    """With its cells' styles, and with long text folded within its column. It has no heading."""
    import rich.table
    from rich.text import Text

    columns = (rich.table.Column(overflow="fold") for _ in table.columns)
    grid = rich.table.Table.grid(*columns, padding=(0, 2))
    for row in table.rows:
        grid.add_row(*(Text(cell.text, cell.style) for cell in row))
    console.print(grid, "")
