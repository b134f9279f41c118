"""Our figures against nvidia-smi, on a physical GPU that is otherwise idle: `make test-gpu`."""

import contextlib
import json
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from instrument import gpu
from tests.gpu import hardware_job

pytestmark = pytest.mark.gpu

MiB = 2**20
JOB = [sys.executable, hardware_job.__file__]


def smi(query, uuid):
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits", f"--id={uuid}"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [[cell.strip() for cell in line.split(",")] for line in lines if line.strip()]


def number(cell):
    """None for nvidia-smi's "[N/A]" and "[Not Supported]"."""
    return float(cell) if cell[:1].isdigit() else None


def known(value, what):
    if value is None:
        pytest.skip(f"nvidia-smi does not report {what} here")
    return value


@pytest.fixture(scope="module")
def device():
    # Asked of nvidia-smi and not of us, so that our failing to find a GPU is a failure.
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True) if shutil.which("nvidia-smi") else None
    if listing is None or not listing.stdout.startswith(b"GPU "):
        pytest.skip("no physical GPU")
    assert gpu.visible_devices(), gpu.status()
    first = gpu.visible_devices()[0]
    if first.mig_index is not None:
        pytest.skip("nvidia-smi cannot query a MIG instance")
    return first


def environ(device, folder):
    return {**os.environ, "CUDA_VISIBLE_DEVICES": device.uuid, "INSTRUMENT_DIR": str(folder / "recordings")}


@pytest.fixture(scope="module")
def job(device, tmp_path_factory):
    """What the job found, and what nvidia-smi saw meanwhile."""
    env = environ(device, tmp_path_factory.mktemp("job"))
    with subprocess.Popen(JOB, env=env, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "busy\n"
        deadline = time.monotonic() + hardware_job.BUSY - 1
        apps = dict(smi("--query-compute-apps=pid,used_memory", device.uuid))
        rows = []
        while not rows or time.monotonic() < deadline:
            rows += smi("--query-gpu=memory.used,utilization.gpu,power.draw", device.uuid)
        found = json.loads(process.stdout.readline())
    assert process.returncode == 0
    columns = [[number(cell) for cell in column] for column in zip(*rows, strict=True)]
    used, busy, watts = (None if None in column else statistics.mean(column) for column in columns)
    own = next(iter(apps.values())) if len(apps) == 1 else apps.get(str(found["pid"]), "")
    return SimpleNamespace(**found, used=used, busy=busy, watts=watts, own=number(own))


def test_fixed_facts(device):
    ((name, total, driver),) = smi("--query-gpu=name,memory.total,driver_version", device.uuid)
    assert (device.name, gpu.status().driver_version) == (name, driver)
    assert device.memory_total == pytest.approx(known(number(total), "memory") * MiB, abs=MiB)


def test_a_context_is_seen_once_there_is_one(device, job):
    assert (job.before["uuids"], job.after["uuids"]) == ([], [device.uuid])


def test_proc_shows_a_context_and_not_a_mere_start_of_cuda(job):
    """Attribution in a container rests on this."""
    if not os.path.exists("/dev/nvidia-uvm"):
        pytest.skip("this driver has no /dev/nvidia-uvm")
    assert (job.before["proc"], job.after["proc"]) == (False, True)


def test_device_memory(job):
    assert job.last["memory_used"] == pytest.approx(known(job.used, "memory") * MiB, abs=32 * MiB)


def test_task_memory(job):
    own = known(job.own or None, "the job's memory") * MiB
    assert own > hardware_job.HELD
    assert job.task["peak_gpu_memory"] == pytest.approx(own, abs=32 * MiB)


def test_utilization(job):
    busy = known(job.busy, "utilization") / 100
    assert busy > 0.8
    assert job.last["utilization"] == pytest.approx(busy, abs=0.15)
    assert job.task["gpu_utilization"] == pytest.approx(busy, abs=0.1)


def test_energy(job):
    watts = known(job.watts, "power")
    assert job.last["power"] == pytest.approx(watts, rel=0.2)
    assert job.task["gpu_energy"] == pytest.approx(watts * job.task["wall_time"], rel=0.2)
    assert job.short["gpu_energy"] == pytest.approx(watts * job.short["wall_time"], rel=0.5)
    if job.last["energy"] is not None:
        assert job.last["energy"] - job.first["energy"] == pytest.approx(watts * job.seconds, rel=0.2)


def test_nsight_shows_the_kernels_inside_the_spans_range(device, tmp_path):
    if not shutil.which("nsys"):
        pytest.skip("nsys is not on PATH")
    command = ["nsys", "profile", "-t", "cuda,nvtx", "-s", "none", "--export=sqlite", "-o", "job", *JOB]
    subprocess.run(command, env=environ(device, tmp_path), cwd=tmp_path, check=True)
    with contextlib.closing(sqlite3.connect(tmp_path / "job.sqlite")) as database:
        ((start, end),) = database.execute(
            'SELECT e.start, e."end" FROM NVTX_EVENTS e LEFT JOIN StringIds s ON s.id = e.textId '
            "WHERE coalesce(e.text, s.value) = 'spin'"
        )
        ((in_kernels,),) = database.execute(
            'SELECT sum("end" - start) FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE start >= ? AND "end" <= ?',
            (start, end),
        )
    assert (end - start) / 1e9 == pytest.approx(hardware_job.BUSY, abs=0.5)
    assert in_kernels > 0.8 * (end - start)
