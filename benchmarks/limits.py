"""How far a leak of 1 GiB/s gets past a memory limit, beside CCTools' resource_monitor.

The leaking process writes its own resident memory to a file after each step, so the figure is no tool's own.
"""

import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from accuracy import RESOURCE_MONITOR
from harness import clean_environment, print_table

MiB = 1 << 20
REPEATS, TARGET = 7, 100
# It ends by itself at 2 GiB, and says so.
LEAK = """
import os, sys, time

def leak():
    log, statm = os.open("reached", os.O_WRONLY | os.O_CREAT), os.open("/proc/self/statm", os.O_RDONLY)
    time.sleep(float(sys.argv[2]))
    held, began, resident = [], time.monotonic(), 0
    while resident < 2 << 30:
        held.append(b"x" * (4 << 20))
        resident = int(os.pread(statm, 100, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")
        os.pwrite(log, b"%20d %20f" % (resident, time.monotonic() - began), 0)
        time.sleep(max(0, began + len(held) / 256 - time.monotonic()))
"""
IN_A_TASK = """
from concurrent.futures import ThreadPoolExecutor
import instrument
task = instrument.monitored(max_memory=sys.argv[1] + "MiB")(leak)
"""


def with_nothing(limit):
    return []


def under_run(limit):
    return [sys.executable, "-m", "instrument", "run", "-q", f"--max-memory={limit}MiB", "--"]


def under_resource_monitor(limit):
    # Its "MB" is 2**20 bytes, and a second is its shortest interval. Without a network it reports to nobody.
    command = ["unshare", "--map-root-user", "--net", RESOURCE_MONITOR, "-O", "usage", "--interval=1"]
    return [*command, "--without-disk-footprint", "-L", f"memory: {limit}", "--"]


TOOLS = {
    "`monitored`, main thread": (with_nothing, IN_A_TASK + "task()"),
    "`monitored`, another thread": (with_nothing, IN_A_TASK + "ThreadPoolExecutor().submit(task).result()"),
    "`instrument run`": (under_run, "leak()"),
    "resource_monitor": (under_resource_monitor, "leak()"),
}


def measure(prefix, ending, seed):
    """The overshoot in MiB, and the leak's real speed in GiB/s. The seed keeps it out of step with any interval."""
    chance = random.Random(seed)
    limit, delay = chance.randrange(400, 600), chance.random()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        command = [*prefix(limit), sys.executable, "-c", LEAK + ending, str(limit), str(delay)]
        done = subprocess.run(command, cwd=folder, env=clean_environment(folder), capture_output=True, text=True)
        resident, seconds = map(float, Path(folder, "reached").read_text().split())
    if prefix is not under_resource_monitor and "past max_memory" not in done.stderr:
        sys.exit(f"The leak was not stopped by its limit:\n{done.stderr}")
    return resident / MiB - limit, resident / seconds / (1 << 30)


def main():
    rows, met = [], True
    for name, (prefix, ending) in TOOLS.items():
        if prefix is under_resource_monitor and not RESOURCE_MONITOR.exists():
            print("resource_monitor is missing. Install it with .ci/components.sh")
            continue
        over, speeds = zip(*(measure(prefix, ending, seed) for seed in range(REPEATS)), strict=True)
        print(name, *(f"{each:.0f}" for each in over), flush=True)
        rows.append([name, f"{statistics.median(over):.0f}", f"{max(over):.0f}", f"{statistics.median(speeds):.2f}"])
        met = met and (prefix is under_resource_monitor or max(over) < TARGET)
    print_table(["limited by", "median overshoot, MiB", "worst, MiB", "leak, GiB/s"], rows)
    print(f"Target, under {TARGET} MiB every time: {'met' if met else 'MISSED'}")


if __name__ == "__main__":
    main()
