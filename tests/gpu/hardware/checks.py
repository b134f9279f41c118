"""The checks. Each runs in a new process and an empty folder, with one GPU visible."""

import contextlib
import dataclasses
import importlib.util
import itertools
import json
import os
import runpy
import shutil
import sqlite3
import statistics
import subprocess
import sys
import time
import traceback
from pathlib import Path
from unittest.mock import Mock

import pynvml

import instrument
from instrument import gpu
from instrument._capture.core import hot
from instrument._journal.usage import GPU_NOTE
from instrument.gpu import _bounded, _clients, _devices
from tests.gpu.hardware import cuda, smi
from tests.gpu.hardware.findings import Findings, Unavailable

MiB = 2**20
JOB = [sys.executable, "-m", "tests.gpu.hardware.jobs"]
SETTLE = 1.5  # nvidia-smi's power and utilization are means over up to a second.


def facts(found):
    def holds_context():
        return [[device.uuid for device in gpu.contexts()], _clients.inspect(os.getpid()).has_context]

    found.saw(status=vars(gpu.status()), host_pids=_clients.pids_are_the_hosts(), hot_path=Path(hot.__file__).name)
    (device,) = gpu.visible_devices()
    ((name, total, driver),) = smi.query("gpu", "name,memory.total,driver_version")
    found.saw(device=dataclasses.asdict(device), idle=dataclasses.asdict(device.read()))
    found.equal("name and driver", [device.name, gpu.status().driver_version], [name, driver])
    found.close("total memory", device.memory_total, smi.number(total, MiB), margin=MiB)
    cuda.call("cuInit", 0)
    found.equal("a start of CUDA is no context, to the driver and in /proc", holds_context(), [[], False])
    cuda.Context()
    found.equal("a context is seen, by the driver and in /proc", holds_context(), [[device.uuid], True])
    found.saw(pid=os.getpid(), listed=dataclasses.asdict(device.read())["processes"])
    found.close("memory in use", device.read().memory_used, smi.load()[0], margin=32 * MiB)


def alone(found):
    _under_load(found, [512 * MiB])


def two_processes(found):
    _under_load(found, [512 * MiB, 1536 * MiB])


def forked_loader(found):
    _under_load(found, [512 * MiB], workers=2)


def _under_load(found, sizes, workers=0):
    """Each job's own task, and one here that has them all as subprocesses."""

    def move_on():
        for job in jobs:
            print(file=job.stdin, flush=True)
        return [job.stdout.readline() for job in jobs]

    idle, pipes = smi.load()[0], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with instrument.monitored("all") as everything:
        jobs = [
            subprocess.Popen([*JOB, "hold", str(size), str(workers)], env=_own_folder(size), **pipes) for size in sizes
        ]
        if not all(job.stdout.readline() for job in jobs):
            raise RuntimeError("a job did not start")
        time.sleep(SETTLE)
        move_on()
        listed, loads = smi.query("compute-apps", "pid,used_memory"), [smi.load()]
        deadline = time.monotonic() + 6 * found.scale
        while time.monotonic() < deadline:
            time.sleep(0.2)
            loads.append(smi.load())
        results = list(map(json.loads, move_on()))
    used, busy, watts = (None if None in column else statistics.mean(column) for column in zip(*loads, strict=True))
    found.saw(pids=[job.pid for job in jobs], smi_processes=listed, smi_loads=loads, jobs=results)
    taken = None if used is None else used - idle
    found.close("memory of all", everything.usage.peak_gpu_memory, taken, margin=64 * MiB)
    for number, (job, size, result) in enumerate(zip(jobs, sizes, results, strict=True), 1):
        job.wait()
        usage, attributes, allocator = result["usage"], result["attributes"], result["allocator"] or {}
        # nvidia-smi's pids may be no better than ours. The jobs' contexts are alike, so each has an equal part of them.
        own = taken and size + (taken - sum(sizes)) / len(sizes)
        if (
            usage["peak_gpu_memory"] is None
            and len({pid for pid, _ in listed} & {str(j.pid) for j in jobs}) < len(jobs) > 1
        ):
            found.equal(f"job {number}: withheld memory has its reason", GPU_NOTE in attributes, True)
        else:
            found.close(f"job {number}: memory", usage["peak_gpu_memory"], own, margin=64 * MiB)
            if usage["peak_gpu_memory"]:
                reserved = allocator.get("reserved")
                found.at_most(f"job {number}: PyTorch's cache", reserved, reserved and usage["peak_gpu_memory"])
        tensors = attributes.get("instrument.task.peak_torch_memory")
        found.equal(f"job {number}: PyTorch's tensors", tensors, allocator.get("allocated"))
        found.close(f"job {number}: utilization", usage["gpu_utilization"], busy, margin=0.1)
        found.close(f"job {number}: energy", usage["gpu_energy"], watts and watts * usage["wall_time"], share=0.1)


