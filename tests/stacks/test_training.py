"""An unedited fine-tune whose data is the bottleneck."""

import pytest

from tests.missing import need_module
from tests.stacks.programs import line_of, need_reader, report

FINE_TUNE = """
    import time
    start = time.monotonic()
    import torch
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
    # However slow this machine is, the transform takes a good part of the run.
    each = 1.5 * (time.monotonic() - start) / 64

    def augment(tokens):
        time.sleep(each)  # slow
        return tokens.flip(0)

    class Texts(torch.utils.data.Dataset):
        names = [str(each).zfill(100) for each in range(1_200_000)]
        def __len__(self):
            return 64
        def __getitem__(self, index):
            self.names[index::64]  # So each worker copies the list.
            return {"input_ids": augment(torch.randint(0, 99, (8,))), "labels": index % 2}

    config = BertConfig(vocab_size=99, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    arguments = TrainingArguments(
        "out", num_train_epochs=1, report_to="none", save_strategy="no", dataloader_num_workers=2, use_cpu=True
    )
    Trainer(BertForSequenceClassification(config), arguments, train_dataset=Texts()).train()
"""


@pytest.mark.component
@pytest.mark.timeout(600)
def test_the_slow_transforms_line_is_at_the_top_of_the_report_and_in_the_advice(job):
    need_reader()
    need_module("transformers")
    script = job.script(FINE_TUNE, "train.py", prelude=False)
    variables = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "OMP_NUM_THREADS": 1}
    printed = job.cli("run", script, env=variables, timeout=500).stderr.splitlines()
    heading = next(at for at, line in enumerate(printed) if line.split()[:2] == ["line", "share"])
    first_after_start_up = next(line for line in printed[heading + 1 :] if not line.endswith("start-up"))
    assert first_after_start_up.startswith(f"augment (train.py:{line_of(script, '# slow')})")
    found = report(job)
    assert found["functions"][0]["name"] == "augment"
    (advice,) = (each for each in found["advice"] if each["kind"] == "input_bound")
    assert advice["function"] == {"name": "augment", "file": "train.py", "line": line_of(script, "# slow")}
    assert "copied_pages" in [each["kind"] for each in found["advice"]]
    assert "another copy" in advice["text"] and "num_workers" not in advice["text"]
