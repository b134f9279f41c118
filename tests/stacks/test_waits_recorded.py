"""Waits in an ordinary recording, against a program that times itself, and in each place that shows them."""

import collections
import json
import re

import pytest

from instrument._recording.stacks import reader
from tests.components.location import need
from tests.jobs import Job
from tests.receiver import Receiver
from tests.stacks.programs import need_reader, report, unedited

pytestmark = pytest.mark.slow

# Each task waits twice, in two different states, and measures how long each wait kept it off the queue for a CPU.
TIMED = """
    import fcntl, json, socket, subprocess, threading
    from instrument import monitored

    def off_cpu():
        with open("/proc/thread-self/schedstat") as file:
            return time.monotonic() - sum(map(int, file.read().split()[:2])) / 1e9

    def task(name, **waits):
        start.wait()
        with monitored(name):
            began, blocked = time.monotonic(), {}
            for state, wait in waits.items():
                before = off_cpu()
                wait()
                blocked[state] = off_cpu() - before
            truth[name] = {state: seconds / (time.monotonic() - began) for state, seconds in blocked.items()}
        end.wait()

    def after(seconds, **options):
        return subprocess.Popen(["sleep", str(seconds)], **options)

    with monitored("start"):
        until_seen("<module>")
    with socket.create_server(("127.0.0.1", 0)) as server:
        truth = {"peer": "%s:%d" % server.getsockname()}
        client = socket.create_connection(server.getsockname(), timeout=60)
        with server.accept()[0] as accepted, open("job.lock", "w") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            holder = after(3, pass_fds=[accepted.fileno(), held.fileno()])
    child, writer = after(1), after(3, stdout=subprocess.PIPE)
    def polls():
        while writer.poll() is None:
            time.sleep(0.05)
    def naps():
        time.sleep(0.5)
    threading.Thread(target=lambda: (polls(), naps())).start()
    tasks = {
        "query": dict(sleep=lambda: time.sleep(0.6), socket=lambda: client.recv(1)),
        "shell": dict(child=child.wait, pipe=writer.stdout.read),
        "queue": dict(sleep=lambda: time.sleep(0.6), lock=lambda: fcntl.flock(open("job.lock"), fcntl.LOCK_EX)),
    }
    start, end = threading.Barrier(len(tasks)), threading.Barrier(len(tasks))
    threads = [threading.Thread(target=task, args=[name], kwargs=waits) for name, waits in tasks.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(json.dumps(truth))
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The job, what it measured of itself, and the attributes that a backend got for each task."""
    need_reader()
    with Job(tmp_path_factory.mktemp("waits")) as job, Receiver() as receiver:
        truth = json.loads(job.cli("run", "-q", unedited(job, TIMED), env=receiver.environ()).stdout)
        job.wait_until_quiet()
        yield job, truth, {span.name: span.attributes for span in receiver.spans}


def test_each_state_has_its_share_of_a_span_within_five_points_and_names_what_it_waits_on(recorded):
    job, truth, _ = recorded
    spans = {span["path"][-1]: span for span in report(job)["spans"]}
    for name in ("query", "shell", "queue"):
        shares = {state: spans[name]["states"][state] / spans[name]["self_time"] for state in truth[name]}
        assert shares == pytest.approx(truth[name], abs=0.05)
    assert list(spans["query"]["waits_on"]) == [truth["peer"]]
    assert list(spans["shell"]["waits_on"]) == ["sleep"]
    assert list(spans["queue"]["waits_on"]) == [str(job.folder / "job.lock")]


def test_a_poll_is_told_from_one_long_sleep_even_on_the_same_thread(recorded):
    job, _, _ = recorded
    seconds = collections.Counter()
    for journal in reader.stack_journals(str(job.runs()[0])):
        for sample in reader.samples(journal):
            if sample.state == "sleep":
                seconds[sample.stack[0][0], sample.waits_for == (sample.pid,)] += sample.wall
    assert seconds["polls", True] > seconds["polls", False] and seconds["naps", False] > 0
    assert seconds["naps", True] == seconds["<lambda>", True] == 0


def test_the_terminal_gives_the_cause_of_a_spans_hottest_line(recorded):
    job, truth, _ = recorded
    text = " ".join(job.cli("report", "--full").stdout.split())
    assert re.search(rf"In query: \d+% <lambda> \(job.py:\d+\), waiting for {truth['peer']}", text)


def test_an_exported_task_has_its_states_and_what_it_waited_on(recorded):
    _, truth, sent = recorded
    shares = {state: sent["query"][f"instrument.state.{state}"] for state in truth["query"]}
    assert shares == pytest.approx(truth["query"], abs=0.05)
    (waited_on,) = sent["query"]["instrument.waits_on"]
    assert re.fullmatch(rf"\d+% {truth['peer']}", waited_on)


@pytest.mark.component
def test_pprof_can_pick_samples_by_their_state_and_list_what_they_waited_on(recorded):
    job, truth, _ = recorded
    job.cli("stacks", "-o", "run.pb.gz")
    tags = job.command([need("pprof/pprof"), "-symbolize=none", "-tagfocus=state=socket", "-tags", "run.pb.gz"]).stdout
    assert re.findall(r"%\): (\S+)", tags) == ["socket", truth["peer"]]
