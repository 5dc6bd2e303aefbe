"""A disk that stops answering, as a network's can. A job that waits for it is ended by an alarm."""

import os
import subprocess
from pathlib import Path

import pytest

from memwatch._record.reader import read_folder
from memwatch._shim.toolchain import find_compiler
from tests import stand_in
from tests.support import eventually, warnings_in

pytestmark = pytest.mark.fresh

OPENING = """
import gc, os, pathlib, signal, time, weakref
signal.alarm(90)
import torch, memwatch
hang = pathlib.Path("disk.hangs").touch
"""
FOLDERS = ["MEMWATCH_DIR", "MEMWATCH_TIMELINE", "MEMWATCH_REPORT_DIR"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("hung_disk") / "hung_disk.so"
    source = Path(__file__).with_name("hung_disk.cpp")
    subprocess.run([*find_compiler(), "-shared", "-fPIC", source, "-ldl", "-o", path], check=True)
    return path


@pytest.fixture
def start(python, request, library, tmp_path):
    """Starts a job with the named folders on the disk."""
    on_the_stand_in = request.node.get_closest_marker("stand_in")
    others = (stand_in.environment() if on_the_stand_in else os.environ).get("LD_PRELOAD", "")
    variables = {"HUNG_DISK": tmp_path / "disk", "LD_PRELOAD": f"{library} {others}"}
    return lambda code, *folders: python.start_code(
        OPENING + code, **variables, **{name: f"disk/{name}" for name in folders}
    )


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_disk_that_hangs_later_holds_up_no_oom_fork_or_exit(python, start, cuda, folder):
    code = """
memwatch.enable()
def step():
    kept = torch.empty(1 << 20, device="cuda")
    hang(), time.sleep(0.3)
    for _ in range(100):
        try:
            torch.empty(1 << 48, device="cuda")
        except torch.OutOfMemoryError:
            pass
    return weakref.ref(kept)
kept = step()
while kept() is not None or gc.get_threshold()[0] > 10_000:
    time.sleep(0.01)
if os.fork() == 0:
    os._exit(0)
assert os.wait()[1] == 0
print("done")
"""
    done = python.finish(start(code, folder))
    assert done.stdout == "done\n"
    assert "Verdict: too large" in done.stderr
    assert "does not answer" in warnings_in(done.stderr)[0]


def test_a_disk_that_hangs_from_the_start_is_used_once_it_answers(python, start, tmp_path):
    (tmp_path / "disk.hangs").touch()
    job = start("print(len(torch.ones(9))), input()", *FOLDERS)
    assert job.stdout.readline() == "9\n"
    (tmp_path / "disk.hangs").unlink()
    eventually(lambda: read_folder(tmp_path / "disk/MEMWATCH_DIR").entries)
    eventually(lambda: [p for p in tmp_path.glob("disk/*/*.pftrace") if p.stat().st_size])
    job.stdin.write("\n")
    lines = warnings_in(python.finish(job).stderr)
    assert ["does not answer" in line for line in lines] == [True, True]


def test_a_timeline_block_ends_and_the_next_one_raises(python, start):
    code = """
with memwatch.timeline(os.path.abspath("disk/first")):
    hang(), torch.ones(9)
try:
    memwatch.timeline(os.path.abspath("disk/second")).__enter__()
except memwatch.MemwatchError as error:
    print(error)
"""
    done = python.finish(start(code))
    assert "does not answer" in done.stdout
    assert "may lack its end" in done.stderr


def test_what_a_signal_handler_raises_during_the_wait_reaches_the_job(python, start):
    code = """
def preempt(*_):
    raise TimeoutError("preempted")
signal.signal(signal.SIGALRM, preempt)
memwatch.snapshot(), hang()
try:
    signal.alarm(1), memwatch.enable(), time.sleep(9)
except TimeoutError as error:
    print(error)
"""
    assert python.finish(start(code, "MEMWATCH_DIR")).stdout == "preempted\n"


def test_a_cache_folder_that_hangs_costs_the_shim(python, start, real_build, tmp_path):
    (cache := tmp_path / "disk/MEMWATCH_CACHE_DIR").mkdir(parents=True)
    (cache / real_build.name).write_bytes(real_build.read_bytes())
    code = """
import memwatch._builds.cache
memwatch._builds.cache._TIMEOUT_SECONDS = 0.1
hang(), print(memwatch.enable())
"""
    done = python.finish(start(code, "MEMWATCH_CACHE_DIR"))
    assert (done.stdout, "does not answer" in done.stderr) == ("False\n", True)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_no_exit_waits_for_a_copy_that_is_made_already(python, tmp_path, cuda, method):
    (tmp_path / "job.py").write_text(f"""
import multiprocessing, signal, torch
from memwatch._startup import copying
start = copying.start_hidden_thread
def start_with_endless_patience(work):
    wait = start(work)
    return lambda seconds: wait(1000)
copying.start_hidden_thread = start_with_endless_patience
def work():
    signal.alarm(60)
    torch.empty(9, device="cuda")
if __name__ == "__main__":
    worker = multiprocessing.get_context("{method}").Process(target=work)
    worker.start(), worker.join(), work()
    raise SystemExit(worker.exitcode)
""")
    python.run("job.py", MEMWATCH=1, MEMWATCH_REPORT_DIR="lasting")
    assert len(read_folder(tmp_path / "lasting").entries) == 2
