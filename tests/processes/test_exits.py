"""The exception or exit status that ended a program, where no span has it."""

import multiprocessing.pool
import platform
import sys
import time

import psutil
import pytest

from instrument._capture.session import facts
from instrument._kernel import own
from instrument._remote.states import Cause, State
from instrument._stacks.log import Process, StackLog, Thread
from tests.components.deadline import wait_until
from tests.components.location import need_program
from tests.missing import need_module
from tests.processes.test_verdicts import RUN, WORKERS, opening, verdict
from tests.stacks.programs import line_of, need_reader, unedited

pytestmark = pytest.mark.slow

UNEDITED = """
import json, os, sys

def parse(text):
    return json.loads(text)

print(os.environ.get("PYTHONPATH"), [name for name in os.environ if name.startswith("_INSTRUMENT_")])
print("instrument" in sys.modules, sys.path)
parse(sys.argv[1])
"""


@pytest.mark.parametrize("path", [None, "", "lib"])
@pytest.mark.parametrize("launch", [[], ["--", sys.executable], ["--"]], ids=["script", "command", "#!"])
def test_the_exception_of_a_script_that_never_imports_us_is_kept_and_it_sees_nothing_of_us(job, launch, path):
    script = job.script(f"#!{sys.executable}{UNEDITED}", prelude=False)
    script.chmod(0o755)
    alone = job.command([sys.executable, script, "{"], {"PYTHONPATH": path}, status=1)
    done = job.command([*RUN, *launch, script, "{"], {"PYTHONPATH": path}, status=1)
    assert (done.stdout, done.stderr) == (alone.stdout, alone.stderr)
    (failure,) = verdict(job, "failed")["failures"]
    expected = dict(type="json.decoder.JSONDecodeError", file=str(script), line=5, path=["job.py"], fatal=True, count=1)
    assert expected.items() <= failure.items() and failure["message"].startswith("Expecting property name")
    assert opening(job).startswith("Failed in job.py json.decoder.JSONDecodeError: Expecting")
    assert opening(job).endswith("at job.py:5, in parse")
    assert job.load().spans[0].attributes["process.exit.code"] == 1


@pytest.mark.parametrize("options", [[], ["-I"], ["-X", "utf8", "-uE"]])
def test_a_script_that_ends_well_has_no_failure_and_its_own_environment(job, options):
    command = [sys.executable, *options, job.script(UNEDITED, prelude=False), "1"]
    assert job.command([*RUN, "--", *command]).stdout == job.command(command).stdout
    assert verdict(job, "finished")["failures"] == []


def need_exit_statuses():
    if own.__file__.endswith(".py") or platform.libc_ver()[0] != "glibc":
        pytest.skip("only the compiled build is told its exit status, and only by glibc")


def test_so_does_the_exit_status_of_a_program_whose_workers_alone_record(job):
    need_exit_statuses()
    job.run(f"{WORKERS}stop(start()); sys.exit(2)", status=2)
    job.wait_until_quiet()
    assert [each["message"] for each in verdict(job, "failed")["failures"]] == ["exit status 2"]


def test_noting_an_exception_needs_no_instrument_and_runs_none_of_the_scripts_files(job):
    for name in ("instrument", "logging", "token", "json", "traceback"):
        (job.folder / f"app/{name}.py").parent.mkdir(exist_ok=True)
        (job.folder / f"app/{name}.py").write_text("print('imported')")
    script = job.script("try: {}['price']\nexcept KeyError as e: raise ValueError('bad row') from e", "app/x.py", False)
    # Python 3.13 itself imports `traceback` to print the exception.
    plain = job.command([sys._base_executable, script], status=1).stdout
    assert job.command([*RUN, "--", "env", "A=1", sys._base_executable, script], status=1).stdout == plain
    assert opening(job).endswith("ValueError: bad row at app/x.py:2, in <module> caused by KeyError: 'price'")


POOL = """
import multiprocessing, threading
from concurrent.futures import ProcessPoolExecutor
forks = multiprocessing.get_context("fork")
def work(number):
    {work}  # here
def give_up():
    until_seen("work"), time.sleep(2.5), os.killpg(0, 9)
os.setpgid(0, 0)
with {pool} as pool:
    threading.Thread(target=give_up, daemon=True).start()
    list(pool.map(work, [0]))
"""
EXECUTOR, OLDER = "ProcessPoolExecutor(2, forks)", "forks.Pool(2)"


@pytest.mark.parametrize("pool", [EXECUTOR, OLDER])
def test_a_workers_exception_is_at_the_workers_line(job, pool):
    script = unedited(job, POOL.format(work="1 / 0", pool=pool))
    job.command([*RUN, script], status=1)
    assert opening(job).endswith(f"division by zero at job.py:{line_of(script, '# here')}, in work")


@pytest.mark.parametrize(
    ("pool", "work", "lost"),
    [
        (EXECUTOR, "until_seen(), os.kill(os.getpid(), 9)", True),
        (OLDER, "until_seen(), os.kill(os.getpid(), 9)", True),
        (OLDER, "time.sleep(600)", False),
    ],
    ids=["broken", "hung", "slow"],
)
def test_an_unedited_pool_that_lost_a_worker_says_so(job, pool, work, lost):
    need_reader()
    job.command([*RUN, unedited(job, POOL.format(work=work, pool=pool))], status=1 if pool == EXECUTOR else -9)
    text = opening(job)
    # Where the kernel tells the worker's exit status, its death opens the report.
    assert (
        text.startswith(("A worker of job.py was killed", "Killed in a worker of job.py"))
        or "a worker of its pool was probably killed" in text
    ) == lost


