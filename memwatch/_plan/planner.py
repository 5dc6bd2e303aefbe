"""Asks a job for recordings, and works out each option from them."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple, NoReturn

from memwatch._plan.computed import COMPUTED, step_of
from memwatch._plan.growth import differing_lines, growing_lines, unresized_share
from memwatch._plan.laws import Law
from memwatch._plan.limits import limit_of
from memwatch._plan.measuring import (
    MAX_DOUBT,
    Measurement,
    Measurer,
    Model,
    ProbeError,
    Runner,
    record,
)
from memwatch._plan.messages import (
    AUTOCAST,
    BF16_WEIGHTS,
    CHECKPOINTING,
    CHUNKED_LOSS,
    EIGHT_BIT_OPTIMIZER,
    FUSED_OPTIMIZER,
    SHARDING,
    CannotPlanError,
    Failure,
    Probe,
    Recording,
    Shape,
)
from memwatch._plan.result import Option, Plan
from memwatch._plan.script import Script
from memwatch._sizes import format_size
from memwatch._text import plural

# These are made to the live model, so each set of them has recordings of its own.
_LIVE = (CHECKPOINTING, AUTOCAST, BF16_WEIGHTS)
_EXCLUSIVE = ({AUTOCAST, BF16_WEIGHTS}, {FUSED_OPTIMIZER, EIGHT_BIT_OPTIMIZER})
# What each change asks of its user: speed, then work, then a risk to the results.
_BURDENS = {
    FUSED_OPTIMIZER: 1,
    CHECKPOINTING: 2,
    AUTOCAST: 3,
    CHUNKED_LOSS: 4,
    SHARDING: 5,
    EIGHT_BIT_OPTIMIZER: 6,
    BF16_WEIGHTS: 8,
}
_OTHER_SAMPLES = (1, 2)
_LUCKY_SHARE = 0.9  # of the least that compiling has left of a peak, what it might yet leave
_LEAST_VOCABULARY = 256  # with fewer classes, the logits are no larger than a hidden state


class Request(NamedTuple):
    """What the user has asked for. None leaves it as the job has it."""

    gpu_bytes: int | None = None
    batch: int | None = None
    length: int | None = None
    ranks: int | None = None


def make_plan(runner: Runner, request: Request) -> Plan:
    """Raises CannotPlanError."""
    return _Planner(runner, request).plan()


class _Planner:
    def __init__(self, runner: Runner, request: Request) -> None:
        self._runner, self._request = runner, request
        self._notes: list[str] = []
        self._has_length = self._can_vary_the_batch = True
        self._measurements: dict[tuple[tuple[str, ...], Shape], Measurement | ProbeError] = {}
        self._scripts: dict[tuple[tuple[str, ...], Shape], Script] = {}
        self._estimates: dict[tuple[str, ...], Measurement | None] = {}
        self._first = self._take_first_step()
        self._job, self._target = runner.job, self._planned_shape()
        self._limit = limit_of(self._job, request.gpu_bytes)
        self._ranks = request.ranks or self._job.ranks

    def plan(self) -> Plan:
        if self._job.joins_samples:
            self._keep_to_its_own_batch(
                "The job joins its samples into one row, so a larger batch is a longer one. Plan "
                "it by its length."
            )
        base = self._measure_as_it_is()
        changes = self._changes_that_apply(base)
        options = [self._option(()), *(self._option((change,)) for change in changes)]
        if all(option.peak_allocated_bytes is None for option in options):
            raise CannotPlanError(f"{options[0].unknown_because} {self._weights()}")
        combination = None
        if self._limit and not any(option.fits for option in options):
            combination = self._least_combination(changes, self._limit.room_bytes)
        if combination and combination.fits:
            options.append(combination)
        if self._limit and self._job.weight_bytes > self._limit.room_bytes:
            self._notes.append(f"The weights alone do not fit. {self._weights()}")
        growth = growing_lines(base.eager.template, base.eager.laws, self._target) if base else []
        fitting = [option for option in options if option.fits]
        return Plan(
            device=self._job.device,
            limit_bytes=self._limit and self._limit.size_bytes,
            batch=self._target.batch,
            length=self._target.length,
            options=tuple(options),
            growth=tuple(growth),
            notes=(*self._notes, *self._job.guesses, *self._job.notes),
            _job=self._job,
            _limit=self._limit,
            _ranks=self._ranks,
            _best=min(fitting, key=lambda o: _burden(o.changes)) if fitting else combination,
        )

    def _planned_shape(self) -> Shape:
        own, request = self._runner.job.shape, self._request
        if request.length and not own.length:
            raise CannotPlanError(
                "A length was given, but this job's batches have none: they hold no sequence of "
                "tokens or of vectors."
            )
        length = (request.length or own.length) if self._has_length else None
        return Shape(request.batch or own.batch, length)

    def _take_first_step(self) -> Recording | ProbeError:
        """The job knows its model and its training data only once it has taken a step."""
        probe = Measurer(self._runner, (), self._planned_shape()).first_probe()
        outcome = self._runner.run(probe)
        if isinstance(outcome, Recording):
            is_as_described = (
                probe == Measurer(self._runner, (), self._planned_shape()).first_probe()
            )
            return outcome if is_as_described else self._take_first_step()
        if outcome.is_out_of_memory:
            return ProbeError(probe, outcome)
        if probe.shape.length and self._request.length in (None, self._runner.job.shape.length):
            self._has_length = False
            self._notes.append(
                f"Its length is taken as fixed, since a shorter one fails: {outcome.reason}"
            )
            return self._take_first_step()
        self._refuse(f"The job fails when its inputs are cut to {probe.shape}: {outcome.reason}")

    def _measure_as_it_is(self) -> Measurement | None:
        """None if its smallest step runs out of memory, as one with a change may not."""
        if isinstance(self._first, ProbeError):
            self._measurements[(), self._target] = self._first
            return None
        shape = self._first.shape
        try:
            repeats = [record(self._runner, Probe(shape, sample=n)) for n in _OTHER_SAMPLES]
            self._refuse_if_data_decides([self._first, *repeats])
            base = Measurer(self._runner, (), self._target).measure(self._first)
        except ProbeError as error:
            if not error.failure.is_out_of_memory:
                self._refuse(self._describe(error))
            self._measurements[(), self._target] = error
            return None
        self._refuse_if_the_batch_decides_nothing(base)
        if self._has_inputs_from_a_setting(base):
            self._keep_to_its_own_batch(
                f"Some of the model's inputs keep {self._job.shape.batch:,} rows when the batch "
                "has fewer or more, so the job seems to size them from a setting. Take their size "
                "from the batch, or if that number is chance, give the job another batch size."
            )
        self._measurements[(), self._target] = base
        kept_bytes = min(each.kept_bytes for each in repeats)
        if kept_bytes > max(1 << 20, self._job.weight_bytes // 1000):
            self._notes.append(
                f"Each step kept {format_size(kept_bytes)} more than the last, at {shape}. These "
                "figures are for the first steps only. `memwatch run` finds the line that leaks."
            )
        return base

    def _refuse_if_data_decides(self, recordings: list[Recording]) -> None:
        first, *others = recordings
        lines = max((differing_lines(first, other) for other in others), key=lambda c: c.total())
        pairs = zip(first.sizes, first.sites, strict=True)
        forward_bytes = sum(size for size, site in pairs if site.phase == "forward")
        if lines.total() > MAX_DOUBT * (forward_bytes or sum(first.sizes)):
            ((line, _),) = lines.most_common(1)
            self._refuse(
                "What this job allocates depends on its data or on chance, and not only on the "
                f"shape of a batch. Steps of one shape differed most at {line}.",
                samples=(0, *_OTHER_SAMPLES),
            )

    def _refuse_if_the_batch_decides_nothing(self, base: Measurement) -> None:
        """Its inputs are then somewhere in the batch that was not resized."""
        sites = base.eager.template.sites
        if self._target.batch == 1 or not any(site.module for site in sites):
            return
        pairs = zip(base.eager.laws, sites, strict=True)
        laws = (law for law, site in pairs if site.module or site.phase == "backward")
        if not any(law.grows and law.batch_power for law in laws):
            self._refuse(
                "Nothing in the model grows with the batch, so its inputs were not resized. Hold "
                "them as tensors in tuples, lists or dicts, with the model's input first."
            )

    def _has_inputs_from_a_setting(self, base: Measurement) -> bool:
        """As a GAN's noise may be. They seem fixed, yet would grow with the setting."""
        batch, small, large = self._job.shape.batch, base.first, base.eager.template
        if batch == 1 or unresized_share(small, large, batch) <= MAX_DOUBT:
            return False
        if small.shape.batch == large.shape.batch:  # so nothing had a reason to differ
            other_batch = 1 if small.shape.batch > 1 else 2  # a larger one might not fit
            other = self._runner.run(Probe(small.shape._replace(batch=other_batch)))
            return isinstance(other, Recording) and unresized_share(small, other, batch) > MAX_DOUBT
        return True

    def _keep_to_its_own_batch(self, reason: str) -> None:
        if self._target.batch != self._job.shape.batch:
            self._refuse(reason)
        self._can_vary_the_batch = False
        self._notes.append(f"{reason} The largest batch is unknown.")

    def _refuse(self, reason: str, samples: tuple[int, ...] = (0,)) -> NoReturn:
        """With the peak at the job's own size, which takes no extrapolation."""
        job, peaks, known = self._runner.job, [], ""
        for sample in samples:
            probe = Probe(Shape(job.shape.batch), measures_updates=True, sample=sample)
            outcome = self._runner.run(probe)
            if isinstance(outcome, Failure):
                how = (
                    "ran out of memory" if outcome.is_out_of_memory else f"failed: {outcome.reason}"
                )
                known = f"With its own batches, it {how}".rstrip(".") + "."
                break
            step = step_of(job, outcome, [*map(Law, outcome.sizes)], outcome.updates)
            peaks.append(Script(step, job.gpu).peak(outcome.shape))
            known = (
                f"At its own batch of {job.shape.batch:,}, its peak was {format_size(max(peaks))} "
                f"in {plural(len(peaks), 'step')}."
            )
        sentences = f"{reason.rstrip('.')}.", *job.guesses, known, self._weights()
        raise CannotPlanError(" ".join(sentences))

    def _weights(self) -> str:
        return f"Its weights take {format_size(self._runner.job.weight_bytes)}."

    @staticmethod
    def _describe(error: ProbeError) -> str:
        if not error.failure.is_out_of_memory:
            shape, reason = error.probe.shape, error.failure.reason.rstrip(".")
            if changes := " + ".join(error.probe.changes):
                return f"The job fails with {changes}, at {shape}: {reason}."
            return f"The job fails when its inputs are cut or stretched to {shape}: {reason}."
        advice = " Plan it for a batch of 1." if error.probe.shape.batch > 1 else ""
        return f"The job ran out of memory even at {error.probe.shape}.{advice}"

    def _changes_that_apply(self, base: Measurement | None) -> list[str]:
        changes = {*self._job.changes}
        if self._ranks > 1 and not self._job.is_sharded:
            changes.add(SHARDING)
        if base and any(site.phase == "recompute" for site in base.first.sites):
            changes.discard(CHECKPOINTING)
        if base and base.first.autocast:
            changes.discard(AUTOCAST)
        if base and base.first.autocast == "float16":  # whose GradScaler needs fp32 gradients
            changes.discard(BF16_WEIGHTS)
        live = ((), *((change,) for change in _LIVE if change in changes))
        measured = (self._measure(each, self._target) for each in live)
        if known := next((each for each in measured if isinstance(each, Measurement)), None):
            if FUSED_OPTIMIZER in known.updates:
                changes.add(FUSED_OPTIMIZER)
            state = (each.state_elements for each in known.updates.get("", ()))
            if any(max(elements, default=0) > 1 for elements in state):
                changes.add(EIGHT_BIT_OPTIMIZER)
            loss, batch = known.first.loss, known.first.shape.batch
            if loss and loss.positions >= 4 * batch and loss.classes >= _LEAST_VOCABULARY:
                changes.add(CHUNKED_LOSS)
        order = (*_LIVE, FUSED_OPTIMIZER, *COMPUTED)
        return [change for change in order if change in changes]

    def _measure(self, changes: tuple[str, ...], target: Shape) -> Measurement | ProbeError:
        live = _live(changes)
        if isinstance(self._first, ProbeError) and target.length and BF16_WEIGHTS not in live:
            # So short a step has next to no activations that a change could save.
            return self._first
        if (live, target) not in self._measurements:
            known = (each for each in self._measurements.values() if isinstance(each, Measurement))
            measurer = Measurer(self._runner, live, target, (m.model.template.shape for m in known))
            try:
                self._measurements[live, target] = measurer.measure()
            except ProbeError as error:
                self._measurements[live, target] = error
        return self._measurements[live, target]

    def _script(self, changes: tuple[str, ...], target: Shape) -> Script:
        """Raises ProbeError."""
        measured = self._measure(changes, target)
        if isinstance(measured, ProbeError):
            raise measured
        if (changes, target) not in self._scripts:
            self._scripts[changes, target] = self._script_of(measured, measured.model, changes)
        return self._scripts[changes, target]

    def _script_of(self, measured: Measurement, model: Model, changes: tuple[str, ...]) -> Script:
        first, lengths = measured.first, self._job.lengths
        loss = first.loss and (first.shape, first.loss)
        step = step_of(
            self._job, model.template, model.laws, measured.updates, changes, loss, self._ranks
        )
        # Batches of several lengths leave gaps of several sizes.
        shorter = [each / max(lengths) for each in lengths if each < max(lengths)][:2]
        return Script(step, self._job.gpu, shorter)

    def _option(self, changes: tuple[str, ...], *, finds_batch: bool = True) -> Option:
        try:
            script = self._script(changes, self._target)
        except ProbeError as error:
            gpu, limit, shape = self._job.gpu, self._limit, error.probe.shape
            is_too_large = (
                error.failure.is_out_of_memory
                and gpu and limit and limit.room_bytes <= gpu.room_bytes
                and shape.batch <= self._target.batch
                and (shape.length or 0) <= (self._target.length or 0)
                and not {CHUNKED_LOSS, SHARDING} & {*changes}
            )  # fmt: skip
            fits = False if is_too_large else None
            return Option(changes, None, fits, None, unknown_because=self._describe(error))
        if (doubt := script.doubt(self._target)) > MAX_DOUBT:
            reason = (
                f"{doubt:.0%} of the peak is in blocks that grow by no rule of the batch and the "
                "length, and a step of the planned size could not be tried."
            )
            return Option(changes, None, None, None, unknown_because=reason)
        fits = largest_batch = None
        if self._limit:
            fits = script.fits(self._target, self._limit.room_bytes)
        if self._limit and finds_batch and self._can_vary_the_batch:
            largest_batch = self._largest_batch(changes, bool(fits), self._limit.room_bytes)
        return Option(changes, script.peak(self._target), fits, largest_batch, self._basis(changes))

    def _basis(self, changes: tuple[str, ...]) -> str:
        measured = self._measure(changes, self._target)
        assert isinstance(measured, Measurement)
        if {*changes} & {*COMPUTED}:
            return "computed"
        shape = measured.model.template.shape
        basis = "measured" if shape == self._target else f"extrapolated from {shape}"
        updates = measured.updates.get(FUSED_OPTIMIZER if FUSED_OPTIMIZER in changes else "", ())
        return f"{basis}; optimizer computed" if any(u.is_computed for u in updates) else basis

    def _largest_batch(self, changes: tuple[str, ...], fits: bool, room_bytes: int) -> int | None:
        batch, length = self._target
        script = self._script(changes, self._target)
        if batch == 1:
            if not fits or script.requested_peak(Shape(2, length)) > 2 * room_bytes:
                return int(fits)
            try:
                script = self._script(changes, Shape(2, length))
            except ProbeError as error:
                return 1 if error.failure.is_out_of_memory else None
        largest = script.largest_batch(length, room_bytes)
        if largest is None or script.doubt(Shape(max(1, largest), length)) > MAX_DOUBT:
            return None
        return max(largest, batch) if fits else min(largest, batch - 1)

    def _least_combination(self, changes: list[str], room_bytes: int) -> Option | None:
        """If none fits, the one with the lowest peak."""
        tried = []
        for combination in self._combinations_in_turn(changes, room_bytes):
            option = self._option(combination, finds_batch=False)
            if option.fits:
                return self._option(combination)
            if option.peak_allocated_bytes is not None:
                tried.append((option.peak_allocated_bytes, len(combination), combination))
        return self._option(min(tried)[2]) if tried else None

    def _combinations_in_turn(
        self, changes: list[str], room_bytes: int
    ) -> Iterator[tuple[str, ...]]:
        """Those that would be compiled only to be found too large come last."""
        postponed = []
        for combination in _combinations(changes):
            if self._would_compile_in_vain(combination, room_bytes):
                postponed.append(combination)
            else:
                yield combination
        yield from postponed

    def _would_compile_in_vain(self, changes: tuple[str, ...], room_bytes: int) -> bool:
        """Whether it is too large even if compiling saves more than it has been seen to."""

        def peak_bytes(measured: Measurement, model: Model, made: tuple[str, ...] = ()) -> int:
            return self._script_of(measured, model, made).requested_peak(self._target)

        live = _live(changes)
        compiled = [
            each
            for each in self._measurements.values()
            if isinstance(each, Measurement) and each.first.would_compile
        ]
        if not compiled or (live, self._target) in self._measurements:
            return False
        if (eager := self._estimate(live)) is None:
            return False
        share = min(
            peak_bytes(each, each.model) / peak_bytes(each, each.eager) for each in compiled
        )
        return _LUCKY_SHARE * share * peak_bytes(eager, eager.model, changes) > room_bytes

    def _estimate(self, live: tuple[str, ...]) -> Measurement | None:
        """None if a small step fails."""
        if live not in self._estimates:
            try:
                self._estimates[live] = Measurer(self._runner, live, self._target).estimate()
            except ProbeError:
                self._estimates[live] = None
        return self._estimates[live]


def _live(changes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(change for change in _LIVE if change in changes)


def _combinations(changes: list[str]) -> Iterator[tuple[str, ...]]:
    """The fewest changes first, and of those the lightest."""
    for count in range(2, len(changes) + 1):
        allowed = (
            c for c in combinations(changes, count) if not any(e <= {*c} for e in _EXCLUSIVE)
        )
        yield from sorted(allowed, key=_burden)


def _burden(changes: tuple[str, ...]) -> int:
    return sum(_BURDENS[change] for change in changes)
