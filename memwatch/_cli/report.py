"""`memwatch report`."""

from pathlib import Path

import click

from memwatch._cli.terminal import make_console
from memwatch._settings import current_settings

FOLDERS_OPTION = click.option(
    "--dir",
    "folders",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder to read; it can be repeated.  [default: MEMWATCH_DIR and MEMWATCH_REPORT_DIR]",
)


def folders_or_default(folders: tuple[Path, ...]) -> list[Path]:
    settings = current_settings(warn_of_problems=True)
    return [*(folders or filter(None, (settings.record_dir, settings.report_dir)))]


@click.command()
@FOLDERS_OPTION
@click.option("--json", "wants_json", is_flag=True, help="Print JSON in place of text.")
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write one self-contained page to this file.",
)
def report(folders: tuple[Path, ...], wants_json: bool, page: Path | None) -> None:
    """Show live and ended processes, their peaks, leaks and OOMs, the worst first."""
    from memwatch._host.nvml import Nvml
    from memwatch._report.data import as_json
    from memwatch._report.page import write_page
    from memwatch._report.survey import survey
    from memwatch._report.text import as_text

    make_console()
    found = survey(folders_or_default(folders), Nvml())
    if page:
        write_page(found, page)
        click.echo(f"Wrote {click.format_filename(page)}", err=wants_json)
    if wants_json:
        click.echo(as_json(found))
    elif not page:
        click.echo(as_text(found))
