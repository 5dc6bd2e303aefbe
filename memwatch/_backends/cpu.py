"""torch's CPU allocator. The C++ is in csrc/backends/cpu/."""

from memwatch._backends.backend import Backend
from memwatch._runtime import counting
from memwatch._shim.library import Library


class Cpu(Backend):
    def __init__(self) -> None:
        super().__init__("cpu", host_space=-1)

    def install(self) -> Library:
        counting.library().count_cpu()
        return counting.library()
