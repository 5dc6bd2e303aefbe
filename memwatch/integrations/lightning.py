"""`Trainer(callbacks=[MemwatchCallback()])` logs memory beside the loss."""

from contextlib import suppress
from importlib import import_module
from typing import Any

from memwatch.integrations._meter import Meter, never_failing

__all__ = ["MemwatchCallback"]

_LAST_WAIT_SECONDS = 2


def _callback_classes() -> list[Any]:
    """Lightning comes under two names, and each takes only callbacks of its own class."""
    classes = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            classes.append(import_module(package).Callback)
    return classes or [import_module("lightning.pytorch")]  # which raises, with the cause


class MemwatchCallback(*_callback_classes()):  # type: ignore[misc]
    """Gives the loggers the exact peak, reserved bytes and headroom of each `log_every_n_steps`.

    With several ranks, it gives the worst one's too. It never waits for the GPU, and never raises.
    """

    _meter: Meter | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        with never_failing():
            self._meter = Meter(trainer.strategy.root_device) if trainer.loggers else None

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._meter is None:
            return
        with never_failing():
            # As Lightning's own monitors do. self.log() would copy each figure to the GPU.
            loop = trainer.fit_loop
            if trainer._logger_connector.should_update_logs and not loop._should_accumulate():
                step = loop.epoch_loop._batches_that_stepped
                _log(trainer, step, self._meter.next_interval(step))
            for step, figures in self._meter.ranks.worst():  # other ranks may be a step behind
                _log(trainer, step, figures)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        with never_failing():
            for step, figures in self._meter.ranks.worst(_LAST_WAIT_SECONDS) if self._meter else ():
                _log(trainer, step, figures)
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._meter:
            self._meter.close()
            self._meter = None


def _log(trainer: Any, step: int, figures: dict[str, int]) -> None:
    for logger in trainer.loggers if figures else ():
        logger.log_metrics(dict(figures), step=step)
