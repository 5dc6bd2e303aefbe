"""Runs each `job` test in a process of its own, since an allocator cannot be taken out again.

There is one server for each set of variables. The server starts as a job would, memwatch included,
and forks for every test.
"""

import faulthandler
import gc
import importlib
import json
import os
import sys
from pathlib import Path

import pytest

from tests.forks import Fork

INSIDE = "INSIDE_A_TEST_JOB"
TIMEOUT_SECONDS = 240
# What each test's process would otherwise import for itself.
SHARED_MODULES = [
    "torch",
    "filelock",
    "hypothesis.stateful",
    "pdb",
    "prometheus_client.parser",
    "xml.etree.ElementTree",
]


class JobServer:
    def __init__(self, environment, folder, preload):
        self._log = folder / "output"
        variables = {**environment, INSIDE: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        self._process = Fork(["-m", __name__], variables, Path(__file__).parents[1], preload)

    def run(self, node_id):
        print(json.dumps([node_id, str(self._log)]), file=self._process.stdin, flush=True)
        status = self._process.stdout.readline()
        assert status, self._process.stderr.read()
        return int(status), self._log.read_text(errors="replace")

    def close(self):
        self._process.communicate()


def _run_test(node_id, log):
    with open(log, "w") as output, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    options = ["-q", "-s", "-m", "", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    sys.exit(pytest.main([node_id, *options, "--tb=short", f"--basetemp={log}.tmp"]))


if __name__ == "__main__":
    gc.disable()  # all that is imported stays
    for name in SHARED_MODULES:
        importlib.import_module(name)
    gc.freeze()  # or every test's process would walk all of these objects, several times
    gc.enable()
    for request in sys.stdin:
        if (pid := os.fork()) == 0:
            _run_test(*json.loads(request))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
