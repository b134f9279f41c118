"""The PyTorch example, as its docstring says to run it."""

import re

import pytest

from tests.jobs import ROOT
from tests.missing import need_module

pytestmark = pytest.mark.component


def test_the_report_tells_waiting_for_data_from_computing(job):
    need_module("torch")
    need_module("sklearn")
    done = job.cli("run", ROOT / "examples/train_torch.py", "--steps", 100, "--workers", 1)
    assert float(re.fullmatch(r"100 steps on \w+: ([\d.]+)% .*\n", done.stdout)[1]) > 85
    assert "wait for data" in job.cli("report", "--full").stdout and "instrument:" not in done.stderr
    rows = {path.partition("/")[2]: row for path, row in job.report().items()}
    train, wait, step = rows["train"], rows["train/wait for data"], rows["train/step"]
    # The last wait is the one that finds the end.
    assert (wait["count"], step["count"], rows["train/step/backward"]["count"]) == (101, 100, 100)
    assert wait["total_time"] + step["total_time"] + train["self_time"] == pytest.approx(train["total_time"])
    assert train["usage"]["max_children"] >= 1
    losses = [span.attributes["loss"] for span in job.load().spans if span.name == "step"]
    assert losses[-1] < losses[0] / 2
