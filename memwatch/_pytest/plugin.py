"""pytest's hooks. They do nothing for a test that has no marker, unless an option is given.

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
from memwatch._table import SIZE, Column, Table
from memwatch._text import plural

if TYPE_CHECKING:
    from memwatch._pytest.measuring import Measurement

_IS_NEW_ENOUGH = "wrapper" in inspect.signature(pytest.hookimpl).parameters
_MEASUREMENT = "_memwatch_measurement"
_UNMEASURABLE = "memwatch_unmeasurable"
_PEAK = "memwatch_peak_increase_bytes"
_LEAKED = "memwatch_leaked_bytes"
_MAPPED = "memwatch_uncounted_mapped_bytes"
_REGRESSIONS = "memwatch-regressions"
_SHOWN = 10


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("memwatch")
    group.addoption(
        "--memwatch",
        action="store_true",
        help="measure every test, list the highest peaks, and put the figures in the JUnit report",
    )
    group.addoption(
        "--memwatch-save",
        metavar="FILE",
        help="write each test's peak to this baseline, and keep those of tests that do not run",
    )
    group.addoption(
        "--memwatch-compare",
        metavar="FILE",
        help="fail a test whose peak has grown past the tolerance since this baseline",
    )
    group.addoption(
        "--memwatch-tolerance",
        metavar="PERCENT|SIZE",
        default="5%",
        help="how much a peak may grow, such as 10%% or 2MiB (default: 5%%)",
    )
    parser.addini(
        _UNMEASURABLE, "error or skip a marked test that cannot be measured", default="error"
    )


def pytest_configure(config: pytest.Config) -> None:
    for name, marker in MARKERS.items():
        config.addinivalue_line("markers", f"{usage(name)}: {marker.__doc__}")
    if (choice := config.getini(_UNMEASURABLE)).strip().lower() not in ("error", "skip"):
        raise pytest.UsageError(f"{_UNMEASURABLE} must be error or skip, not {choice!r}.")
    if (config.option.memwatch_save, config.option.memwatch_compare) != (None, None):
        try:
            _check_pluggy()
            from memwatch._pytest.regressions import Regressions

            config.pluginmanager.register(Regressions(config), _REGRESSIONS)
        except MemwatchError as error:
            raise pytest.UsageError(f"memwatch: {error}") from None


def _check_pluggy() -> None:
    if not _IS_NEW_ENOUGH:
        raise MemwatchError("It needs pluggy 1.2 or newer. Upgrade pytest.")


def _measures_all(config: pytest.Config) -> bool:
    return bool(config.option.memwatch) or config.pluginmanager.has_plugin(_REGRESSIONS)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Counting starts before any fixture, so that no figure depends on the order of the tests."""
    if session.config.option.collectonly:
        return
    if _measures_all(session.config) or any(map(is_marked, session.items)):
        with suppress(MemwatchError, ImportError):  # each test will say so
            from memwatch._pytest.measuring import device_numbers

            device_numbers(None)


def pytest_runtest_setup(item: pytest.Item) -> None:
    vars(item).pop(_MEASUREMENT, None)
    _prepare(item)


def _prepare(item: pytest.Item) -> None:
    """Runs at setup, and again at the call, since a fixture may have added a marker."""
    if not (is_marked(item) or _measures_all(item.config)):
        return
    try:
        rules = rules_of(item)
    except ValueError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    if _MEASUREMENT in vars(item) and vars(item)[_MEASUREMENT].rules == rules:
        return
    regressions = item.config.pluginmanager.get_plugin(_REGRESSIONS)
    judge = functools.partial(regressions.judge, item) if regressions else None
    try:
        _check_pluggy()
        from memwatch._pytest.measuring import Measurement

        vars(item)[_MEASUREMENT] = Measurement(rules, judge)
    except (MemwatchError, ImportError) as error:
        cause = f"memwatch cannot measure this test. {error}"
        may_skip = item.config.getini(_UNMEASURABLE).strip().lower() == "skip"
        if rules and may_skip:
            pytest.skip(cause)
        if rules or (judge and not may_skip):
            cure = f"{_UNMEASURABLE} = skip {'skips it' if rules else 'runs it unmeasured'}."
            raise pytest.fail.Exception(f"{cause} {cure}", False) from None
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
        if mapped_bytes := sum(measurement.mapped_files.values()):
            item.user_properties.append((_MAPPED, mapped_bytes))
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
    peaks, mapped, errors = [], {}, set()
    for reports in terminalreporter.stats.values():
        for report in (each for each in reports if getattr(each, "when", None) == "call"):
            for name, value in getattr(report, "user_properties", ()):
                if str(name).startswith(_PEAK) and value > 0:
                    peaks.append((value, name.removeprefix(_PEAK).strip("[]"), report.nodeid))
                elif name == _MAPPED:
                    mapped[report.nodeid] = value, "cpu", report.nodeid
                elif name == "memwatch_error":
                    errors.add(value)
    if config.option.memwatch or errors:
        _list_largest(terminalreporter, "highest peaks above the starting level", peaks)
        for line in errors or ([] if peaks else ["No test allocated a tensor."]):
            terminalreporter.line(f"Nothing was measured. {line}" if errors else line)
    if mapped:
        _list_largest(terminalreporter, "mapped files, which are not counted", [*mapped.values()])
        terminalreporter.line(
            f"No limit or baseline covers what {plural(len(mapped), 'test')} mapped. To count "
            "such weights, clone() them or load them without mmap."
        )


def _list_largest(terminalreporter: Any, title: str, rows: list[tuple[int, str, str]]) -> None:
    terminalreporter.section(f"memwatch: {title}")
    largest = sorted(rows, key=lambda row: -row[0])[:_SHOWN]
    cells = ((format_size(size_bytes), device, test) for size_bytes, device, test in largest)
    for line in Table([SIZE, Column(min_width=len("cuda:0")), Column()], cells).lines():
        terminalreporter.line(line)
