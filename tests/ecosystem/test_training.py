"""Real Transformers and Lightning train a tiny model on the CPU. Importing them is slow, so each job does much."""

import collections
import json
import sys

import pytest

from tests.jobs import tree
from tests.missing import need_module

pytestmark = [pytest.mark.component, pytest.mark.timeout(600)]
LOCAL = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}

DATA = """
import json, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        with profile("read"):
            return item(index)
"""

TRANSFORMERS = """
import transformers
from instrument.integrations.transformers import Callback

def item(index):
    return dict.fromkeys(("input_ids", "labels"), torch.arange(index, index + 4))

def trainer(*callbacks, **options):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to="none", disable_tqdm=True, per_device_train_batch_size=1, **options
    )
    callbacks = [Callback(), *callbacks]
    return transformers.Trainer(model, arguments, train_dataset=Slow(), eval_dataset=Slow(), callbacks=callbacks)

class Crash(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *arguments, **more):
        raise ArithmeticError("diverged")
"""

LIGHTNING = """
import lightning, pytorch_lightning
from instrument.integrations.lightning import Callback

def item(index):
    return torch.full((4,), float(index))

def fit(package, crash=False, resume=None, saving=(), **options):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def training_step(self, batch, index):
            if crash:
                raise ArithmeticError("diverged")
            losses.append((loss := self.layer(batch).square().mean()).item())
            return loss
        def validation_step(self, batch, index):
            pass
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    losses, loader = [], torch.utils.data.DataLoader(Slow(), 2)
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = package.Trainer(accelerator="cpu", callbacks=[Callback(), *saving], max_epochs=2, **quiet, **options)
    trainer.fit(Model(), loader, loader, ckpt_path=resume)
    return losses
"""
READS = {"read": {}}


def below(recording, name):
    """The spans under the one of this name."""
    ids, found = {span.span_id for span in recording.spans if span.name == name}, []
    for span in recording.spans:
        if span.parent_id in ids:
            ids.add(span.span_id)
            found.append(span)
    return found


def values(spans, name, key):
    return [span.attributes.get(key) for span in spans if span.name == name]


def steps_by_rank(job):
    assert len(job.runs()) == 1
    return collections.Counter(span.process.rank for span in job.load().spans if span.name == "step")


def test_transformers(job):
    need_module("transformers")
    program = """
with profile("whole"):
    first = trainer(num_train_epochs=2, gradient_accumulation_steps=2, logging_steps=2, eval_strategy="steps",
                    eval_steps=3, save_strategy="epoch")
    first.train()
json.dump(first.state.log_history, open("log.json", "w"))
with profile("alone"):
    first.evaluate()
    first.predict(Slow())
with profile("resumed"):
    options = dict(num_train_epochs=2, gradient_accumulation_steps=2, save_steps=6)
    trainer(**options).train()
    trainer(**options).train(resume_from_checkpoint="out/checkpoint-6")
try:
    trainer(Crash()).train()
except ArithmeticError:
    with profile("afterwards"):
        pass
    trainer(Crash()).train()
"""
    done = job.run(DATA + TRANSFORMERS + program, LOCAL, status=1, timeout=500)
    assert "instrument:" not in done.stderr
    recording = job.load()
    step = {"forward and backward": {}, "optimizer": {}}
    epoch = {"wait for data": READS, "step": step, "evaluate": READS, "checkpoint": {}}
    assert tree(recording)["whole"] == {"train": {"epoch": epoch}}
    assert tree(recording)["alone"] == {"evaluate": READS, "predict": READS}
    resumed = below(recording, "resumed")
    assert values(resumed, "epoch", "epoch") == [0, 1, 1]
    assert values(resumed, "step", "step") == [1, 2, 3, 4, 5, 6, 7, 8, 7, 8]
    assert tree(recording)["resumed"] == {"train": {"epoch": {"wait for data": READS, "step": step, "checkpoint": {}}}}
    spans = below(recording, "whole")
    assert values(spans, "epoch", "epoch") == [0, 1]
    assert values(spans, "step", "step") == [1, 2, 3, 4, 5, 6, 7, 8]
    logged = {line["step"]: line["loss"] for line in json.load((job.folder / "log.json").open()) if "loss" in line}
    assert len(logged) == 4 and values(spans, "step", "loss") == [logged.get(number) for number in range(1, 9)]
    assert sum(span.name == "checkpoint" for span in spans) == 2

    caught, uncaught = (span for span in recording.tasks if span.name == "train" and span.parent_id is None)
    assert caught.attributes["instrument.unfinished"] and caught.end_time <= uncaught.start_time
    assert caught.error_type == uncaught.error_type == "ArithmeticError"
    assert tree(recording)["afterwards"] == {}
    assert all(span.ended for span in recording.spans)


