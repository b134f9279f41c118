"""How a run ended: each verdict where it must appear, and where it must not."""

import csv
import json
import signal
import sys
import time

import psutil
import pytest

from tests.components.deadline import wait_until
from tests.components.location import need_program
from tests.jobs import ROOT, MiB, past_any_stall
from tests.missing import need_module
from tests.processes.system import as_pid_1, kill_the_sampler, memory_limit

pytestmark = pytest.mark.slow

RUN = [sys.executable, "-m", "instrument", "run", "-q"]
WAITING = """
with monitored("train"), profile("step", {"step": 70}):
    held = hold(int(os.environ.get("HOLD", 0)))
    time.sleep(0.3)
    print("ready", flush=True)
    exec(input())
"""


def verdict(job, status):
    """The report as JSON, once `report` and `runs` have both given this status."""
    report = json.loads(job.cli("report", "--json").stdout)
    listed = json.loads(job.cli("runs", "--json").stdout)["runs"][-1]
    assert (report["run"]["status"], listed["status"]) == (status, status)
    return report


def opening(job):
    """The report's first paragraph, on one line."""
    return " ".join(past_any_stall(job.cli("report").stdout).split("\n\n")[0].split())


def started(job, code=WAITING, env=None, **options):
    program = job.start(code, env, **options)
    assert program.stdout.readline() == "ready\n"
    wait_until(lambda: list(job.load().samples()), "a sample")
    return program


def kill_with_its_sampler(job, program):
    kill_the_sampler(job)
    job.wait_until_quiet()
    program.kill()
    program.wait()


def test_a_death_names_the_rank_and_the_attributes_of_the_open_spans(job):
    program = started(job, env={"RANK": 1})
    assert verdict(job, "running")["deaths"] == []
    program.kill()
    job.wait_until_quiet()
    report = verdict(job, "killed")
    (death,) = report["deaths"]
    expected = dict(cause="killed", certain=True, pid=program.pid, rank=1, path=["train", "step"])
    assert expected.items() <= death.items() and death["attributes"] == {"step": 70} and not report["failures"]
    assert opening(job).startswith("Killed in train/step, on rank 1 step: step=70")
    assert {row["status"] for row in csv.DictReader(job.cli("report", "--csv").stdout.splitlines())} == {"killed"}
    assert "(killed)" in job.cli("top", "--once").stdout


@pytest.mark.parametrize("rising", [True, False])
def test_a_death_says_whether_memory_was_still_rising(job, rising):
    # The wait for a sample is outside the program, whose memory would rise as it imported our reader.
    program = started(job, env={"HOLD": 40})
    program.communicate(
        f"more = [(hold({2 * rising}), time.sleep(0.11)) for _ in range(30)]; os.kill(os.getpid(), 9)\n"
    )
    assert program.returncode == -9
    job.wait_until_quiet()
    assert ("still rising by" if rising else "not rising") in opening(job)


def test_memory_is_not_called_level_from_samples_that_stopped_before_the_death(job):
    program = started(job, env={"HOLD": 40})
    time.sleep(4)  # A heartbeat is recorded each second, and it takes three to show that memory is level.
    starved = job.our_processes()
    try:
        for sampler in starved:
            sampler.suspend()
        program.communicate("more = hold(40); time.sleep(3); profile('grown').__enter__(); os.kill(os.getpid(), 9)\n")
    finally:
        for sampler in starved:
            sampler.resume()
    job.wait_until_quiet()
    (death,) = verdict(job, "killed")["deaths"]
    assert death["memory_rate"] is None and "not rising" not in opening(job)


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ([sys.executable, "-c", "import instrument, os; instrument.mark('m'); os.abort()"], "killed", "by SIGABRT"),
        ([sys.executable, "-c", "import instrument, os; instrument.mark('m'); os._exit(0)"], "finished", "Run "),
        (["sh", "-c", "kill -TERM $$"], "killed", "Killed by SIGTERM in sh"),
        (["sh", "-c", "exit 3"], "failed", "Failed in sh exit status 3"),
    ],
    ids=["abort", "_exit", "signal", "status"],
)
def test_a_command_with_no_open_span_ends_as_the_wrapper_saw_it(job, command, status, words):
    done = job.command(["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", *RUN[:-1], "--", *command], status=None)
    assert words in " ".join(done.stderr.split()) and "still running" not in done.stderr
    job.wait_until_quiet()
    assert len(verdict(job, status)["deaths"]) == (status == "killed")
    assert words in opening(job)


def test_a_program_that_is_killed_between_spans_is_killed(job):
    job.run('with profile("done"): pass\nos.kill(os.getpid(), 9)', status=-9)
    job.wait_until_quiet()
    assert [death["path"] for death in verdict(job, "killed")["deaths"]] == [[]]


FAILING = """
import json
def load(step):
    with profile("step", {"step": step}):
        if step % 2:
            raise KeyError("handled")
        if step == 6:
            json.loads("{")
with profile("train"):
    for step in range(int(sys.argv[1])):
        try:
            load(step)
        except KeyError:
            pass
"""


