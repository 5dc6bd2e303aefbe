"""torch.compile, with memwatch in each of its modes."""

import copy
import json
import pickle
import re

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import memwatch
from tests.support import MiB, block
from tests.timeline.traces import Trace, model_of

JOB = """
import json, torch
from torch import nn
{late}
class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.fc, self.breaks = nn.Linear(4, 4), breaks
    def __call__(self, x):  # as transformers' layers do
        return super().__call__(x)
    def forward(self, x):
        x = self.fc(x).relu()
        if self.breaks:
            torch._dynamo.graph_break()
        return x + 1
class Plain(nn.Module):
    def __init__(self, *inner):
        super().__init__()
        self.inner = nn.ModuleList(inner)
    def forward(self, x):
        for each in self.inner:
            x = each(x)
        return x.sin()
class Broken(Plain):
    def forward(self, x):
        return self.inner[1](self.inner[0](x))
graphs, losses = [], []
def backend(graph, inputs):
    graphs.append(graph.code)
    return graph
torch.manual_seed(0)
in_place, captured = Plain(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 4)
in_place.compile(backend=backend, fullgraph=True)
compiled = [
    in_place,
    torch.compile(Plain(Block(False), Block(False)), backend=backend, fullgraph=True),
    torch.compile(Broken(Block(True), nn.Linear(4, 4)), backend=backend),
    torch.compile(nn.Sequential(nn.Linear(4, 4)), backend=backend, fullgraph=True),
    torch.compile(lambda x: captured(x) * 2, backend=backend, fullgraph=True),
]
for _ in range(3):
    for each in compiled:
        (loss := each(torch.ones(4)).sum()).backward()
        losses.append(loss.item())
optimizer = torch.optim.SGD(captured.parameters(), momentum=0.9)
step = torch.compile(lambda: optimizer.step(lambda: 1), backend=backend)
losses += [step(), step(), step(), captured.weight.sum().item()]
counters = torch._dynamo.utils.counters
print(json.dumps([graphs, losses, counters["frames"], sum(counters["graph_break"].values())]))
"""


def test_no_mode_adds_a_graph_break_a_recompile_or_a_warning(python, tmp_path):
    (tmp_path / "job.py").write_text(JOB.format(late=""))
    (tmp_path / "late.py").write_text(
        JOB.format(late="import memwatch, torch._dynamo; memwatch.timeline('late').__enter__()")
    )
    runs = [
        python.start("job.py"),
        python.start("job.py", MEMWATCH=1),
        python.start("job.py", MEMWATCH_TIMELINE="traces", MEMWATCH_MODULES=1),
        python.start("late.py"),
    ]
    plain, *others = (
        (json.loads(done.stdout), re.sub(r"(?m)^W\d+ \S+ \d+", "", done.stderr))  # a time and a PID
        for done in map(python.finish, runs)
    )
    assert others == [plain] * 3
    step = "Plain Plain Broken Sequential compiled <lambda>"
    for path in (*(tmp_path / "traces").iterdir(), tmp_path / "late"):
        trace = Trace(path)
        assert trace.shape("forward") == " ".join([step] * 3 + ["compiled <lambda>(SGD)"] * 3)
        assert trace.shape("backward").count("backward(Plain)") == 6


@pytest.mark.job
@pytest.mark.preload("torch._dynamo")
def test_a_timeline_begun_after_compiling_recompiles_nothing_and_shows_regions(path):
    counter, inner = CompileCounterWithBackend("aot_eager"), model_of(a=nn.Linear(4, 4))
    model = model_of(eager=nn.Tanh(), fast=torch.compile(inner, backend=counter))

    @torch.compile(backend=counter)
    def step(source):
        return inner(source).sin()

    def run():
        step(model(torch.ones(4, requires_grad=True))).sum().backward()

    run()
    with torch.compiler.set_stance("fail_on_recompile"):
        with memwatch.timeline(path):
            run()
        run()
    trace = Trace(path)
    assert trace.shape("forward") == "Sequential(eager fast) compiled step"
    assert trace.shape("backward") == "backward(compiled step Sequential(fast eager))"


@pytest.mark.parametrize(
    "mode", ["off", pytest.param("on", marks=pytest.mark.job(MEMWATCH_MODULES="1"))]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.job
@pytest.mark.preload("torch._dynamo")
def test_inductor_compiles_the_calls_whole_and_no_figure_is_wrong(mode, device):
    decorator, made_outside = memwatch.scope("decorated"), memwatch.scope("outside")
    double = decorator(lambda source: source * 2)

    can_enter_outer_objects = torch.__version__ >= "2.14"

    def outside():
        return made_outside if can_enter_outer_objects else memwatch.scope()

    @torch.compile(fullgraph=True)
    def step(source):
        memwatch.reset_peaks()
        with memwatch.scope("inside") as made_inside, outside():
            memwatch.mark("here")
            result = checkpoint(double, source, use_reentrant=False) + 1
        return result, made_inside.peak_increase_bytes

    source = torch.ones(4 * MiB, device=device)
    step(source)
    with torch.compiler.set_stance("fail_on_recompile"):
        with made_outside:
            block(16, device)
        assert made_outside.peak_increase_bytes == 16 * MiB
        with memwatch.scope("round") as outer:
            result, inside = step(source)
    assert result.eq(3).all()
    assert outer.peak_increase_bytes == outer.retained_bytes == 16 * MiB
    assert (made_outside.retained_bytes is None) == can_enter_outer_objects
    assert inside is decorator.peak_increase_bytes is None
    assert memwatch.snapshot().peak_allocated_bytes is None
    memwatch.reset_peaks()
    assert memwatch.snapshot().peak_allocated_bytes == memwatch.snapshot().allocated_bytes


@pytest.mark.job
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.preload("torch._dynamo")
def test_a_snapshot_in_compiled_code_is_live_or_a_clear_error():
    def step(source):
        with memwatch.scope("broken"):
            return source + 1, memwatch.snapshot("cpu").allocated_bytes

    def unscoped(source):
        return source + 1, memwatch.snapshot("cpu").allocated_bytes

    source, kept = torch.ones(4), []
    for function in (step, unscoped):
        compiled, seen = torch.compile(function, backend="eager"), []
        for _ in range(4):
            kept.append(block(1, "cpu"))
            seen.append(compiled(source)[1])
        assert [size - seen[1] for size in seen[1:]] == [0, MiB, 2 * MiB]
    torch._dynamo.reset()
    with pytest.raises(Exception, match="memwatch reads live values here"):
        torch.compile(unscoped, backend="eager", fullgraph=True)(source)


@pytest.mark.job(MEMWATCH_MODULES="1")
@pytest.mark.preload("torch._dynamo")
def test_other_tracers_and_copies_see_the_model_as_it_is():
    model, source = model_of(a=nn.Linear(4, 4), b=nn.ReLU()), torch.ones(4)
    expected, has_torchscript = model(source), torch.__version__ < "2.16"
    for other in (
        torch.fx.symbolic_trace(model),
        *([torch.jit.script(model), torch.jit.trace(model, source)] if has_torchscript else []),
        torch.export.export(model, (source,), strict=True).module(),
        torch.export.export(model, (source,), strict=False).module(),
        pickle.loads(pickle.dumps(torch.compile(model, backend="eager"))),
        copy.deepcopy(torch.compile(model, backend="eager")),
    ):
        assert other(source).equal(expected)
