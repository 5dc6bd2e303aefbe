"""Chooses the steps to record for one set of changes, and fits laws to them.

Three small steps show how much room a larger one needs. The last step is then as near the planned
shape as is safe. Each block takes its size from that step, and a law that the others bear out.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from memwatch._plan.computed import step_of
from memwatch._plan.laws import Law, fit
from memwatch._plan.lending import Lenders
from memwatch._plan.messages import Failure, Job, Probe, Recording, Shape, Update
from memwatch._plan.script import Script, Step

MAX_DOUBT = 0.03
_SHORT = 32  # attention kernels pad to such lengths
_LEAST_LENGTH = 8
# Of the memory that a small step left spare, what a larger one may be expected to take.
_USABLE_SHARE, _GAP_BYTES = 0.7, 24 << 20
# The growing bytes that one probe may allocate in all, which stand for a second or two of work.
_WORK_BYTES_ON_A_GPU, _WORK_BYTES_ON_THE_HOST = 300 << 30, 256 << 20


class Runner(Protocol):
    @property
    def job(self) -> Job:
        """As it last described itself. Raises CannotPlanError if it never does."""

    def run(self, probe: Probe) -> Recording | Failure: ...


class ProbeError(Exception):
    def __init__(self, probe: Probe, failure: Failure) -> None:
        self.probe, self.failure = probe, failure


@dataclass(frozen=True)
class Model:
    template: Recording
    laws: list[Law]

    @classmethod
    def of(cls, recordings: Sequence[Recording]) -> "Model":
        """The last is the template."""
        return cls(recordings[-1], fit(recordings[-1], recordings[:-1]))


@dataclass(frozen=True)
class Measurement:
    model: Model
    eager: Model  # which has the lines that compiled code lacks
    first: Recording
    updates: dict[str, list[Update]]


def short_length(target: Shape, job: Job) -> int | None:
    """Twice this is within the job's own length, which the model is known to take."""
    if target.length is None or job.shape.length is None:
        return None
    return min(_SHORT, max(_LEAST_LENGTH, job.shape.length) // 2)


def record(runner: Runner, probe: Probe) -> Recording:
    outcome = runner.run(probe)
    if isinstance(outcome, Failure):
        raise ProbeError(probe, outcome)
    return outcome


class Measurer:
    """A batch of 1 needs fewer copies than any other, so it has recordings of its own."""

    def __init__(
        self, runner: Runner, changes: tuple[str, ...], target: Shape, tried: Iterable[Shape] = ()
    ) -> None:
        """`tried` has the large shapes that were recorded for other changes."""
        self._runner, self._changes, self._target = runner, changes, target
        self._tried = [*tried]
        self._least_batch = min(2, target.batch)

    def measure(self, first: Recording | None = None) -> Measurement:
        """`first` is the recording of first_probe(), if it has been made. Raises ProbeError."""
        first = first or record(self._runner, self.first_probe())
        recordings = self._record_small(first)
        eager = Model.of(recordings)
        if first.would_compile:
            model = self._measure_compiled(eager)
        else:
            model = eager = self._measure_large(eager, recordings)
        return Measurement(model, eager, first, first.updates)

    def estimate(self) -> Measurement:
        """From small steps alone, with nothing compiled. Raises ProbeError."""
        first = record(self._runner, self.first_probe())
        eager = Model.of(self._record_small(first))
        return Measurement(eager, eager, first, first.updates)

    def first_probe(self) -> Probe:
        length = short_length(self._target, self._runner.job)
        return Probe(Shape(self._least_batch, length), self._changes, measures_updates=True)

    def _record_small(self, first: Recording) -> list[Recording]:
        """A batch of 4 is tried before 3, since a job may need one that divides its queue."""
        recordings, (batch, length) = [first], first.shape
        wider = [Shape(2 * batch, length), Shape(batch + 1, length)] if batch > 1 else []
        for choices in (wider, [Shape(batch, 2 * length)] if length else []):
            rough = Model.of(recordings)
            if shape := next((each for each in choices if self._is_safe(rough, each)), None):
                recordings.append(self._record(shape))
        return recordings

    def _measure_large(self, rough: Model, small: list[Recording]) -> Model:
        large_shape = self._large_shape(rough)
        small = sorted(small, key=lambda recording: recording.shape == large_shape)
        if small[-1].shape == large_shape:
            # The planned shape is small itself, so the check is a step beyond it.
            beyond = self._beyond([recording.shape for recording in small])
            if beyond and self._is_safe(rough, beyond):
                small.insert(0, self._record(beyond))
            large = small.pop()
        else:
            large = self._record_largest(large_shape, is_compiled=False)
        return self._checked(Model.of([*small, large]), rough, is_compiled=False)

    def _measure_compiled(self, eager: Model) -> Model:
        large = self._record_largest(self._telling_shape(eager), is_compiled=True)
        lenders, guesses = self._lenders(eager, large.shape), fit(large, [])
        laws = [
            lenders.law_for(size_bytes) or guess._replace(is_workspace=False)  # and so in doubt
            for size_bytes, guess in zip(large.sizes, guesses, strict=True)
        ]
        return self._checked(Model(large, laws), eager, is_compiled=True)

    def _lenders(self, eager: Model, shape: Shape) -> Lenders:
        return Lenders(eager.laws, shape, wanted=(self._target, self._farthest()))

    def _telling_shape(self, eager: Model) -> Shape:
        """The nearest to the large shape at which a block's size shows how the block grows."""
        large = self._large_shape(eager)
        batches = range(max(self._least_batch, large.batch - 8), large.batch + 4)
        order = sorted(batches, key=lambda batch: (batch > large.batch, abs(batch - large.batch)))
        for shape in (large._replace(batch=batch) for batch in order if self._least_batch > 1):
            if self._lenders(eager, shape).tell_blocks_apart() and self._is_safe(eager, shape):
                return shape
        return large

    def _checked(self, model: Model, rough: Model, is_compiled: bool) -> Model:
        """With further steps, for a model that takes another path when its inputs are long."""
        # Doubt goes on rising beyond that shape, where the largest batch may yet be.
        if self._script(model).doubt(self._farthest()) <= MAX_DOUBT / 2:
            return model
        large = model.template
        near = [s for s in self._shapes_near(large.shape) if self._is_safe(rough, s)]
        others = [self._record(shape, is_compiled) for shape in near]
        return Model.of([*others, large]) if others else model

    def _record_largest(self, shape: Shape, is_compiled: bool) -> Recording:
        """Another process, a workspace or gaps in the cache may have taken the room after all."""
        try:
            return self._record(shape, is_compiled)
        except ProbeError as error:
            smaller = self._smaller_than(self._smaller_than(shape) or shape)
            if not error.failure.is_out_of_memory or smaller is None:
                raise
        return self._record(smaller, is_compiled)

    def _large_shape(self, rough: Model) -> Shape:
        """Short of the planned shape, one that has been tried is quicker and nearly as good.

        cuDNN can take seconds to choose its kernels for each new shape.
        """
        largest = self._largest_safe_shape(rough)
        least_batch = max(self._least_batch, largest.batch / 2)
        near = [
            shape
            for shape in self._tried
            if shape.length == largest.length and least_batch <= shape.batch <= largest.batch
        ]
        return max(near) if near and largest != self._target else largest

    def _largest_safe_shape(self, rough: Model) -> Shape:
        """The planned shape, or else a smaller batch, or else a shorter length too."""
        gpu, shape = self._runner.job.gpu, self._target
        work_bytes = _WORK_BYTES_ON_A_GPU if gpu else _WORK_BYTES_ON_THE_HOST
        growing = [law for law in rough.laws if law.grows and not law.is_workspace]
        while True:
            is_quick = sum(law.size_at(shape) for law in growing) <= work_bytes
            if is_quick and self._is_safe(rough, shape):
                return shape
            if (smaller := self._smaller_than(shape)) is None:
                return shape if self._is_safe(rough, shape) else rough.template.shape
            shape = smaller

    def _smaller_than(self, shape: Shape) -> Shape | None:
        """None once it would be no larger than the small steps."""
        short = short_length(self._target, self._runner.job)
        is_long = bool(shape.length and short and shape.length > 2 * short)
        if shape.batch > (self._least_batch if is_long else 4):
            return Shape(shape.batch * 3 // 4, shape.length)
        if shape.length and short and shape.length * 3 // 4 >= 3 * short:
            return Shape(shape.batch, shape.length * 3 // 4 // short * short)
        return None

    def _beyond(self, shapes: Sequence[Shape]) -> Shape | None:
        if self._least_batch == 1:
            return None
        return Shape(max(shape.batch for shape in shapes) + 1, self._target.length)

    def _farthest(self) -> Shape:
        """As far as the laws may be taken, in a search for the largest batch."""
        return self._target._replace(batch=self._target.batch * (4 if self._least_batch > 1 else 1))

    def _shapes_near(self, large: Shape) -> list[Shape]:
        batches = [each for each in (2, 3, 4) if each != large.batch and self._least_batch > 1]
        if not large.length or large.length == self._target.length:
            return [Shape(batch, large.length) for batch in batches[:2]]
        half, most = (large.length * eighths // 8 // 8 * 8 or eighths for eighths in (4, 6))
        shapes = [Shape(batch, half) for batch in batches[:1]]
        return [*shapes, Shape(large.batch, half), Shape(large.batch, most)]

    def _is_safe(self, model: Model, shape: Shape) -> bool:
        """Whether the memory that was spare in the model's step would hold what a shape adds."""
        recording = model.template
        if recording.spare_bytes is None:
            return True
        laws = [
            law if law.grows and not law.is_workspace and n not in recording.gradients else Law(0)
            for n, law in enumerate(model.laws)
        ]
        growing = Script(Step(laws, recording.events, [], []), gpu=None)
        more_bytes = growing.requested_peak(shape) - growing.requested_peak(recording.shape)
        return more_bytes <= max(0, _USABLE_SHARE * recording.spare_bytes - _GAP_BYTES)

    def _script(self, model: Model) -> Script:
        job = self._runner.job
        return Script(step_of(job, model.template, model.laws, {}), job.gpu)

    def _record(self, shape: Shape, is_compiled: bool = False) -> Recording:
        return record(self._runner, Probe(shape, self._changes, is_compiled))
