"""Everything that Parsl's monitor records, read back through `load()` and held against psutil."""

import json
import os
import socket

import psutil
import pytest

from tests.components.deadline import wait_until
from tests.jobs import MiB
from tests.sampler.programs import program


@pytest.mark.slow
def test_the_whole_record_of_a_task(job):
    code = """
        import json, threading
        os.nice(3)
        cpu = max(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cpu})
        import resource
        me = psutil.Process()
        with monitored("task", attributes={"task_id": 7, "try_id": 2}):
            held = hold(100)
            burn(0.2)
            with open("data", "wb") as file:
                file.write(hold(5))
            with open("data", "rb") as file:
                file.read()
            done = threading.Event()
            for _ in range(3):
                threading.Thread(target=done.wait).start()
            child = subprocess.Popen(["sleep", "600"])
            truth = me.as_dict(["pid", "ppid", "cwd", "username", "create_time", "nice", "num_threads"])
            truth |= {"memory": me.memory_info()[:2], "cpu": cpu}
            truth["switches"] = resource.getrusage(resource.RUSAGE_SELF)[-2:]
            truth |= {"times": me.cpu_times()[:2], "executable": sys.executable, "time": time.time_ns()}
            print(json.dumps(truth), flush=True)
            sys.stdin.read()
            child.kill()
            child.wait()
            done.set()
    """
    process = job.start(program(code), {"PARSL_WORKER_BLOCK_ID": "4", "INSTRUMENT_RUN_ID": "record"})
    truth = json.loads(process.stdout.readline())
    resting = wait_until(
        lambda: [s for s in job.load().samples() if s.time > truth["time"] and s.status == "sleeping"], "a sample"
    )[0]
    assert process.communicate("") == ("", "")
    job.wait_until_quiet()

    recording = job.load()
    task = recording.task("task")
    facts = task.process
    assert (recording.id, task.attributes["task_id"], task.attributes["try_id"]) == ("record", 7, 2)
    assert (facts.host, facts.block_id, facts.state) == (socket.gethostname(), "4", "exited")
    assert (facts.pid, facts.parent_pid, facts.name) == (truth["pid"], os.getpid(), "job.py")
    assert facts._facts.ancestors == [os.getpid(), *(each.pid for each in psutil.Process().parents())][:32]
    assert (facts.executable, facts.working_directory) == (truth["executable"], truth["cwd"])
    assert (facts.user, facts.nice) == (truth["username"], truth["nice"])
    assert facts.start_time / 1e9 == pytest.approx(truth["create_time"], abs=1)
    assert (facts.cpu_count, facts.cpu_affinity) == (psutil.cpu_count(), 1)
    assert facts.memory_total == psutil.virtual_memory().total

    assert (resting.nice, resting.current_cpu) == (truth["nice"], truth["cpu"])
    assert (resting.threads, resting.children, resting.interval) == (truth["num_threads"], 1, 0.1)
    assert [resting.resident_memory, resting.virtual_memory] == pytest.approx(truth["memory"], abs=4 * MiB)
    assert resting.memory == pytest.approx(truth["memory"][0], abs=6 * MiB)
    limit = min(facts.memory_total, facts.memory_limit or facts.memory_total)
    assert resting.memory_percent == pytest.approx(100 * resting.memory / limit)
    assert [resting.cpu_user, resting.cpu_system] == pytest.approx(truth["times"], abs=0.08)
    switches = resting.voluntary_switches, resting.involuntary_switches
    assert all(0 <= ours - theirs < 50 for ours, theirs in zip(switches, truth["switches"], strict=True))

    first, *between, final = recording.samples(task)
    assert resting in between and first.time < between[0].time <= between[-1].time < final.time
    for later in (resting, final):
        assert later.read_bytes - first.read_bytes == pytest.approx(5 * MiB, rel=0.05)
        assert later.write_bytes - first.write_bytes == pytest.approx(5 * MiB, rel=0.05)
    assert final.memory - first.memory == pytest.approx(100 * MiB, rel=0.1)


def test_running_totals_never_fall(job):
    code = """
        with monitored("task", interval="2ms"):
            wait_for_samples(1)
            wait_for(lambda: burn(0.05) or os.urandom(4 * MiB) and len(samples()) > 150)
    """
    samples = job.record(program(code)).samples()
    for name in ("cpu_user", "cpu_system", "read_bytes", "write_bytes", "voluntary_switches"):
        values = [getattr(sample, name) for sample in samples]
        assert values == sorted(values), name


@pytest.mark.slow
def test_edges_and_samples_count_the_context_switches_of_all_threads(job):
    code = """
        import threading
        def nap():
            for _ in range(500):
                time.sleep(1e-5)
        earlier = threading.Thread(target=nap)
        earlier.start(), earlier.join()
        with monitored("task", interval="20ms"):
            wait_for_samples(1)
            napped, done = threading.Event(), threading.Event()
            threading.Thread(target=lambda: (nap(), nap(), napped.set(), done.wait())).start()
            napped.wait()
            wait_for_samples(len(samples()) + 3)
            done.set()
    """
    recording = job.record(program(code))
    counts = [sample.voluntary_switches for sample in recording.samples(recording.task("task"))]
    assert counts == sorted(counts) and counts[0] > 250
    assert counts[-2] - counts[0] > 0.75 * (counts[-1] - counts[0]) > 400


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, (None, None, None)),
        ({"SLURM_JOB_ID": "4242", "SLURM_PROCID": "3"}, ("slurm", "4242", 3)),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1", "HOSTNAME": "train-x7k2p"}, ("kubernetes", "train-x7k2p", None)),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1", "POD_NAME": "pod", "RANK": "1"}, ("kubernetes", "pod", 1)),
    ],
)
def test_the_schedulers_job_id(job, environ, expected):
    unset = dict.fromkeys(("KUBERNETES_SERVICE_HOST", "POD_NAME", "RANK"))
    (process,) = job.record("mark('here')", unset | environ | {"INSTRUMENT_SAMPLER": "off"}).processes
    assert (process.scheduler, process.job_id, process.rank) == expected
