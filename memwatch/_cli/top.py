"""`memwatch top`."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from memwatch._cli.report import JOBS_OPTION, PIDS_OPTION
from memwatch._cli.serve import FOLDER_OPTION
from memwatch._cli.terminal import make_console
from memwatch._settings import current_settings

_SHOW_ENDED_SECONDS = 60


@click.command()
@FOLDER_OPTION
@JOBS_OPTION
@PIDS_OPTION
def top(folder: Path | None, jobs: tuple[str, ...], pids: tuple[int, ...]) -> None:
    """Show each GPU and watched process on this host, live. When piped, it prints once."""
    from rich.console import Group, RenderableType
    from rich.live import Live
    from rich.text import Text

    from memwatch._host.nvml import Nvml
    from memwatch._report.finding import Selection
    from memwatch._report.survey import survey
    from memwatch._report.table import as_table

    console, nvml, settings = make_console(), Nvml(), current_settings(warn_of_problems=True)

    def table(height: int | None) -> RenderableType:
        since = time.time() - _SHOW_ENDED_SECONDS
        found = survey(
            [folder or settings.record_dir],
            nvml,
            since,
            with_profiles=False,
            selection=Selection(jobs, pids),
            limit=height or sys.maxsize,
        )
        return as_table(found, console.width, height)

    if not console.is_terminal or console.is_dumb_terminal:
        console.width = max(console.width, 200)  # so that no name is cut
        return console.print(table(None))
    with (
        suppress(KeyboardInterrupt),
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            title = Text(f"memwatch top  {time.strftime('%H:%M:%S')}  Ctrl-C quits", "bold")
            live.update(Group(title, table(console.height)), refresh=True)
            time.sleep(1)
