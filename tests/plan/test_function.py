"""memwatch.plan(), whose predictions are then tried in the same process."""

import copy
import gc
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import memwatch
from memwatch._plan import measuring
from memwatch._plan.messages import Shape
from tests.plan.jobs import VOCABULARY, checkpoint_blocks, chunked_loss_of, decoder, loss_of
from tests.support import MiB

pytestmark = [pytest.mark.job, pytest.mark.preload("torch._dynamo")]


@pytest.fixture(autouse=True)
def _quick_searches(monkeypatch):
    """A plan searches all objects several times, and nearly all here are torch's own."""
    gc.freeze()
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 0)
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def tokens(batch, length):
    return torch.randint(VOCABULARY, (batch, length))


def make_step(*changes, make_model=decoder, loss=loss_of, optimizer=torch.optim.AdamW):
    model = make_model().to(torch.bfloat16 if "bf16 weights" in changes else None)
    if "checkpointing" in changes:
        checkpoint_blocks(model)
    loss = chunked_loss_of if "chunked loss" in changes else loss
    updater = optimizer(
        model.parameters(), **{"fused": True} if "fused optimizer" in changes else {}
    )

    def step(batch):
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in changes):
            value = loss(model, batch)
        value.backward()
        updater.step(), updater.zero_grad()

    return step


def real_peak(make_batch, *changes, **parts):
    gc.collect()  # or an earlier model could be freed within the scope
    with memwatch.scope() as scope:
        step = make_step(*changes, **parts)
        for _ in range(2):
            step(make_batch())
    return scope.peak_increase_bytes


def assert_holds(option, make_batch, share, **parts):
    real_bytes = real_peak(make_batch, *option.changes, **parts)
    assert option.peak_allocated_bytes == pytest.approx(real_bytes, rel=share), option


def test_each_change_and_the_least_combination_hold_when_they_are_extrapolated(monkeypatch):
    monkeypatch.setattr(measuring, "_WORK_BYTES_ON_THE_HOST", 0)
    plan = memwatch.plan(make_step(), tokens(4, 64), gpu="4MiB", batch_size=6, length=200)
    base, *singles, combination = plan.options
    assert base.basis == "extrapolated from batch 2 and length 96"
    assert_holds(base, lambda: tokens(6, 200), 0.01)
    assert not any(option.fits for option in (base, *singles))
    assert len(combination.changes) > 1
    assert combination.fits
    assert real_peak(lambda: tokens(6, 200), *combination.changes) <= 4 * MiB
    for option in (*singles, combination):
        if option.changes != ("8-bit optimizer",):
            assert_holds(option, lambda: tokens(6, 200), 0.10)
    squares = [row for row in plan.growth if row.length_power == 2]
    assert {row.line.partition(":")[0] for row in squares} == {"jobs.py"}
    assert sum(row.size_bytes for row in squares) == 3 * 6 * 200 * 200 * 4
    assert "batch x length²" in str(plan)


@pytest.mark.parametrize("batch", [1, 2, 5])
def test_the_largest_batch_fits_and_one_more_does_not(batch):
    parts = {"make_model": lambda: decoder(depth=1).double()}
    base = memwatch.plan(make_step(**parts), tokens(batch, 32), gpu=6 * MiB).options[0]
    assert_holds(base, lambda: tokens(batch, 32), 0.01, **parts)
    assert real_peak(lambda: tokens(base.largest_batch, 32), **parts) <= 6 * MiB
    assert real_peak(lambda: tokens(base.largest_batch + 1, 32), **parts) > 6 * MiB


@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, torch.optim.Adafactor, torch.optim.SGD])
def test_other_optimizers(optimizer):
    parts = {"make_model": lambda: decoder(64, depth=1).double(), "optimizer": optimizer}
    plan = memwatch.plan(make_step(**parts), tokens(2, 16))
    assert_holds(plan.options[0], lambda: tokens(2, 16), 0.01, **parts)


def test_a_loss_that_grows_with_the_square_of_the_batch(monkeypatch):
    def contrastive(model, rows):
        return (model(rows) @ model(rows).T).softmax(1).sum()

    monkeypatch.setattr(measuring, "_WORK_BYTES_ON_THE_HOST", 0)
    parts = {"make_model": lambda: nn.Linear(8, 8).double(), "loss": contrastive}
    plan = memwatch.plan(make_step(**parts), torch.ones(8, 8).double(), batch_size=500)
    assert_holds(plan.options[0], lambda: torch.ones(500, 8).double(), 0.01, **parts)