def test_transformers_under_torchrun(job):
    need_module("transformers")
    script = job.script(DATA + TRANSFORMERS + "trainer(num_train_epochs=1, save_strategy='no').train()")
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job.command([sys.executable, "-m", "torch.distributed.run", *launch, script], LOCAL, timeout=500)
    assert steps_by_rank(job) == {0: 4, 1: 4}


def test_lightning(job):
    need_module("lightning")
    program = """
with profile("whole"):
    json.dump(fit(lightning, accumulate_grad_batches=2), open("losses.json", "w"))
with profile("older name"):
    try:
        fit(pytorch_lightning, crash=True)
    except ArithmeticError:
        pass

from lightning.pytorch.callbacks import ModelCheckpoint
with profile("saving"):
    fit(lightning, saving=[ModelCheckpoint("steps", "{step}", every_n_train_steps=2, save_top_k=-1)])
with profile("weights"):
    fit(lightning, saving=[ModelCheckpoint("weights", save_weights_only=True)])
fit(lightning, saving=[ModelCheckpoint("epochs", "{epoch}", save_top_k=-1)])
for name in "steps/step=2", "steps/step=4", "steps/step=6", "epochs/epoch=0":
    with profile(name):
        fit(lightning, resume=f"{name}.ckpt", enable_checkpointing=False, limit_val_batches=0)

# Reading a tensor that has no data raises, as reading one on a GPU would wait.
from instrument.integrations._training import Losses
assert Losses().attributes(1, torch.ones((), device="meta")) == {}
"""
    recording = job.record(DATA + LIGHTNING + program, LOCAL, timeout=500)
    step = {"forward": {}, "backward": {}, "optimizer": {}}
    epoch = {"wait for data": READS, "step": step, "evaluate": READS, "checkpoint": {}}
    assert tree(recording)["whole"]["train"] == {"epoch": epoch}
    assert "sanity check" in tree(recording)["whole"]
    spans = below(recording, "whole")
    assert values(spans, "step", "step") == [1, 1, 2, 2, 3, 3, 4, 4]
    assert values(spans, "step", "loss") == pytest.approx(json.load((job.folder / "losses.json").open()))
    assert sum(span.name == "optimizer" for span in spans) == 4
    for name in "saving", "weights":  # No read of the next batch counts as part of a checkpoint.
        assert tree(recording)[name]["train"] == {"epoch": epoch}
    resumed = {"steps/step=2": [0, 1], "steps/step=4": [1], "steps/step=6": [1], "epochs/epoch=0": [1]}
    for name, epochs in resumed.items():
        assert tree(recording)[name]["train"] == {"epoch": {"wait for data": READS, "step": step}}
        after = below(recording, name)
        assert values(after, "epoch", "epoch") == epochs
        assert len(values(after, "wait for data", "")) == len(values(after, "step", "step"))
    failed = [span.name for span in below(recording, "older name") if span.error_type == "ArithmeticError"]
    assert failed == ["train", "epoch", "step", "forward"]
    assert all(span.ended for span in recording.spans)


def test_the_ranks_that_lightning_starts_share_a_run(job):
    need_module("lightning")
    job.run(DATA + LIGHTNING + "fit(lightning, devices=2, strategy='ddp')", LOCAL, timeout=500)
    assert steps_by_rank(job) == {0: 4, 1: 4}
