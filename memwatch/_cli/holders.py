"""`memwatch holders`."""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import click

from memwatch._cli.serve import FOLDER_OPTION
from memwatch._errors import MemwatchError
from memwatch._record import holders as stored
from memwatch._record.layout import BadRecordError
from memwatch._record.reader import Entry
from memwatch._report.finding import find_record
from memwatch._settings import current_settings
from memwatch._text import printable

_WAIT_SECONDS = 8
_ROWS = 15


@click.command()
@click.argument("pid", type=click.IntRange(min=1))
@FOLDER_OPTION
@click.option("--json", "wants_json", is_flag=True, help="Print JSON in place of text.")
def holders(pid: int, folder: Path | None, wants_json: bool) -> None:
    """Ask a live process which variables hold its memory. It pauses for up to a second."""
    entry, record = find_record([folder or current_settings(warn_of_problems=True).record_dir], pid)
    answer = _ask(entry, record, pid)
    rows = [(device, holding) for device, own in answer.holders.items() for holding in own]
    rows.sort(key=lambda row: -row[1].size_bytes)
    if wants_json:
        listed = [{"device": device, **asdict(holding)} for device, holding in rows]
        facts = {"is_complete": answer.is_complete, "has_graphs": answer.has_graphs}
        return click.echo(json.dumps({"version": 1, "pid": pid, **facts, "holders": listed}))
    click.echo(entry.record.process.describe())
    click.echo("\n".join(stored.describe_holders(rows[:_ROWS])) or "No live tensors were found.")
    if not answer.is_complete:
        click.echo("Time ran out, so some tensors may be missing or unnamed.")
    if not answer.has_graphs:
        click.echo("Gradients and autograd graphs are left out: the job may have been using them.")


def _ask(entry: Entry, record: Path, pid: int) -> stored.Answer:
    cure = f"`memwatch profile {pid}` needs no answer from it."
    if not entry.alive:
        raise MemwatchError(f"Process {pid} has ended, or this is a copy of its record. {cure}")
    if not entry.record.answers:
        raise MemwatchError(f"Process {pid} runs a memwatch that is too old to answer.")
    asked_ns, deadline = time.time_ns(), time.monotonic() + _WAIT_SECONDS
    try:
        stored.ask(record)
    except PermissionError as error:
        raise MemwatchError(
            f"Process {pid} is another user's. Only that user and root may ask it."
        ) from error
    except OSError as error:
        raise MemwatchError(f"Cannot ask through {record}: {error.strerror}.") from error
    cause = "It may be stopped, or in a call that keeps Python's GIL."
    try:
        while time.monotonic() < deadline:
            time.sleep(0.05)
            try:
                answer = stored.read_answer(record.with_suffix(stored.SUFFIX), entry.owner)
            except FileNotFoundError:
                continue
            except (OSError, BadRecordError) as error:
                cause = f"Its answer cannot be read: {getattr(error, 'strerror', None) or error}."
                continue
            if answer.unix_ns >= asked_ns and answer.failure:
                raise MemwatchError(
                    printable(f"Process {pid} cannot answer. {answer.failure} {cure}")
                )
            if answer.unix_ns >= asked_ns:
                return answer
    finally:
        with suppress(OSError, BadRecordError):
            stored.withdraw(record)
    raise MemwatchError(f"Process {pid} did not answer in {_WAIT_SECONDS} s. {cause} {cure}")
