"""Notes the ends that skip Python's exit handlers, so that they are not all called kills.

A process can speak for itself before `os.exec*` or `os._exit`. One that dies of a signal runs no
code unless it has a handler, and those are the job's own, so only its parent can say which it was.
"""

import atexit
import functools
import os
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import popen_fork, util
from pathlib import Path
from typing import Any, NamedTuple

from memwatch._errors import reraise_if_from_job
from memwatch._host.processes import start_ticks
from memwatch._record import ending, folder
from memwatch._record.ending import Ending
from memwatch._record.layout import Process
from memwatch._record.reader import read_folder
from memwatch._settings import Settings
from memwatch._shim.library import Library
from memwatch._threads import TIMEOUT_SECONDS, call_with_timeout

_LEAVING_SECONDS = 1  # os._exit is how a watchdog ends a job whose disk hangs
_MAX_DEATHS = 4096


class _Death(NamedTuple):
    parent_pid: int  # a forked child inherits the list
    pid: int
    signal: int
    reaped_seconds: float


class _OsFunction:
    """Like the builtin it replaces, it is not bound if a class keeps it, and pickles by name."""

    def __init__(self, call: Callable[..., Any], original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self._call = "os", call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])


class EndingNotes:
    def __init__(
        self, files: Library, settings: Settings, own_process: Callable[[], Process | None]
    ) -> None:
        self._files, self._settings, self._own_process = files, settings, own_process
        self._deaths = deque[_Death](maxlen=_MAX_DEATHS)

    def start(self) -> None:
        # All of os.exec* end in the first two.
        self._note_before("execv", ending.EXEC)
        self._note_before("execve", ending.EXEC)
        self._note_before("_exit", ending.OS_EXIT)
        self._watch_reaping(subprocess.Popen, "_handle_exitstatus")
        self._watch_reaping(popen_fork.Popen, "poll")  # for multiprocessing's fork and spawn
        atexit.register(self._finish)
        # Again after multiprocessing's own exit handler has ended its daemonic children.
        util.Finalize(None, self._finish, exitpriority=-1000)

    def _finish(self) -> None:
        """Only now, since reaping may happen in a signal handler, and finding records takes I/O."""
        if deaths := [death for death in self._deaths.copy() if death.parent_pid == os.getpid()]:
            self._deaths.clear()
            _attempt(lambda: self._note_signals(deaths), TIMEOUT_SECONDS)

    def _note_before(self, name: str, cause: str) -> None:
        leave = getattr(os, name)

        def noting(*args: Any, **kwargs: Any) -> Any:
            if (process := self._own_process()) is None:
                return leave(*args, **kwargs)
            uid, is_noted = process.process_uid, True
            try:
                is_noted = _attempt(lambda: self._write(uid, Ending(cause)), _LEAVING_SECONDS)
            finally:  # even after a Ctrl-C, which could not have stopped the bare call
                try:
                    leave(*args, **kwargs)
                finally:  # it has failed, as execvp does in most folders of PATH
                    _attempt(lambda: self._withdraw(uid), _LEAVING_SECONDS * is_noted)

        replacement = _OsFunction(noting, leave)
        if leave in os.supports_fd:
            os.supports_fd.add(replacement)
        setattr(os, name, replacement)

    def _watch_reaping(self, kind: type, name: str) -> None:
        if (reap := getattr(kind, name, None)) is None:  # a library has put its own class there
            return
        # It uses no global, since Popen.__del__ may call it while Python shuts down.
        deaths, death, getpid, now = self._deaths, _Death, os.getpid, time.time

        @functools.wraps(reap)
        def watching(child: Any, *args: Any, **kwargs: Any) -> Any:
            earlier = child.returncode
            result = reap(child, *args, **kwargs)
            if earlier is None and (child.returncode or 0) < 0:
                deaths.append(death(getpid(), child.pid, -child.returncode, now()))
            return result

        setattr(kind, name, watching)

    def _note_signals(self, deaths: list[_Death]) -> None:
        parent = os.getpid(), start_ticks()
        hostname = os.uname().nodename

        def is_child(process: Process) -> bool:
            its_parent = process.parent_pid, process.parent_start_ticks
            return its_parent == parent and process.hostname == hostname

        entries = read_folder(self._settings.record_dir, wanted=is_child).entries
        for record in (each.record for each in entries if not each.alive):
            if record.has_exited or self._paths(record.process.process_uid)[0].exists():
                continue  # the signal came after its record's end
            # The first to be reaped after the record's end, since a PID may be used again.
            for _, pid, number, reaped_seconds in deaths:
                if pid == record.process.pid and reaped_seconds >= record.updated_seconds:
                    self._write(record.process.process_uid, ending.by_signal(number))
                    break

    def _paths(self, process_uid: str) -> list[Path]:
        places = self._settings.record_dir, self._settings.report_dir
        return [place / (process_uid + ending.SUFFIX) for place in places if place]

    def _write(self, process_uid: str, how: Ending) -> None:
        for path in self._paths(process_uid):
            with suppress(OSError):
                folder.write_atomically(path, ending.encode(how), self._create)

    def _create(self, path: Path, data: bytes) -> None:
        self._files.create_file(path, data)
        path.chmod(0o644)  # like the record, whatever the umask

    def _withdraw(self, process_uid: str) -> None:
        for path in self._paths(process_uid):
            with suppress(OSError):
                path.unlink()


def _attempt(work: Callable[[], None], seconds: float) -> bool:
    """A note that cannot be made is worth no warning: its process is then said to be killed."""
    try:
        call_with_timeout(work, seconds)
    except Exception as error:
        reraise_if_from_job(error)
        return False
    return True
