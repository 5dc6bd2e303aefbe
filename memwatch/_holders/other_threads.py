"""Whether other threads may be changing gradients or autograd graphs.

torch changes those without the GIL, and reading one meanwhile can crash the process.
"""

import os
import sys
import types
from collections.abc import Collection
from functools import cache

from memwatch._holders import search_thread
from memwatch._holders.roots import is_librarys

_WAITING = ("/threading.py", "/queue.py", "/selectors.py", "/multiprocessing/connection.py")
_TRAINING = tuple(f"{os.sep}torch{os.sep}{part}{os.sep}" for part in ("autograd", "nn", "optim"))


class Bystanders:
    def __init__(self, stopped: Collection[int]) -> None:
        """`stopped` are threads that will not move until the search is over."""
        self._stopped = stopped
        self.have_stirred = False

    def are_still(self) -> bool:
        """Ask just before each read. A thread that is waiting, or is a library's, is harmless."""
        if not self.have_stirred:
            frames = sys._current_frames()
            others = [frames[thread] for thread in frames if thread not in self._stopped]
            frames.clear()  # it has this frame too, which would make a cycle
            self.have_stirred = any(map(_may_train, others))
        return not self.have_stirred


def _may_train(top: types.FrameType) -> bool:
    if top.f_code.co_filename.endswith(_WAITING):
        return False
    frame: types.FrameType | None = top
    while frame is not None and not _is_trainers(frame.f_code.co_filename):
        if (
            frame.f_code is search_thread.run_apart.__code__
        ):  # it waits, and is in no signal handler
            return False
        frame = frame.f_back
    return frame is not None


@cache
def _is_trainers(file: str) -> bool:
    return not is_librarys(file) or any(part in file for part in _TRAINING)
