"""Records a Lightning training run: `Trainer(callbacks=[Callback()])`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

from instrument import _settings
from instrument._capture import decorators, engines
from instrument._guard import guarded
from instrument.integrations._training import DATA, EPOCH, INSIDE, PHASE, STEP, TRAIN, Losses, loop

__all__ = ["Callback"]

# Lightning comes under two names, and a `Trainer` takes only the callbacks of its own.
_NAMES = [name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.split(".")[0])]
_BASES: list[Any] = [importlib.import_module(name).Callback for name in _NAMES or ["lightning"]]


class Callback(*_BASES):  # type: ignore[misc]
    """Spans for each epoch, step, wait for data, evaluation and checkpoint."""

    def __init__(self) -> None:
        self._losses = Losses()
        self._epoch_is_unused = False
        """The open epoch was begun on resuming, and has had no batch yet."""
        # Lightning starts the other ranks before it calls any hook. They join this process's run if it has one.
        engines.carrier()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loop.begin_training(trainer.global_rank, trainer.world_size)
        # No hook follows the write of a checkpoint, and none at all is called for one of weights only.
        if _settings.current().enabled and "save_checkpoint" not in vars(trainer):
            trainer.save_checkpoint = functools.partial(_save_checkpoint, trainer)
        # No hook announces an epoch that is resumed in its middle.
        self._epoch_is_unused = trainer.ckpt_path is not None
        if self._epoch_is_unused:
            self._begin_epoch(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._losses = Losses()
        loop.end(EPOCH)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_training(trainer, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._losses = Losses()
        self._end_training(trainer, exception)

    def _end_training(self, trainer: Any, error: BaseException | None) -> None:
        loop.end(TRAIN, error)
        if getattr(trainer.save_checkpoint, "func", None) is _save_checkpoint:
            del trainer.save_checkpoint

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._epoch_is_unused:  # The checkpoint was from the end of an epoch after all.
            self._epoch_is_unused = False
            loop.annotate(EPOCH, {"epoch": trainer.current_epoch})
            if loop.name(STEP) != DATA:
                loop.begin(STEP, DATA)
        else:
            self._begin_epoch(trainer)

    def _begin_epoch(self, trainer: Any) -> None:
        loop.begin(EPOCH, "epoch", {"epoch": trainer.current_epoch}, task=True)
        loop.begin(STEP, DATA)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # The epoch stays open for its checkpoint, which comes after this hook.
        loop.end(STEP)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._epoch_is_unused = False
        self._step = trainer.global_step + 1
        loop.begin(STEP, "step", {"step": self._step, "batch": batch_idx})
        loop.begin(PHASE, "forward")

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._begin_phase("backward")

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        loop.end(PHASE)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        # With manual optimization no hook says when it is over, and the next forward pass would count as part of it.
        self._begin_phase("optimizer" if pl_module.automatic_optimization else "optimizer and after")

    def _begin_phase(self, name: str) -> None:
        if loop.name(STEP) == "step":
            loop.begin(PHASE, name)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loop.end(PHASE)
        with guarded("reading the loss"):
            if hasattr(loss := outputs.get("loss") if isinstance(outputs, Mapping) else outputs, "device"):
                # Lightning has divided it among the batches whose gradients it accumulates.
                scale = trainer.accumulate_grad_batches if pl_module.automatic_optimization else 1
                loop.annotate(STEP, self._losses.attributes(self._step, loss, scale))
        self._wait_for_data(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._epoch_is_unused = False
        loop.begin(STEP, "sanity check" if trainer.sanity_checking else "evaluate", task=True)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        loop.begin(STEP, "test", task=True)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        loop.begin(STEP, "predict", task=True)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._wait_for_data(trainer)

    on_test_end = on_predict_end = on_validation_end

    def _wait_for_data(self, trainer: Any) -> None:
        if loop.name(EPOCH) is None or trainer.is_last_batch:
            loop.end(STEP)
        else:
            loop.begin(STEP, DATA)


def _save_checkpoint(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the trainer's method while it trains."""
    interrupted = loop.name(STEP)
    level = STEP if interrupted in (None, DATA) else INSIDE
    loop.begin(level, "checkpoint", task=True)
    try:
        result = type(trainer).save_checkpoint(trainer, *args, **kwargs)
    except BaseException as error:
        loop.end(level, error)
        decorators.hide_our_frames(error)
        raise
    loop.end(level)
    if interrupted == DATA:
        loop.begin(STEP, DATA)
    return result