def compilations():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def compiled(model):
    return torch.compile(model, backend="aot_eager_decomp_partition")


def test_compiled_code_is_measured_with_one_compilation():
    def make_model():
        layers = nn.Linear(8, 512), nn.ReLU(), nn.Tanh(), nn.Linear(512, 8)
        return compiled(nn.Sequential(*layers).double())

    parts = {"make_model": make_model, "loss": lambda model, rows: model(rows).sum()}
    base = memwatch.plan(make_step(**parts), torch.ones(200, 8).double(), gpu="64MiB").options[0]
    assert (compilations(), base.basis) == (1, "measured")
    assert_holds(base, lambda: torch.ones(200, 8).double(), 0.01, **parts)
    largest_bytes = real_peak(lambda: torch.ones(base.largest_batch, 8).double(), **parts)
    assert 63 * MiB < largest_bytes <= 64 * MiB


def test_compiled_activations_are_told_from_gradients_of_the_same_size(monkeypatch):
    """At batch 4 and length 16, a hidden state has as many elements as a square weight."""
    parts = {"make_model": lambda: compiled(decoder(64, depth=1).double())}
    base = memwatch.plan(make_step(**parts), tokens(4, 16), gpu="16MiB").options[0]
    assert compilations() == 1
    assert base.basis.startswith("extrapolated")
    assert_holds(base, lambda: tokens(4, 16), 0.01, **parts)
    largest_bytes = real_peak(lambda: tokens(base.largest_batch, 16), **parts)
    assert 15.5 * MiB < largest_bytes <= 16 * MiB

    monkeypatch.setattr(measuring, "_WORK_BYTES_ON_THE_HOST", 0)
    longer = memwatch.plan(make_step(**parts), tokens(4, 64), length=1000).options[0]
    assert_holds(longer, lambda: tokens(4, 1000), 0.01, **parts)


def test_compiled_blocks_that_eager_mode_lacks_are_measured_at_several_shapes():
    class Widening(nn.Linear):
        def forward(self, rows):
            copies = 173 if torch.compiler.is_compiling() else 1
            return super().forward(rows).repeat(1, copies).tanh()

    parts = {
        "make_model": lambda: compiled(Widening(8, 8).double()),
        "loss": lambda model, rows: model(rows).sum(),
    }
    base = memwatch.plan(make_step(**parts), torch.ones(50, 8).double(), gpu="8MiB").options[0]
    assert compilations() == 2
    largest_bytes = real_peak(lambda: torch.ones(base.largest_batch, 8).double(), **parts)
    assert 7.9 * MiB < largest_bytes <= 8 * MiB


def test_a_combination_that_is_far_too_large_is_not_compiled():
    """The weights decide here, so checkpointing with autocast is of no use."""
    parts = {"make_model": lambda: compiled(decoder(80, depth=2))}
    limit_bytes = int(0.8 * real_peak(lambda: tokens(2, 8), "bf16 weights", **parts))
    before = compilations()

    plan = memwatch.plan(make_step(**parts), tokens(2, 8), gpu=limit_bytes)

    fitting = [option.changes for option in plan.options if option.fits]
    assert fitting == [("bf16 weights", "8-bit optimizer")]
    assert compilations() - before == len(["as it is", "checkpointing", "autocast", "bf16 weights"])


def test_a_batch_of_1_never_stands_for_a_larger_one(monkeypatch):
    """It needs fewer copies than any other."""
    measurer = measuring.Measurer(None, (), Shape(2, 1000), tried=[Shape(1, 96)])
    monkeypatch.setattr(measurer, "_largest_safe_shape", lambda _: Shape(2, 96))
    assert measurer._large_shape(None) == Shape(2, 96)


def test_allocations_that_depend_on_the_data_get_no_plan():
    def loss_of_some(model, batch):
        return loss_of(model, batch[:, : 4 + int(batch[0, 0]) % 24])

    batch = torch.arange(4 * 32).view(4, 32) * 3 % 131
    with pytest.raises(memwatch.MemwatchError, match=r"depends on its data.*jobs.py.*its peak was"):
        memwatch.plan(make_step(loss=loss_of_some), batch, batch_size=64)


