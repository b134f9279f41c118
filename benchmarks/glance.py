"""How soon a stuck job's stacks are on the screen, beside py-spy and pystack: python benchmarks/glance.py [ROUNDS]"""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from harness import clean_environment, print_table

TARGET = 0.5
STUCK = """
import sys, threading
def descend(levels):
    descend(levels - 1) if levels else threading.Event().wait()
for _ in range(int(sys.argv[1]) - 1):
    threading.Thread(target=descend, args=[30], daemon=True).start()
print(flush=True)
descend(30)
"""
# The peers are told not to pause the job either.
TOOLS = {
    "`instrument top --stacks`": ["instrument", "top", "--stacks", "--pid"],
    "`py-spy dump`": ["py-spy", "dump", "--nonblocking", "--pid"],
    "`pystack remote`": ["pystack", "remote", "--no-block"],
}


def timed(command, variables):
    """Its wall and CPU time."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    wall, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert "descend" in done.stdout, done.stdout + done.stderr
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(threads, rounds, variables):
    """By tool, the median wall and CPU time. The tools take turns, so that all meet the same load."""
    with subprocess.Popen([sys.executable, "-c", STUCK, str(threads)], stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            times = {name: [] for name in TOOLS}
            for _ in range(rounds + 1):
                for name, command in TOOLS.items():
                    times[name].append(timed([*command, str(job.pid)], variables))
        finally:
            job.kill()
    # The first round compiles bytecode.
    return {name: [statistics.median(column) for column in zip(*each[1:], strict=True)] for name, each in times.items()}


def main(rounds):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    if missing := [command[0] for command in TOOLS.values() if not shutil.which(command[0], path=path)]:
        sys.exit(f"{' and '.join(missing)} must be installed: uv pip install --group bench")
    rows, slowest = [], 0.0
    with tempfile.TemporaryDirectory() as folder:
        variables = clean_environment(folder, PATH=path, PYTHONPYCACHEPREFIX=folder)
        for threads in (1, 200):
            found = list(measure(threads, rounds, variables).values())
            rows.append([threads, *(f"{wall * 1000:.0f} ms ({cpu * 1000:.0f} ms of CPU)" for wall, cpu in found)])
            slowest = max(slowest, found[0][0])
    print_table(["threads of 30 frames", *TOOLS], rows)
    print(f"The target of {TARGET} s is {'met' if slowest <= TARGET else 'MISSED'}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 9)
