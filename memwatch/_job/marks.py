"""mark()."""

from torch.compiler import is_dynamo_compiling

from memwatch._runtime import counting
from memwatch._runtime.dynamo import never_compiled


@never_compiled
def mark(text: str) -> None:
    """Put `text` in the timeline and in NVTX at this instant. If neither is on, it does nothing.

    In compiled code it does nothing either, since there it has no instant.
    """
    if is_dynamo_compiling():
        return
    if not isinstance(text, str):
        raise TypeError(f"A mark's text must be a string, not {type(text).__name__}.")
    if counting.tracing is not None:
        counting.tracing.mark(text)
