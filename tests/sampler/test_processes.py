"""The sampler lists every process of a run, whether it imports instrument or not."""

import json
import os
import random
import shutil
import signal
import sys

import pytest

from instrument._journal import processes
from instrument._journal.processes import ProcessList, ProcessRecord
from tests.jobs import MiB

# `until_listed` returns once the list has a record of this process that satisfies the condition.
LISTED = """\
import glob, json, os, subprocess, sys, time

def until_listed(pid=None, condition=lambda record: True):
    deadline = time.monotonic() + 60
    while True:
        lines = [line for path in glob.glob(".instrument/*/processes.*.jsonl") for line in open(path)]
        records = [json.loads(line) for line in lines if line.endswith("\\n")]
        if any(record.get("pid") == (pid or os.getpid()) and condition(record) for record in records):
            return
        assert time.monotonic() < deadline, "it was never listed"
        time.sleep(0.02)
"""


def script(job, code, name="job.py"):
    job.script(LISTED, "listing.py", prelude=False)
    return job.script("    from listing import *\n" + code.replace("\n        ", "\n    "), name, prelude=False)


def listed(job):
    job.wait_until_quiet()
    (run,) = job.runs()
    return processes.read(str(run))


def only(records, **wanted):
    (found,) = (record for record in records if wanted.items() <= vars(record).items())
    return found


@pytest.mark.slow
def test_an_unedited_step_is_listed_with_its_parent_rank_usage_and_status(job):
    code = """
        held = b"x" * (80 << 20)
        while time.process_time() < 0.3:
            pass
        until_listed(condition=lambda record: record.get("cpu_user", 0) + record.get("cpu_system", 0) >= 0.3)
        sys.exit(3)
    """
    script(job, code, "step.py")
    # The step stays a zombie under a parent that never waits, so any kernel can tell its status.
    driver = """
        step = subprocess.Popen([sys.executable, "-W", "ignore", "step.py", "hunter2"], env=os.environ | {"RANK": "5"})
        until_listed(step.pid, lambda record: record.get("ended"))
    """
    script(job, driver, "driver.py")
    (job.folder / "steps.sh").write_text(f"{sys.executable} driver.py --token hunter2\ntrue\n")
    job.cli("run", "-q", "sh", "-e", "steps.sh", "hunter2", env={"INSTRUMENT_STACKS": "off"})
    records = listed(job)
    shell, driver, step = (only(records, program=name) for name in ("steps.sh", "driver.py", "step.py"))
    assert len(records) == 4 and only(records, pid=shell.parent).journal is not None
    assert (driver.parent, step.parent, step.parent_start) == (shell.pid, driver.pid, driver.start)
    assert (shell.python, step.python, step.rank, driver.rank) == (False, True, 5, None)
    assert (step.ended, step.status, step.oom) == (True, 3, False)
    assert 80 * MiB < step.peak_memory < 120 * MiB and 0.3 <= step.cpu_user + step.cpu_system < 1
    assert shell.start_time <= step.start_time < step.seen_time <= driver.seen_time
    assert not any(b"hunter2" in path.read_bytes() for path in job.runs()[0].iterdir())


def test_an_orphan_keeps_its_first_parent_and_its_later_children_are_listed(job):
    code = """
        from instrument import profile
        with profile("main"):
            done, tell = os.pipe()
            if not (middle := os.fork()):
                parent = os.getpid()
                if not (orphan := os.fork()):
                    while os.getppid() == parent:
                        time.sleep(0.01)
                    child = subprocess.Popen(["sleep", "600"])
                    until_listed(child.pid, lambda record: record["program"] == "sleep")
                    child.kill()
                    until_listed(child.pid, lambda record: record.get("ended"))
                    os._exit(0)
                until_listed(orphan)
                print(parent, orphan, flush=True)
                os._exit(0)
            os.close(tell)
            os.waitpid(middle, 0)
            os.read(done, 1)
    """
    middle, orphan = map(int, job.command([sys.executable, script(job, code)]).stdout.split())
    records = listed(job)
    assert only(records, pid=orphan, program="job.py", forked=True).parent == middle
    assert only(records, program="sleep", status=-signal.SIGKILL).parent == orphan


def test_workers_have_their_parents_name_and_a_parent_that_records_nothing_is_listed(job):
    code = """
        import multiprocessing, psutil
        from instrument import monitored

        @monitored
        def work():
            until_listed(condition=lambda record: "journal" in record)
            for sibling in psutil.Process().parent().children():  # The resource tracker is found by a later look.
                until_listed(sibling.pid)

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
    """
    job.command([sys.executable, script(job, code)])
    records = listed(job)
    worker, main = only(records, spawned=True), only(records, spawned=False, helper=False)
    assert (worker.program, worker.parent, main.program, main.journal) == ("job.py", main.pid, "job.py", None)
    assert worker.journal is not None and only(records, helper=True).parent == main.pid