def test_a_worker_is_not_called_lost_because_its_stacks_stopped_before_the_job_did(job):
    need_reader()
    code = POOL.format(work="time.sleep(600)", pool=OLDER).replace("time.sleep(2.5)", "print(os.getpid()), input()")
    program = job.spawn([*RUN, unedited(job, code)])
    command = int(program.stdout.readline())
    (reader,) = job.our_processes("_stacks")
    reader.suspend()
    time.sleep(2)
    program.stdin.write("\n")
    program.stdin.flush()
    wait_until(lambda: not psutil.pid_exists(command), "the job's end")
    reader.resume()
    program.communicate()
    job.wait_until_quiet()
    assert opening(job).startswith("Killed in job.py") and "worker" not in opening(job)


@pytest.mark.parametrize("noticed", ["before the end", "after the end"])
def test_a_worker_is_lost_only_if_it_was_found_gone_before_the_end(job, noticed):
    """A reader that loses its CPU in the midst of a round has a later sample of the parent than of the worker."""
    script = unedited(job, "print(flush=True), input(), os.kill(os.getpid(), 9)")
    program = job.spawn([*RUN, script], {"INSTRUMENT_STACKS": "off"})
    program.stdout.readline()
    (run,), (wrapper,), began = job.runs(), job.load().processes, time.monotonic_ns()
    log = StackLog(str(run), 1 << 30, facts.identity(), "/work")

    def thread_of(pid, parent, stack, state):
        thread = Thread(Process(log, dict(pid=pid, parent=parent, wrapper=wrapper.id)), 1, pid, main=True)
        thread.see(began - 4 * 10**9, stack, 0, Cause(state))
        return thread

    in_a_pool = ("worker", multiprocessing.pool.__file__, 125, 97), ("work", "/work/job.py", 3, 2)
    thread_of(5_000_000, wrapper.pid, (("<module>", "/work/job.py", 9, 1),), State.LOCK)
    worker = thread_of(5_000_001, 5_000_000, in_a_pool, State.SLEEP)
    log.flush(began - 3 * 10**9)
    program.communicate("\n")
    job.wait_until_quiet()
    worker.lose(began - 3 * 10**9)
    log.flush(began - 2 * 10**9 if noticed == "before the end" else time.monotonic_ns())
    log.flush(time.monotonic_ns(), anyway=True)
    assert "it was waiting in job.py:9" in opening(job)
    assert ("pid 5000001 vanished in work (job.py:3)" in opening(job)) == (noticed == "before the end")


@pytest.mark.component
def test_an_unedited_ranks_exception_is_that_of_the_run(job):
    need_module("torch")
    code = """\
        import os
        assert "PYTHONPATH" not in os.environ
        if os.environ["RANK"] == "1": raise ValueError("bad shard")
    """
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    alone = [need_program("unshare"), "-rn", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
    job.command([*alone, *RUN, "--", *launch, job.script(code, prelude=False)], {"PYTHONPATH": None}, status=1)
    assert opening(job).endswith(", on rank 1 ValueError: bad shard at job.py:3, in <module>")


def test_a_script_that_does_not_compile_fails_at_that_line(job):
    job.command([*RUN, job.script("x = 1\ndef (", prelude=False)], status=1)
    assert [(each["type"], each["line"]) for each in verdict(job, "failed")["failures"]] == [("SyntaxError", 2)]


def test_an_exception_that_the_script_recorded_too_is_listed_once(job):
    job.command([*RUN, job.script('with profile("step"): 1 / 0')], status=1)
    assert [(each["path"], each["count"]) for each in verdict(job, "failed")["failures"]] == [(["job.py", "step"], 1)]


def test_a_failure_that_a_shell_script_went_on_from_does_not_open_the_report(job):
    job.command([*RUN, "--", "sh", "-c", '"$@"; true', "sh", sys.executable, job.script("mark('m'); 1 / 0")])
    assert [each["fatal"] for each in verdict(job, "finished")["failures"]] == [False]
    assert opening(job).startswith("Run ") and "- ZeroDivisionError: division by zero at" in job.cli("report").stdout


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("sys.exit(3)", 3, "Failed SystemExit: exit status 3"),
        ("with profile('check'): raise SystemExit('no input')", 1, "Failed in check SystemExit: no input at job.py:"),
        (
            "with contextlib.suppress(SystemExit), profile('row'): sys.exit('bad')\nsys.exit(7)",
            7,
            "Failed SystemExit: exit",
        ),
        ("sys.exit(0)", 0, "Run "),
        ("with contextlib.suppress(SystemExit): sys.exit(3)", 0, "Run "),
        ("subprocess.run([sys.executable, '-c', 'import instrument; instrument.mark(\"m\"); exit(3)'])", 0, "Run "),
    ],
    ids=["status", "in a span", "after a caught one", "zero", "caught", "a child's"],
)
def test_an_exit_status_fails_a_run_without_the_wrapper(job, code, status, words):
    if status:
        need_exit_statuses()
    job.run(f"import contextlib\nwith profile('work'): pass\n{code}", status=status)
    assert sum(each["fatal"] for each in verdict(job, "failed" if status else "finished")["failures"]) == bool(status)
    assert opening(job).startswith(words)
