"""scope(): the peak and the retained memory of a stretch of code."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from memwatch._backends.backend import displaced_error
from memwatch._backends.spaces import DeviceLike, find_space
from memwatch._errors import MemwatchError
from memwatch._record.statistics import SNAPSHOT_NAMES, UNKNOWN
from memwatch._runtime import counting, profiling
from memwatch._runtime.dynamo import (
    assume_constant_result,
    breaks_the_graph,
    never_compiled,
    skip_frame,
)
from memwatch._shim.library import Figures
from memwatch._sizes import format_size

_ALLOCATED = SNAPSHOT_NAMES.index("allocated_bytes")
_PEAK = SNAPSHOT_NAMES.index("peak_allocated_bytes")

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Run:
    """One run of a scope, from its entry on."""

    @never_compiled
    def __init__(self, name: str, device: DeviceLike) -> None:
        self._number, _, backend = find_space(device)
        self._backend_name = backend.name  # plain values only, since a scope can be pickled
        shim = backend.start()
        self._window, figures = shim.open_window(self._number)
        self._entry_bytes: int = figures[_ALLOCATED]
        self.final: Figures | None = None
        self._span = shim.open_scope(name) if counting.tracing or profiling.shows_modules else 0
        if shim.read_window(self._number, self._window)[_ALLOCATED] == UNKNOWN:
            self.end()
            raise displaced_error(self._backend_name)

    @never_compiled
    def end(self) -> None:
        if self._span:
            counting.library().close_scope(self._span)
        self.final = counting.library().close_window(self._number, self._window)

    def figure(self, statistic: int, *, above_entry: bool) -> int:
        figures = self.final or counting.library().read_window(self._number, self._window)
        if figures[statistic] == UNKNOWN and self.final:  # it ended as another thread was reading
            figures = self.final
        if figures[statistic] == UNKNOWN:
            raise displaced_error(self._backend_name)
        return figures[statistic] - self._entry_bytes * above_entry


_Pass = _Run  # the name in pickles of release 0.1.0


class scope:
    """Measures one device's allocated bytes over a `with` block, or over each call of a function.

    Scopes nest and overlap freely, and see the allocations of every thread. The figures are live
    inside the block, and fixed after it. A decorator's are those of the call that ended last.
    `device` is by default the one that is current at entry.

    In compiled code the figures are None, since Inductor moves work across a scope's edges. A scope
    around the compiled call is exact.

    Raises MemwatchError if the shim cannot be built, since nothing else gives an exact peak.
    """

    __module__ = "memwatch"

    @never_compiled
    def __init__(self, name: str = "scope", *, device: DeviceLike = None) -> None:
        if not isinstance(name, str):
            raise TypeError(
                f"A scope's name must be a string, not {type(name).__name__}. "
                'As a decorator, write @memwatch.scope("name").'
            )
        if not is_dynamo_compiling():
            counting.library()
        self.name = name
        self._device = device
        self._latest: _Run | None = None
        self._open: _Run | None = None
        self._is_compiled = False

    @property
    @never_compiled
    def peak_increase_bytes(self) -> int | None:
        """The highest allocated bytes inside, less those at entry."""
        return None if self._is_compiled else self._figure(_PEAK, above_entry=True)

    @property
    @never_compiled
    def peak_allocated_bytes(self) -> int | None:
        """The highest allocated bytes inside, with those that were there at entry."""
        return None if self._is_compiled else self._figure(_PEAK, above_entry=False)

    @property
    @never_compiled
    def retained_bytes(self) -> int | None:
        """Allocated bytes at exit, less those at entry. Negative if the block freed memory."""
        return None if self._is_compiled else self._figure(_ALLOCATED, above_entry=True)

    @breaks_the_graph
    def _figure(self, statistic: int, *, above_entry: bool) -> int:
        if self._latest is None:
            raise MemwatchError(f"Scope {self.name!r} has measured nothing: it has not run yet.")
        return self._latest.figure(statistic, above_entry=above_entry)

    @never_compiled
    def __enter__(self) -> "scope":
        if is_dynamo_compiling():
            self._is_compiled = True
            return self
        if self._open is not None:
            raise MemwatchError(f"Scope {self.name!r} is open already. Make a new one to nest it.")
        self._latest = self._open = _Run(self.name, self._device)
        self._is_compiled = False
        return self

    @never_compiled
    def __exit__(self, *exception: object) -> None:
        if not is_dynamo_compiling() and self._open is not None:
            self._open.end()
            self._open = None

    @never_compiled
    def _end_call(self, current: _Run) -> None:
        current.end()
        self._latest = current

    def __call__(self, function: _Function) -> _Function:
        # Noted once and for good, because compiled code may not change an outer object from within
        # activation checkpointing and the like.
        @assume_constant_result
        def note_compiled() -> None:
            self._is_compiled = True

        # Calling a generator or coroutine function runs none of its body, so each kind needs a
        # wrapper of its own kind.
        @skip_frame
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                note_compiled()
                return function(*args, **kwargs)
            current = _Run(self.name, self._device)
            try:
                return function(*args, **kwargs)
            finally:
                self._end_call(current)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            if is_dynamo_compiling():
                note_compiled()
                return (yield from function(*args, **kwargs))
            current = _Run(self.name, self._device)
            try:
                return (yield from function(*args, **kwargs))
            finally:
                self._end_call(current)

        async def wait(*args: Any, **kwargs: Any) -> Any:
            current = _Run(self.name, self._device)
            try:
                return await function(*args, **kwargs)
            finally:
                self._end_call(current)

        if inspect.isasyncgenfunction(function):
            raise TypeError(
                "A scope cannot decorate an async generator. Use `with memwatch.scope(...)` in it."
            )
        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait
        return cast(_Function, functools.wraps(function)(wrapper))

    def __getstate__(self) -> dict[str, object]:
        """A model that holds a scope can be copied or pickled. A copy is never open."""
        has_ended = self._latest is not None and self._latest.final is not None
        return {**vars(self), "_open": None, "_latest": self._latest if has_ended else None}

    def __repr__(self) -> str:
        try:
            peak, retained = self.peak_increase_bytes, self.retained_bytes
        except MemwatchError:
            return f"<scope {self.name!r}: nothing measured>"
        return (
            f"<scope {self.name!r}: peak {format_size(peak, signed=True)}, "
            f"retained {format_size(retained, signed=True)}>"
        )
