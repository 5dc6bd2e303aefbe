"""Has a job's own training loop take the steps that a planner asks for.

A step ends when the job draws a batch after its updates. The job then waits for the next probe.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from memwatch._plan.messages import CannotPlanError, Job, Probe, Recording, Shape
from memwatch._probe.batches import tensors_in
from memwatch._probe.loaders import Feed, Source
from memwatch._probe.recorder import Recorder
from memwatch._probe.trace import Aside
from memwatch._probe.trainers import Trainers
from memwatch._text import plural

_MAX_DRAWS_IN_A_STEP = 2048
_MAX_STEPS_FOR_A_PROBE = 12
# Before it trains, a job may go through this many epochs, each taken to be at most so long.
_IDLE_EPOCHS, _LONGEST_IDLE_EPOCH = 2, 50_000
# A job that seems to read further ahead, and has not kept the batches, skipped them as it resumed.
_DEEPEST_READ_AHEAD = 32
_COPIES_AHEAD = 4  # a prefetcher may keep only its copies on the device


class Steering:
    def __init__(
        self,
        recorder: Recorder,
        ask: Callable[[Job | tuple[Job, Recording]], Probe],
        trainers: Trainers,
        wants_length: bool,
    ) -> None:
        self._recorder, self._ask, self._trainers = recorder, ask, trainers
        self._wants_length = wants_length
        self._sources: list[Source] = []  # the one that was drawn from last comes last
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._is_training = False  # once it is, `_sources` has only those of the training data
        self._evaluation: Aside | None = None
        self._has_evaluated = False
        self._probe: Probe | None = None
        self._steps = self._steps_for_probe = self._draws = self._most_passes = 0
        self._first_draws = 0
        self._has_run_out = False  # in the first step, which may then be a whole epoch
        self._ahead = 0  # how many batches the job draws before the step that uses them
        self._stale = 0  # how many of those were made for an earlier probe
        self._is_step_stale = False
        self._has_trained = self._was_spoiled = False
        self._idle_draws = self._longest_epoch = 0  # since the last backward pass or update
        self._idle_feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._early_batches: list[list[weakref.ref[Any]]] = []  # their tensors, until it trains
        self._kept_batches = 0  # how many of those it still had then
        recorder.on_training = self._note_training

    def draw(self, feed: Feed, has_gradients: bool) -> Any:
        recorder = self._recorder
        if not self._is_training and (recorder.passes or recorder.updates):
            self._find_training_data()
        source = next((each for each in self._sources if each.loader is feed.loader), None)
        if not has_gradients or (source is None and self._is_training):
            return self._draw_for_evaluation(feed)
        self._end_evaluation()
        if source is None:
            with recorder.trace.aside():
                source = Source(feed.loader, self._wants_length)
        if not self._is_training:
            self._sources = [*(each for each in self._sources if each is not source), source]
            self._feeds.add(feed)
        is_endless = (self._steps or recorder.updates) and not self._has_run_out
        is_only_read = not feed.is_trained_on and feed.drawn > self._first_draws + 1
        if is_endless and is_only_read and not source.has_batch(feed.drawn + 1):
            self._has_evaluated = True  # on its training data
            self._spoil_step()
            raise StopIteration
        if not is_endless and not source.has_batch(feed.drawn + 1):
            self._has_run_out |= bool(recorder.passes and not recorder.updates and not self._steps)
            raise StopIteration
        if self._probe is None:
            self._probe = self._running = self._ask(self._describe())
            recorder.begin_step(self._probe)
        elif recorder.updates and not self._idle_draws and not recorder.awaits_update():
            self._next_step(self._probe)
        feed.drawn += 1
        self._idle_feeds.add(feed)
        if source is self._main():
            self._count_draw(feed)
        batch = self._make_batch(source, self._probe)
        if not self._has_trained:
            self._early_batches.append([*map(weakref.ref, tensors_in(batch))])
        return batch

    def has_only_skipped(self) -> bool:
        return not self._has_trained and self._idle_draws > 1

    def describe_skipping(self) -> str:
        assert self._probe
        return (
            f"The job ran no backward pass in {plural(self._idle_draws, 'draw')} at "
            f"{self._probe.shape}, so it seems to skip batches that are not of its own size. "
            "Use drop_last=True in place of such a check."
        )

    def _note_training(self) -> None:
        if self._evaluation:  # the job left its loop early, so this step's forward was set aside
            self._end_evaluation()
            self._spoil_step()
        if not self._has_trained:
            kept = (any(each() is not None for each in batch) for batch in self._early_batches)
            self._kept_batches, self._early_batches = sum(kept), []
        for feed in self._idle_feeds:
            feed.is_trained_on = True
        self._idle_feeds.clear()
        self._has_trained, self._idle_draws = True, 0

    def _spoil_step(self) -> None:
        self._recorder.spoil_step()
        self._was_spoiled = True

    def _main(self) -> Source:
        return self._sources[0 if self._is_training else -1]

    def _describe(self) -> Job:
        main = self._main()
        job = self._recorder.describe(main.samples, main.was_read_whole, self._trainers.library)
        if self._has_evaluated or self._trainers.would_evaluate:
            note = "The job also evaluates, and these figures are for its training steps only."
            return replace(job, notes=(*job.notes, note))
        return job

    def _find_training_data(self) -> None:
        """The last loader to be drawn from before a backward pass, and any that are still open."""
        self._is_training = True
        open_loaders = [feed.loader for feed in self._feeds]
        others = (s for s in self._sources[:-1] if any(s.loader is each for each in open_loaders))
        self._sources = [*others, *self._sources[-1:]]

    def _draw_for_evaluation(self, feed: Feed) -> Any:
        """Its batches are not altered, and what it allocates is in no step."""
        self._has_evaluated = True
        self._evaluation = self._evaluation or self._recorder.trace.begin_aside()
        try:
            return feed.next_unaltered()
        except StopIteration:
            self._end_evaluation()
            raise

    def _end_evaluation(self) -> None:
        if self._evaluation:
            self._recorder.trace.end_aside(self._evaluation)
        self._evaluation = None

    def _count_draw(self, feed: Feed) -> None:
        self._draws = self._draws + 1 if self._steps else feed.drawn
        self._stale = max(0, self._stale - 1)
        self._idle_draws += 1
        self._longest_epoch = min(max(self._longest_epoch, feed.drawn), _LONGEST_IDLE_EPOCH)
        allowed = 0 if self._has_trained else _IDLE_EPOCHS * self._longest_epoch
        if self._idle_draws > _MAX_DRAWS_IN_A_STEP + allowed:
            raise CannotPlanError(self.describe_skipping())
        if self._is_training and self._draws > _MAX_DRAWS_IN_A_STEP:
            raise CannotPlanError(
                f"The job drew {_MAX_DRAWS_IN_A_STEP:,} batches with no step of a torch.optim "
                "optimizer, so where its steps end is not known."
            )

    def _next_step(self, probe: Probe) -> None:
        recorder, passes = self._recorder, self._recorder.passes
        if self._steps == 0:
            self._first_draws = self._draws
        if self._steps == 0 or (self._steps == 1 and passes == self._most_passes):
            used = self._draws if self._steps else max(1, passes)
            if self._first_draws - used > _DEEPEST_READ_AHEAD:
                most_draws = used + self._kept_batches + _COPIES_AHEAD
                self._first_draws = min(self._first_draws, most_draws)
            self._ahead = max(self._ahead, self._first_draws - used)
        self._steps, self._steps_for_probe = self._steps + 1, self._steps_for_probe + 1
        self._most_passes = max(self._most_passes, passes)
        # An epoch's last step may have fewer batches. Fewer passes alone may be due to their size.
        is_whole = passes == self._most_passes or self._draws >= self._first_draws - self._ahead
        recording = recorder.end_step()
        if recording and is_whole and not self._is_step_stale:
            recorder.repetition.check_passes(probe.shape, self._draws, passes)
            self._probe = self._ask((self._describe(), recording))
            self._steps_for_probe, self._was_spoiled = 0, False
            if (self._probe.shape, self._probe.sample) != (probe.shape, probe.sample):
                self._stale = self._ahead
            probe = self._probe
        elif self._steps_for_probe > _MAX_STEPS_FOR_A_PROBE + self._ahead:
            if self._was_spoiled:
                raise CannotPlanError(
                    "The job evaluates within so many of its steps that none could be recorded "
                    "alone. Have it evaluate less often."
                )
            raise CannotPlanError(
                "The job's steps do not repeat: they keep compiling code, or differ in how many "
                "backward passes they have."
            )
        self._draws, self._is_step_stale = 0, self._stale > 0
        if not self._is_step_stale:
            self._running = probe
        elif self._running.changes != probe.changes:
            # The last probe's batch may fit only with its changes. No code is compiled for the mix.
            self._running = self._running._replace(is_compiled=False)
        recorder.begin_step(self._running)

    def _make_batch(self, source: Source, probe: Probe) -> Any:
        own, main = source.samples.shape, self._main().samples.shape
        batch = max(1, round(probe.shape.batch * own.batch / main.batch))
        length = probe.shape.length
        if length and own.length and main.length:
            length = round(length * own.length / main.length)
        # A batch that is drawn ahead may meet the weights of the next probe.
        dtype = None if self._ahead or not self._steps else self._recorder.changes.input_dtype
        if not source.loader.num_workers:
            return source.samples.make(Shape(batch, length), probe.sample, dtype)
        with self._recorder.trace.aside():  # a worker's batch is in shared memory
            return source.samples.make(Shape(batch, length), probe.sample, dtype)
