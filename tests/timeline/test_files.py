"""MEMWATCH_TIMELINE on unchanged jobs, its limits, and `memwatch merge`."""

import json
import re
import shutil
import textwrap
import time
from pathlib import Path

import pytest

from memwatch._errors import MemwatchError
from memwatch._record.timelines import merge
from tests.support import WAITING, MiB, eventually, warnings_in
from tests.timeline.traces import Trace

SAMPLE = Path(__file__).with_name("version-1.pftrace")
MODEL = "import torch; model = torch.nn.Sequential(torch.nn.Linear(4, 4)); x = torch.ones(4)"


@pytest.fixture
def traces(tmp_path):
    return tmp_path / "traces"


def only_file(traces):
    (path,) = traces.iterdir()
    return path


def test_a_stored_timeline_of_version_1_opens_and_merges_whole(traces, path):
    traces.mkdir()
    shutil.copy(SAMPLE, traces)
    assert merge(traces, path) == ([SAMPLE.name], [], {})
    assert Trace(path).shape("backward") == "backward(Sequential(0))"
    assert Trace(path).counters == Trace(SAMPLE).counters


@pytest.mark.preload("torch._dynamo")
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP", "fully_shard"])
def test_ranks_get_the_same_losses_and_merge_on_one_clock(python, tmp_path, traces, path, wrapper):
    script = f"""
        import os, torch
        from torch import nn, distributed as dist
        from torch.distributed import fsdp
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.ReLU(True)), nn.Linear(8, 1))
        if "{wrapper}" == "DDP":
            model = nn.parallel.DistributedDataParallel(model)
        elif "{wrapper}" == "FSDP":
            model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        else:
            mesh = dist.device_mesh.init_device_mesh("cpu", [2])
            fsdp.fully_shard(model[0], mesh=mesh), fsdp.fully_shard(model, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            (loss := model(torch.randn(4, 8) + dist.get_rank()).sum()).backward()
            optimizer.step()
            os.write(1, f"{{loss.item().hex()}}\\n".encode())
        dist.barrier()
        dist.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    runs = (python.run_ranks("train.py", MEMWATCH_TIMELINE=folder) for folder in (None, traces))
    plain, watched = (re.findall(r"-?0x\S+", zero.stdout + one.stdout) for zero, one in runs)
    assert watched == plain
    assert len(plain) == 6
    assert "Joined 2 timelines" in python.run("-m", "memwatch", "merge", traces, "-o", path).stdout
    trace = Trace(path)
    assert [title.split(",")[0] for title in trace.titles] == ["rank 0", "rank 1"]
    for category in ("forward", "backward"):
        assert [len(trace.all(name, category)) for name in ("0.0", "0.1", "1")] == [6] * 3
    steps = trace.all("AdamW", "optimizer")
    assert abs(steps[0].start - time.time_ns()) < 600e9
    # Neither rank can take its second step before the other has taken its first.
    assert max(steps[0].start, steps[3].start) < min(steps[1].start, steps[4].start)


def test_a_killed_job_leaves_all_but_its_last_moment_even_under_the_gil(python, traces):
    code = f"""
        {MODEL}
        import ctypes
        model(x)
        model[0].forward = lambda x: (torch.empty(1 << 24), print(), ctypes.PyDLL(None).pause())
        model(x)
    """
    job = python.start_code(code, MEMWATCH_TIMELINE=traces)
    job.stdout.readline()
    eventually(lambda: [b for b in Trace(only_file(traces)).counters["cpu allocated"] if b > MiB])
    job.kill()
    trace = Trace(only_file(traces))
    assert [span.name for span in trace.unended] == ["Sequential", "0"]
    assert max(trace.counters["cpu allocated"]) // MiB == 64


def test_it_stops_whole_at_its_size_and_says_so(python, traces):
    code = f"{MODEL}; print(len([model(x) for _ in range(20000)]))"
    done = python.run_code(code, MEMWATCH_TIMELINE=traces, MEMWATCH_TIMELINE_MAX_SIZE="100 kB")
    (line,) = warnings_in(done.stderr)
    assert "stopped at MEMWATCH_TIMELINE_MAX_SIZE" in line
    assert 90_000 < only_file(traces).stat().st_size <= 100_000
    trace = Trace(only_file(traces))
    assert (done.stdout, trace.unended) == ("20000\n", [])
    assert trace.slices[-1].name.startswith("timeline stopped")


def test_a_full_disk_stops_the_timeline_and_not_the_job(python, traces):
    code = f"""
        {MODEL}
        import resource, time
        model(x), time.sleep(0.5)
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))
        print(len([model(x) for _ in range(20000)]))
    """
    done = python.run_code(code, MEMWATCH_TIMELINE=traces)
    (line,) = warnings_in(done.stderr)
    assert ("File too large" in line, done.stdout) == (True, "20000\n")
    assert Trace(only_file(traces)).shape("forward").startswith("Sequential(0)")


def test_a_folder_that_cannot_be_made_costs_one_warning(python):
    done = python.run_code(f"{MODEL}; model(x)", MEMWATCH_TIMELINE="/dev/null/traces")
    (line,) = warnings_in(done.stderr)
    assert "Not a directory" in line


def test_dropped_events_are_counted_and_no_spike_is_among_them(python, traces):
    # The writer is held up by its warning about the small timeline, on a pipe that is full.
    code = f"""
        {MODEL}
        {WAITING}
        import memwatch
        reading, writing = os.pipe2(os.O_NONBLOCK)
        os.write(writing, bytes(1 << 20)), os.set_blocking(writing, True), os.dup2(writing, 2)
        os.environ["MEMWATCH_TIMELINE_MAX_SIZE"] = "16KiB"
        memwatch.timeline("small").__enter__()
        [model(x) for _ in range(200)], until(is_a_thread_held_by_stderr)
        with memwatch.scope("flood"):
            for number in range(200_000):
                torch.empty(1 << 24 if number == 190_000 else 1)
            model(x)
        os.read(reading, 1 << 20)
        until(lambda: os.path.getsize(*glob.glob("traces/*")) > 1 << 20)
        model(x)
    """
    python.run_code(code, MEMWATCH_TIMELINE=traces)
    trace = Trace(only_file(traces))
    assert 100_000 < trace.counters["dropped events"][-1] < 200_000
    assert max(trace.counters["cpu allocated"]) // MiB == 64
    assert (trace.one("flood").args, trace.unended) == ({}, [])
    assert [root.shape() for root in trace.roots[-2:]] == ["Sequential(0)", "peak"]


def test_forked_workers_leave_the_file_alone(python, traces):
    code = f"""
        {MODEL}
        import memwatch, os
        with memwatch.scope("all"):
            load = lambda batch: model(batch[0]).data
            loader = torch.utils.data.DataLoader(
                [x] * 8, num_workers=2, collate_fn=load, multiprocessing_context="fork"
            )
            [model(batch) for batch in loader]
            if os.fork() == 0:
                model(x).sum().backward()
                raise SystemExit
            assert os.wait()[1] == 0
    """
    assert warnings_in(python.run_code(code, MEMWATCH_TIMELINE=traces).stderr) == []
    assert len(Trace(only_file(traces)).all("Sequential")) == 8


def test_a_file_cut_anywhere_swallows_none_of_the_next(python, traces, path):
    python.run_code(f"{MODEL}; model(x)", MEMWATCH_TIMELINE=traces, MEMWATCH_JOB="../z\n")
    assert only_file(traces).name.startswith("_z-")
    whole = SAMPLE.read_bytes()
    for length in range(300, len(whole), 7):
        (traces / "A.pftrace").write_bytes(whole[:length])
        assert len(merge(traces, path).joined) == 2
        assert [root.shape() for root in Trace(path).roots[-2:]] == ["Sequential(0)", "peak"]


def test_what_is_no_timeline_is_skipped_and_nothing_is_overwritten(traces, path):
    traces.mkdir()
    (traces / "junk.pftrace").write_text("junk")
    (traces / "folder.pftrace").mkdir()
    (traces / "new.pftrace").write_bytes(SAMPLE.read_bytes().replace(b"format 1", b"format 2"))
    with pytest.raises(MemwatchError, match=r"no timeline to merge.*newer format"):
        merge(traces, path)
    assert not path.exists()
    for name in ("a", "copy"):
        shutil.copy(SAMPLE, traces / f"{name}.pftrace")
    for _ in range(2):
        merge(traces, traces / "all.pftrace")
    result = merge(traces, path)
    assert (result.joined, len(result.skipped)) == (["a.pftrace"], 5)
    with pytest.raises(MemwatchError, match="own timeline"):
        merge(traces, traces / "a.pftrace")


@pytest.mark.gpu
def test_resnet50_has_every_leaf_and_torchs_peak(python, traces):
    import torchvision

    script = Path(__file__).parents[1] / "programs/resnet50.py"
    runs = [python.start(script, MEMWATCH_TIMELINE=folder) for folder in (None, traces)]
    for run in runs:
        run.stdin.write("\n" * 10), run.stdin.flush()
    plain, watched = (python.finish(run) for run in runs)
    assert (watched.stdout, watched.stderr) == (plain.stdout, plain.stderr)
    trace = Trace(only_file(traces))
    model = torchvision.models.resnet50()
    leaves = {name for name, module in model.named_modules() if not list(module.children())}
    assert len(leaves) == 126
    for category in ("forward", "backward"):
        assert leaves <= {span.name for span in trace.all(category=category)}
    peak = json.loads(plain.stdout.splitlines()[-1])["peak_allocated_bytes"]
    assert max(trace.counters["cuda:0 allocated"]) == trace.counters["cuda:0 peak"][-1] == peak
    assert len(trace.all("layer1", "backward,gpu")) == 10


@pytest.mark.gpu
def test_no_wrapper_changes_a_loss_or_hides_a_layer_from_the_gpus_track(python, traces):
    script = Path(__file__).parents[1] / "programs/wrapped_training.py"
    runs = [
        python.start(script),
        python.start(script, MEMWATCH_TIMELINE=traces, MEMWATCH_MODULES=1),
    ]
    plain, watched = (python.finish(run) for run in runs)
    assert (watched.stdout, warnings_in(watched.stderr)) == (plain.stdout, [])
    trace = Trace(only_file(traces))
    for wrapper in ("ddp", "fsdp", "fully_shard", "checkpoint"):
        assert len(trace.all(f"{wrapper}.0", "forward,gpu")) >= 5
        assert len(trace.all(f"{wrapper}.0", "backward,gpu")) == 5
    assert trace.shape("graph,gpu").count("graph replay(Sequential(graphed(graphed.0") == 5
    assert len(trace.all("AdamW", "optimizer,gpu")) == len(plain.stdout.splitlines()) == 30
    assert (trace.unended, trace.counters["dropped events"]) == ([], [])
