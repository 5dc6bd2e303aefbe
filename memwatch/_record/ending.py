"""How a process ended, where its record cannot say. docs/record-format.md describes the file."""

import signal
from dataclasses import dataclass
from pathlib import Path

from memwatch._record.notes import decode_note, encode_note, read_file

SUFFIX = ".ending"
SIGNAL = "signal"
EXEC, OS_EXIT = "exec", "os._exit"  # version 1 allows these causes, which are only read


@dataclass(frozen=True)
class Ending:
    cause: str
    signal: str | None = None  # such as "SIGTERM"


def by_signal(number: int) -> Ending:
    names = {each.value: each.name for each in signal.Signals}
    return Ending(SIGNAL, names.get(number, f"signal {number}"))


def encode(ending: Ending) -> bytes:
    return encode_note("ending", ending)


def read_ending(path: Path, owner: int) -> Ending:
    return decode_note("ending", Ending, read_file(path, owner))
