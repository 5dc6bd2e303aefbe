"""Spans and counters in eager mode."""

import gc
import pickle
import random
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memwatch
from tests.support import MiB, block, on_a_thread
from tests.timeline.traces import Layer, Trace, model_of, run_backward, source_on

pytestmark = pytest.mark.job


def sizes(span):
    return span.args["peak_increase_bytes"] // MiB, span.args["retained_bytes"] // MiB


def test_spans_nest_by_path_with_their_own_peak_and_retained_bytes(path, device):
    model = model_of(stem=Layer(32, 16, 64), body=model_of(a=Layer(128, 0, 16, 32), b=Layer()))
    source = source_on(device)
    with memwatch.timeline(path):
        run_backward(model(source))
    trace = Trace(path)
    assert trace.shape("forward") == "Sequential(stem body(body.a body.b))"
    assert trace.shape("backward") == "backward(Sequential(body(body.b body.a) stem))"
    assert {s.name: sizes(s) for s in trace.all(category="forward")} == {
        "stem": (32, 16),
        "body.a": (128, 0),
        "body.b": (0, 0),
        "body": (128, 0),
        "Sequential": (144, 16),
    }
    assert sizes(trace.one("body.a", "backward")) == (32, 32)
    assert sizes(trace.one("backward", "backward")) == (96, 32)
    assert {s.args["device"] for s in trace.all(category="forward")} == {device}
    assert trace.unended == []


