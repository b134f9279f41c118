"""Rehearses `python -m tests.gpu.hardware` on the stand-ins, with no network and an environment of its own."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pynvml
import pytest

from tests.gpu.hardware.__main__ import CHECKS, _run
from tests.gpu.nvml_standin import H100
from tests.jobs import ROOT

REHEARSAL = Path(__file__).with_name("rehearsal")
pytestmark = pytest.mark.usefixtures("containers")


@pytest.fixture
def rehearse(machine, tmp_path):
    """Gives the exit status and the file. `smi` filters what nvidia-smi prints; with None there is no such program."""

    def run(*arguments, smi="cat"):
        (tools := tmp_path / "bin").mkdir()
        if smi:
            command = shlex.join([sys.executable, str(REHEARSAL / "nvidia_smi.py")])
            (tools / "nvidia-smi").write_text(f'#!/bin/sh\nPATH={os.defpath}\n{command} "$@" | {smi}\n')
            (tools / "nvidia-smi").chmod(0o755)
        env = machine.environ() | {"PATH": tools, "PYTHONPATH": REHEARSAL, "HOME": tmp_path, "_INSTRUMENT_STRICT": 1}
        clean = ["unshare", "-rn", "env", "-i", *(f"{name}={value}" for name, value in env.items())]
        command = [*clean, sys.executable, "-m", "tests.gpu.hardware", "-o", tmp_path / "saw.json", *arguments]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, json.loads((tmp_path / "saw.json").read_text())

    return run


@pytest.mark.parametrize(("smi", "reason"), [(None, "nvidia-smi is not on PATH"), ("cat", "nvidia-smi lists no GPU")])
def test_without_a_gpu_the_file_says_so(rehearse, smi, reason):
    status, saw = rehearse(smi=smi)
    assert (status, saw["status"], saw["reason"], saw["checks"]) == (2, "no_gpu", reason, {})


def test_the_wheels_are_unpacked_and_a_missing_one_is_named(machine, rehearse, tmp_path):
    machine.add_gpu()
    with zipfile.ZipFile(tmp_path / "nvidia_ml_py.whl", "w") as wheel:
        wheel.writestr("pynvml.py", Path(pynvml.__file__).read_text() + "\nimport not_in_any_wheel\n")
    status, saw = rehearse("--wheels", tmp_path)
    assert (status, saw["status"]) == (2, "not_started") and "not_in_any_wheel" in saw["reason"]


def test_a_check_that_hangs_is_stopped(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(1000)")
    result = _run("facts", tmp_path, {"PYTHONPATH": str(tmp_path)}, 1, limit=1)
    assert (result["status"], result["reason"]) == ("error", "it was stopped after 1 s")


@pytest.mark.component
def test_every_check_runs_though_the_first_fails(machine, rehearse):
    machine.add_gpu(**H100)
    status, saw = rehearse("--scale", "0.1", smi="sed s/H100/H200/")
    checks = saw["checks"]
    assert (status, saw["status"], tuple(checks)) == (1, "failed", CHECKS)
    assert (checks["facts"]["status"], checks["facts"]["reason"]) == ("failed", "name and driver")
    not_run = {name: check["status"] for name, check in checks.items() if check["status"] not in ("passed", "failed")}
    assert not_run == {"example": "skipped", "nsight": "skipped"}, checks
    # The rest depend on timing, which a loaded machine upsets.
    for name in ("alone", "two_processes", "forked_loader"):
        outcomes = {what: each["ok"] for what, each in checks[name]["comparisons"].items()}
        assert outcomes["memory of all"] and outcomes["job 1: memory"] and outcomes["job 1: PyTorch's tensors"], checks
    assert checks["out_of_memory"]["status"] == "passed", checks["out_of_memory"]
    assert {"nvmlInit", "nvmlDeviceGetFieldValues"} <= set(checks["call_times"]["saw"]["seconds"])
