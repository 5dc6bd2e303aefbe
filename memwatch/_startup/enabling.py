"""enable(): what MEMWATCH=1 does."""

from memwatch._backends.spaces import watched_backends
from memwatch._errors import MemwatchError, describe, warn, warn_unwatched
from memwatch._runtime import counting, profiling
from memwatch._runtime.dynamo import breaks_the_graph
from memwatch._settings import Settings, current_settings
from memwatch._startup.recording import Recorder

_enabled: bool | None = None


@breaks_the_graph
def enable() -> bool:
    """Do what MEMWATCH=1 does, at any time: count, profile, write a record, release graph pools.

    Returns whether every watched device is counted. Like the variable, it never raises: a fault
    costs one line on stderr. Further calls change nothing.
    """
    global _enabled
    with counting.lock:
        if _enabled is None:
            try:
                _enabled = _enable()
            except Exception as error:
                warn_unwatched(error)
                _enabled = False
        return _enabled


def _enable() -> bool:
    settings = current_settings(warn_of_problems=True)
    wanted = watched_backends(settings)
    counted = []
    for backend in wanted:
        try:
            shim = backend.start()
        except MemwatchError as cause:
            warn_unwatched(cause)
        else:
            backend.apply_settings(shim, settings)
            counted.append(backend)
    if counted and (settings.profile != "off" or settings.charges_modules):
        try:
            profiling.start(settings.profile or "sampled", with_modules=settings.charges_modules)
        except Exception as error:
            warn(f"{describe(error)} Counting goes on.")
    if counted and (settings.nvtx or settings.timeline_dir):
        _start_spans(settings)
    if counted:
        Recorder(counting.library(), counted, settings).start()
    return len(counted) == len(wanted)


def _start_spans(settings: Settings) -> None:
    try:
        from memwatch._timeline.instrumenting import instrument_spans

        shim = instrument_spans()
        if settings.nvtx:
            shim.start_nvtx()
    except Exception as error:
        warn(f"{describe(error)} The job runs on without that.")
