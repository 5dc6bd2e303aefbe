"""However a test is called, it is measured or says that it was not."""

import json
from pathlib import Path

import pytest

from tests.support import MiB

MEASURED = """
    import asyncio

    @pytest.fixture
    def anyio_backend():
        return "asyncio"

    class TestAsync(unittest.IsolatedAsyncioTestCase):
        async def asyncSetUp(self):
            self.kept = block(8)

        @limit("1 MiB")
        async def test_bad_peak(self):
            await asyncio.sleep(0)
            block(2)

        @no_leaks
        async def test_bad_leak(self):
            KEPT.append(block(1))

        @no_leaks(warmup=1)
        async def test_warm(self, cache={}):
            cache.setdefault("once", block(1))

        @limit("1 MiB")
        def test_bad_plain(self):
            block(2)

        @limit("1 MiB")
        async def test_skips(self):
            self.skipTest("so")

        async def test_unmarked(self):
            block(3)

        @limit("1 MiB")
        async def test_bad_subtest(self):
            for mib in 2, 1:
                with self.subTest(mib=mib):
                    block(mib)

    @pytest.mark.anyio
    @limit("1 MiB")
    async def test_bad_anyio():
        await asyncio.sleep(0)
        block(2)

    @pytest.mark.anyio
    @no_leaks(warmup=1)
    async def test_warm_anyio(cache={}):
        cache.setdefault("once", block(1))

    def warm_doctest():
        '''
        >>> block(4)  # doctest: +ELLIPSIS
        tensor(...)
        '''

    def bad_doctest():
        '''
        >>> KEPT.append(block(1))
        '''
"""
MARKS_DOCTESTS = """
    import pytest

    def pytest_collection_modifyitems(items):
        for item in items:
            if isinstance(item, pytest.DoctestItem):
                item.add_marker(pytest.mark.memwatch_no_leaks(warmup=1))
"""


def test_async_tests_subtests_and_doctests_are_measured(run, pytester):
    pytester.makeconftest(MARKS_DOCTESTS)
    result = run(MEASURED, "--doctest-modules", "--memwatch-save=memory.json")
    assert result.failed == {
        *(f"TestAsync::test_bad_{name}" for name in ("peak", "leak", "plain", "subtest")),
        *("test_bad_anyio", "test_it.bad_doctest"),
    }
    assert "cannot measure" not in result.stdout.str()
    result.stdout.fnmatch_lines(["memwatch_no_leaks: the test left 1.00 MiB on cpu:"] * 2)
    saved = json.loads(Path("memory.json").read_text())["tests"]
    for name, mib in ("TestAsync::test_unmarked", 3), ("test_it.warm_doctest", 4):
        assert saved[f"test_it.py::{name}"]["cpu"]["peak_bytes"] // MiB == mib


REPLACES_THE_CALL = """
    import os, pytest

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(item):
        if item.name == "test_ahead":  # as pytest-asyncio-cooperative does
            item.obj()
            item.runtest = lambda: None
        elif item.name == "test_own_protocol":
            item.obj()
            for when in "setup", "call", "teardown":
                report = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, when)
                item.ihook.pytest_runtest_logreport(report=report)
            return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(pyfuncitem):
        if pyfuncitem.name == "test_in_a_child":
            if not (pid := os.fork()):
                pyfuncitem.obj()
                os._exit(0)
            return os.waitpid(pid, 0)
"""
UNMEASURED = """
    def test_measured(): block(1)
    def test_own_protocol(): block(2)
    def test_ahead(): block(2)
    def test_in_a_child(): block(2)

    class TestCase(unittest.TestCase):
        async def test_never_awaited(self): block(2)
        def test_generator(self): yield block(2)

    class TestOwnRun(unittest.TestCase):
        def run(self, result): result.addSuccess(self)
        def test_it(self): block(2)
"""


@pytest.mark.parametrize(
    ("is_marked", "options", "outcomes"),
    [
        (True, [], {"passed": 1, "failed": 6}),
        (True, ["-o", "memwatch_unmeasurable=skip"], {"passed": 1, "skipped": 6}),
        (False, ["--memwatch-save=memory.json", "-n1"], {"passed": 1, "failed": 6}),
        (False, ["--memwatch"], {"passed": 7}),
    ],
    ids=["marker", "skip", "baseline", "listing"],
)
def test_a_test_whose_code_ran_out_of_sight_says_so(run, pytester, is_marked, options, outcomes):
    pytester.makeconftest(REPLACES_THE_CALL)
    marker = "\n    pytestmark = limit('1 MiB')" if is_marked else ""
    result = run(marker + UNMEASURED, *options)
    result.assert_outcomes(**outcomes)
    result.stdout.fnmatch_lines(["*Its code did not run within pytest's call*"])
    assert "Nothing was measured" not in result.stdout.str()
