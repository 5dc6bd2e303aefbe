"""deploy/slurm/train.sbatch, with stand-ins for Slurm's commands."""

import json
import os
import signal
import sys
import time

import pytest

from tests.deploy.dashboard import ROOT
from tests.support import GPU0, eventually, scrape, values_of, write_ended

JOB_ID = 70000 + os.getpid() % 10000
# The task is the process that srun starts. Like Slurm's, this scancel signals only that process.
COMMANDS = {
    "scontrol": "echo 127.0.0.1; echo node2",
    "srun": 'echo $$ > task; while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "scancel": 'kill -s "${1#--signal=}" "$(cat task)"',
}
CHECKPOINT = """
import signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print()
while not seen:
    time.sleep(0.01)
time.sleep(0.3)
print("saved after", len(seen))
sys.exit(7)
"""


@pytest.fixture
def sbatch(python, tmp_path):
    (tmp_path / "bin").mkdir()
    for name, body in COMMANDS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    script = (ROOT / "deploy/slurm/train.sbatch").read_text()
    script = script.replace("/dev/shm", f"{tmp_path}/shm").replace("0.0.0.0", "127.0.0.1")
    (tmp_path / "train.sbatch").write_text(script)

    def start(code, *arguments, **variables):
        job = python.start(
            *("--default-signal", "bash", "train.sbatch", sys.executable, "-c", code, *arguments),
            executable="env",
            PATH=f"{tmp_path}/bin:{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            PROMETHEUS_TARGETS=tmp_path / "targets",
            SLURM_JOB_ID=JOB_ID,
            SLURM_JOB_NODELIST="n",
            SLURM_JOB_NUM_NODES=2,
            **{"FAILURE_WAIT_SECONDS": 0, **variables},
        )
        assert job.stdout.readline(), job.stderr.read()
        return job

    return start


def test_it_publishes_its_targets_and_clears_up(python, sbatch, tmp_path):
    job = sbatch("import torch; kept = torch.empty(9); print(); input(); exit(3)")
    (group,) = json.loads((tmp_path / f"targets/{JOB_ID}.json").read_text())
    first, second = group["targets"]
    assert second == first.replace("127.0.0.1", "node2")
    assert 60999 < int(first.partition(":")[2]) < 65536  # clear of recipes for MASTER_PORT
    eventually(lambda: values_of(scrape(f"http://{first}/metrics"), job_id=JOB_ID))
    job.stdin.write("\n")
    python.finish(job, status=3)
    assert [*tmp_path.glob("targets/*"), *tmp_path.glob("shm/*")] == []


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
@pytest.mark.parametrize("receiver", ["task", "batch script"])
def test_a_preempted_job_gets_the_signal_once_and_saves(python, sbatch, tmp_path, number, receiver):
    job = sbatch(CHECKPOINT, int(number))
    os.kill(int((tmp_path / "task").read_text()) if receiver == "task" else job.pid, number)
    assert job.wait(20) == 7
    assert python.finish(job, status=7).stdout == "saved after 1\n"
    assert [*tmp_path.glob("targets/*")] == []


@pytest.mark.stand_in
@pytest.mark.parametrize("report_dir", [None, "/dev/null/reports"], ids=["default", "unwritable"])
def test_the_folder_that_an_oom_report_names_is_kept(python, sbatch, report_dir):
    code = "import torch; print(); torch.empty(1 << 48, device='cuda')"
    stderr = python.finish(sbatch(code, MEMWATCH_REPORT_DIR=report_dir), status=1).stderr
    command = stderr.partition("More: ")[2].splitlines()[0].split()
    assert "Verdict: too large" in python.run("-m", *command).stdout


def test_an_oom_is_still_served_after_the_tasks_have_ended(sbatch, tmp_path):
    folder = tmp_path / f"shm/memwatch-{JOB_ID}"
    write_ended(folder, {GPU0: {"ooms": 1}}, updated_seconds=time.time())
    (folder / "a.oom").touch()
    job = sbatch("print(); exit(1)", FAILURE_WAIT_SECONDS=60)
    (group,) = json.loads((tmp_path / f"targets/{JOB_ID}.json").read_text())
    assert group["targets"][0] in job.stdout.readline()
    assert values_of(scrape(f"http://{group['targets'][0]}/metrics"))["ooms_total"] == 1
