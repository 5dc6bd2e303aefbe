"""The parts of a GPU as an OOM report shows them, which are finer than those that rules go by."""

from memwatch._record import findings as part
from memwatch._record.findings import Gpu

BEYOND_THE_LIMIT = "beyond the limit"  # free on the GPU, and withheld by the memory fraction

_OF_A_STEP = "activations", "temporaries"
_KINDS = part.PARAMETER, part.GRADIENT, part.STATE, *_OF_A_STEP
_NOT_TORCHS = part.OUTSIDE, part.OTHERS, part.EITHER, part.FREE, BEYOND_THE_LIMIT


def refined(parts: dict[str, int], gpu: Gpu | None, limit_bytes: int | None) -> dict[str, int]:
    """They keep their sum, and parts that are refined already stay as they are.

    `gpu` is None for an early release's report, whose tensors then cannot be told apart.
    """
    if gpu is not None:
        return _with_the_limit(_with_kinds(parts, gpu), gpu.spare_bytes if gpu.is_limited else None)
    reserved_bytes = sum(size for name, size in parts.items() if name not in _NOT_TORCHS)
    return _with_the_limit(parts, None if limit_bytes is None else limit_bytes - reserved_bytes)


def _with_kinds(parts: dict[str, int], gpu: Gpu) -> dict[str, int]:
    """The profile knows the kinds of the tensors that the search for holders could not place."""
    rest = part.OTHER_TENSORS if part.OTHER_TENSORS in parts else part.TENSORS
    if not gpu.kinds or rest not in parts:
        return parts
    wanted = {kind: gpu.kinds.get(kind, 0) for kind in _KINDS}
    wanted["activations"] = max(0, wanted["activations"] - gpu.kept_bytes)
    # The profile also has the tensors in graphs' pools, which are a part of their own.
    pooled_bytes = max(0, sum(gpu.kinds.values()) - gpu.tensor_bytes)
    for kind in (*_OF_A_STEP, part.GRADIENT):
        taken_bytes = min(pooled_bytes, wanted[kind])
        wanted[kind] -= taken_bytes
        pooled_bytes -= taken_bytes

    tensors, rest_bytes = {}, parts[rest]
    for kind, wanted_bytes in wanted.items():
        moved_bytes = max(0, min(wanted_bytes - parts.get(kind, 0), rest_bytes))
        rest_bytes -= moved_bytes
        if moved_bytes or kind in parts:
            tensors[kind] = parts.get(kind, 0) + moved_bytes
    others = {name: size for name, size in parts.items() if name not in (*_KINDS, rest)}
    return {**tensors, part.OTHER_TENSORS: rest_bytes, **others}


def _with_the_limit(parts: dict[str, int], spare_bytes: int | None) -> dict[str, int]:
    """`spare_bytes` is what the memory fraction still allows."""
    free_bytes = parts.get(part.FREE, 0)
    if spare_bytes is None or free_bytes <= (usable_bytes := max(0, spare_bytes)):
        return parts
    return {**parts, part.FREE: usable_bytes, BEYOND_THE_LIMIT: free_bytes - usable_bytes}
