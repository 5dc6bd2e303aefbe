"""Turns a job's steps into recordings. Its caller says where each step begins and ends."""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from memwatch._backends.spaces import find_space
from memwatch._holders.roots import frames_of, is_library_file
from memwatch._plan.messages import (
    PLAIN_LOOP,
    CannotPlanError,
    Event,
    Failure,
    Job,
    Loss,
    Probe,
    Recording,
    Shape,
    Update,
)
from memwatch._probe.batches import Samples, tensors_in
from memwatch._probe.changes import (
    Changes,
    compilations,
    forget_compiled_code,
    is_in_backward,
    patch,
    possible_changes,
)
from memwatch._probe.gradients import Gradients
from memwatch._probe.memory import Memory
from memwatch._probe.model import Model, live_optimizers, module_tensors, parameters_of
from memwatch._probe.observing import Observer
from memwatch._probe.repetition import Repetition
from memwatch._probe.trace import Trace, storage_of
from memwatch._probe.updates import measure_updates
from memwatch._runtime.dynamo import breaks_the_graph, skip_frame
from memwatch._sizes import format_size

# Gradients are dropped if they would take more than this share of the room beside the weights.
_GRADIENTS_SHARE = 0.4


def device_of(weights: Iterable[torch.Tensor]) -> torch.device:
    devices = {weight.device for weight in weights}
    if len(devices) != 1:
        names = " and ".join(sorted(map(str, devices)))
        raise CannotPlanError(f"The model is spread over {names}, and a plan is for one device.")
    return devices.pop()


