"""profile()."""

from typing import Literal

from memwatch._errors import MemwatchError
from memwatch._profile.profile import Profile
from memwatch._record import profile as stored
from memwatch._record.statistics import UNKNOWN
from memwatch._runtime import counting, devices, optimizers, profiling
from memwatch._runtime.devices import DeviceLike
from memwatch._runtime.dynamo import breaks_the_graph
from memwatch._settings import current_settings


@breaks_the_graph
def profile(device: DeviceLike = None, *, at: Literal["now", "peak"] = "now") -> Profile:
    """Which lines hold the allocated bytes of `device`: now, or at the peak that snapshot() gives.

    With no variable set, the first call starts profiling, and all older blocks form one row.
    """
    if at not in ("now", "peak"):
        raise ValueError(f"`at` must be 'now' or 'peak', not {at!r}.")
    number = devices.number_of(device)
    if (wanted := current_settings().profile) == "off":
        raise MemwatchError("Profiles are turned off by MEMWATCH_PROFILE. Unset it.")
    if profiling.mode == "off":
        counting.start(devices.kind_of(number))
        profiling.start(wanted or "exact")
    shim = counting.start(devices.kind_of(number))
    if shim.read_snapshot(number)[0] == UNKNOWN:
        raise counting.allocator_replaced_error()
    optimizers.note_new_states()
    data = shim.read_profile(number, at == "peak")
    return Profile._of(stored.decode(data)[0])