def _own_folder(name):
    return {k: v for k, v in os.environ.items() if not k.startswith("INSTRUMENT_")} | {"INSTRUMENT_DIR": str(name)}


def energy_counter(found):
    """Under one steady load, so that a total that changes with the rate of polling is the counter's fault."""
    context, (device,) = cuda.Context(), gpu.visible_devices()
    if None in _devices.power_and_energy(device):
        raise Unavailable("the GPU does not report both power and energy")
    found.saw(has_instant_power=_devices._instant_power(device) is not None)
    context.spin(SETTLE)
    for interval in (0.01, 0.1, 1):
        seconds, rows = max(interval, 8 * found.scale), []
        context.launch(seconds + 1.5)
        while len(rows) < 2 or rows[-1][0] - rows[0][0] < seconds:
            time.sleep(interval if rows else 0.2)
            rows.append((time.monotonic(), *_devices.power_and_energy(device)))
        context.wait()
        integral = sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in itertools.pairwise(rows))
        elapsed, counted = rows[-1][0] - rows[0][0], rows[-1][2] - rows[0][2]
        moves = [sum(a[column] != b[column] for a, b in itertools.pairwise(rows)) for column in (1, 2)]
        seen = {"seconds": elapsed, "readings": len(rows), "power_changes": moves[0], "counter_steps": moves[1]}
        found.saw(**{f"every {interval} s": seen})
        found.close(f"the counter against power, every {interval} s", counted, integral, share=0.05 + 0.1 / elapsed)


def short_tasks(found):
    context, (device,) = cuda.Context(), gpu.visible_devices()
    with instrument.monitored("warm-up"):
        time.sleep(SETTLE)
    handle, trace, began = pynvml.nvmlDeviceGetHandleByIndex(device.index), [], time.monotonic()
    context.launch(0.05)
    while (elapsed := time.monotonic() - began) < 0.4:
        trace.append((elapsed, _devices.power_and_energy(device)[0], pynvml.nvmlDeviceGetPowerUsage(handle) / 1000))
        time.sleep(0.01)
    found.saw(burst_of_50_ms={"columns": ["seconds", "our watts", "nvmlDeviceGetPowerUsage"], "rows": trace})
    context.launch(SETTLE + 1)
    time.sleep(SETTLE)
    watts = smi.load()[2]
    context.wait()
    for seconds in (0.05, 0.11, 0.5):
        context.launch(seconds + 0.5)
        time.sleep(0.3)
        with instrument.monitored(str(seconds)) as task:
            time.sleep(seconds)
        context.wait()
        found.close(f"energy of {seconds} s", task.usage.gpu_energy, watts and watts * task.usage.wall_time, share=0.2)


