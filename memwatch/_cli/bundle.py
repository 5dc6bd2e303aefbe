"""`memwatch bundle`."""

import shlex
from pathlib import Path

import click

from memwatch._settings import current_settings


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--python",
    "pythons",
    multiple=True,
    help="Include bytecode for this Python, as for those on PATH, so that it starts sooner.",
)
def bundle(folder: Path, pythons: tuple[str, ...]) -> None:
    """Write a folder that watches jobs in environments that do not have memwatch.

    It holds the shims that this installation has. It can be moved, and needs no installing.
    """
    from memwatch._bundle.writing import available_shims, write_bundle

    folder = folder.expanduser().absolute()
    if ":" in str(folder):
        raise click.BadParameter("PYTHONPATH cannot name a path with a colon.", param_hint="DIR")
    shims = available_shims(current_settings(warn_of_problems=True))
    write_bundle(folder, list(shims.values()), pythons)
    versions = {name.torch_version for name in shims}
    listed = ", ".join(sorted(versions, key=lambda text: [n.zfill(3) for n in text.split(".")]))
    click.echo(
        f"Wrote {folder}, with shims for torch {listed}. Any other build of torch needs a compiler."
        if shims
        else f"Wrote {folder}, with no shim, so jobs need a compiler. `make wheel` prebuilds them."
    )
    click.echo(f"To watch a job: PYTHONPATH={shlex.quote(str(folder / 'hook'))} MEMWATCH=1 COMMAND")
