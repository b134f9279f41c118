"""A process is called killed only on evidence of a kill, and what did end it is named."""

import json
import os
import signal
import sys
import time

import pytest

from instrument._journal import format, heartbeat, layout
from tests.jobs import MiB, named, tree
from tests.missing import need_module
from tests.processes.test_exit_status import pidfds_keep_the_status
from tests.processes.test_verdicts import RUN, opening, verdict
from tests.stacks.programs import line_of

NO_SAMPLER = {"INSTRUMENT_SAMPLER": "off"}
LISTED = "wait_for(lambda: list(instrument.load().samples()))"
needs_statuses = pytest.mark.skipif(not pidfds_keep_the_status(), reason="Linux tells others a status from 6.15")


@pytest.mark.slow
def test_a_program_that_daemonizes_has_finished(job):
    job.run("""
        with profile("configure"): pass
        if os.fork():
            os._exit(0)
        os.setsid()
        with monitored("serve"): pass
        """)
    job.wait_until_quiet()
    assert verdict(job, "finished")["deaths"] == []


@pytest.mark.slow
@pytest.mark.parametrize(("code", "status"), [(0, "finished"), (3, "failed"), (256, "finished")])
def test_os_exit_is_an_exit_with_its_status_even_with_no_sampler(job, code, status):
    job.run(f'with profile("job"), profile("fit", {{"step": 7}}): os._exit({code})', NO_SAMPLER, status=code & 0xFF)
    report = verdict(job, status)
    assert report["deaths"] == [] and tree(job.load()) == {"job": {"fit": {}}}
    assert not named(job.load(), "fit").ended
    assert opening(job).startswith("Failed in job/fit SystemExit: exit status 3 fit: step=7" if code == 3 else "Run ")


@pytest.mark.slow
def test_a_worker_that_exits_in_the_middle_of_its_work_is_lost_but_not_killed(job):
    job.run("""
        mark("main")
        for status in 0, 5:
            if not os.fork():
                with profile("work"):
                    os._exit(status)
            os.wait()
        """)
    job.wait_until_quiet()
    (death,) = verdict(job, "finished")["deaths"]
    assert (death["cause"], death["exit_code"], death["path"]) == ("exited", 5, ["work"])
    assert opening(job).startswith("One process was lost, and the run went on: exited with status 5 in work")


@pytest.mark.slow
@needs_statuses
@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("import ctypes; ctypes.CDLL(None)._exit(0)", "finished", "Run "),
        ("os.execvp('sh', ['sh', '-c', 'exit 4'])", "failed", "Failed SystemExit: exit status 4"),
        (
            "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()",
            "killed",
            "Killed by SIGABRT",
        ),
    ],
    ids=["native exit", "exec", "signal"],
)
def test_the_sampler_learns_the_status_of_a_process_that_could_not_tell(job, code, status, words):
    job.run(f"with monitored('job'):\n    {LISTED}\n    {code}", status=None)
    job.wait_until_quiet()
    assert len(verdict(job, status)["deaths"]) == (status == "killed")
    assert opening(job).startswith(words) and named(job.load(), "job").killed == (status == "killed")


@pytest.mark.slow
def test_after_an_exec_that_nobody_saw_end_the_status_is_unknown(job):
    job.run("with profile('job'): os.execlp('true', 'true')", NO_SAMPLER)
    assert verdict(job, "unknown")["deaths"] == [] and not named(job.load(), "job").killed
    assert opening(job).startswith("It is not known how this run ended: it replaced itself with another program")


@pytest.mark.slow
def test_an_exec_that_we_could_not_see_kills_no_span(job):
    job.script("import glob\nwith profile('new'): wait_for(lambda: glob.glob('.instrument/*/*.end'))", "new.py")
    job.run(f"from os import execv\nwith monitored('old'): {LISTED}; execv(sys.executable, [sys.executable, 'new.py'])")
    assert tree(job.load()) == {"old": {}, "new": {}} and verdict(job, "finished")["deaths"] == []


