"""Can a team leave the gate on? Runs it as the guide gives it, beside a noisy neighbour.

A job is run many times unchanged, and then with one of its steps made 50% slower by an edit that also moves the lines.
Each run is judged against a saved baseline, and against the last five runs. The targets are at most 1 false alarm in
100, and 19 of 20 regressions caught with their line named first. The exit status is 1 if one is missed.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path

from harness import clean_environment, print_table

STEP_SECONDS, SLOWER = 0.5, 1.5
GATES = {"baseline.json": ["baseline.json"], "--last 5": ["--last", "5"]}
JOB = """\
import json, random, time, zlib
from instrument import monitored, profile
{padding}
def total(count):
    return sum(number * number % 7 for number in range(count * {transform}))  # transform

with monitored("etl"):
    with profile("settings"):
        json.loads("{{}}")
    with profile("fetch"):
        time.sleep({fetch})  # fetch
    with monitored("transform"):
        total(1000)
    with profile("compress"):
        block = random.Random(0).randbytes(1 << 16)
        sizes = [len(zlib.compress(block)) for _ in range({compress})]  # compress
    with monitored("save"):
        json.dumps(sizes)
"""
# It comes and goes, and when it is there it both computes and sweeps the caches.
NEIGHBOUR = """
import random, sys, time
chance, block = random.Random(sys.argv[1]), bytearray(32 << 20)
while True:
    time.sleep(chance.uniform(0, 4))
    until = time.monotonic() + chance.uniform(0, 8)
    while time.monotonic() < until:
        bytes(block), sum(range(100_000))
"""


def amounts():
    """How much of its work each step does in half a second of this machine."""
    block = random.Random(0).randbytes(1 << 16)

    def repeats(work):
        fastest = min(cpu_time(work) for _ in range(50))
        return round(STEP_SECONDS / fastest)

    transform = repeats(lambda: sum(number * number % 7 for number in range(100_000))) * 100
    return {"fetch": STEP_SECONDS, "transform": transform, "compress": repeats(lambda: zlib.compress(block))}


def cpu_time(work):
    began = time.thread_time()
    work()
    return time.thread_time() - began


@contextlib.contextmanager
def neighbours(count):
    started = [subprocess.Popen([sys.executable, "-c", NEIGHBOUR, str(seed)]) for seed in range(count)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


class Project:
    def __init__(self, folder, wrapped):
        self.folder, self.amounts = Path(folder), amounts()
        self.command = ["-m", "instrument", "run", "-q", "etl.py"] if wrapped else ["etl.py"]

    def python(self, *arguments):
        environment = clean_environment(self.folder)
        return subprocess.run([sys.executable, *arguments], cwd=self.folder, env=environment, capture_output=True)

    def run(self, slow_step=None, padding=0):
        """Returns the number of the line that was made slower."""
        given = dict(self.amounts)
        if slow_step:
            given[slow_step] = type(given[slow_step])(given[slow_step] * SLOWER)
        source = JOB.format(padding="# A new comment.\n" * padding, **given)
        (self.folder / "etl.py").write_text(source)
        self.python(*self.command).check_returncode()
        return next((at for at, line in enumerate(source.splitlines(), 1) if line.endswith(f"# {slow_step}")), None)

    def save_baseline(self):
        (self.folder / "baseline.json").write_bytes(self.python("-m", "instrument", "report", "--json").stdout)

    def gate(self, name):
        """Its exit status, and its JSON if it gave a verdict."""
        done = self.python("-m", "instrument", "diff", *GATES[name], "--fail-over", "20%", "--json")
        return done.returncode, json.loads(done.stdout) if done.stdout else {"error": done.stderr.decode()}

    def reject(self, run_id):
        """As a team would: the change is not merged, and its run is no part of the history."""
        shutil.move(self.folder / "runs" / run_id, self.folder / f"rejected-{run_id}")


def regressed(found):
    return {span["path"][-1]: span["regressed"] for span in found.get("spans", ()) if span["regressed"]}


def score_unchanged(status, found):
    reasons = [reason for span in found.get("spans", ()) for reason in span["ignored"].values()]
    return {
        "false alarms": status != 0,
        "over 20% as measured": bool(reasons or regressed(found)),
        "put down to the machine": "slower_machine" in reasons,
    }


def score_planted(status, found, step, line):
    is_caught = status == 1 and step in regressed(found)
    blamed = [(each["file"], each["line"]) for each in found.get("lines", [])[:1]]
    return {"caught": is_caught, "with their line": is_caught and blamed == [("etl.py", line)]}


def measure(project, unchanged, planted):
    """Prints the table, and returns whether the targets are met."""
    totals = {name: Counter() for name in GATES}
    steps = [None] * unchanged + [list(project.amounts)[at % 3] for at in range(planted)]
    random.Random(0).shuffle(steps)
    for at, step in enumerate(steps):
        line = project.run(step, padding=1 + at % 3 if step else 0)
        for name in GATES:
            status, found = project.gate(name)
            score = score_planted(status, found, step, line) if step else score_unchanged(status, found)
            totals[name].update({heading: int(value) for heading, value in score.items()})
            if score.get("false alarms") or not score.get("with their line", True):
                what = found.get("error") or (found["after"], regressed(found), found["lines"][:1])
                print(f"{name}, {step or 'unchanged'}: status {status} {what}", file=sys.stderr, flush=True)
        if step and "after" in found:
            project.reject(found["after"])
    out_of = dict.fromkeys(score_unchanged(0, {}), unchanged) | dict.fromkeys(score_planted(0, {}, "", 0), planted)
    rows = [[f"`{name}`", *(f"{totals[name][each]} of {count}" for each, count in out_of.items())] for name in GATES]
    print_table(["against", *out_of], rows)
    return all(
        each["false alarms"] <= unchanged / 100 and each["with their line"] >= 0.95 * planted
        for each in totals.values()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unchanged", type=int, default=100, help="runs of unchanged code")
    parser.add_argument("--planted", type=int, default=20, help="runs with a regression")
    parser.add_argument("--neighbours", type=int, default=2 * os.cpu_count(), help="0 on a machine that is busy")
    parser.add_argument("--wrapped", action="store_true", help="start the job with `instrument run`")
    parser.add_argument("--keep", metavar="FOLDER", help="work in this new folder, and leave the recordings there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if args.keep:
            os.mkdir(folder := os.path.abspath(args.keep))
        project = Project(folder, args.wrapped)
        project.run()
        project.save_baseline()
        with neighbours(args.neighbours):
            for _ in range(4):
                project.run()
            has_met_targets = measure(project, args.unchanged, args.planted)
    print(f"Load average: {os.getloadavg()[2]:.1f} on {os.cpu_count()} cores")
    return int(not has_met_targets)


if __name__ == "__main__":
    sys.exit(main())