class Recorder:
    """While it is open, optimizers do not update and ranks do not exchange gradients."""

    def __init__(
        self, weights: list[torch.Tensor], own_tensors: Iterable[torch.Tensor] = ()
    ) -> None:
        """`weights` find the model, until a step has shown it. `own_tensors` are the plan's."""
        import torch._dynamo  # noqa: F401  (as every optimizer does)

        self.device = device_of(weights)
        self.model = Model(weights)
        space = find_space(self.device)
        self._memory = Memory(space)
        self._addresses = self._memory.locate([*weights, *module_tensors()])
        # A recording has updates in place of the state that there is now.
        optimizers = live_optimizers()
        state = tensors_in([[*each.state.values()] for each in optimizers])
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        self._left_out = [*self._memory.locate([*state, *gradients, *own_tensors]).values()]
        self.trace = Trace(space)
        self.undo, self._undo_step = ExitStack(), ExitStack()
        self.undo.callback(self.trace.close)
        self.changes = Changes(self.device)
        self._gradients = Gradients(self.trace)
        self._notes: list[str] = []
        self.repetition = Repetition(optimizers)
        self._optimizers = self.repetition.optimizers
        self.on_training: Callable[[], None] | None = None  # before each backward and each update
        self._is_model_known = self._is_warm = self._is_spoiled = False
        self._compiled_sizes_vary = False
        self._updating: Optimizer | None = None
        self._depth = 0
        self._probe: Probe | None = None
        self.passes = self.updates = 0  # in this step
        self._intercept()
        self._drop_gradients_if_short(weights)

    def close(self) -> None:
        self._undo_step.close()
        self._show_weights()
        self.changes.set((), self.model)
        self.undo.close()

    def describe(self, samples: Samples, was_read_whole: bool, library: str = PLAIN_LOOP) -> Job:
        model, distributed = self.model, torch.distributed
        replicas = [m for m in model.modules if isinstance(m, DistributedDataParallel)]
        if not self.changes.names:
            self._weight_bytes = sum(each.size_bytes for each in model.weights(self.device))
            self._possible = tuple(possible_changes(model))
        return Job(
            device=find_space(self.device).name,
            gpu=self._memory.read_gpu(),
            shape=samples.shape,
            lengths=samples.lengths,
            was_read_whole=was_read_whole,
            setup_peak_bytes=self._memory.setup_peak_bytes,
            weight_bytes=self._weight_bytes,
            changes=self._possible,
            blocks=model.describe_blocks(),
            library=library,
            optimizer=type(self._optimizers[0]).__name__ if self._optimizers else "the optimizer",
            ranks=distributed.get_world_size() if distributed.is_initialized() else 1,
            is_from_transformers=bool(model.having("transformers", "GradientCheckpointingLayer")),
            has_adapters=bool(model.having("peft", "BaseTunerLayer")),
            is_sharded=any(
                model.having("torch", name) for name in ("FSDPModule", "FullyShardedDataParallel")
            ),
            is_replicated=bool(replicas),
            has_bucket_views=any(each.gradient_as_bucket_view for each in replicas),
            notes=tuple(self._notes),
            guesses=tuple(samples.guesses),
            joins_samples=samples.joins_samples,
        )

    def updates_of_each(self) -> float:
        """In this step, on average over the optimizers."""
        return self.updates / max(1, len(self._optimizers))

    def awaits_update(self) -> bool:
        """Whether the step must go on to another batch. Ask once for each."""
        observer = self._observer
        return self.repetition.awaits_update(observer.called.values() if observer else None)

    def spoil_step(self) -> None:
        """Neither it nor the next is recorded, since a recording needs what the last step left."""
        self._is_spoiled = True

    def begin_step(self, probe: Probe) -> None:
        before, self._probe = self._probe, probe
        if probe != before:
            self._measured: dict[int, dict[str, Update]] = {}
            self._memory.empty_cache()
        if probe.changes != self.changes.names:
            with self.trace.aside():
                self.changes.set(probe.changes, self.model)
        if not before or (before.changes, before.is_compiled) != (probe.changes, probe.is_compiled):
            self._is_warm = False
            if probe.is_compiled:
                forget_compiled_code(self._compiled_sizes_vary)
        elif probe.is_compiled and probe.shape != before.shape:
            self._compiled_sizes_vary = True
        self._observer = None
        if not probe.is_compiled:
            self._undo_step.enter_context(torch.compiler.set_stance("force_eager"))
            self._observer = Observer(self.device, self._undo_step)
        self._compilations = compilations()
        self._gradient_units: dict[int, int] = {}
        self.passes = self.updates = 0
        self._is_spoiled = False
        self.repetition.begin_step()
        self.changes.enter_forward()

    def end_step(self) -> Recording | None:
        """None for a step that may have filled caches or compiled code. Take another."""
        assert self._probe
        self.changes.leave_forward()
        self._undo_step.close()
        self.repetition.end_step()
        if not self._is_model_known:
            self._find_model()
        if self._memory.has_graphs():
            raise CannotPlanError(
                "The job replays CUDA graphs, whose memory is not allocated step by step. Plan it "
                f"without them. Its weights take {format_size(self._weight_bytes)}."
            )
        tensors = self.model.tensors()
        numbers = {self.trace.number_of(t) for t in tensors if t.device == self.device}
        recording, excess_bytes = self.trace.end_step(
            self._probe.shape, numbers, self._gradient_units
        )
        was_warm, self._is_warm = self._is_warm, not self._is_spoiled
        if not was_warm or self._is_spoiled or compilations() != self._compilations:
            return None
        return self._completed(recording, tensors, excess_bytes)

    def abandon_step(self) -> None:
        """After the job has raised."""
        self.changes.leave_forward()
        self._undo_step.close()
        self._show_weights()
        for weight in self.model.tensors():
            weight.grad = None
        self.trace.end_step(Shape(0), set(), {})
        self._depth, self._is_warm = 0, False

    def _completed(
        self, recording: Recording, tensors: list[torch.Tensor], excess_bytes: int
    ) -> Recording:
        weights = (self._addresses.get(id(tensor), 0) for tensor in tensors)
        older_bytes = (
            self._memory.older_bytes(but_for=[*weights, *self._left_out]) - self._bucket_bytes
        )
        spare_bytes = self._memory.spare_bytes()
        measured = [self._measured.get(n, {}) for n in range(len(self._optimizers))]
        names = {name for each in measured for name in each}
        idle = Update([], [], [], [])
        recording = replace(
            recording,
            weights=self.model.weights(self.device),
            older_bytes=max(0, older_bytes),
            updates={n: [each.get(n) or each.get("", idle) for each in measured] for n in names},
            spare_bytes=spare_bytes and spare_bytes - excess_bytes,
        )
        if observer := self._observer:
            recording.autocast, recording.would_compile = observer.autocast, observer.would_compile
            recording.inputs, recording.given_shapes = dict(observer.inputs), observer.given_shapes
            positions, classes = observer.logits
            heads = [
                t.nbytes for t in tensors if t.requires_grad and t.dim() == 2 and classes in t.shape
            ]
            recording.loss = Loss(positions, classes, max(heads, default=0)) if classes else None
        return recording

    def _find_model(self) -> None:
        """It is what the optimizers update, or else what was called."""
        called = self._observer.called.values() if self._observer else ()
        weights = parameters_of(self._optimizers) or [
            p for m in called for p in m.parameters(False)
        ]
        if weights and (device := device_of(weights)) != self.device:
            raise CannotPlanError(
                f"The model moved from {self.device} to {device} after its first batch."
            )
        if weights and not self.changes.names:
            self.model = Model(weights)
        self._is_model_known = True

    def _drop_gradients_if_short(self, weights: list[torch.Tensor]) -> None:
        trained = [weight for weight in weights if weight.requires_grad]
        trained_bytes = sum(
            storage_of(w).nbytes() for w in trained if not torch.nn.parameter.is_lazy(w)
        )
        is_replicated = any(isinstance(m, DistributedDataParallel) for m in self.model.modules)
        self._bucket_bytes = trained_bytes if is_replicated else 0
        spare_bytes = self._memory.spare_bytes()
        is_plain = all(type(weight) is torch.nn.Parameter for weight in trained)
        if spare_bytes is not None and is_plain and trained_bytes > _GRADIENTS_SHARE * spare_bytes:
            self._gradients.drop_from_now_on(trained, self.undo)

    def _intercept(self) -> None:
        undo, backward, forward = (
            self.undo,
            torch.autograd.backward,
            DistributedDataParallel.forward,
        )

        @skip_frame
        def noting_backward(*args: Any, **kwargs: Any) -> None:
            if is_in_backward():  # reentrant checkpointing's
                return backward(*args, **kwargs)
            self.changes.leave_forward()
            self._note_training()
            backward(*args, **kwargs)
            self._end_pass()

        @skip_frame
        def forward_alone(module: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
            with module.no_sync():
                return forward(module, *args, **kwargs)  # type: ignore[no-untyped-call]

        def step_whatever_the_gradients(
            _: Any, optimizer: Any, __: Any, *args: Any, **kwargs: Any
        ) -> Any:
            return optimizer.step(*args, **kwargs)

        patch(undo, torch.autograd, "backward", noting_backward)
        patch(undo, DistributedDataParallel, "forward", forward_alone)
        patch(undo, torch.amp.GradScaler, "_maybe_opt_step", step_whatever_the_gradients)
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        undo.callback(register_optimizer_step_post_hook(self._after_step).remove)
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # of global hooks, and of what a probe's changes do
        if torch.backends.cudnn.benchmark:
            undo.callback(setattr, torch.backends.cudnn, "benchmark", True)
            torch.backends.cudnn.benchmark = False
            self._notes.append(
                "cudnn.benchmark was off for the plan. With it on, the first step also borrows "
                "whatever is free to try kernels, and those that it picks may take more."
            )

    @breaks_the_graph
    def _note_training(self) -> None:
        if self.on_training:
            self.on_training()

    @breaks_the_graph
    def _end_pass(self) -> None:
        self.passes += 1
        self.trace.mark(Event.END_OF_BACKWARD)
        self.changes.enter_forward()

    @breaks_the_graph
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self._depth += 1
        if self._depth > 1:  # a parent class's step, a wrapped optimizer's, or one that is measured
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._stand_in_for_update(optimizer, optimizer.step)
            return None
        if isinstance(optimizer, torch.optim.LBFGS):
            raise CannotPlanError(
                "LBFGS keeps a history that grows, so no few steps show its peak."
            )
        loss = closure()
        self._stand_in_for_update(optimizer, lambda: optimizer.step(lambda: loss))
        return args[:1], {**kwargs, "closure": lambda: loss}

    def _stand_in_for_update(self, optimizer: Optimizer, step: Callable[[], object]) -> None:
        """Marks the update's place, and leaves the optimizer no weights to update."""
        self.changes.leave_forward()
        self._note_training()
        number = self.repetition.note_update(optimizer)
        self.trace.mark(Event.UPDATE, number)
        units = self.model.units()
        for weight in parameters_of([optimizer]):
            if weight.grad is not None:
                self._gradient_units[self._gradients.number_of(weight.grad)] = units.get(
                    id(weight), 0
                )
        if self._probe and self._probe.measures_updates and number not in self._measured:
            spare_bytes = self._memory.spare_bytes()
            self._measured[number] = measure_updates(optimizer, step, self.trace, spare_bytes)
            self._depth = 1  # a step that raised has run no hook at its end
        self._updating, self._hidden = optimizer, [g["params"] for g in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"] = []

    @breaks_the_graph
    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._show_weights()
            self.updates += 1
            self.changes.enter_forward()

    def _show_weights(self) -> None:
        if optimizer := self._updating:
            for group, weights in zip(optimizer.param_groups, self._hidden, strict=True):
                group["params"] = weights
        self._updating = None


def failure_of(error: BaseException) -> Failure:
    first_line = str(error).strip().partition("\n")[0][:300]
    is_oom = isinstance(error, torch.OutOfMemoryError) or "out of memory" in first_line
    reason = f"{type(error).__name__}: {first_line}".rstrip(": .")
    places = [
        f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        for frame, line in frames_of(error.__traceback__)
        if not is_library_file(frame.f_code.co_filename)
    ]
    where = f" (at {places[-1]})" if places else ""
    return Failure(reason + where, is_oom or "ALLOC_FAILED" in first_line)