def test_a_name_is_the_executables_or_the_scripts_and_never_an_argument(job):
    wait = "import sys; sys.stdin.read()"
    for name, text in {"tool.py": wait, "tool.sh": "read x", "tool.pl": "<STDIN>", "secret.txt": ""}.items():
        (job.folder / name).write_text(text)
    (job.folder / "by-first-line").write_text("#!/bin/sh\nread x")
    (job.folder / "by-first-line").chmod(0o700)
    python = os.path.basename(sys.executable)
    cases = [
        (python, [sys.executable, "-uc", wait, "secret.txt"]),
        (python, [sys.executable, "-", "secret.txt"]),
        ("tool", [sys.executable, "-Xutf8", "-mtool", "secret.txt"]),
        ("tool.py", [sys.executable, "-X", "utf8", "--", "./tool.py", "secret.txt"]),
        ("sh", ["sh", "-ec", "read x", "secret.txt"]),
        ("sh", ["sh", "-s", "secret.txt"]),
        ("tool.sh", ["sh", "-o", "errexit", "tool.sh", "secret.txt"]),
        ("by-first-line", ["./by-first-line", "secret.txt"]),
        ("cat", ["cat", "secret.txt", "-"]),
        ("cat", ["env", "A=secret", "sh", "-c", "sleep 0.3; exec cat"]),
    ]
    if shutil.which("perl"):
        cases += [
            ("tool.pl", ["perl", "-w", "tool.pl", "secret.txt"]),
            ("perl", ["perl", "-e", "<STDIN>", "secret.txt"]),
        ]
    code = f"""
        cases = {cases!r}
        children = [subprocess.Popen(command, stdin=subprocess.PIPE) for _, command in cases]
        for (name, _), child in zip(cases, children):
            until_listed(child.pid, lambda record: record["program"] == name)
        for child in children:
            child.communicate()
        print(*(child.pid for child in children))
    """
    pids = map(int, job.cli("run", "-q", script(job, code)).stdout.split())
    records = listed(job)
    assert [only(records, pid=pid).program for pid in pids] == [name for name, _ in cases]
    assert "secret" not in repr(records)


@pytest.mark.parametrize("max_size", [1 << 20, 1 << 30])
def test_past_a_bound_processes_are_added_up_and_the_totals_stay_whole(tmp_path, max_size):
    chance, found = random.Random(24), ProcessList(str(tmp_path), "a1", max_size)
    for pid in range(1, 6001):
        record = ProcessRecord("a1", "host", pid, pid, 0, 0, 10**9, 2 * 10**9, f"tool{chance.randrange(300)}")
        found.put(record)
        if pid % 7 == 0:
            found.write()
        status = -9 if pid == 5000 else 0
        found.put(ProcessRecord(**vars(record) | {"ended": True, "cpu_user": 0.25, "status": status}))
        if pid == 3000:
            found.write()
            found = ProcessList(str(tmp_path), "a1", max_size)  # A new sampler goes on from the file.
    found.write()
    records = processes.read(str(tmp_path))
    assert (sum(each.count for each in records), sum(each.cpu_user for each in records)) == (6000, 1500)
    assert only(records, status=-9).pid == 5000
    (path,) = tmp_path.iterdir()
    assert len(records) <= 2200 and path.stat().st_size < min(max_size // 8, 2 * MiB)


def test_a_damaged_list_gives_what_is_whole(tmp_path):
    whole = {"pid": 7, "start": 1, "program": "sort", "status": -9, "cpu_user": 1.5, "ended": True}
    chance = random.Random(24)
    values = [None, -1, 1e999, float("nan"), "x", [], {}, True, 1 << 70, "\udc80"]
    lines = [json.dumps(whole | {"pid": 8, chance.choice(list(whole)[1:]): chance.choice(values)}) for _ in range(200)]
    (tmp_path / "processes.a1.jsonl").write_text("\n".join([json.dumps(whole), *lines, "[]", '{"pid": 9, "sta']))
    first, *others = processes.read(str(tmp_path))
    assert first == ProcessRecord("a1", **whole)
    assert all(
        each.pid == 8 and 0 <= (each.cpu_user or 0) < 2 and (each.program or "").encode() != b"?" for each in others
    )
