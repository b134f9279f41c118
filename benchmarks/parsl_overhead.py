"""What monitoring costs on Parsl's high-throughput executor: none, ours and Parsl's own, on tasks of 10 ms.

python benchmarks/parsl_overhead.py [TASKS [ROUNDS]]

Needs `parsl[monitoring]`. Each measurement has a fresh process and a network namespace with loopback only.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import clean_environment, print_table

WORKERS = 2
MODES = {"none": "none", "ours": "instrument", "parsl": "Parsl's `MonitoringHub`"}


def task():
    import time

    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass


def measure(mode, count):
    """Milliseconds that a worker spends on each task, once the workers are warm."""
    import parsl
    from parsl.monitoring import MonitoringHub

    import instrument
    from instrument.integrations.parsl import enable

    executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=WORKERS, cores_per_worker=0.1)
    config = parsl.Config(
        executors=[executor],
        monitoring=MonitoringHub() if mode == "parsl" else None,
        initialize_logging=False,
        strategy="none",
        usage_tracking=0,
    )
    app, warm_up = parsl.python_app(task), count // 10

    def run(tasks):
        began = time.perf_counter()
        for future in [app() for _ in range(tasks)]:
            future.result()
        return time.perf_counter() - began

    with parsl.load(config):
        if mode == "ours":
            enable()
        run(warm_up)
        seconds = run(count)
    if mode == "ours":
        assert len(instrument.load().tasks) == warm_up + count
    return 1000 * seconds * WORKERS / count


def main(count=1000, rounds=3):
    sys.path.append(str(Path(__file__).resolve().parent.parent))
    from tests.components.network import loopback_only

    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    # Parsl's monitor forks for each task, and the full count would take many minutes.
    counts = dict.fromkeys(MODES, count) | {"parsl": count // 5}
    times = {mode: [] for mode in MODES}
    # In turns, so that a change in the machine's load meets all three.
    for mode in [*MODES] * rounds:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, loopback_only() as network:
            argv = [sys.executable, os.path.abspath(__file__), "--measure", mode, str(counts[mode])]
            variables = clean_environment(folder, HOME=folder, PATH=path)
            done = network.run(argv, env=variables, cwd=folder, stderr=None, check=True)
        times[mode].append(float(done.stdout.split()[-1]))
    medians = {mode: statistics.median(each) for mode, each in times.items()}
    print(f"Tasks of 10 ms of CPU, {WORKERS} workers, {os.cpu_count()} cores, median of {rounds}\n")
    print_table(
        ["monitoring", "tasks", "a worker's time for each", "range", "ratio to none"],
        [
            [
                label,
                counts[mode],
                f"{medians[mode]:.1f} ms",
                f"{min(times[mode]):.1f} to {max(times[mode]):.1f} ms",
                f"{medians[mode] / medians['none']:.2f}",
            ]
            for mode, label in MODES.items()
        ],
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(measure(sys.argv[2], int(sys.argv[3])))
    else:
        main(*map(int, sys.argv[1:]))
