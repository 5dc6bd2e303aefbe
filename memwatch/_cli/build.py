"""`memwatch build`."""

import time

import click

from memwatch._cli.terminal import make_console
from memwatch._settings import current_settings


@click.command()
@click.option("--force", is_flag=True, help="Compile even if a build is cached.")
@click.option("--strict", is_flag=True, hidden=True, help="Compile with warnings as errors.")
def build(force: bool, strict: bool) -> None:
    """Compile the shim for this torch, ahead of the first job.

    It needs a C++ compiler, and no GPU or driver. The build goes into the Python environment where
    that is writable, so every user of the environment finds it.
    """
    from memwatch._builds import cache
    from memwatch._shim import sources
    from memwatch._shim.build import build_library
    from memwatch._shim.library import load_library

    console = make_console()
    settings = current_settings(warn_of_problems=True)
    again = force or strict
    path = None if again else cache.find_library(settings, sources.library_name())
    outcome = "Already built"
    if path is None:
        started = time.monotonic()
        with console.status("Compiling the shim"):
            path = build_library(settings, again=again, strict=strict)
        outcome = f"Built in {time.monotonic() - started:.1f} s"
    load_library(settings)  # a build that does not load is better found now than by a job
    console.print(f"{outcome}: {path}", soft_wrap=True)
