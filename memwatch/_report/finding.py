"""Finds the record of the process that a user names by its PID."""

from collections.abc import Sequence
from pathlib import Path

from memwatch._errors import MemwatchError
from memwatch._host.processes import identify
from memwatch._record.layout import SUFFIX
from memwatch._record.reader import Entry, read_folder


def find_record(folders: Sequence[Path], pid: int) -> tuple[Entry, Path]:
    """The PID may be the host's or a container's. Of several, a live one, and then the latest."""
    identity, found = identify(pid), []
    for folder in folders:
        try:
            entries = read_folder(folder).entries
        except OSError as error:
            raise MemwatchError(f"Cannot read {folder}: {error.strerror}.") from error
        for entry in entries:
            process = entry.record.process
            is_that_process = (process.pid, process.start_ticks) == identity
            if is_that_process or process.pid == pid:
                rank = is_that_process, entry.alive, entry.record.updated_seconds
                found.append((rank, entry, folder / (process.process_uid + SUFFIX)))
    if not found:
        raise MemwatchError(
            f"There is no record of process {pid} in {' or '.join(map(str, folders))}. A job has "
            "one if it runs with MEMWATCH=1; `memwatch report` lists them."
        )
    return max(found, key=lambda each: each[0])[1:]
