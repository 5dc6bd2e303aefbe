"""Jobs that run out of memory, with only MEMWATCH=1."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from memwatch._record.oom import read_report
from tests import stand_in
from tests.support import MiB, warnings_in

PROGRAM = Path(__file__).parents[1] / "programs/out_of_memory.py"
PRELUDE = """
import gc, sys, torch, weakref
torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
def block(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
def fail():
    try:
        block(2000)
    except torch.OutOfMemoryError as error:
        return str(error)
"""


def said(done):
    return [line for line in done.stderr.splitlines() if line.startswith("[memwatch] ")]


def reports_in(folder):
    return sorted(map(read_report, folder.glob("*.oom")), key=lambda report: report.number)


def run(python, code, status=0, **variables):
    return python.run_code(PRELUDE + code, status, **{"MEMWATCH": 1} | variables)


@pytest.mark.parametrize(
    ("job", "verdict", "named"),
    [
        ("one_request", "too large", "The request alone"),
        ("large_batch", "too large", "the autograd graph of"),
        ("large_batch_after_a_warm_up", "too large", "times as large as in earlier steps"),
        ("fragments", "fragmentation", "expandable_segments"),
        ("losses_with_graphs", "leak", "losses[*], in losses_with_graphs() at out_of_memory.py:"),
        ("running_total", "leak", "held by total, in running_total()"),
        ("running_mean", "leak", "held by mean, in running_mean()"),
        ("outputs_by_name", "leak", "outputs[*]"),
        ("weights_in_a_pool", "too large", "The live tensors"),
    ],
)
@pytest.mark.preload("torch._dynamo")
def test_each_cause_gets_its_verdict(python, records, cuda, request, job, verdict, named):
    share = [0.04] if request.node.get_closest_marker("gpu") else []  # tests share a real GPU
    done = python.run(PROGRAM, job, *share, status=1, MEMWATCH=1)
    print(*said(done), sep="\n")
    (report,) = reports_in(records)
    assert report.verdict == verdict
    assert f"[memwatch] Verdict: {verdict}. " in done.stderr
    assert named in done.stderr
    assert (len(said(done)) <= 12, warnings_in(done.stderr)) == (True, [])
    assert sum(report.parts.values()) == report.capacity_bytes
    # torch 2.16's Triton prints at the exit of a fork, whose objects are frozen.
    last_line = done.stderr.partition("nanobind: ")[0].splitlines()[-1]
    assert last_line.startswith("torch.OutOfMemoryError: CUDA out of memory.")


@pytest.mark.whole_gpu
def test_a_neighbour_is_named(python, records, cuda):
    done = python.run(PROGRAM, "neighbour", status=1, MEMWATCH=1)
    print(*said(done), sep="\n")
    (report,) = reports_in(records)
    assert report.verdict == "neighbour"
    (watched,) = report.neighbours.values()
    assert 0.68 * report.capacity_bytes < watched <= report.parts["other processes"]


@pytest.mark.stand_in
def test_where_the_driver_does_not_say_whose_memory_it_is_the_verdict_says_so(python, records):
    neighbour = "import torch; kept = torch.empty(3 << 28, device='cuda'); print(); input()"
    python.start_code(neighbour).stdout.readline()
    code = "import sys, torch; sys.modules['pynvml'] = None; torch.empty(1 << 29, device='cuda')"
    assert "The driver does not say" in python.run_code(code, status=1, MEMWATCH=1).stderr
    assert reports_in(records)[0].verdict == "unclear"


@pytest.mark.stand_in
def test_a_neighbour_that_has_gone_by_the_report_is_not_taken_for_the_jobs_own(python, records):
    neighbour = python.start_code(
        "import torch; kept = torch.empty(3 << 28, device='cuda'); print(); input()"
    )
    neighbour.stdout.readline()
    code = f"""
        import memwatch, pathlib, pynvml, torch
        start = pynvml.nvmlInit
        def start_once_the_neighbour_has_gone():
            if memwatch.snapshot("cuda:0").ooms:  # and not when the context is measured
                pathlib.Path("board/{neighbour.pid}").unlink(missing_ok=True)
            start()
        pynvml.nvmlInit = start_once_the_neighbour_has_gone
        torch.empty(1, device="cuda")
        torch.empty(1 << 29, device="cuda")
    """
    python.run_code(code, status=1, MEMWATCH=1)
    (report,) = reports_in(records)
    assert (report.verdict, report.parts["outside torch"]) == ("neighbour", stand_in.CONTEXT_BYTES)


@pytest.mark.stand_in
@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch has no such option")
def test_a_request_that_torch_rejects_beforehand_is_counted_and_reported(python, records):
    code = """
        import torch, memwatch
        for count in (1, 2):
            try:
                torch.empty(5 << 28, device="cuda")
            except torch.OutOfMemoryError as error:
                assert "preemptively rejected" in str(error)
            assert memwatch.snapshot().ooms == count
    """
    python.run_code(code, MEMWATCH=1, PYTORCH_CUDA_ALLOC_CONF="throw_on_cudamalloc_oom:True")
    report = reports_in(records)[0]
    assert (report.verdict, report.requested_bytes) == ("too large", 5 << 30)


@pytest.mark.stand_in
@pytest.mark.parametrize("no_caching", [0, 1])
@pytest.mark.preload("torch._dynamo")
def test_the_gpu_is_split_into_its_parts(python, records, tmp_path, no_caching):
    code = """
weight = torch.nn.Parameter(block(64).view(torch.float32))
weight.grad = block(64).view(torch.float32)
optimizer = torch.optim.SGD([weight])
optimizer.state[weight] = {"first": block(64), "second": block(64)}
batch = {"images": block(100).view(-1, 1024)}
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    output = block(32).zero_()
fail()
"""
    run(python, code, MEMWATCH_NO_CACHING=no_caching, MEMWATCH_REPORT_DIR="kept")
    (report,) = reports_in(records)
    parts = {name: round(size / MiB) for name, size in report.parts.items() if name != "free"}
    assert parts.pop("cache") <= 2
    assert parts.pop("beyond the limit") > 2048
    assert parts == {
        "parameters": 64,
        "gradients": 64,
        "optimizer state": 128,
        "other tensors": 100,
        "graph pools": 32,
        "outside torch": stand_in.CONTEXT_BYTES // MiB,
        "other processes": 0,
    }
    assert (report.requested_bytes, report.limit_bytes) == (2000 * MiB, 1024 * MiB)
    largest = report.holders[0]
    assert (largest.held_by, largest.shape) == ("batch['images']", [102400, 1024])
    assert report.curve[-1][2] >= 388 * MiB
    assert reports_in(tmp_path / "kept") == [report]


def test_the_job_sees_the_same_exception_and_nothing_is_kept_or_allocated(python, cuda):
    code = """
class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        print(function.__name__)
        return function(*args, **kwargs or {})
def step():
    settings, hidden = locals(), block(64)
    inner()
    print(settings)
def inner():
    local = block(32)
    gone, count = weakref.ref(local), torch.cuda.memory_stats()["allocation.all.allocated"]
    with Watching():
        print(fail().partition(" of which")[0])
    del local
    print(gone(), torch.cuda.memory_stats()["allocation.all.allocated"] - count)
    print(gc.isenabled(), gc.get_threshold()[0] < 10_000)
gc.disable()
step()
print(torch.cuda.memory_allocated())
"""
    plain, watched = run(python, code, MEMWATCH=0), run(python, code)
    assert watched.stdout == plain.stdout
    assert plain.stdout.endswith("None 0\nFalse True\n{}\n0\n")
    assert said(watched)


def test_a_search_for_a_batch_size_gets_one_report_and_a_fatal_oom_after_it_another(
    python, records, cuda
):
    code = """
for _ in range(500):
    fail()
def main():
    kept = block(600)
    block(700)
main()
"""
    done = run(python, code, status=1)
    assert len(re.findall("Verdict", done.stderr)) == 2
    first, last = reports_in(records)
    assert (first.number, last.number, last.requested_bytes) == (1, 501, 700 * MiB)
    assert last.holders[0].held_by.startswith("kept, in main()")


def test_a_last_oom_that_the_job_turns_into_an_exit_is_said_with_no_false_cause(python, cuda):
    code = """
def leak():
    kept = []
    while True:
        kept.append(block(16))
fail()
try:
    leak()
except torch.OutOfMemoryError:
    sys.exit(3)
"""
    verdicts = re.findall(r"Verdict: ([\w ]+)", run(python, code, status=3).stderr)
    assert verdicts == ["too large", "unclear"]


def test_a_job_with_a_vast_heap_gets_its_memory_back_for_a_retry(python, cuda):
    code = """
gc.disable()
samples = [[number] for number in range(8_000_000)]
def step(mib):
    first = block(mib)
    block(mib)
try:
    step(700)
except torch.OutOfMemoryError:
    pass
step(340)
"""
    assert "held by first, in step()" in run(python, code).stderr


@pytest.mark.stand_in
def test_an_oom_in_a_backward_pass_or_a_capture_is_reported(python, records):
    for code in (
        "x = block(4).view(torch.float32).requires_grad_(); y = x.sin()\n"
        "y.register_hook(lambda gradient: fail() and None); y.backward(y)",
        "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): fail(); block(2).zero_()\n"
        "graph.replay()",
    ):
        assert "Verdict: too large" in run(python, code).stderr
    assert len(reports_in(records)) == 2


BACKWARD = """
import time
x = block(4).view(torch.float32).requires_grad_()
y, z = x.sin(), torch.ones(1, requires_grad=True).sin()
y.register_hook(lambda gradient: (time.sleep(0.2), fail()) and None)
{meanwhile}
torch.autograd.backward([y, z], [y, z])
"""
BUSY = """
import glob
@z.register_hook
def until_it_is_reported(gradient):
    while not glob.glob("records/*.oom"):
        pass
"""


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("meanwhile", "are_read"),
    [("", True), (BUSY, False), ("kept = torch.empty(1, device='cuda:1')", False)],
    ids=["alone", "cpu_nodes", "second_gpu"],
)
def test_gradients_are_not_read_while_a_backward_pass_may_go_on(
    python, records, meanwhile, are_read
):
    run(python, BACKWARD.format(meanwhile=meanwhile))
    assert ("gradients" in reports_in(records)[0].parts) == are_read


@pytest.mark.stand_in
def test_a_convolutions_search_for_a_workspace_is_no_cause_for_a_report(python, records, tmp_path):
    (tmp_path / "c.cpp").write_text('extern "C" int a_convolution(int (*f)()) { return f() + 1; }')
    stand_in.compile_library("c.so", [tmp_path / "c.cpp"], tmp_path / "c.so")
    code = """
import contextlib, ctypes
@ctypes.CFUNCTYPE(ctypes.c_int)
def inside():
    with contextlib.suppress(torch.OutOfMemoryError):
        {}
    return 0
ctypes.CDLL("./c.so").a_convolution(inside)
assert torch.cuda.memory_stats()["num_ooms"] == 1
"""
    assert said(run(python, code.format("torch.cuda.caching_allocator_alloc(1 << 31)"))) == []
    assert "Verdict: too large" in run(python, code.format("block(2000)")).stderr


@pytest.mark.gpu
def test_cudnns_own_search_near_the_limit_is_counted_and_not_reported(python, records):
    code = """
torch.backends.cudnn.benchmark = True
layer, images = torch.nn.Conv2d(64, 64, 5).cuda(), torch.ones(32, 64, 128, 128).cuda()
kept = block(300)
layer(images.requires_grad_()).sum().backward()
import memwatch
assert memwatch.snapshot().ooms == torch.cuda.memory_stats()["num_ooms"] > 0
"""
    assert (said(run(python, code)), reports_in(records)) == ([], [])


@pytest.mark.stand_in
def test_a_process_that_has_made_a_subinterpreter_can_catch_an_oom(python):
    name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    code = f"import {name} as each; each.destroy(each.create()); fail()"
    assert "Verdict: too large" in run(python, code).stderr


@pytest.mark.stand_in
def test_a_job_that_can_start_no_python_thread_gets_its_report(python):
    code = """
import _thread
def refuse(*arguments):
    raise RuntimeError("can't start new thread")
_thread.start_new_thread = refuse
fail()
"""
    assert "Verdict: too large" in run(python, code).stderr


@pytest.mark.stand_in
def test_with_nowhere_to_save_it_the_verdict_is_still_said(python, records):
    done = run(python, "fail()", MEMWATCH_DIR="/dev/null/a", MEMWATCH_REPORT_DIR="/dev/null/b")
    assert "Verdict: too large" in done.stderr
    assert not any("memwatch report" in line for line in said(done))


def test_a_stored_report_of_version_1_opens_whole(python, records):
    records.mkdir()
    report = read_report(Path(shutil.copy(Path(__file__).with_name("version-1.oom"), records)))
    assert (report.verdict, report.holders[0].count > 8, len(report.parts)) == ("leak", True, 9)
    assert "\nVerdict: leak. " in python.run("-m", "memwatch", "report").stdout


def test_garbage_is_named_although_a_collection_was_nearly_due(python, cuda):
    code = """
class Request:
    def __init__(self):
        self.pixels, self.owner = block(100), self
block(1)
gc.disable()
for _ in range(9):
    Request()
gc.set_threshold(threshold := gc.get_count()[0] + 8)
gc.enable()
try:
    block(200)
except torch.OutOfMemoryError:
    print(gc.isenabled(), gc.get_threshold()[0] == threshold)
"""
    done = run(python, code)
    assert "held by garbage in a reference cycle, through Request.pixels" in done.stderr
    assert done.stdout == "True True\n"


def test_tensors_that_are_gone_by_the_report_at_exit_are_not_put_down_to_cpp(python, cuda):
    code = """
fail()
kept = []
try:
    while True:
        kept.append(block(40))
finally:
    kept.clear()
"""
    done = run(python, code, status=1)
    assert "held by what the search did not reach" in done.stderr
    assert "C++ code" not in done.stderr