def test_a_path_that_only_long_inputs_take_is_found():
    def loss_with_a_window(model, batch):
        scores = model[0](batch) @ model[0](batch).mT if batch.shape[1] > 70 else torch.zeros(1)
        return loss_of(model, batch) + scores.repeat(1, 1, 8).tanh().sum()

    parts = {"make_model": lambda: decoder(depth=1).double(), "loss": loss_with_a_window}
    base = memwatch.plan(make_step(**parts), tokens(5, 100), gpu="40MiB").options[0]
    assert real_peak(lambda: tokens(base.largest_batch, 100), **parts) <= 40 * MiB
    assert real_peak(lambda: tokens(base.largest_batch + 1, 100), **parts) > 40 * MiB


def test_growth_that_follows_no_law_gets_no_figure(monkeypatch):
    def cubic(model, rows):
        return (model(rows).sum() * torch.ones(len(rows) ** 3, 1000)).tanh().exp().sin().cos().sum()

    monkeypatch.setattr(measuring, "_WORK_BYTES_ON_THE_HOST", 0)
    step = make_step(make_model=lambda: nn.Linear(8, 8).double(), loss=cubic)
    with pytest.raises(memwatch.MemwatchError, match="grow by no rule"):
        memwatch.plan(step, torch.ones(8, 8).double(), batch_size=64)


def test_a_step_that_needs_its_own_length_or_batch():
    def flat():
        return nn.Sequential(nn.Embedding(VOCABULARY, 4), nn.Flatten(), nn.Linear(80, 1)).double()

    plan = memwatch.plan(make_step(make_model=flat, loss=lambda m, x: m(x).sum()), tokens(8, 20))
    assert plan.length is None
    assert "Its length is taken as fixed" in plan.notes[0]
    step = make_step(make_model=flat, loss=lambda model, x: model(x).view(8).sum())
    with pytest.raises(
        memwatch.MemwatchError,
        match=r"cut to batch 2: RuntimeError.*\(at test_function.py:\d+\).*its peak was",
    ):
        memwatch.plan(step, tokens(8, 20))


def small_model():
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64)).double()


def rows_of(batch):
    return torch.ones(batch, 64).double()


def test_inputs_that_a_setting_sizes_get_a_plan_only_for_the_jobs_own_batch():
    def with_noise(model, rows):
        return model(rows).sum() + model(rows_of(512)).sum()

    parts = {"make_model": small_model, "loss": with_noise}
    with pytest.raises(memwatch.MemwatchError, match=r"keep 512 rows.* its peak was"):
        memwatch.plan(make_step(**parts), rows_of(512), batch_size=2048)
    option = memwatch.plan(make_step(**parts), rows_of(512), gpu="1GiB").options[0]
    assert (option.fits, option.largest_batch) == (True, None)
    assert_holds(option, lambda: rows_of(512), 0.03, **parts)


@pytest.mark.parametrize(
    ("own_batch", "other_rows"),
    [(512, len), (384, lambda _: 512)],
    ids=["their size is taken from the batch", "the job has another batch size"],
)
def test_either_cure_for_such_inputs_gives_a_plan_that_holds(own_batch, other_rows):
    def loss(model, rows):
        return model(rows).sum() + model(rows_of(other_rows(rows))).sum()

    parts = {"make_model": small_model, "loss": loss}
    option = memwatch.plan(make_step(**parts), rows_of(own_batch), batch_size=2048).options[0]
    assert_holds(option, lambda: rows_of(2048), 0.03, **parts)


def test_rows_that_a_setting_adds_to_the_batch_are_noticed_too():
    step = make_step(make_model=small_model, loss=lambda m, x: m(torch.cat([x, rows_of(64)])).sum())
    with pytest.raises(memwatch.MemwatchError, match="keep 64 rows"):
        memwatch.plan(step, rows_of(64), batch_size=256)


def test_one_samples_rows_that_are_as_many_as_the_batch_are_no_setting():
    parts = {"make_model": small_model, "loss": lambda model, x: model(x.flatten(0, 1)).sum()}
    plan = memwatch.plan(make_step(**parts), torch.ones(4, 4, 64).double(), batch_size=1)
    assert_holds(plan.options[0], lambda: torch.ones(1, 4, 64).double(), 0.03, **parts)


