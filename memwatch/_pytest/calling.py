"""Puts a measurement around a test's own code, for each kind of test."""

import builtins
import functools
import inspect
import unittest
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pytest

from memwatch._pytest.measuring import Measurement


def measuring(item: pytest.Item, measurement: Measurement) -> AbstractContextManager[None]:
    """Goes around pytest's call. Afterwards, `has_run` says if the measurement saw the code."""
    if isinstance(item, pytest.DoctestItem):
        return _measuring_doctest(item, measurement)
    if not isinstance(item, pytest.Function):
        measurement.has_run = True  # its runtest() is all that is known of its code
        return measurement.measuring(warm_up=item.runtest)
    if isinstance(item.instance, unittest.TestCase):
        return _measuring_method(item, measurement)
    return _measuring_function(item, measurement)


@contextmanager
def _measuring_function(item: pytest.Function, measurement: Measurement) -> Iterator[None]:
    """The whole call is measured, since a plugin may run the function in a loop or in threads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(item, "obj", _noting_its_run(item.obj, measurement))
        with measurement.measuring(warm_up=item.runtest):
            yield


def _noting_its_run(function: Callable[..., Any], measurement: Measurement) -> Callable[..., Any]:
    """Plugins choose how to call a test by its kind of function, so the wrapper is of that kind."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        measurement.has_run = True
        return function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return (yield from plain(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return await plain(*args, **kwargs)

    if inspect.iscoroutinefunction(function):
        return functools.wraps(function)(coroutine)
    if inspect.isgeneratorfunction(function):
        return functools.wraps(function)(generator)
    return functools.wraps(function)(plain)


@contextmanager
def _measuring_method(item: pytest.Function, measurement: Measurement) -> Iterator[None]:
    """A TestCase's setUp and tearDown are its fixtures, but pytest runs them within the call."""
    case, method = item.instance, item.obj

    def measured() -> Any:
        __tracebackhide__ = True
        with measurement.measuring(warm_up=method):
            result = method()
            is_unfinished = inspect.isawaitable(result) or inspect.isgenerator(result)
            measurement.has_run = not (is_unfinished or inspect.isasyncgen(result))
        return result

    async def measured_coroutine() -> Any:
        __tracebackhide__ = True
        measurement.has_run = True
        with measurement.watching():
            for _ in range(measurement.warmup):
                await method()
            with measurement.measuring_last_call():
                return await method()

    with pytest.MonkeyPatch.context() as patch:
        if inspect.iscoroutinefunction(method):
            # pytest hands item.obj to the TestCase only if the method is not async.
            patch.setitem(vars(case), item.name, functools.wraps(method)(measured_coroutine))
        else:
            patch.setattr(item, "obj", functools.wraps(method)(measured))
        yield


@contextmanager
def _measuring_doctest(item: pytest.DoctestItem, measurement: Measurement) -> Iterator[None]:
    """A doctest clears its globals as it ends, and leaves its last value in `builtins._`."""
    given = dict(item.dtest.globs)

    def warm_up() -> None:
        with _restoring_last_value():
            item.runtest()
        item.dtest.globs.update(given)

    measurement.has_run = True
    with measurement.measuring(warm_up), _restoring_last_value():
        yield


@contextmanager
def _restoring_last_value() -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtins, "_", getattr(builtins, "_", None), raising=False)
        yield
