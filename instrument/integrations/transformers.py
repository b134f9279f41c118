"""Records a Transformers training run: `Trainer(..., callbacks=[Callback()])`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import transformers

from instrument import _settings
from instrument._capture import decorators
from instrument.integrations._training import DATA, EPOCH, PHASE, STEP, TRAIN, loop

__all__ = ["Callback"]


class Callback(transformers.TrainerCallback):  # type: ignore[misc]
    """Spans for each epoch, step, wait for data, evaluation and checkpoint."""

    # `Trainer` has hooks only after logging, evaluating and saving. Its `control` says which of them comes next.

    _epoch_is_over = False
    _next_epoch = 0

    def __init__(self) -> None:
        if _settings.current().enabled:
            _wrap_trainer()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Counted from here on: `state.epoch` is a fraction, which falls short where an epoch ends early.
        self._next_epoch = int(state.epoch or 0) if state.global_step else 0
        loop.begin_training(args.process_index, args.world_size)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loop.end(TRAIN)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch_is_over = False
        loop.begin(EPOCH, "epoch", {"epoch": self._next_epoch}, task=True)
        self._next_epoch += 1
        loop.begin(STEP, DATA)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch_is_over = True
        self._begin_next(control)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if loop.name(STEP) == "checkpoint":  # With `save_strategy="best"`, a worse model is not saved after all.
            loop.rename(STEP, DATA)
        loop.begin(STEP, "step", {"step": state.global_step + 1})
        loop.begin(PHASE, "forward and backward")

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loop.begin(PHASE, "optimizer")

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loop.end(PHASE)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The loss comes with the log, for which `Trainer` itself waits for the GPU. That wait is the step's too.
        if not control.should_log:
            self._begin_next(control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs and "loss" in logs:
            in_step = loop.name(STEP) == "step"
            loop.annotate(STEP if in_step else EPOCH, {"loss": logs["loss"]})
            if in_step:
                self._begin_next(control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Under a subclass of `Trainer` that has an `evaluate` of its own, this may be the first that we hear of it.
        if loop.name(STEP) == DATA:
            loop.rename(STEP, "evaluate")
        elif loop.name(STEP) not in ("evaluate", "predict"):
            loop.begin(STEP, "evaluate", task=True)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if metrics and "eval_loss" in metrics and loop.name(STEP) == "evaluate":
            loop.annotate(STEP, {"loss": metrics["eval_loss"]})
        self._begin_next(control)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if loop.name(STEP) in ("evaluate", "predict"):
            loop.rename(STEP, "predict")
            self._begin_next(control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loop.rename(STEP, "checkpoint")
        self._begin_next(control)

    def _begin_next(self, control: Any) -> None:
        if loop.name(EPOCH) is None:
            loop.end(STEP)
        elif control.should_evaluate:
            loop.begin(STEP, "evaluate", task=True)
        elif control.should_save:
            loop.begin(STEP, "checkpoint", task=True)
        elif self._epoch_is_over:
            loop.end(STEP)
        else:
            loop.begin(STEP, DATA)


@functools.cache
def _wrap_trainer() -> None:
    """`Trainer` has no hook for an exception, and none before an evaluation. One without our callback is left alone."""
    trainer = transformers.Trainer
    trainer.train = _wrapped(trainer.train, TRAIN, None)
    trainer.evaluate = _wrapped(trainer.evaluate, STEP, "evaluate")
    trainer.predict = _wrapped(trainer.predict, STEP, "predict")


def _wrapped(method: Callable[..., Any], level: int, name: str | None) -> Callable[..., Any]:
    """Begins the task `name`, and ends the spans at `level` and below if the method raises."""

    @functools.wraps(method)
    def wrapper(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_recorded = any(isinstance(each, Callback) for each in trainer.callback_handler.callbacks)
        if is_recorded and name is not None and loop.name(level) != name:
            loop.begin(level, name, task=True)
        try:
            return method(trainer, *args, **kwargs)
        except BaseException as error:
            if is_recorded:
                loop.abandon(level, error)
            decorators.hide_our_frames(error)
            raise

    return wrapper
