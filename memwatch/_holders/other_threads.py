"""Whether other threads may be changing gradients or autograd graphs.

torch changes those without the GIL, and reading one meanwhile can crash the process.
"""

import os
import sys
import types
from collections.abc import Collection
from functools import cache

from memwatch._holders import search_thread
from memwatch._holders.roots import is_library_file

_WAITING = ("/threading.py", "/queue.py", "/selectors.py", "/multiprocessing/connection.py")
_TRAINING = tuple(f"{os.sep}torch{os.sep}{part}{os.sep}" for part in ("autograd", "nn", "optim"))


class OtherThreads:
    def __init__(self, stopped: Collection[int]) -> None:
        """`stopped` are threads that will not move until the search is over."""
        self._stopped = stopped
        self.were_active = False

    def are_idle(self) -> bool:
        """Call before each read. A thread that is blocked, or runs only library code, is idle."""
        if not self.were_active:
            frames = sys._current_frames()
            others = [frames[thread] for thread in frames if thread not in self._stopped]
            frames.clear()  # it has this frame too, which would make a cycle
            self.were_active = any(map(_may_train, others))
        return not self.were_active


def _may_train(top: types.FrameType) -> bool:
    if top.f_code.co_filename.endswith(_WAITING):
        return False
    frame: types.FrameType | None = top
    while frame is not None and not _is_training_code(frame.f_code.co_filename):
        if frame.f_code is search_thread.run_on_search_thread.__code__:  # blocked on a search
            return False
        frame = frame.f_back
    return frame is not None


@cache
def _is_training_code(file: str) -> bool:
    return not is_library_file(file) or any(part in file for part in _TRAINING)
