import re
import textwrap

import pytest

from tests import stand_in

PRELUDE = """
import unittest, pytest, torch
limit, no_leaks = pytest.mark.memwatch_limit, pytest.mark.memwatch_no_leaks
KEPT = []
def block(mib, device=DEVICE):
    return torch.empty(int(mib * 2**20), dtype=torch.uint8, device=device)
"""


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
        result = pytester.runpytest_subprocess("-rA", "--show-capture=no", *options, timeout=400)
        result.failed = set(re.findall(r"^(?:FAILED|ERROR) \S+?::(\S+)", result.stdout.str(), re.M))
        return result

    return run