def test_the_counters_have_every_change(path, device):
    memwatch.snapshot(device)
    kept = block(16, device)
    with memwatch.timeline(path):
        for mib in (32, 512, 64):
            block(mib, device)
        now = memwatch.snapshot(device)
    counters = {name: [v // MiB for v in values] for name, values in Trace(path).counters.items()}
    assert counters[f"{device} allocated"] == [len(kept) // MiB, 48, 16, 528, 16, 80, 16]
    assert counters[f"{device} peak"][-1] == 528
    assert counters[f"{device} reserved"][-1] == now.reserved_bytes // MiB


def test_scopes_marks_steps_and_ooms_are_shown_and_their_text_stays_text(path, device):
    text = 'saved "x"\n<b>学習</b> 🚀' * 20
    first, second = memwatch.scope("first"), memwatch.scope(text)
    optimizer = torch.optim.SGD([source_on(device)])
    with memwatch.timeline(path):
        first.__enter__(), second.__enter__()
        block(16, device)
        first.__exit__()
        kept = block(32, device)
        on_a_thread(second.__exit__)
        memwatch.mark(text), memwatch.mark("\ud800")
        optimizer.step()
        with pytest.raises(RuntimeError, match="memory"):
            torch.empty(1 << 48, dtype=torch.uint8, device=device)
    trace = Trace(path)
    outer, inner = trace.all(category="scope")
    assert (sizes(outer), sizes(inner)) == ((16, 0), (32, len(kept) // MiB))
    assert text.startswith(inner.name)
    assert [mark.name for mark in trace.all(category="mark")] == [text, "\\ud800"]
    assert trace.shape("optimizer") == "SGD"
    assert trace.one("out of memory").args == {"device": device, "requested_bytes": 1 << 48}


class Awkward(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.second, self.relu = nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(inplace=True)
        self.again = self.first
        self.drop = nn.Dropout()
        self.reentrant = reentrant

    def forward(self, source):
        hidden = self.relu(self.first(source))
        hidden = checkpoint(self.second, hidden, use_reentrant=self.reentrant)
        return {"loss": self.drop(self.relu(self.again(hidden))).sum()}


@pytest.mark.parametrize("reentrant", [True, False])
def test_in_place_shared_and_checkpointed_modules_give_the_same_result(path, reentrant):
    def gradients():
        torch.manual_seed(0)
        model = Awkward(reentrant)
        model(torch.randn(4, 8))["loss"].backward()
        return [parameter.grad.tolist() for parameter in model.parameters()]

    expected = gradients()
    with memwatch.timeline(path):
        assert gradients() == expected
    trace = Trace(path)
    assert trace.shape("forward") == "Awkward(first relu second first relu drop)"
    recomputed = "second backward(second)" if reentrant else "second(second)"
    assert trace.shape("backward") == f"backward(Awkward(drop relu first {recomputed} relu first))"


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda context, source: source.view_as(source))
    backward = staticmethod(lambda context, gradient: 1 / 0)


def test_an_exception_ends_the_spans_that_it_passes(path, device):
    model = model_of(a=Layer(), b=nn.Identity())
    with memwatch.timeline(path):
        model.b.forward = lambda source: 1 / 0
        with pytest.raises(ZeroDivisionError):
            model(source_on(device))
        model.b.forward = Failing.apply
        with pytest.raises(ZeroDivisionError):
            run_backward(model(source_on(device)))
        model.a(source_on(device))
    trace = Trace(path)
    assert trace.shape("forward") == "Sequential(a b) Sequential(a b) a"
    assert trace.shape("backward") == "backward(Sequential(b))"
    assert all("retained_bytes" in span.args for span in trace.all(category="backward"))


def test_each_thread_has_its_track_and_may_end_before_its_backward(path, device):
    model, together, outputs = model_of(a=Layer(), b=Layer()), threading.Barrier(4), []

    def work():
        outputs.extend(model(source_on(device)) for _ in range(50))
        together.wait()

    with memwatch.timeline(path):
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        for output in outputs:
            run_backward(output)
    trace = Trace(path)
    assert trace.shape("forward").split() == ["Sequential(a", "b)"] * 200
    assert len({span.track for span in trace.all(category="forward")}) == 4
    assert trace.shape("backward").split() == ["backward(Sequential(b", "a))"] * 200


def test_a_part_has_its_path_though_the_whole_is_never_called(path):
    model = model_of(encoder=model_of(layers=nn.ModuleList([Layer()])))
    with memwatch.timeline(path):
        model.encoder.layers[0](source_on("cpu"))
        for _ in range(50):
            nn.ReLU()(source_on("cpu"))
    assert Trace(path).shape("forward") == "encoder.layers.0" + " ReLU" * 50


def test_inference_between_a_forward_and_its_backward_does_not_lose_the_names(path):
    model, other = model_of(a=Layer()), nn.Identity()
    with memwatch.timeline(path):
        output = model(source_on("cpu"))
        for _ in range(70_000):
            other(output)
        run_backward(output)
    assert Trace(path).shape("backward") == "backward(Sequential(a))"


def test_a_backward_finds_its_modules_in_any_order_and_after_the_log_has_wrapped(path):
    models = {name: model_of(**{name: nn.Tanh()}) for name in "abcdefg"}
    source, other = source_on("cpu"), nn.Tanh()
    order = random.Random(0).choices(list(models), k=200)
    with memwatch.timeline(path.with_suffix(".earlier")):
        for _ in range(65_500):
            other(source)
    with memwatch.timeline(path):
        outputs = [(name, models[name](source)) for name in order]
        random.Random(1).shuffle(outputs)
        for _, output in outputs:
            run_backward(output)
    expected = " ".join(f"backward(Sequential({name}))" for name, _ in outputs)
    assert Trace(path).shape("backward") == expected


def test_odd_modules_are_named_and_none_of_their_code_runs(path):
    class Touchy(nn.Tanh):
        __class__ = property(lambda self: 1 / 0)

    class Duck:
        __slots__ = ()
        _compiled_call_impl, _call_impl = None, abs

    model, half_made = model_of(a=nn.Tanh(), module=Touchy()), nn.Tanh.__new__(nn.Tanh)
    model._modules.update({3: torch.tanh, "half": half_made})
    with memwatch.timeline(path):
        model.a(source_on("cpu")), model.module(source_on("cpu"))
        Duck.__call__ = nn.Module.__call__
        assert Duck()(-1) == 1
    assert Trace(path).shape("forward") == "a module Duck"


def test_no_module_or_tensor_is_kept_alive(path, device):
    gc.disable()
    with memwatch.timeline(path):
        model, source = model_of(a=Layer()), source_on(device)
        output = model(source)
        run_backward(output)
        references = [weakref.ref(each) for each in (model, model.a, source, output)]
        del model, source, output
        assert [reference() for reference in references] == [None] * 4


def test_timelines_overlap_and_follow_each_other(tmp_path):
    layer, source = Layer(), source_on("cpu")
    with memwatch.timeline(tmp_path / "outer"), memwatch.scope("all"):
        layer(source)
        with memwatch.timeline(tmp_path / "inner"):
            layer(source)
    layer(source)
    with memwatch.timeline(tmp_path / "later"):
        layer(source)
    assert [len(Trace(tmp_path / name).slices) for name in ("outer", "inner", "later")] == [3, 1, 1]


def test_a_file_that_cannot_be_made_is_a_clear_error(tmp_path):
    for bad, cause in ((tmp_path, "Is a directory"), ("/dev/null", "not a plain file")):
        with pytest.raises(memwatch.MemwatchError, match=cause), memwatch.timeline(bad):
            pass


def test_slices_wrappers_and_transforms_leave_a_models_names_alone(path):
    model, source = model_of(features=model_of(a=Layer(), b=Layer())), source_on("cpu")
    with memwatch.timeline(path):
        for _ in range(10):
            nn.ReLU()(source)
        model.features(source), model.features[:1](source), nn.Sequential(*model)(source)
        model(source)
    inner = "features(features.a features.b)"
    shapes = f"{inner} Sequential(features.a) Sequential({inner}) Sequential({inner})"
    assert Trace(path).shape("forward") == "ReLU " * 10 + shapes
    assert pickle.loads(pickle.dumps(nn.Module.__call__)) is nn.Module.__call__


@pytest.mark.job(MEMWATCH="1")
def test_the_peak_is_marked_with_its_lines(tmp_path, device):
    with memwatch.timeline(tmp_path / "a.pftrace"):
        kept, line = torch.empty(4 * MiB, device=device), sys._getframe().f_lineno
        torch.empty(MiB, device=device)
    (peak,) = Trace(tmp_path / "a.pftrace").all("peak")
    assert peak.args[f"test_spans.py:{line}"] == kept.nbytes
    assert peak.args["peak_bytes"] == peak.args["other"] == 20 * MiB
