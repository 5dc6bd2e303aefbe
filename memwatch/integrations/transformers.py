"""`Trainer(..., callbacks=[MemwatchCallback()])` logs memory beside the loss."""

import sys
from traceback import walk_stack
from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback

from memwatch.integrations._meter import Meter, never_failing

__all__ = ["MemwatchCallback"]

# The Trainer has just gathered the loss, so the other ranks are only moments behind.
_WAIT_SECONDS = 1


class MemwatchCallback(TrainerCallback):
    """Adds each logging interval's exact peak, reserved bytes and headroom to the Trainer's logs.

    With several ranks, it adds the worst one's too. It never waits for the GPU, and never raises.
    """

    _meter: Meter | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with never_failing():
            self._stop()  # after an exception, as when the Trainer looks for a batch size
            self._go_before_the_loggers()
            self._meter = Meter(args.device)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The other logs are the very objects that evaluate() and train() return.
        if self._meter is None or "loss" not in (logs := kwargs["logs"]):
            return
        with never_failing():
            figures = self._meter.next_interval(state.global_step)
            figures |= dict(self._meter.ranks.worst(_WAIT_SECONDS)).get(state.global_step, {})
            logs.update(figures)
            state.log_history[-1].update(figures)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._meter:
            self._meter.close()
            self._meter = None

    def _go_before_the_loggers(self) -> None:
        """The Trainer puts them first, and gives a callback no other way to reach their list.

        The list is being walked, but those after this one keep their places.
        """
        for frame, _ in walk_stack(sys._getframe()):
            if frame.f_code is CallbackHandler.call_event.__code__:
                callbacks = frame.f_locals["self"].callbacks
                if self in callbacks:  # or another callback wraps this one
                    callbacks.insert(0, callbacks.pop(callbacks.index(self)))
                return
