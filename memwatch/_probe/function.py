"""memwatch.plan(): a plan for a function and an example batch, made in the caller's process."""

import gc
import inspect
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import torch

from memwatch._plan.messages import BF16_WEIGHTS, CannotPlanError, Failure, Job, Probe, Recording
from memwatch._plan.planner import Request, make_plan
from memwatch._plan.result import Plan
from memwatch._probe.batches import Samples
from memwatch._probe.model import live_optimizers, module_tensors, parameters_of
from memwatch._probe.recorder import Recorder, failure_of
from memwatch._probe.saving import restoring
from memwatch._runtime.dynamo import breaks_the_graph
from memwatch._sizes import parse_size

_MAX_STEPS_FOR_A_PROBE = 6
_LEAST_GPU_BYTES = 1 << 20


@breaks_the_graph
def plan(
    step: Callable[[Any], object],
    batch: Any,
    *,
    gpu: int | str | None = None,
    batch_size: int | None = None,
    length: int | None = None,
    ranks: int | None = None,
) -> Plan:
    """Whether `step(batch)` fits, and what to change, as `memwatch plan` says of a command.

    `step` takes one whole training step. It is called a few dozen times, on batches of other sizes.
    Modules, optimizers, schedulers and the random state are then put back as they were. `gpu` is a
    size, such as "24GiB". Raises MemwatchError if there can be no plan, with what is known.
    """
    if not callable(step):
        raise TypeError(f"step must be a function that takes a batch, not {type(step).__name__}")
    with suppress(ValueError):  # it has no signature
        signature = inspect.signature(step, follow_wrapped=False)
        try:
            signature.bind(batch)
        except TypeError as error:
            raise TypeError(f"step must take a batch as its one argument: {error}") from None
    gpu_bytes = parse_size(gpu) if isinstance(gpu, str) else gpu
    numbers = {"gpu": gpu_bytes, "batch_size": batch_size, "length": length, "ranks": ranks}
    for name, value in numbers.items():
        if value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
    if gpu_bytes is not None and gpu_bytes < _LEAST_GPU_BYTES:
        raise ValueError(f'gpu={gpu!r} is under 1 MiB. Give a unit, as in "24GiB".')
    samples = Samples([batch], (), wants_length=length is not None)
    with ExitStack() as undo:
        if gc.get_freeze_count():  # a frozen model could be neither found nor put back
            undo.callback(gc.freeze)
            gc.unfreeze()
        gc.collect()  # or a model that is garbage would be copied
        runner = undo.enter_context(closing(_FunctionRunner(step, samples)))
        return make_plan(runner, Request(gpu_bytes, batch_size, length, ranks))


class _FunctionRunner:
    """A measuring.Runner."""

    def __init__(self, step: Callable[[Any], object], samples: Samples) -> None:
        self._step, self._samples = step, samples
        tensors = module_tensors()
        if any(map(torch.nn.parameter.is_lazy, tensors)):  # which could not be made lazy again
            raise CannotPlanError(
                "A lazy module in this process has no weights yet. Call it once, and then plan."
            )
        weights = parameters_of(live_optimizers())
        weights = weights or [t for t in tensors if isinstance(t, torch.nn.Parameter)]
        if not weights:
            raise CannotPlanError("This process has no module with weights, and no optimizer.")
        # The process may have other models, on other devices. The first step shows which is meant.
        accelerated = [w for w in weights if not w.is_meta and w.get_device() >= 0]
        device = (accelerated or weights)[0].device
        self._recorder = Recorder([w for w in weights if w.device == device], samples.tensors())
        try:
            with self._recorder.trace.aside():
                self._recorder.undo.enter_context(restoring(device))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._recorder.close()

    @property
    def job(self) -> Job:
        job = self._recorder.describe(self._samples, was_read_whole=True)
        # A cast would cut DistributedDataParallel's hooks off from the weights, for good.
        changes = [each for each in job.changes if each != BF16_WEIGHTS or not job.is_replicated]
        return replace(job, changes=tuple(changes), setup_peak_bytes=0)

    def run(self, probe: Probe) -> Recording | Failure:
        recorder = self._recorder
        for _ in range(_MAX_STEPS_FOR_A_PROBE):
            try:
                calls = self._take_step(probe)
            except CannotPlanError:
                raise
            except Exception as error:
                failure = failure_of(error)
            else:
                if recording := recorder.end_step():
                    recorder.repetition.check_passes(probe.shape, calls, recorder.passes)
                    self._refuse_unless_it_trains(recording)
                    return recording
                continue
            recorder.abandon_step()  # not in `except`, where the traceback holds tensors
            return failure
        return Failure("It compiles new code at every step.")

    def _take_step(self, probe: Probe) -> int:
        """Gives how many calls it took, since a function may update only at every few."""
        recorder, calls = self._recorder, 0
        recorder.begin_step(probe)
        while not calls or recorder.awaits_update():
            self._step(self._samples.make(probe.shape, probe.sample, recorder.changes.input_dtype))
            calls += 1
        return calls

    def _refuse_unless_it_trains(self, recording: Recording) -> None:
        """torch.autograd.grad() counts as no pass, but its blocks show."""
        has_backward = any(site.phase == "backward" for site in recording.sites)
        if not (self._recorder.passes or self._recorder.updates or has_backward):
            raise CannotPlanError("The step runs no backward pass, and a plan is for training.")
