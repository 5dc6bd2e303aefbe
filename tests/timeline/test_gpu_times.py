"""Times on the device, in eager mode and in graphs."""

import threading
import time
from contextlib import ExitStack
from statistics import median

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)

import memwatch
from tests import stand_in
from tests.support import MiB, block, capture, eventually, fail_a_capture
from tests.timeline.traces import Layer, Trace, model_of, run_backward, source_on

pytestmark = pytest.mark.job


def deep_model():
    return model_of(a=model_of(b=model_of(c=Layer())))


def depth(value):
    return pytest.mark.job(MEMWATCH_TIMELINE_GPU_DEPTH=value)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param("", marks=depth("0"), id="0"),
        pytest.param("Sequential(a)", marks=depth("2"), id="2"),
        pytest.param("Sequential(a(a.b(a.b.c)))", marks=depth("all"), id="all"),
    ],
)
def test_the_depth_says_which_modules_are_timed(path, each_gpu, shape):
    source = source_on(each_gpu)
    with memwatch.timeline(path):
        run_backward(deep_model()(source))
    trace = Trace(path)
    assert trace.shape("forward,gpu") == shape
    assert trace.shape("backward,gpu") == (shape and f"backward({shape})")
    for timed in trace.all(category="forward,gpu"):
        assert timed.track == f"{each_gpu} time"
        assert 0 <= timed.start - trace.one(timed.name, "forward").start < 1e9
    if stand_in.is_in_use():
        assert not stand_in.has_context(1 - source.device.index)


def test_one_layers_backward_ends_at_the_instant_that_the_next_begins(path, cuda):
    model, source = model_of(a=Layer(), b=Layer(), c=Layer()), source_on(cuda)
    with memwatch.timeline(path):
        for _ in range(3):
            run_backward(model(source))
    passes = Trace(path).all("Sequential", "backward,gpu")
    assert len(passes) == 3
    for whole in passes:
        c, b, a = whole.children
        assert whole.start == c.start < c.end == b.start < b.end == a.start < a.end == whole.end


@depth("2")
def test_a_wrapper_and_its_module_are_one_level(path, cuda):
    def wrapped(module):
        return model_of(_fsdp_wrapped_module=module)

    model = wrapped(model_of(a=wrapped(wrapped(model_of(b=wrapped(Layer()))))))
    source = source_on(cuda)
    with memwatch.timeline(path):
        run_backward(model(source))
    trace, timed = Trace(path), "Sequential(Sequential(a(a(a))))"
    assert (trace.shape("forward,gpu"), trace.shape("backward,gpu")) == (
        timed,
        f"backward({timed})",
    )


@depth("2")
def test_a_recomputed_forward_has_the_level_of_the_first(path, cuda):
    model = model_of(a=checkpoint_wrapper(Layer(), CheckpointImpl.REENTRANT))
    source = source_on(cuda)
    with memwatch.timeline(path):
        run_backward(model(source))
    assert Trace(path).shape("backward,gpu") == "backward(Sequential(a(a backward(a))))"


def test_a_timeline_that_begins_within_a_backward_pass_has_the_rest_of_it(path, tmp_path, cuda):
    model, source = model_of(a=Layer(), b=Layer(), c=Layer()), source_on(cuda)
    with ExitStack() as stack:

        def change_timelines(_):
            stack.close()
            time.sleep(0.3)  # the thread that reads events ends meanwhile
            stack.enter_context(memwatch.timeline(path))

        stack.enter_context(memwatch.timeline(tmp_path / "first"))
        hidden = model.b(model.a(source))
        hidden.register_hook(change_timelines)
        run_backward(model.c(hidden))
    assert [span.name for span in Trace(path).all(category="backward,gpu")] == ["b", "a"]


@pytest.mark.stand_in
def test_a_job_that_leaves_the_gpu_alone_gets_no_context(path):
    torch.cuda.init()
    with memwatch.timeline(path):
        run_backward(deep_model()(source_on("cpu")))
    assert not stand_in.has_context(0)
    assert len(Trace(path).all(category="forward")) == 4