@pytest.mark.slow
def test_the_stand_ins_behave_as_the_functions_that_they_replace(job):
    code = """
        import inspect, pickle, traceback, unittest.mock
        mark("begun")
        class Holder:
            leave = sys.exit
        for function in (os._exit, os.execv, os.execve, sys.exit):
            print(function, function.__name__, pickle.loads(pickle.dumps(function)) is function)
        print(os.execve in os.supports_fd, inspect.signature(os._exit))
        for call in (lambda: os._exit("1"), lambda: os._exit(1 << 40), lambda: Holder().leave(2), sys.exit):
            try:
                call()
            except BaseException as error:
                print(repr(error))
        try:
            os.execv("/no/such/python", ["python"])
        except OSError:
            frames = traceback.extract_tb(sys.exc_info()[2])
            print(len(frames) if sys.version_info >= (3, 11) else "3.10 shows the stand-in's frame")
        print(subprocess.getoutput("env | grep -c -e ^PYTHONPATH= -e ^_INSTRUMENT_FAILURE"))
    """
    script = job.script(code)
    plain = job.command([sys.executable, script], {"INSTRUMENT_ENABLED": 0}).stdout
    assert job.command([*RUN, script]).stdout == plain
    assert verdict(job, "finished")["failures"] == []


BROKEN_POOL = """
@monitored
def fit(number):
    open(f"began-{number}", "w").close()
    wait_for(lambda: len({sample.process_id for sample in instrument.load().samples()}) > 2)
    if number == 1:
        wait_for(lambda: os.path.exists("began-0"))
        with profile("victim"):
            os.kill(os.getpid(), 9)
    time.sleep(60)

if __name__ == "__main__":
    """


@pytest.mark.slow
@needs_statuses
@pytest.mark.parametrize(
    "pool",
    [
        "import concurrent.futures as c, multiprocessing as m; "
        "list(c.ProcessPoolExecutor(2, m.get_context('spawn')).map(fit, [0, 1]))",
        pytest.param(
            "import joblib; joblib.Parallel(2)(joblib.delayed(fit)(n) for n in (0, 1))", marks=pytest.mark.component
        ),
    ],
    ids=["concurrent.futures", "joblib"],
)
def test_the_worker_whose_death_broke_a_pool_is_named_and_the_others_are_not(job, pool):
    if "joblib" in pool:
        need_module("joblib")
    job.command([*RUN, job.script(BROKEN_POOL + pool)], status=1)
    (death,) = verdict(job, "failed")["deaths"]
    assert (death["path"], death["signal"]) == (["job.py", "fit", "victim"], "SIGKILL")


STEP = """
import os, sys
def check():
    {code}  # here
check()
"""


def only_failure(job):
    (failure,) = verdict(job, "failed")["failures"]
    assert failure["fatal"]
    return failure["type"], failure["message"], os.path.basename(failure["file"]), failure["line"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "shell",
    ['set -e; true; "$0" step.py; echo not reached', '"$0" step.py || exit 2', 'exec "$0" step.py'],
    ids=["set -e", "its own status", "exec"],
)
def test_the_exception_of_a_shell_scripts_step_is_that_of_the_run(job, shell):
    step = job.script(STEP.format(code="raise ValueError('no rows')"), "step.py", prelude=False)
    job.command([*RUN, "--", "sh", "-c", shell, sys.executable], status=None)
    assert only_failure(job) == ("ValueError", "no rows", "step.py", line_of(step, "# here"))
    assert opening(job) == "Failed in sh ValueError: no rows at step.py:4, in check"


