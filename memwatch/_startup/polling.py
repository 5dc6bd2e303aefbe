"""Keeps the record's figures for other libraries up to date."""

from collections.abc import Collection

from memwatch._runtime.libraries import library_bytes
from memwatch._shim.library import Library
from memwatch._threads import native_lock, start_hidden_thread

_EVERY_SECONDS = 5


class LibraryPoller:
    def __init__(self, shim: Library, gpus: Collection[int]) -> None:
        self._shim, self._gpus = shim, gpus
        self._is_over = native_lock()  # unlocked at the end
        self._is_over.acquire()
        self._join = start_hidden_thread(self._poll)

    def finish(self) -> None:
        """It must not be inside a library when Python shuts down."""
        self._is_over.release()
        self._join(1)

    def _poll(self) -> None:
        while not self._is_over.acquire(timeout=_EVERY_SECONDS):
            for gpu in self._gpus:
                if self._shim.read_snapshot(gpu)[1] > 0:
                    for name, size_bytes in library_bytes(gpu).items():
                        self._shim.set_library_bytes(gpu, name, size_bytes)