def call_times(found):
    """Times the calls that we really make, as the bindings see them."""
    context, times = cuda.Context(), {}

    def timed(name, function):
        def call(*args):
            began = time.perf_counter()
            try:
                return function(*args)
            finally:
                times.setdefault(name, []).append(time.perf_counter() - began)

        return call

    for name, function in list(vars(pynvml).items()):
        if name == "nvmlInit" or name.startswith(("nvmlDeviceGet", "nvmlSystemGet")):
            setattr(pynvml, name, timed(name, function))
    (device,) = gpu.visible_devices()
    context.launch(2 * found.scale)
    deadline, handle = time.monotonic() + 2 * found.scale, pynvml.nvmlDeviceGetHandleByIndex(device.index)
    while time.monotonic() < deadline or "nvmlDeviceGetMemoryInfo" not in times:
        device.read()
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlDeviceGetPowerUsage(handle)
    found.saw(seconds={name: _spread(seconds) for name, seconds in times.items()})
    at_edges = [name for name in times if name.endswith(("FieldValues", "EnergyConsumption")) or "Processes" in name]
    usual = sum(statistics.median(times[name]) for name in at_edges)
    found.at_most("an edge's calls fit into its wait", usual, _bounded.PATIENCE)


def _spread(seconds):
    return {"count": len(seconds), "first": seconds[0], "median": statistics.median(seconds), "max": max(seconds)}


def edge_cost(found):
    def tasks(name, count, pause):
        times, measured = [], 0
        for _ in range(count):
            time.sleep(pause)
            began = time.perf_counter()
            with instrument.monitored(name) as task:
                pass
            times.append(time.perf_counter() - began)
            measured += task.usage.peak_gpu_memory is not None
        found.saw(**{name: _spread(times) | {"mean": statistics.mean(times), "with_memory": measured}})
        return times

    tasks("before CUDA", 200, 0)
    context = cuda.Context()
    context.launch(4 * found.scale)
    first = tasks("starting NVML", 1, 0)
    apart = tasks("200 ms apart", max(2, int(15 * found.scale)), 0.2)
    together = tasks("back to back", max(200, int(2000 * found.scale)), 0)
    found.at_most("the first task, which also imports the bindings", first[0], 0.25)
    found.at_most("the dearest later task", max(apart + together), 3 * _bounded.PATIENCE)
    found.at_most("the mean of tasks back to back", statistics.mean(together), 0.001)


def gpu_sync(found):
    context, torch = cuda.Context(), cuda.torch_on_gpu()
    if torch is None:
        raise Unavailable("gpu_sync waits through PyTorch, and there is none for this GPU")
    torch.empty(1, dtype=torch.uint8, device="cuda")
    context.spin(0.01)
    lengths = {f"{seconds} s, gpu_sync={sync}": (seconds, sync) for seconds in (0.001, 0.01, 0.1) for sync in (1, 0)}
    for name, (seconds, sync) in lengths.items():
        instrument.configure(gpu_sync=bool(sync))
        for _ in range(5):
            context.launch(0.02)  # Earlier work, which is not the span's.
            with instrument.profile(name):
                context.launch(seconds)
            context.wait()
    spans = instrument.load().spans
    took = {name: statistics.median(span.duration for span in spans if span.name == name) for name in lengths}
    found.saw(**took)
    for name, (seconds, sync) in lengths.items():
        if sync:
            launching = took[f"{seconds} s, gpu_sync=0"]
            found.close(name, took[name], launching + seconds, share=0.05, margin=0.0005)


def out_of_memory(found):
    command = [sys.executable, "-m", "instrument"]
    done = subprocess.run([*JOB, "overflow"], capture_output=True, text=True)
    report = subprocess.run([*command, "report"], capture_output=True, text=True).stdout
    found.saw(error=done.stderr[-1000:], report=report)
    found.equal("the job fails for lack of memory", [done.returncode, "out of memory" in done.stderr], [1, True])
    found.equal("the report names the task", "too large" in report, True)
    found.equal("the report gives the error", "out of memory" in " ".join(report.split()), True)