@pytest.mark.slow
def test_a_step_that_the_script_went_on_from_is_not_blamed(job):
    for name in ("first", "second"):
        job.script(STEP.format(code=f"raise KeyError({name!r})"), f"{name}.py", prelude=False)
    job.command([*RUN, "--", "sh", "-c", '"$0" first.py; "$0" second.py', sys.executable], status=1)
    found = [(each["message"], each["fatal"]) for each in verdict(job, "failed")["failures"]]
    assert found == [("'second'", True), ("'first'", False)]

    for variables in ({}, NO_SAMPLER):
        job.command([*RUN, "--", "sh", "-c", '"$0" first.py; exit 7', sys.executable], variables, status=7)
        assert opening(job).startswith("Failed in sh exit status 7 the last failure before it was KeyError: 'first'")


def test_ctrl_c_in_a_step_is_one_failure(job):
    code = "import os, signal\nos.kill(os.getppid(), signal.SIGINT)\nsignal.raise_signal(signal.SIGINT)  # here"
    script = job.script(code, "step.py", prelude=False)
    shell = ["sh", "-c", '"$0" step.py; echo next', sys.executable]
    # A suite that runs in the background ignores SIGINT, and its children would too.
    job.command([*RUN, "--", *shell], status=-2, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    [failure] = verdict(job, "failed")["failures"]
    assert (failure["type"], failure["count"], failure["line"]) == ("KeyboardInterrupt", 1, line_of(script, "# here"))


@pytest.mark.parametrize("given", [None, "lib"])
def test_a_step_has_the_path_that_its_script_gave_it(job, given):
    job.script("import os, sys; print(os.environ.get('PYTHONPATH'), sys.path)", "step.py", prelude=False)
    shell = ["sh", "-c", '"$0" step.py; PYTHONPATH=src:$PYTHONPATH "$0" step.py', sys.executable]
    assert (
        job.command([*RUN, "--", *shell], {"PYTHONPATH": given}).stdout
        == job.command(shell, {"PYTHONPATH": given}).stdout
    )


@pytest.mark.parametrize(
    "line",
    [
        "export PYTHONPATH=${PYTHONPATH:-src}",
        'if [ -z "$PYTHONPATH" ]; then export PYTHONPATH=src; fi',
        "export PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH}",
        '. "$(dirname "$0")/paths.sh"',
    ],
)
def test_a_script_that_asks_whether_the_path_is_set_gets_the_true_answer(job, line):
    job.script(': "${PYTHONPATH:=src}"; export PYTHONPATH', "paths.sh", prelude=False)
    script = job.script(f'{line}\necho "$PYTHONPATH"', "steps.sh", prelude=False)
    assert job.command([*RUN, "--", "sh", script], {"PYTHONPATH": None}).stdout == "src\n"


@pytest.mark.slow
def test_a_secret_that_only_the_step_knows_is_masked(job):
    job.script(STEP.format(code="raise OSError('refused ' + os.environ['API_TOKEN'])"), "step.py", prelude=False)
    job.command([*RUN, "--", "sh", "-c", 'API_TOKEN=tok$$x9y8z7 "$0" step.py; exit $?', sys.executable], status=1)
    assert only_failure(job)[1] == "refused ***"
    job.wait_until_quiet()
    assert not any(b"x9y8z7" in path.read_bytes() for path in job.runs()[0].iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "function"),
    [(RUN, "sys.exit"), (RUN, "exit"), ([sys.executable], "sys.exit")],
    ids=["unedited", "builtin", "with spans"],
)
def test_the_message_of_sys_exit_is_kept_with_its_line(job, launch, function):
    begin = "" if launch is RUN else "import instrument; instrument.mark('begun')"
    caught = "\ntry: __import__('sys').exit('caught')\nexcept SystemExit: pass"
    script = job.script(begin + caught + STEP.format(code=f"{function}('no input')"), prelude=False)
    assert job.command([*launch, script], status=1).stderr == "no input\n"
    assert only_failure(job) == ("SystemExit", "no input", "job.py", line_of(script, "# here"))


