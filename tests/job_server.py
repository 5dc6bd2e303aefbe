"""Runs each `job` test in a process of its own, since an allocator cannot be taken out again.

Importing torch takes seconds, so there is one server for each set of variables. It imports torch
as a job would, and forks for every test.
"""

import ctypes
import faulthandler
import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

INSIDE = "INSIDE_A_TEST_JOB"
TIMEOUT_SECONDS = 240


class JobServer:
    def __init__(self, environment, folder):
        self._log = folder / "output"
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env={**environment, INSIDE: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, node_id):
        print(json.dumps([node_id, str(self._log)]), file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline()), self._log.read_text(errors="replace")

    def close(self):
        self._process.communicate()


def _skip_torchs_teardown():
    """Unregistering torch's operators at exit takes twice as long as a typical test.

    Python still shuts down, and the C++ objects that the test made are still destroyed, since exit
    handlers run newest first. Tests that start an interpreter go through the whole of an exit.
    """
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


def _run_test(node_id, log):
    _skip_torchs_teardown()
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
    import hypothesis.stateful  # noqa: F401
    import torch  # noqa: F401

    gc.freeze()  # or every test's process would walk all of torch's objects, several times
    gc.enable()
    for request in sys.stdin:
        if (pid := os.fork()) == 0:
            _run_test(*json.loads(request))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