def first_screen(found):
    """What the report says of a job that only waits for the GPU, and of one that runs Python for half of its time."""
    command = [sys.executable, "-m", "instrument"]
    for name, on_cpu in ("waiting", 0), ("half and half", 0.02):
        job = [*JOB, "take_turns", str(6 * found.scale), "0.02", str(on_cpu)]
        done = subprocess.run([*command, "run", "--", *job], capture_output=True, text=True, check=True)
        report = json.loads(subprocess.check_output([*command, "report", "--json"]))
        found.saw(**{name: done.stderr})
        marked = sum(line["time"] for line in report["lines"] if line["gpu_utilization"])
        found.close(f"{name}: the time of the lines that may wait for it", marked, float(done.stdout), share=0.1)
        (run,) = report["spans"]
        busy = 6 * found.scale * 0.02 / (0.02 + on_cpu) / run["total_time"]
        found.close(f"{name}: utilization", run["usage"]["gpu_utilization"], busy, margin=0.1)
        is_bound = any(advice["kind"] == "gpu_bound" for advice in report["advice"])
        found.equal(f"{name}: whether the GPU sets the pace", is_bound, not on_cpu)


def example(found):
    """The example's training loop, on random images. The modes take turns, so that drift hits all alike."""
    try:
        import torch.utils.data
    except ImportError:
        raise Unavailable("PyTorch is not installed") from None
    if importlib.util.find_spec("sklearn") is None:
        sys.modules["sklearn.datasets"] = Mock()  # The example takes only its images from there.
    program = runpy.run_path(str(Path(__file__).parents[3] / "examples/train_torch.py"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)
    model = program["network"]().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    batches = [(torch.rand(50, 1, 8, 8), torch.randint(10, (50,)))] * max(5, int(200 * found.scale))
    modes = {"off": (False, False), "on": (True, False), "gpu_sync": (True, True)}
    times = {mode: [] for mode in modes}
    for _, (mode, (enabled, sync)) in itertools.product(range(max(3, int(30 * found.scale))), modes.items()):
        instrument.configure(enabled=enabled, gpu_sync=sync)
        began = time.perf_counter()
        program["train"](model, optimizer, batches, device)
        times[mode].append((time.perf_counter() - began) / len(batches))
    step = {mode: statistics.median(seconds[1:]) for mode, seconds in times.items()}
    slowdown = {
        mode: statistics.median(ours / off for ours, off in zip(times[mode][1:], times["off"][1:], strict=True)) - 1
        for mode in ("on", "gpu_sync")
    }
    found.saw(torch=torch.__version__, device=device, seconds_a_step=step, slowdown=slowdown)
    if device == "cpu":
        raise Unavailable("this PyTorch cannot use the GPU, so the figures are the CPU's")
    found.at_most("the slowdown without gpu_sync", slowdown["on"], 0.03)


def nsight(found):
    if not shutil.which("nsys"):
        raise Unavailable("nsys is not on PATH")
    profile = ["nsys", "profile", "-t", "cuda,nvtx", "-s", "none", "--export=sqlite", "-o", "job"]
    subprocess.run([*profile, *JOB, "spin", "1"], check=True)
    with contextlib.closing(sqlite3.connect("job.sqlite")) as database:
        ((start, end),) = database.execute(
            'SELECT e.start, e."end" FROM NVTX_EVENTS e LEFT JOIN StringIds s ON s.id = e.textId '
            "WHERE coalesce(e.text, s.value) = 'spin'"
        )
        ((in_kernels,),) = database.execute(
            'SELECT total("end" - start) FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE start >= ? AND "end" <= ?', (start, end)
        )
    found.close("the span's range", (end - start) / 1e9, 1, share=0.2)
    found.close("the kernels inside it", in_kernels / 1e9, 1, share=0.05)


def main(name, scale):
    found = Findings(float(scale))
    try:
        globals()[name](found)
    except Unavailable as lack:
        found.conclude("skipped", str(lack))
    except Exception as error:
        traceback.print_exc()
        found.conclude("error", f"{type(error).__name__}: {error}")
    else:
        found.conclude()


if __name__ == "__main__":
    main(*sys.argv[1:])