def test_a_job_whose_batch_must_divide_its_queue_is_planned():
    def with_queue(model, rows):
        assert 1024 % len(rows) == 0
        return model(rows).sum()

    parts = {"make_model": small_model, "loss": with_queue}
    option = memwatch.plan(make_step(**parts), rows_of(64), batch_size=256).options[0]
    assert_holds(option, lambda: rows_of(256), 0.03, **parts)


def test_learned_prototypes_that_are_as_many_as_the_batch_are_no_setting():
    def with_prototypes(model, rows):
        return (model(rows) @ model(model[0].weight[:64] * 2).T).sum()

    parts = {"make_model": small_model, "loss": with_prototypes}
    option = memwatch.plan(make_step(**parts), rows_of(64), batch_size=256).options[0]
    assert_holds(option, lambda: rows_of(256), 0.03, **parts)


def test_a_batch_of_2_that_has_no_room_to_grow_is_not_put_down_to_a_setting(monkeypatch):
    monkeypatch.setattr(measuring.Measurer, "_is_safe", lambda _, __, shape: shape.batch <= 2)

    def tight(model, rows):
        if len(rows) > 2:
            raise torch.OutOfMemoryError
        return model(rows).sum()

    plan = memwatch.plan(make_step(make_model=small_model, loss=tight), rows_of(2), gpu="1GiB")
    assert not [note for note in plan.notes if "setting" in note]


def test_positions_that_are_as_many_as_the_batch_are_no_setting():
    def with_positions(model, rows):
        return model[1](rows + model[0](torch.arange(len(rows[0])))).sum()

    def make_model():
        return nn.ModuleList([nn.Embedding(32, 64), small_model()]).double()

    step = make_step(make_model=make_model, loss=with_positions)
    assert memwatch.plan(step, torch.ones(32, 32, 64).double(), gpu="1GiB").options[0].largest_batch


def make_periodic_step(updates_every=1, penalises_every=None):
    model, calls = small_model(), itertools.count(1)
    optimizer = torch.optim.Adam(model.parameters())

    def step(rows):
        call = next(calls)
        model(rows).sum().backward()
        if penalises_every and call % penalises_every == 0:
            model(rows).square().sum().backward()
        if call % updates_every == 0:
            optimizer.step(), optimizer.zero_grad()

    return step


def test_a_function_that_updates_at_every_fourth_call():
    base = memwatch.plan(make_periodic_step(4), rows_of(8)).options[0]
    with memwatch.scope() as scope:
        step = make_periodic_step(4)
        for _ in range(8):
            step(rows_of(8))
    assert base.peak_allocated_bytes == pytest.approx(scope.peak_increase_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("periods", "message"), [((1000,), "Adam made no update in 64"), ((1, 3), "steps differ")]
)
def test_steps_that_do_not_repeat_get_no_plan(periods, message):
    with pytest.raises(memwatch.MemwatchError, match=message):
        memwatch.plan(make_periodic_step(*periods), rows_of(8))


def test_inputs_that_cannot_be_resized_get_no_plan():
    step = make_periodic_step()
    batch = SimpleNamespace(inner=SimpleNamespace(rows=rows_of(8)), ids=torch.arange(8))
    with pytest.raises(memwatch.MemwatchError, match="Nothing in the model grows"):
        memwatch.plan(lambda batch: step(batch.inner.rows), batch, batch_size=256)


def test_a_teacher_that_was_never_counted_is_in_the_peak():
    step = make_periodic_step()
    alone = memwatch.plan(step, rows_of(8)).options[0].peak_allocated_bytes
    teacher = nn.Module()
    teacher.register_buffer("table", torch.frombuffer(bytearray(4 * MiB), dtype=torch.uint8))
    both = memwatch.plan(step, rows_of(8)).options[0].peak_allocated_bytes
    assert both - alone == pytest.approx(4 * MiB, rel=0.01)


