"""Whether following a piece of advice makes the job faster.

    python benchmarks/remedies.py

Each job runs under `instrument run` as it is, and then with the remedy that its advice gives. It needs two cores.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import Pool

from harness import clean_environment, print_table


def squares(count):
    return sum(n * n % 7 for n in range(count))


def gil_bound(remedied):
    with (ProcessPoolExecutor if remedied else ThreadPoolExecutor)(8) as pool:
        list(pool.map(squares, [700_000] * 96))


def gc_heavy(remedied):
    if remedied:
        import gc

        gc.set_threshold(1_000_000)
    index = [{"id": number, "tags": [number]} for number in range(100_000)]
    for _ in range(60):
        batch = [[number] for number in range(150_000)]
    return index, batch


def solve(threads):
    import numpy
    from threadpoolctl import threadpool_limits

    with threadpool_limits(threads):
        matrix = numpy.random.default_rng(0).random((300, 300))
        for _ in range(500):
            matrix @ matrix


def oversubscribed(remedied):
    """As a library does by default, each worker starts a thread for every core."""
    cores = len(os.sched_getaffinity(0))
    with Pool(cores) as pool:
        pool.map(solve, [1 if remedied else cores] * cores)


JOBS = {job.__name__: job for job in (gil_bound, gc_heavy, oversubscribed)}


def measure(kind, remedied):
    """The seconds that the job took, and whether it got this kind of advice."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:

        def instrument(*arguments):
            command = [sys.executable, "-m", "instrument", *arguments]
            return subprocess.check_output(command, cwd=folder, env=clean_environment(folder))

        seconds = float(instrument("run", "-q", os.path.abspath(__file__), kind, str(remedied)))
        return seconds, any(advice["kind"] == kind for advice in json.loads(instrument("report", "--json"))["advice"])


def main():
    rows = []
    for kind in JOBS:
        (before, advised), (after, still_advised) = measure(kind, False), measure(kind, True)
        given = ("yes" if each else "no" for each in (advised, still_advised))
        rows.append([kind, f"{before:.1f} s", f"{after:.1f} s", f"{before / after:.1f}x", *given])
    print_table(["advice", "as it is", "with the remedy", "faster", "advised before", "after"], rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        start = time.monotonic()
        JOBS[sys.argv[1]](sys.argv[2] == "True")
        print(time.monotonic() - start)
    else:
        main()
