"""Runs Go's own pprof."""

import os
import subprocess
import tempfile


def pprof(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "PPROF_TMPDIR": folder, "NO_PROXY": "*"}
        command = ["go", "tool", "pprof", *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
