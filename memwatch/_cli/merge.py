"""`memwatch merge`."""

from pathlib import Path

import click

from memwatch._text import plural


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The file to write, for ui.perfetto.dev.",
)
def merge(folder: Path, output: Path) -> None:
    """Join the timelines in FOLDER into one, on one clock."""
    from memwatch._record import timelines

    joined, cut, skipped = timelines.merge(folder, output)
    lines = [f"Skipped {name!r}: it is {why}." for name, why in skipped.items()]
    lines += [f"{name!r} was cut short, and is joined as far as it is whole." for name in cut]
    lines.append(f"Joined {plural(len(joined), 'timeline')} into {output}.")
    click.echo("\n".join(lines))
