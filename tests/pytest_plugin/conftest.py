import os
import re
import textwrap

import pytest

from tests import stand_in
from tests.conftest import is_fresh, preloaded_modules
from tests.forks import Fork

PRELUDE = """
import unittest, pytest, torch
limit, no_leaks = pytest.mark.memwatch_limit, pytest.mark.memwatch_no_leaks
KEPT = []
def block(mib, device=DEVICE):
    return torch.empty(int(mib * 2**20), dtype=torch.uint8, device=device)
"""


def run_in_a_fork(pytester, options, preload):
    """As pytester.runpytest_subprocess() does in a new interpreter."""
    arguments = ["-m", "pytest", f"--basetemp={pytester.path / 'temporary'}", *map(str, options)]
    path = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    with Fork(arguments, {**os.environ, "PYTHONPATH": path}, os.getcwd(), preload) as process:
        try:
            stdout, stderr = process.communicate(timeout=400)
        finally:
            process.kill()
    print(stdout, stderr)
    return pytest.RunResult(process.returncode, stdout.splitlines(), stderr.splitlines(), 0)


@pytest.fixture
def run(pytester, monkeypatch, request, records):
    monkeypatch.setenv("MEMWATCH_DIR", str(records))
    monkeypatch.setenv("COLUMNS", "200")
    if request.node.get_closest_marker("stand_in"):
        for name, value in stand_in.environment().items():
            monkeypatch.setenv(name, value)
    elif not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(code, *options, device="cpu", prelude=PRELUDE):
        pytester.makepyfile(test_it=f"DEVICE = {device!r}{prelude}{textwrap.dedent(code)}")
        options = "-rA", "--show-capture=no", *options
        if is_fresh(request.node):
            result = pytester.runpytest_subprocess(*options, timeout=400)
        else:
            result = run_in_a_fork(pytester, options, preloaded_modules(request.node))
        result.failed = set(re.findall(r"^(?:FAILED|ERROR) \S+?::(\S+)", result.stdout.str(), re.M))
        return result

    return run
