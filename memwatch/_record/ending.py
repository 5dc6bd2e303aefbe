"""How a process ended, where its record cannot say. docs/record-format.md describes the file."""

import json
import signal
from dataclasses import asdict, dataclass
from pathlib import Path

from memwatch._record.notes import read_note

SUFFIX = ".ending"
VERSION = 1
MAGIC = b'{"format": "memwatch-ending"'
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
    return json.dumps({"format": "memwatch-ending", "version": VERSION, **asdict(ending)}).encode()


def read_ending(path: Path, owner: int) -> Ending:
    return read_note(path, owner, Ending, VERSION)
