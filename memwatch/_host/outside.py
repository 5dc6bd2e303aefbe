"""What the driver charges this process outside torch. It asks NVML, and makes no CUDA call."""

from memwatch._host.joining import Host
from memwatch._record.layout import Device, Process, Record
from memwatch._record.reader import Entry

# Kernels that load later, and the usual libraries' buffers, add less than this to a context.
_USUAL_EXTRA_BYTES = 1280 << 20


def own_entry(process: Process, device: Device, figures: dict[str, int]) -> Entry:
    """This process as join() takes it, with fresher figures than its record has."""
    return Entry(Record(process, 0, True, {device: figures}), True, 0)


def is_near_context(size_bytes: int, context_bytes: int) -> bool:
    """Whether a context and the usual libraries can account for so much."""
    return 0 <= size_bytes <= context_bytes + _USUAL_EXTRA_BYTES


def outside_bytes(host: Host, library_bytes: int, context_bytes: int) -> int | None:
    """For the host's first row, which must be own_entry()'s. None if the driver does not say."""
    own = host.rows[0]
    reserved_bytes = own.figures["reserved_bytes"]
    if "driver_bytes" in own.figures:
        return max(0, own.figures["driver_bytes"] - reserved_bytes)
    # With no PID to go by, the one process of about the right size is this one.
    sizes = [
        charged_bytes - reserved_bytes
        for gpu in host.gpus or ()
        if gpu.uuid == own.device.uuid
        for _, charged_bytes in gpu.processes
        if is_near_context(charged_bytes - reserved_bytes - library_bytes, context_bytes)
    ]
    return sizes[0] if len(sizes) == 1 else None
