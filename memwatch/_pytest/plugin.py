"""pytest's hooks. They do nothing for a test that has no marker, unless an option is given.

Every run of pytest in the environment loads this file, so it must load under any version.
"""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from typing import Any, Literal

import pytest

from memwatch._errors import MemwatchError
from memwatch._pytest.markers import MARKERS, is_marked, rules_of, usage
from memwatch._sizes import format_size
from memwatch._table import SIZE, Column, Table
from memwatch._text import plural

_IS_NEW_ENOUGH = "wrapper" in inspect.signature(pytest.hookimpl).parameters
_MEASUREMENT = "_memwatch_measurement"
_IS_COVERED = "_memwatch_is_covered"  # of an item: it is being measured, or has been
_WAS_MEASURED = "memwatch_was_measured"  # of a call's report, once that has been checked
_UNMEASURABLE = "memwatch_unmeasurable"
_ERROR = "memwatch_error"
_PEAK = "memwatch_peak_increase_bytes"
_LEAKED = "memwatch_leaked_bytes"
_MAPPED = "memwatch_uncounted_mapped_bytes"
_REGRESSIONS = "memwatch-regressions"
_SHOWN = 10
_OUT_OF_SIGHT = (
    "Its code did not run within pytest's call of it. A plugin or its TestCase ran the code at "
    "another time, in another process, or never."
)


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
        session.config.pluginmanager.register(_ForeignReports(session.items))
        with suppress(MemwatchError, ImportError):  # each test will say so
            from memwatch._pytest.measuring import counted_spaces

            counted_spaces(None)


def pytest_runtest_setup(item: pytest.Item) -> None:
    vars(item).pop(_MEASUREMENT, None)
    vars(item).pop(_IS_COVERED, None)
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
        outcome, message = _outcome_of_unmeasured(item, str(error))
        if outcome == "skipped":
            pytest.skip(message)
        if outcome == "failed":
            raise pytest.fail.Exception(message, pytrace=False) from None
        item.user_properties.append((_ERROR, message))


def _outcome_of_unmeasured(
    item: pytest.Item, cause: str
) -> tuple[Literal["passed", "failed", "skipped"], str]:
    """With its message. A test that still passes is listed at the end of the run."""
    message = f"memwatch cannot measure this test. {cause}"
    may_skip = item.config.getini(_UNMEASURABLE).strip().lower() == "skip"
    if is_marked(item):
        if may_skip:
            return "skipped", message
        return "failed", f"{message} {_UNMEASURABLE} = skip skips it."
    if item.config.pluginmanager.has_plugin(_REGRESSIONS) and not may_skip:
        return "failed", f"{message} {_UNMEASURABLE} = skip runs it unmeasured."
    return "passed", cause


def _measure_call(item: pytest.Item) -> Generator[None, None, None]:
    if is_marked(item):
        _prepare(item)
    if (measurement := vars(item).pop(_MEASUREMENT, None)) is None:
        return (yield)
    from memwatch._pytest.calling import measuring

    vars(item)[_IS_COVERED] = True  # for subtests, which are reported during the call
    try:
        with measuring(item, measurement):
            return (yield)
    finally:
        vars(item)[_IS_COVERED] = measurement.has_run
        if mapped_bytes := sum(measurement.mapped_files.values()):
            item.user_properties.append((_MAPPED, mapped_bytes))
        if item.config.option.memwatch:
            for name, by_device in ((_PEAK, measurement.peaks), (_LEAKED, measurement.leaks)):
                item.user_properties += [(f"{name}[{d}]", size) for d, size in by_device.items()]


def _make_report(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    _check_was_measured(item, report)
    return report


if _IS_NEW_ENOUGH:
    pytest_runtest_call = pytest.hookimpl(wrapper=True, trylast=True)(_measure_call)
    pytest_runtest_makereport = pytest.hookimpl(wrapper=True, tryfirst=True)(_make_report)


class _ForeignReports:
    """Checks the reports that a plugin has made without pytest's hook for making them."""

    def __init__(self, items: list[pytest.Item]) -> None:
        self._items = {item.nodeid: item for item in items}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if _WAS_MEASURED not in vars(report) and report.nodeid in self._items:
            _check_was_measured(self._items[report.nodeid], report)


def _check_was_measured(item: pytest.Item, report: pytest.TestReport) -> None:
    """Whatever has called the test, it does not pass in silence unless it was measured."""
    if report.when != "call" or not (is_marked(item) or _measures_all(item.config)):
        return
    vars(report)[_WAS_MEASURED] = was_measured = vars(item).get(_IS_COVERED, False)
    if was_measured or not report.passed or _ERROR in dict(item.user_properties):
        return
    report.outcome, message = _outcome_of_unmeasured(item, _OUT_OF_SIGHT)
    if report.passed:
        report.user_properties.append((_ERROR, message))
        item.user_properties.append((_ERROR, message))  # JUnit reads the teardown's report
    else:
        vars(report).pop("wasxfail", None)
        path, line, _ = item.location
        report.longrepr = (path, (line or 0) + 1, message) if report.skipped else message


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """From the reports, which is all that reaches xdist's first process."""
    peaks, mapped, errors, was_any_measured = [], {}, {}, False
    for reports in terminalreporter.stats.values():
        for report in (each for each in reports if getattr(each, "when", None) == "call"):
            was_any_measured |= getattr(report, _WAS_MEASURED, False)
            for name, value in getattr(report, "user_properties", ()):
                if str(name).startswith(_PEAK) and value > 0:
                    peaks.append((value, name.removeprefix(_PEAK).strip("[]"), report.nodeid))
                elif name == _MAPPED:
                    mapped[report.nodeid] = value, "cpu", report.nodeid
                elif name == _ERROR:
                    errors[report.nodeid] = value
    if config.option.memwatch or errors:
        _list_largest(terminalreporter, "highest peaks above the starting level", peaks)
        if not (peaks or errors):
            terminalreporter.line("No test allocated a tensor.")
        for cause, count in Counter(errors.values()).items():
            title = f"Did not measure {plural(count, 'test')}."
            terminalreporter.line(
                f"{title if was_any_measured else 'Nothing was measured.'} {cause}"
            )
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
    for line in Table([SIZE, Column(min_width=6), Column()], cells).lines():
        terminalreporter.line(line)