def test_an_uncaught_exception_is_a_failure_with_its_type_message_and_line(job):
    script = job.script(FAILING)
    line = script.read_text().splitlines().index('            json.loads("{")') + 1
    done = job.command([sys.executable, script, 9], status=1)
    assert done.stderr == job.command([sys.executable, script, 9], {"INSTRUMENT_ENABLED": 0}, status=1).stderr
    job.wait_until_quiet()
    report = verdict(job, "failed")
    found = [(each["path"], each["type"], each["count"], each["fatal"]) for each in report["failures"]]
    path = ["train", "step"]
    assert found == [(path, "json.decoder.JSONDecodeError", 1, True), (path, "KeyError", 3, False)]
    assert not report["deaths"] and report["failures"][0]["line"] == line
    text = opening(job)
    assert text.startswith("Failed in train/step json.decoder.JSONDecodeError: Expecting property name")
    assert f"at job.py:{line}, in load" in text and "step=6" in text and "KeyError" not in text

    job.command([sys.executable, script, 6])
    job.wait_until_quiet()
    assert [each["fatal"] for each in verdict(job, "finished")["failures"]] == [False]
    assert opening(job).startswith("Run ") and "3× KeyError: 'handled'" in job.cli("report").stdout


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("sys.excepthook = lambda *error: print('hook'); raise ValueError('late')", "failed"),
        ("import code; code.InteractiveInterpreter().runsource('1 / 0')", "finished"),
        ("import threading; threading.Thread(target=lambda: 1 / 0).start()", "finished"),
    ],
    ids=["outside spans, with a hook", "at a prompt", "in a thread"],
)
def test_only_an_exception_that_ends_the_program_fails_it(job, code, status):
    done = job.run(
        f"mark('begun'); assert sys.excepthook is sys.__excepthook__\n{code}", status=int(status == "failed")
    )
    job.wait_until_quiet()
    failures = [(each["path"], each["type"], each["message"]) for each in verdict(job, status)["failures"]]
    assert (failures, done.stdout) == (([([], "ValueError", "late")], "hook\n") if status == "failed" else ([], ""))


WORKERS = """
import multiprocessing

def serve(begun):
    with profile("serve"):
        begun.set()
        time.sleep(60)

def start(method="fork", daemon=False):
    context = multiprocessing.get_context(method)
    worker = context.Process(target=serve, args=[begun := context.Event()], daemon=daemon)
    worker.start()
    begun.wait()
    return worker

def stop(worker):
    worker.terminate()
    worker.join()

def lose(worker):
    os.kill(worker.pid, 9)
    worker.join()

if __name__ == "__main__":
    """


@pytest.mark.parametrize(
    ("code", "status", "lost"),
    [
        ("start(daemon=True)", "finished", 0),
        ("start('spawn', daemon=True)", "finished", 0),
        ("mark('main'); stop(start('spawn')); time.sleep(2)", "finished", 0),
        ("stop(start()); time.sleep(2)", "finished", 0),
        ("mark('main'); worker = start(); worker.kill(); worker.join()", "finished", 0),
        ("mark('main'); lose(start()); lose(start()); stop(start())", "finished", 2),
        ("lose(start('spawn')); time.sleep(2)", "finished", 1),
        ("start(daemon=True); 1 / 0", "failed", 0),
        ("stop(start()); os.kill(os.getpid(), 9)", "killed", 0),
    ],
)
def test_a_run_ends_as_its_main_process_did_and_only_lost_workers_are_noted(job, code, status, lost):
    job.run(WORKERS + code, status=None)
    job.wait_until_quiet()
    assert [death["path"] for death in verdict(job, status)["deaths"]] == [["serve"]] * lost
    titles = {"finished": "Run ", "failed": "Failed ZeroDivisionError", "killed": "Killed"}
    title = [titles[status], "One process was lost", "2 processes were lost, and the run went on: killed in serve"]
    assert opening(job).startswith(title[lost])


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("print(start().pid, flush=True); os.kill(os.getpid(), 9)", "killed"),
        ("os.fork() and sys.exit(); mark('daemon'); print(os.getpid(), flush=True); time.sleep(60)", "running"),
    ],
    ids=["an orphaned worker", "a daemon"],
)
def test_a_child_keeps_the_run_going_only_if_it_was_meant_to(job, code, status):
    program = job.start(f"{WORKERS}mark('main'); {code}")
    child = psutil.Process(int(program.stdout.readline()))
    program.wait()
    try:
        verdict(job, status)
    finally:
        child.kill()


@pytest.mark.component
def test_a_data_loader_that_is_left_early_is_no_death(job):
    need_module("torch")
    job.run("""
        import torch

        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield torch.zeros(1)
                with profile("fetch"):
                    time.sleep(600)

        batches = iter(torch.utils.data.DataLoader(Rows(), num_workers=1, persistent_workers=True))
        next(batches)
        wait_for(lambda: os.path.exists(".instrument"))
        """)
    job.wait_until_quiet()
    assert verdict(job, "finished")["deaths"] == [] and "killed" not in job.cli("report").stdout.lower()