@pytest.mark.slow
def test_a_sys_exit_that_was_caught_is_not_blamed_for_a_later_status(job):
    code = "import sys\ntry: sys.exit('caught')\nexcept SystemExit: pass\nraise SystemExit(1)"
    job.command([*RUN, job.script(code, prelude=False)], status=1)
    assert opening(job) == "Failed in job.py exit status 1"


@pytest.mark.slow
@pytest.mark.parametrize("call", ["execv(sys.executable, words)", "execve(sys.executable, words, {})"])
def test_the_exception_of_a_script_that_has_replaced_itself_is_kept(job, call):
    again = f"import os, sys\nwords = [sys.executable, __file__, 'again']\nsys.argv[1:] or os.{call}"
    code = "raise ValueError([name for name in os.environ if 'PYTHONPATH' in name or 'FAILURE' in name])"
    script = job.script(again + STEP.format(code=code), prelude=False)
    job.command([*RUN, script], {"PYTHONPATH": None}, status=1)
    assert only_failure(job) == ("ValueError", "[]", "job.py", line_of(script, "# here"))


@pytest.mark.slow
@pytest.mark.parametrize("error", ["ValueError", "SystemExit(1)"])
def test_a_job_that_catches_the_error_of_its_top_level_span_has_finished_for_the_gate_too(job, error):
    code = f"try:\n    with profile('job'): raise {error}\nexcept BaseException: pass"
    for run in ("before", "after"):
        job.run(code, NO_SAMPLER | {"INSTRUMENT_RUN_ID": run})
    verdict(job, "finished")
    done = job.cli("diff", "before", "after", "--fail-over", "10%", "--min-change", "60s", "--json")
    assert json.loads(done.stdout)["partial"] is False and done.stderr == ""


@pytest.mark.parametrize(
    ("shares", "cause"),
    [
        ([0.92] * 5, "killed"),
        ([0.90, 0.905, 0.91, 0.915, 0.92], "killed"),
        ([0.8, 0.83, 0.86, 0.89, 0.92], "oom_killed"),
        ([0.99] * 5, "oom_killed"),
        ([0.2, 0.2, 0.2, 0.2, 0.92], "oom_killed"),
        ([0.1, 0.2, 0.4, 0.62, 0.84], "oom_killed"),
        ([0.6, 0.66, 0.72, 0.78, 0.84], "killed"),
    ],
    ids=["level", "creeping", "rising", "full", "rising fast", "one more step would fill it", "it would not"],
)
def test_a_job_that_slurm_ends_with_its_sampler_is_out_of_memory_only_if_its_cgroup_was_filling(job, shares, cause):
    """Slurm's cgroup tracker kills the sampler without warning. Its last records are written here, a second apart."""
    slurm = {"SLURM_JOB_ID": 4711, "INSTRUMENT_RUN_ID": "cancelled"}
    job.run("with profile('train'): os.kill(os.getpid(), 9)", slurm | NO_SAMPLER, status=-9)
    folder, (process,) = str(job.dir / "cancelled"), job.load().processes
    facts, limit, now = process._facts, 1024 * MiB, time.monotonic_ns()
    data = format.header(0, time.time_ns() - now, 0) + format.facts(format.PROCESS, now, 0, vars(facts))
    for age, share in zip(range(4, -1, -1), shares, strict=True):
        at, group = now - age * 10**9, heartbeat.cgroup_number(facts.memory_cgroup)
        data += format.numbers(heartbeat.HEARTBEAT, at, layout.journal_number(process.id), [share * limit, None, 1])
        data += format.numbers(heartbeat.CGROUP, at, group, [share * limit, limit])
    layout.write_file(layout.segment_path(folder, layout.new_journal(layout.SAMPLER), 1), data)

    report = verdict(job, "killed")
    assert [death["cause"] for death in report["deaths"]] == [cause]
    if cause == "killed":
        assert "the reason is not known" in opening(job) and "sacct -j 4711" in opening(job)
        assert "request" not in [advice["kind"] for advice in report["advice"]]
