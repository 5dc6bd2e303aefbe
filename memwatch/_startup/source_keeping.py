"""Keeps the sources of the process's profiles in a file beside them, for readers."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from memwatch._errors import describe, warn
from memwatch._record import folder, profile
from memwatch._record import sources as stored
from memwatch._record.notes import MAX_BYTES
from memwatch._runtime import parameters, sources
from memwatch._shim.library import Library
from memwatch._threads import TIMEOUT_SECONDS, Wait, start_stoppable_thread

_EVERY_SECONDS = 0.5
# The work holds the GIL, so it is followed by a rest of so many times its length. The rest is
# shorter if a profile has a new line, and longer if only the modules may have changed. That
# one doubles each time that nothing has.
_SHORT_REST, _LONG_REST, _LONGEST_REST = 20, 4000, 16_000


class SourceKeeper:
    """A job whose profile has stopped changing costs it two calls of stat() at each look."""

    def __init__(self, shim: Library, record: Path) -> None:
        self._shim, self._path = shim, record.with_suffix(stored.SUFFIX)
        self._profiles = [*map(record.with_suffix, (profile.SUFFIX, folder.HOST_PROFILE_SUFFIX))]
        self._read_at_ns: dict[Path, int] = {}  # each profile's time of change
        self._places: set[sources.Place] = set()
        self._has_changed = self._has_new_places = False
        self._written = stored.encode(stored.Sources())
        self._worked_at = self._work_seconds = 0.0
        self._long_rest = _LONG_REST
        self._stop = start_stoppable_thread(self._keep)

    def finish(self) -> None:
        """Call it once the last profile has been written."""
        self._stop(TIMEOUT_SECONDS)

    def _keep(self, must_stop_within: Wait) -> None:
        is_last = False
        try:
            while not is_last:
                is_last = must_stop_within(_EVERY_SECONDS)
                sources.gatherer().note_imports()
                # The shim warns of a folder that cannot be written.
                with suppress(OSError, MemoryError):
                    self._read_places(is_last)
                    rest = _SHORT_REST if self._has_new_places else self._long_rest
                    is_rested = time.monotonic() > self._worked_at + rest * self._work_seconds
                    if self._has_changed and (is_rested or is_last):
                        self._write()
        except Exception as error:
            warn(f"Cannot keep the text of a profile's lines. {describe(error)} The job runs on.")

    def _read_places(self, is_last: bool) -> None:
        for path in self._profiles:
            with suppress(FileNotFoundError):
                status = os.stat(path)
                is_new = status.st_mtime_ns != self._read_at_ns.get(path)
                # Another user may have taken the name.
                if (is_new or is_last) and status.st_uid == os.geteuid():
                    places = sources.places_in(self._shim.read_file(path))
                    self._read_at_ns[path], self._has_changed = status.st_mtime_ns, True
                    self._has_new_places |= not places <= self._places
                    self._places |= places

    def _write(self) -> None:
        began = time.thread_time()
        self._has_changed = self._has_new_places = False
        parameters.note_owners()
        found = sources.gatherer().gather(sorted(self._places))
        for file, lines in found.wrappers.items():
            for line in lines:  # for the lines that the shim adds up itself, such as the metrics'
                self._shim.note_wrapper(file, line)
        data = _encode_within_limit(found)
        self._worked_at, self._work_seconds = time.monotonic(), time.thread_time() - began
        if data == self._written:
            self._long_rest = min(2 * self._long_rest, _LONGEST_REST)
            return
        folder.write_atomically(self._path, data, self._shim.create_owner_only_file)
        self._written, self._long_rest = data, _LONG_REST


def _encode_within_limit(whole: stored.Sources) -> bytes:
    """Readers refuse a larger file, so it does without the owners, and then without the graphs."""
    for each in (whole, replace(whole, owners={}), stored.Sources(whole.texts, whole.wrappers)):
        if len(data := stored.encode(each)) <= MAX_BYTES:
            return data
    return stored.encode(stored.Sources())