@pytest.mark.component
def test_every_death_of_a_dask_worker_is_listed_and_closing_one_is_none(job):
    need_module("distributed")
    job.run("""
        import distributed
        from instrument.integrations import dask

        def hog():
            held = []
            while True:
                held.append(hold(10))
                time.sleep(0.03)

        if __name__ == "__main__":
            with distributed.LocalCluster(
                n_workers=1, threads_per_worker=1, memory_limit="300MiB", host="127.0.0.1", dashboard_address=None,
                scheduler_kwargs={"allowed_failures": 1},
            ) as cluster, distributed.Client(cluster) as client:
                dask.enable(client)
                assert isinstance(client.submit(hog).exception(), distributed.KilledWorker)
                idle = client.submit(os.getpid).result()
                time.sleep(0.3)
                os.kill(idle, 9)
                assert client.submit(os.getpid, pure=False).result() != idle
        """)
    job.wait_until_quiet()
    deaths = [(death["cause"], death["path"][-1:]) for death in verdict(job, "finished")["deaths"]]
    assert deaths == [("oom_killed", ["hog"])] * 2 + [("killed", [])]


def test_a_job_elsewhere_runs_while_its_heart_beats_and_is_killed_once_it_stops(job, receiver):
    program = started(job, prefix=as_pid_1())
    report = verdict(job, "running")
    assert report["run"]["partial"] and "request" not in {advice["kind"] for advice in report["advice"]}
    assert "train" in job.cli("top", "--once").stdout
    job.cli("export", env=receiver.environ())
    assert receiver.names == []

    psutil.Process(program.pid).children()[0].kill()  # A pid namespace ends with its first process.
    program.wait()
    job.cli("export", env=receiver.environ())
    assert {span.name: span.attributes["error.type"] for span in receiver.spans} == dict(train="killed", step="killed")
    assert [(death["cause"], death["certain"]) for death in verdict(job, "killed")["deaths"]] == [("killed", False)]
    assert opening(job).startswith("Probably killed in train/step")


@pytest.mark.parametrize("ahead", [-3600, 3600])
def test_a_live_job_on_a_host_whose_clock_is_off_is_running(job, ahead):
    job.command([need_program("cc"), "-shared", "-fPIC", "-o", "clock.so", ROOT / "tests/clusters/clock_ahead.c"])
    program = started(job, env={"LD_PRELOAD": job.folder / "clock.so", "CLOCK_AHEAD": ahead}, prefix=as_pid_1())
    assert verdict(job, "running")["deaths"] == []
    program.communicate("\n")


def test_a_job_elsewhere_with_no_sampler_is_not_taken_for_dead(job):
    program = job.start(WAITING, {"INSTRUMENT_SAMPLER": "off"}, prefix=as_pid_1())
    assert program.stdout.readline() == "ready\n"
    assert verdict(job, "unknown")["run"]["partial"] and "no sampler" in opening(job)
    program.communicate("\n")
    assert not verdict(job, "finished")["run"]["partial"]


@pytest.mark.parametrize("left", [0, 3600])
def test_the_time_limit_is_named_only_for_a_death_at_that_time(job, left):
    program = started(job, env={"SLURM_JOB_END_TIME": int(time.time()) + left})
    program.send_signal(signal.SIGTERM)
    job.wait_until_quiet()
    assert ("time limit" in opening(job)) == (left == 0)


@pytest.mark.parametrize("held", [0, 80], ids=["small, then any OOM", "large, then a recorded OOM"])
def test_an_old_kill_is_not_relabelled_by_a_later_oom_in_its_cgroup(job, held):
    with memory_limit(256 * MiB) as limited:
        kill_with_its_sampler(job, started(job, env={"HOLD": held, "INSTRUMENT_RUN_ID": "old"}, prefix=limited))
        if held:
            started(job, prefix=limited).communicate("hold(1024)\n")
        else:
            job.run("hold(1024)", prefix=limited, status=-9)
        job.wait_until_quiet()
        assert [death["cause"] for death in json.loads(job.cli("report", "old", "--json").stdout)["deaths"]] == [
            "killed"
        ]


@pytest.mark.parametrize(
    ("then", "cause"), [("exit $?", "oom_killed"), ("sleep 5; kill -9 $$", "killed")], ids=["at once", "outlived"]
)
def test_instrument_run_blames_the_oom_killer_only_for_a_kill_at_the_end(job, then, cause):
    with memory_limit(192 * MiB) as limited:
        hog = f"{sys.executable} -c 'b\"x\" * (1 << 30)'"
        job.command([*limited, *RUN, "--", "sh", "-c", f"{hog}; {then}"], status=None)
        job.wait_until_quiet()
    assert [death["cause"] for death in verdict(job, "killed")["deaths"]] == [cause]
