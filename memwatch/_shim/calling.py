"""Turns the shim's exported C functions into Python callables."""

import ctypes
import struct
from collections.abc import Callable, Iterator
from typing import Any

from memwatch._errors import MemwatchError
from memwatch._shim import sources

# One value for each of SNAPSHOT_STATISTICS, in its order.
Figures = tuple[int, ...]

# As a result type: the function returns null, or a message that is raised as a MemwatchError.
ERROR = object()


def bind(dll: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    """The function `memwatch_<name>`. None if it is for CUDA and this torch has none."""
    if "cuda" in name and not sources.torch_has_cuda():
        return None
    function = getattr(dll, f"memwatch_{name}")
    function.restype, function.argtypes = ctypes.c_char_p if result is ERROR else result, arguments
    if result is ERROR:
        function.errcheck = _raise_message
    return function


def _raise_message(message: bytes | None, *_: object) -> None:
    if message is not None:
        raise MemwatchError(message.decode(errors="replace"))


def read_rows(fill: Callable[[Any, int], int], width: int) -> Iterator[tuple[int, ...]]:
    """Rows of int64. `fill(buffer, capacity)` writes those that fit, and returns the full count."""
    capacity = 1024
    while (count := fill(buffer := (ctypes.c_int64 * (width * capacity))(), capacity)) > capacity:
        capacity = 2 * count
    return struct.iter_unpack(f"{width}q", bytes(buffer)[: 8 * width * count])
