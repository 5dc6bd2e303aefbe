"""timeline(), and the file that MEMWATCH_TIMELINE gives each process."""

import atexit
import os
import re
from contextlib import suppress
from pathlib import Path

from memwatch._backends.spaces import find_space, watched_backends
from memwatch._errors import MemwatchError, describe, reraise_if_from_job, warn
from memwatch._record.layout import Process
from memwatch._record.timelines import SUFFIX
from memwatch._runtime.dynamo import breaks_the_graph, never_compiled
from memwatch._runtime.identity import describe_process
from memwatch._settings import Settings, current_settings
from memwatch._threads import call_with_timeout
from memwatch._timeline.instrumenting import instrument_spans


def _title(process: Process) -> str:
    rank = f"rank {process.rank}, " if process.rank else ""
    return f"{rank}{process.job_name[:36]} on {process.hostname[:30]}, pid {process.pid}"


class _File:
    def __init__(self, path: Path, process: Process, settings: Settings) -> None:
        self._shim = instrument_spans()
        self._pid = os.getpid()
        self.path = path
        self._id: int | None = None
        self._is_closed = False
        self._arguments = _title(process), settings.timeline_max_bytes, settings.timeline_gpu_depth

    def open(self) -> None:
        """If it raises because the disk is slow, the timeline starts later unless it is closed."""
        try:
            call_with_timeout(self._start)
        except (OSError, MemwatchError) as error:
            reraise_if_from_job(error)
            cause = getattr(error, "strerror", None) or error
            raise MemwatchError(f"Cannot write a timeline to {self.path}: {cause}.") from error

    def _start(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        seed = int.from_bytes(os.urandom(8), "little")
        self._shim.start_timeline(seed, self.path, *self._arguments)
        self._id = seed
        if self._is_closed:
            self.close()

    def rename(self, process: Process) -> None:
        if self._id is not None:
            self._shim.set_timeline_title(self._id, _title(process))

    def close(self) -> bool:
        """Returns False if nothing has happened in it. A forked child leaves it alone."""
        self._is_closed = True
        return self._pid != os.getpid() or self._id is None or self._shim.stop_timeline(self._id)


class timeline:
    """Writes what happens in a `with` block, on every thread, to a Perfetto trace at `path`.

    Raises MemwatchError if the shim cannot be built or the file cannot be made. A later fault, such
    as a full disk, stops the timeline and costs one line on stderr.
    """

    __module__ = "memwatch"

    @breaks_the_graph
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.fsdecode(path)).expanduser()
        self._file: _File | None = None

    @never_compiled
    def __enter__(self) -> "timeline":
        if self._file is not None:
            raise MemwatchError(f"The timeline {self.path} is open already.")
        settings = current_settings(warn_of_problems=True)
        for backend in watched_backends(settings):
            backend.start()
        find_space(None).backend.start()  # the CPU, where there is a driver but no GPU in view
        file = _File(self.path, describe_process(settings), settings)
        try:
            file.open()
        except BaseException:
            file.close()
            raise
        self._file = file
        atexit.register(file.close)
        return self

    @never_compiled
    def __exit__(self, *exception: object) -> None:
        if (file := self._file) is not None:
            self._file = None
            atexit.unregister(file.close)
            file.close()


class ProcessTimeline:
    """The timeline of MEMWATCH_TIMELINE. It opens with the process's record, and never raises."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._file: _File | None = None
        self._process_uid = ""

    def open(self, process: Process) -> None:
        try:
            if process.process_uid != self._process_uid:
                self._process_uid, self._file = process.process_uid, None
                rank = process.rank and f"rank{process.rank}"
                parts = process.job_name, rank, process.hostname, process.process_uid
                name = "-".join(re.sub(r"[^\w.]+", "_", p, flags=re.A)[:60] for p in parts if p)
                self._file = _File(
                    self._folder / (name.lstrip(".") + SUFFIX), process, self._settings
                )
                self._file.open()
            elif self._file:
                self._file.rename(process)
        except Exception as error:
            warn(f"{describe(error)} Check MEMWATCH_TIMELINE. The job runs on without a timeline.")

    def close(self) -> None:
        if self._file and not self._file.close():  # it is empty, as a launcher's is
            with suppress(OSError):
                call_with_timeout(self._file.path.unlink)
