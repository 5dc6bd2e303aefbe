"""`memwatch run`."""

import os
import signal
import sys
import time

import pytest

from tests.support import warnings_in

RUN = "-m", "memwatch", "run"
RANKS = """
import os, torch
rank = int(os.environ["RANK"])
weights = torch.nn.Linear(1024, 1024, bias=False, device="cuda")
if rank == 1:
    extra = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
    try:
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        pass
"""
COUNT_SIGNALS = """
import signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print()
while not seen:
    time.sleep(0.01)
time.sleep(1)
sys.exit(40 + len(seen))
"""


@pytest.mark.stand_in
def test_torchrun_ends_with_its_own_peak_imbalance_and_verdict(python, tmp_path):
    python.run_code("import torch; torch.empty(1 << 28, device='cuda')", MEMWATCH=1)
    (tmp_path / "train.py").write_text(RANKS)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    options = "--timeline", "traces", "--html", "run.html"
    done = python.run(*RUN, *options, "--", *torchrun, "train.py", MEMWATCH=0)
    summary = done.stderr[done.stderr.index("[memwatch] Job train.py") :]
    for text in (
        "2 ranks on",
        "Imbalance: rank 1 peaks at 104.00 MiB",
        "the highest of 2 processes",
        "cuda:0: a peak of 104.00 MiB",
        "parameters 4.00 MiB",
        "100.00 MiB  96%  train.py:6",
        "1 OOM in 1 process.",
        "Verdict: too large.",
    ):
        assert text in summary
    assert done.stdout == ""
    assert len(os.listdir(tmp_path / "traces")) == 2
    assert (tmp_path / "run.html").read_text().count('<article class="process">') == 2


def test_the_command_keeps_its_options_streams_path_and_status(python):
    code = "import sys; print(input(), sys.argv[1:], '/own' in sys.path); sys.exit(3)"
    job = python.start(*RUN, sys.executable, "-c", code, "--html", "--", "a b", PYTHONPATH="/own")
    job.stdin.write("in\n")
    done = python.finish(job, status=3)
    assert done.stdout == "in ['--html', '--', 'a b'] True\n"
    assert done.stderr.startswith("[memwatch] No process of this command")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_once(python, send, number):
    command = sys.executable, *RUN, sys.executable, "-c", COUNT_SIGNALS, int(number)
    job = python.start("--default-signal", "setsid", *command, executable="env")
    job.stdout.readline()
    time.sleep(0.1)
    send(job.pid, number)
    python.finish(job, status=41)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_it_dies_of_the_commands_signal_after_the_summary(python, number):
    code = "import os, time, torch; kept = torch.empty(9); time.sleep(2)\n"
    code += f"os.kill(os.getpid(), {number:d})"
    done = python.run(*RUN, sys.executable, "-c", code, status=-number)
    assert "cpu: a peak of 36 B" in done.stderr
    assert f"Ended by {number.name}" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["no-such-command"], 127, "Cannot run no-such-command: No such file"),
        (["/dev/null"], 126, "Permission denied"),
        ([], 2, "Missing argument"),
        (["--html", "/dev/null/a.html", "true"], 2, "is not a writable folder"),
    ],
)
def test_a_bad_command_line_is_refused_as_a_shell_would(python, arguments, status, message):
    assert message in python.run(*RUN, *arguments, status=status).stderr


def test_a_summary_that_fails_leaves_the_status_alone(python):
    done = python.run(*RUN, "sh", "-c", "touch records; exit 5", status=5)
    assert len(warnings_in(done.stderr)) == 1