def test_bf16_weights_are_planned_beside_a_teacher_that_stays_in_float32():
    teacher = nn.Linear(512, 512)

    def distil(student, rows):
        with torch.no_grad():
            target = teacher(rows)
        return (student(rows) - target).square().mean()

    def as_a_user_would(student, rows):
        return distil(lambda rows: student(rows.bfloat16()), rows)

    def student():
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))

    plan = memwatch.plan(make_step(make_model=student, loss=distil), torch.ones(64, 512))
    (option,) = (each for each in plan.options if each.changes == ("bf16 weights",))
    parts = {"make_model": student, "loss": as_a_user_would}
    real_bytes = real_peak(lambda: torch.ones(64, 512), "bf16 weights", **parts)
    assert option.peak_allocated_bytes == pytest.approx(real_bytes + teacher.weight.nbytes, rel=0.1)
    assert not teacher._forward_pre_hooks


def test_a_lazy_module_is_left_as_it_is():
    model = nn.LazyLinear(4)
    with pytest.raises(memwatch.MemwatchError, match="Call it once"):
        memwatch.plan(lambda rows: model(rows).sum().backward(), torch.ones(8, 3))
    assert model(torch.ones(8, 3)).shape == (8, 4)


def test_a_leak_is_noted():
    kept, step = [], make_step(make_model=lambda: decoder(depth=1).double())
    plan = memwatch.plan(lambda batch: (step(batch), kept.append(torch.ones(MiB))), tokens(2, 16))
    assert "Each step kept 4.00 MiB more" in plan.notes[0]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_training_goes_on_as_if_there_had_been_no_plan(is_interrupted):
    def train(plans):
        torch.manual_seed(0), random.seed(0)
        layers = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()) for _ in range(2)]
        model, calls = nn.Sequential(*layers), []
        average = copy.deepcopy(model).requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)

        def step(rows):
            if calls.append(None) or (plans and is_interrupted and len(calls) == 17):
                raise KeyboardInterrupt
            optimizer.zero_grad()
            scaler.scale(model(rows).sum() * random.random()).backward()
            scaler.step(optimizer), scaler.update(), scheduler.step()
            average[0][0].weight.lerp_(model[0][0].weight.detach().float(), 0.5)

        batch = torch.randn(6, 8)
        step(batch)
        addresses = [weight.data_ptr() for weight in model.parameters()]
        if plans and is_interrupted:
            with pytest.raises(KeyboardInterrupt):
                memwatch.plan(step, batch)
        elif plans:
            assert all(each.peak_allocated_bytes for each in memwatch.plan(step, batch).options)
        assert addresses == [weight.data_ptr() for weight in model.parameters()]
        gradients = [weight.grad.clone() for weight in model.parameters()]
        step(batch), step(batch)
        state = optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"], scaler.get_scale()
        return gradients, model.state_dict(), average.state_dict(), state, torch.rand(1)

    torch.testing.assert_close(train(plans=True), train(plans=False), rtol=0, atol=0)
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.stress
@pytest.mark.long  # thawing all of torch's objects copies the fork's memory
def test_a_model_that_the_collector_has_frozen_is_found(monkeypatch):
    monkeypatch.undo()
    step = make_step(make_model=lambda: decoder(depth=1).double())
    gc.freeze()
    assert memwatch.plan(step, tokens(2, 16)).options[0].peak_allocated_bytes
    assert gc.get_freeze_count()


def test_bad_arguments():
    step = make_step()
    with pytest.raises(TypeError, match="step must be a function"):
        memwatch.plan(None, tokens(2, 8))
    with pytest.raises(ValueError, match="batch_size must be a whole number above 0, not 0"):
        memwatch.plan(step, tokens(2, 8), batch_size=0)
    with pytest.raises(TypeError, match="step must take a batch"):
        memwatch.plan(lambda: None, tokens(2, 8))
    with pytest.raises(ValueError, match="gpu=24 is under 1 MiB"):
        memwatch.plan(step, tokens(2, 8), gpu=24)
    with pytest.raises(memwatch.MemwatchError, match="batch is empty"):
        memwatch.plan(step, tokens(0, 8))
    with pytest.raises(memwatch.MemwatchError, match="no backward pass"):
        memwatch.plan(lambda batch: None, tokens(2, 8))
    with pytest.raises(ValueError, match="use a size such as"):
        memwatch.plan(step, tokens(2, 8), gpu="large")
    with pytest.raises(memwatch.MemwatchError, match="a str, has no tensor"):
        memwatch.plan(step, "text")
    with pytest.raises(memwatch.MemwatchError, match="batches have none"):
        memwatch.plan(step, torch.ones(2, 3, 8, 8), length=64)
