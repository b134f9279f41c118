"""What each monitor reports for the same workloads, beside the truth. Run: python benchmarks/accuracy.py

Every figure comes from a fresh process, and is the median of a few. The truth is measured in that same process,
by the workload itself. Needs `parsl`, `gpu-tracker`, `numpy` and, from .ci/components.sh, CCTools.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from accuracy_workloads import WORKLOADS
from harness import HERE, clean_environment, fresh, print_table

INTERVAL = 0.1
THREADS = {"OPENBLAS_NUM_THREADS": "2"}
COMPONENTS = Path(os.environ.get("INSTRUMENT_TEST_COMPONENTS") or Path.home() / ".cache" / "instrument-components")
RESOURCE_MONITOR = COMPONENTS / "ndcctools" / "bin" / "resource_monitor"


def ours():
    from instrument import monitored

    def watch(function):
        with monitored(interval=INTERVAL) as task:
            function()
        used = task.usage
        return {"memory": used.peak_memory, "cpu": used.cpu_time, "read": used.read_bytes, "exact": used.peak_exact}

    return watch


def parsl():
    from parsl_peer import Silent, under_parsl_monitor

    class ToFile(Silent):
        def __init__(self, path):
            self.path = path

        def send(self, message):
            with open(self.path, "a") as file:
                print(json.dumps(message[1], default=str), file=file)

    def watch(function):
        descriptor, path = tempfile.mkstemp(dir=".")
        under_parsl_monitor(function, ToFile(path))()
        with open(descriptor) as file:
            rows = [row for row in map(json.loads, file) if "psutil_process_time_user" in row]
        if not rows:
            return {}
        # Its counters run from the start of the worker, so a task's share is the last less the first.
        used = {
            name: rows[-1][f"psutil_process_{name}"] - rows[0][f"psutil_process_{name}"]
            for name in ("time_user", "time_system", "disk_read")
        }
        return {
            "memory": max(row["psutil_process_memory_resident"] for row in rows),
            "cpu": used["time_user"] + used["time_system"],
            "read": used["disk_read"],
        }

    return watch


def gpu_tracker():
    from gpu_tracker import Tracker

    def watch(function):
        with Tracker(sleep_time=INTERVAL, ram_unit="bytes", time_unit="seconds", disable_logs=True) as tracker:
            function()
        used = tracker.resource_usage
        # It gives a mean utilization, and no I/O.
        cpu = used.cpu_utilization.combined.mean_sum_percent / 100 * used.compute_time.time
        return {"memory": used.max_ram.combined.total_rss, "cpu": cpu}

    return watch


def in_process(monitor, number):
    """The truth, the monitor's figure if it has one, and whether it calls a peak exact if it tells."""
    workload = WORKLOADS[number]
    truth, figures = workload.run(globals()[monitor]())
    return truth, figures.get(workload.figure), figures.get("exact") if workload.figure == "memory" else None


def under_resource_monitor(number):
    """It watches a whole command, so its truth is the whole process's too."""
    workload = WORKLOADS[number]
    if not workload.as_command or not RESOURCE_MONITOR.exists():
        return None, None, None
    with tempfile.TemporaryDirectory() as folder:
        command = ["unshare", "--map-root-user", "--net", RESOURCE_MONITOR, "-O", "usage", "--interval=1"]
        command += ["--accurate-short-processes", "--without-disk-footprint", "--"]
        command += [sys.executable, HERE / "accuracy_workloads.py", str(number)]
        environment = clean_environment(folder, **THREADS)
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)
        summary = json.loads(Path(folder, "usage.summary").read_text())
    value, unit = summary[{"memory": "memory", "cpu": "cpu_time", "read": "bytes_read"}[workload.figure]]
    # Its "MB" is 2**20 bytes.
    return json.loads(done.stdout), value * {"MB": 1 << 20, "s": 1}[unit], None


def shown(figure, value):
    if figure == "cpu":
        return f"{value:.2f} s"
    return f"{value / (1 << 20):.0f} MiB" if value >= 1 << 20 else f"{value:,.0f} B"


def cell(figure, results):
    """The run with the median error."""
    known = sorted((pair for pair in results if pair[1] is not None), key=lambda pair: pair[1] - pair[0])
    if not known:
        return "-"
    truth, value, exact = known[len(known) // 2]
    small = truth < (0.05 if figure == "cpu" else 1)
    text = shown(figure, value)
    if not small:
        text += f" ({round(100 * (value / truth - 1)):+}%)"
    return {True: f"{text}, exact", False: f"≥{text}", None: text}[exact]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3)
    repeats = range(parser.parse_args().repeat)
    rows = []
    for number, workload in enumerate(WORKLOADS):
        print(workload.title, file=sys.stderr, flush=True)
        results = [
            [fresh("accuracy", "in_process", monitor, number, **THREADS, **workload.settings) for _ in repeats]
            for monitor in ("ours", "parsl", "gpu_tracker")
        ]
        # Without a network it waits some seconds for each process, so its runs are made side by side.
        with ThreadPoolExecutor() as pool:
            results.append(list(pool.map(under_resource_monitor, [number for _ in repeats])))
        truth = shown(workload.figure, statistics.median(pair[0] for pair in results[0]))
        rows.append([workload.title, truth, *(cell(workload.figure, each) for each in results)])
    print_table(["workload", "truth", "instrument", "Parsl", "gpu-tracker", "resource_monitor"], rows)


if __name__ == "__main__":
    main()