@pytest.mark.stand_in
def test_a_model_off_the_current_gpu_is_timed_on_its_own_and_opens_no_context(path):
    model = model_of(a=Layer(forward=1))
    with torch.cuda.device(1):
        graph, _ = capture(lambda: block(1, "cuda").zero_())
    with memwatch.timeline(path):
        graph.replay()
        model(source_on("cuda:1"))
    assert [span.track for span in Trace(path).all(category="forward,gpu")] == ["cuda:1 time"] * 2
    assert not stand_in.has_context(0)


@pytest.mark.stand_in
@pytest.mark.parametrize("is_raw", [False, True])
def test_a_span_that_moves_to_another_gpu_gets_no_time(path, is_raw):
    model = model_of(a=Layer(forward=1), move=nn.Identity(), b=Layer(forward=1))
    moved = source_on("cuda:1")

    def move(source):
        torch.cuda.caching_allocator_alloc(512, 1) if is_raw else block(1, "cuda:1")
        return moved

    model.move.forward = move
    with memwatch.timeline(path):
        model(source_on("cuda:0"))
    timed = {span.name: span.track for span in Trace(path).all(category="forward,gpu")}
    assert timed == {"a": "cuda:0 time", "b": "cuda:1 time"}


def test_spans_within_a_long_call_are_written_before_it_ends_and_only_once(path, tmp_path, cuda):
    model, source = model_of(a=Layer(), waits=nn.Identity()), source_on(cuda)
    may_end = threading.Event()
    model.waits.forward = lambda source: may_end.wait()
    with memwatch.timeline(path):
        (thread := threading.Thread(target=model, args=[source])).start()
        eventually(lambda: Trace(path).all("a", "forward,gpu"))
    with memwatch.timeline(tmp_path / "next"):
        may_end.set(), thread.join()
        model.a(source)
    assert Trace(path).shape("forward,gpu") == "Sequential(a waits)"
    assert Trace(tmp_path / "next").shape("forward,gpu") == "a"


def test_each_replay_has_the_layers_that_were_captured(path, cuda):
    model, source = model_of(a=Layer(kept=32), b=Layer()), source_on(cuda)
    memwatch.enable()
    with memwatch.timeline(path):
        graph, _ = capture(lambda: run_backward(model(source)))
        for _ in range(3):
            graph.replay()
            torch.cuda.synchronize()
        model.a.kept.clear()
        source.grad = None
        graph.reset()
    trace = Trace(path)
    replay = "graph replay(Sequential(a b) backward(Sequential(b a)))"
    assert trace.shape("graph,gpu") == " ".join([replay] * 3)
    assert trace.shape("graph") == "graph capture" + " graph replay" * 3
    released = sum(each.args["released_bytes"] for each in trace.all("graph pool released"))
    pools = trace.counters[f"{cuda} graph pools"]
    assert released == max(pools) - pools[-1] >= 32 * MiB


def test_a_replay_that_was_overwritten_is_marked_and_not_guessed(path, cuda):
    model, source = model_of(a=Layer()), source_on(cuda)
    with memwatch.timeline(path):
        graph, _ = capture(lambda: model(source))
        if stand_in.is_in_use():
            stand_in.set_busy(True)
        else:
            torch.cuda._sleep(1_000_000_000)
        for _ in range(3):
            graph.replay()
        if stand_in.is_in_use():
            stand_in.set_busy(False)
        torch.cuda.synchronize()
    overwritten = "graph replay (layer times overwritten) " * 2
    assert Trace(path).shape("graph,gpu") == overwritten + "graph replay(Sequential(a))"


def test_graphs_from_before_and_after_a_timeline_replay_as_usual(path, cuda):
    source = torch.arange(4.0).to(cuda)
    layer = nn.Identity()
    layer.forward = source.clone
    early, _ = capture(layer)
    with memwatch.timeline(path):
        late, copy = capture(layer)
        early.replay()
    late.replay()
    assert copy.tolist() == [0, 1, 2, 3]
    assert Trace(path).shape("graph,gpu") == "graph replay"


