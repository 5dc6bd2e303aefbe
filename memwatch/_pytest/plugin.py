"""pytest's hooks. They do nothing for a test that has no marker, unless --memwatch is given.

Every run of pytest in the environment loads this file, so it must load under any version.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pytest

from memwatch._errors import MemwatchError
from memwatch._pytest.markers import MARKERS, is_marked, rules_of, usage
from memwatch._sizes import format_size

if TYPE_CHECKING:
    from memwatch._pytest.measuring import Measurement

_IS_NEW_ENOUGH = "wrapper" in inspect.signature(pytest.hookimpl).parameters
_MEASUREMENT = "_memwatch_measurement"
_UNMEASURABLE = "memwatch_unmeasurable"
_PEAK = "memwatch_peak_increase_bytes"
_LEAKED = "memwatch_leaked_bytes"
_SHOWN = 10


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("memwatch").addoption(
        "--memwatch",
        action="store_true",
        help="measure every test, list the highest peaks, and put the figures in the JUnit report",
    )
    parser.addini(
        _UNMEASURABLE, "error or skip a marked test that cannot be measured", default="error"
    )


def pytest_configure(config: pytest.Config) -> None:
    for name, marker in MARKERS.items():
        config.addinivalue_line("markers", f"{usage(name)}: {marker.__doc__}")
    if (choice := config.getini(_UNMEASURABLE)).strip().lower() not in ("error", "skip"):
        raise pytest.UsageError(f"{_UNMEASURABLE} must be error or skip, not {choice!r}.")


def pytest_collection_finish(session: pytest.Session) -> None:
    """Counting starts before any fixture, so that no figure depends on the order of the tests."""
    if session.config.option.collectonly:
        return
    if session.config.option.memwatch or any(map(is_marked, session.items)):
        with suppress(MemwatchError, ImportError):  # each test will say so
            from memwatch._pytest.measuring import device_numbers

            device_numbers(None)


def pytest_runtest_setup(item: pytest.Item) -> None:
    vars(item).pop(_MEASUREMENT, None)
    _prepare(item)


def _prepare(item: pytest.Item) -> None:
    """Runs at setup, and again at the call, since a fixture may have added a marker."""
    if not (is_marked(item) or item.config.option.memwatch):
        return
    try:
        rules = rules_of(item)
    except ValueError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    if _MEASUREMENT in vars(item) and vars(item)[_MEASUREMENT].rules == rules:
        return
    try:
        if not _IS_NEW_ENOUGH:
            raise MemwatchError("It needs pluggy 1.2 or newer. Upgrade pytest.")
        from memwatch._pytest.measuring import Measurement

        vars(item)[_MEASUREMENT] = Measurement(rules)
    except (MemwatchError, ImportError) as error:
        cause = f"memwatch cannot measure this test. {error}"
        if rules and item.config.getini(_UNMEASURABLE).strip().lower() == "skip":
            pytest.skip(cause)
        if rules:
            raise pytest.fail.Exception(
                f"{cause} {_UNMEASURABLE} = skip skips it.", False
            ) from None
        item.user_properties.append(("memwatch_error", str(error)))


def _measure_call(item: pytest.Item) -> Generator[None, None, None]:
    if is_marked(item):
        _prepare(item)
    if (measurement := vars(item).pop(_MEASUREMENT, None)) is None:
        return (yield)
    try:
        if _is_unittest_case(item):
            _measure_method(item, measurement)
            return (yield)
        with measurement.measuring(warm_up=item.runtest):
            return (yield)
    finally:
        if item.config.option.memwatch:
            for name, by_device in ((_PEAK, measurement.peaks), (_LEAKED, measurement.leaks)):
                item.user_properties += [(f"{name}[{d}]", size) for d, size in by_device.items()]


if _IS_NEW_ENOUGH:
    pytest_runtest_call = pytest.hookimpl(wrapper=True, trylast=True)(_measure_call)


def _is_unittest_case(item: pytest.Item) -> bool:
    return (
        hasattr(getattr(item, "cls", None), "setUp") and type(item).__name__ == "TestCaseFunction"
    )


def _measure_method(item: Any, measurement: Measurement) -> None:
    """A TestCase's setUp and tearDown are its fixtures, but pytest runs them within the call."""
    method = item.obj

    def measured() -> None:
        with measurement.measuring(warm_up=method):
            method()

    async def measured_coroutine() -> None:
        with measurement.watching():
            for _ in range(measurement.warmup):
                await method()
            with measurement.measuring_last_call():
                await method()

    is_async = inspect.iscoroutinefunction(method)
    item.obj = functools.wraps(method)(measured_coroutine if is_async else measured)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """From the reports, which is all that reaches xdist's first process."""
    if not config.option.memwatch:
        return
    peaks, errors = [], set()
    for reports in terminalreporter.stats.values():
        for report in (each for each in reports if getattr(each, "when", None) == "call"):
            for name, value in report.user_properties:
                if name.startswith(_PEAK) and value > 0:
                    peaks.append((value, name.removeprefix(_PEAK).strip("[]"), report.nodeid))
                elif name == "memwatch_error":
                    errors.add(value)
    terminalreporter.section("memwatch: highest peaks above the starting level")
    for size_bytes, device, test in sorted(peaks, key=lambda peak: -peak[0])[:_SHOWN]:
        terminalreporter.line(f"{format_size(size_bytes):>11}  {device:<6}  {test}")
    for line in errors or ([] if peaks else ["No test allocated a tensor."]):
        terminalreporter.line(f"Nothing was measured. {line}" if errors else line)