def test_a_span_on_a_joined_stream_or_across_a_captures_edge_spoils_nothing(path, cuda):
    source, side, origin = torch.arange(4.0).to(cuda), torch.cuda.Stream(), torch.cuda.Stream()
    joining, graph = nn.Identity(), torch.cuda.CUDAGraph()
    joining.forward = lambda: (source.clone(), origin.wait_stream(side))[0]
    before, within = memwatch.scope("before"), memwatch.scope("within")
    with memwatch.timeline(path), torch.cuda.stream(origin):
        before.__enter__()
        graph.capture_begin()
        before.__exit__(), within.__enter__()
        side.wait_stream(origin)
        with torch.cuda.stream(side):
            copy = joining()
        graph.capture_end()
        within.__exit__()
        graph.replay()
        assert copy.tolist() == [0, 1, 2, 3]
    assert [span.name for span in Trace(path).slices if "gpu" in span.category] == ["graph replay"]


@pytest.mark.stand_in
def test_a_failed_capture_leaves_the_timeline_working(path):
    model, source = model_of(a=Layer()), source_on("cuda")
    with memwatch.timeline(path):
        fail_a_capture(lambda: model(source))
        model(source)
    trace = Trace(path)
    assert (trace.shape("forward,gpu"), trace.unended) == ("Sequential(a)", [])


def test_collecting_times_never_spoils_a_capture_on_any_thread(path, cuda):
    model, source, done = model_of(a=Layer()), source_on(cuda), threading.Event()

    def keep_running():
        with torch.cuda.stream(stream):
            while not done.wait(0.001):
                model(source)
                replayed.replay()

    with memwatch.timeline(path):
        stream, own = torch.cuda.Stream(), torch.cuda.Stream()
        replayed, _ = capture(lambda: model(source))
        (thread := threading.Thread(target=keep_running)).start()
        for _ in range(15):
            graph, _ = capture(lambda: (model(source), time.sleep(0.06)), own)
            graph.replay()
            time.sleep(0.02)
        assert thread.is_alive()
        done.set()
        thread.join()
    assert len(Trace(path).all("a", "forward,gpu")) > 30


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_the_job_does_not_wait_for_the_gpu_and_the_times_are_the_gpus(path):
    layer, kept = nn.Identity(), block(1, "cuda")
    layer.forward = lambda: torch.cuda._sleep(400_000_000)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    layer(), torch.cuda.synchronize()
    with memwatch.timeline(path):
        layer()
        start.record(), layer(), end.record()
        assert not start.query()
    trace = Trace(path)
    first, second = trace.all(category="forward,gpu")
    assert second.seconds == pytest.approx(start.elapsed_time(end) / 1e3, rel=0.05)
    assert first.end <= second.start > trace.all(category="forward")[1].end
    del kept


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_layer_times_in_a_replay_are_within_5_percent_of_hand_placed_events(path):
    model = model_of(a=nn.Linear(4096, 4096), b=nn.Linear(4096, 2048)).cuda().requires_grad_(False)
    source, events = torch.randn(2048, 4096).cuda(), []

    def by_hand():
        hidden = source
        for layer in model:
            events.append([torch.cuda.Event(enable_timing=True, external=True) for _ in range(2)])
            events[-1][0].record()
            hidden = layer.forward(hidden)
            events[-1][1].record()

    model(source)
    peer, _ = capture(by_hand)
    expected = []
    with memwatch.timeline(path):
        graph, _ = capture(lambda: model(source))
        for _ in range(30):
            graph.replay(), torch.cuda.synchronize(), peer.replay(), torch.cuda.synchronize()
            expected.append([start.elapsed_time(end) / 1e3 for start, end in events])
    trace = Trace(path)
    for name, seconds in zip("ab", zip(*expected, strict=True), strict=True):
        spans = trace.all(name, "forward,gpu")
        ratio = median(span.seconds for span in spans) / median(seconds)
        print(f"layer {name}: {median(seconds) * 1e3:.3f} ms by hand, and {ratio:.4f} times that")
        assert (len(spans), ratio) == (30, pytest.approx(1, abs=0.05))
