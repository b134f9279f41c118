"""The shares of the wall clock, and the first line. Each program times itself, so the tests hold on a busy machine."""

import json
import re
import shutil
import socket
import sys
import textwrap
import time

import pytest

from instrument._journal.retention import Retention
from instrument._recording.fold import fold
from instrument._stacks.scripts import Scripts
from tests.jobs import Job, MiB
from tests.missing import need_module
from tests.stacks.programs import UNEDITED, line_of, need_reader, report, unedited
from tests.views.test_html import data_of

pytestmark = pytest.mark.slow

TIMED = """
import contextlib, json, subprocess
times = {}

@contextlib.contextmanager
def timed(name):
    start = time.time()
    yield
    times[name] = start, time.time()
    with open("times.json", "w") as file:
        json.dump(times, file)
"""

# One step after another, each a way to wait. All the while there is an idle pool, a heartbeat and an idle program.
STEPS = """
import heapq, multiprocessing, threading
from concurrent.futures import ThreadPoolExecutor

def heartbeat():
    while True:
        time.sleep(0.05)  # heartbeat
def in_worker(_):
    time.sleep(1)  # in worker
def in_thread():
    time.sleep(1)  # in thread

pool = multiprocessing.get_context("fork").Pool(2)
idle = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
threading.Thread(target=heartbeat, daemon=True).start()
until_seen("heartbeat"), until_seen("worker")
with timed("sleep"):
    time.sleep(1)  # own sleep
with timed("event"):
    threading.Event().wait(1)  # event
with timed("pool"):
    pool.map(in_worker, range(2), chunksize=1)  # waits for the pool
with timed("threads"), ThreadPoolExecutor(1) as threads:
    threads.submit(in_thread).result()  # waits for the thread
with timed("program"):
    subprocess.run("sleep 1; true", shell=True, capture_output=True)  # runs sleep
with timed("library's poll"):
    subprocess.run(["./nap", "1"], timeout=100)  # polls nap
with timed("own poll"):
    busy = subprocess.Popen(["timeout", "1", "sha256sum", "/dev/zero"])
    while busy.poll() is None:
        time.sleep(0.02)  # own poll
heapq.nsmallest(2, range(4), key=lambda _: time.sleep(0.1) or 0)  # applies
idle.communicate()
pool.terminate()
"""


@pytest.fixture(autouse=True)
def _reader():
    need_reader()


def timed_script(job, code):
    return unedited(job, TIMED + textwrap.dedent(code))


def times_of(job):
    return json.loads((job.folder / "times.json").read_text())


def first_line(printed):
    """The findings that follow the heading, unwrapped."""
    _, findings = printed[printed.index("Run 2") :].split("\n\n")[0].split("\n", 1)
    return " ".join(findings.split())


def total_share(found):
    return sum(each["share"] for each in found["lines"] + found["programs"]) + found["run"]["unexplained_share"]


def line_at(found, script, text):
    number = line_of(script, text)
    lines = [line for line in found["lines"] if (line["file"], line["line"]) == (script.name, number)]
    assert len(lines) <= 1
    return lines[0] if lines else {"share": 0.0, "time": 0.0}


def program(found, name):
    (row,) = (each for each in found["programs"] if each["name"] == name)
    return row


def between(job, start, end):
    moments = (time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at)) + f".{int(at % 1 * 1e6):06}Z" for at in (start, end))
    return report(job, "--since", next(moments), "--until", next(moments))


def install(job, path, code):
    (file := job.folder / "site-packages" / path).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(code))
    return {"PYTHONPATH": job.folder / "site-packages"}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    need_reader()
    with Job(tmp_path_factory.mktemp("steps")) as job:
        job.command(["sh", "-c", 'cp "$(command -v sleep)" nap'])
        job.script_path = timed_script(job, STEPS)
        job.printed = job.cli("run", job.script_path).stderr
        job.found = report(job)
        yield job


def seconds_of(found, row):
    return row["share"] * found["run"]["duration"]


def test_the_shares_add_up_to_the_run(steps):
    found = steps.found
    assert total_share(found) == pytest.approx(1)
    assert [line["share"] for line in found["lines"]] == sorted(
        (line["share"] for line in found["lines"]), reverse=True
    )
    assert len({(line["file"], line["line"]) for line in found["lines"]}) == len(found["lines"])
    for line in found["lines"]:
        assert sum(line["states"].values()) == pytest.approx(line["time"])
    assert 0 < found["run"]["stack_rate"] < 150


@pytest.mark.parametrize(
    ("step", "line", "state"),
    [
        ("sleep", "# own sleep", "sleep"),
        ("event", "# event", "lock"),
        ("pool", "# in worker", "sleep"),
        ("threads", "# in thread", "sleep"),
    ],
)
def test_a_step_goes_to_the_line_that_holds_it_up(steps, step, line, state):
    start, end = times_of(steps)[step]
    row = line_at(steps.found, steps.script_path, line)
    assert seconds_of(steps.found, row) == pytest.approx(end - start, rel=0.35)
    assert next(iter(row["states"])) == state


@pytest.mark.parametrize(
    "line", ["# heartbeat", "# waits for the pool", "# waits for the thread", "# runs sleep", "# polls nap"]
)
def test_a_wait_for_others_and_an_idle_thread_get_nothing(steps, line):
    assert seconds_of(steps.found, line_at(steps.found, steps.script_path, line)) < 0.35
    assert seconds_of(steps.found, program(steps.found, "cat")) < 0.1


def test_a_wait_for_others_keeps_its_time_and_its_cause(steps):
    start, end = times_of(steps)["pool"]
    assert 1.4 < line_at(steps.found, steps.script_path, "# in worker")["time"] < 2 * (end - start) + 0.6
    waiter = line_at(steps.found, steps.script_path, "# waits for the pool")
    assert waiter["states"]["lock"] > 0.6 and waiter["call"] in ("Pool.map", "multiprocessing.map")


@pytest.mark.parametrize(
    ("step", "name", "line"), [("program", "sleep", "# runs sleep"), ("library's poll", "nap", "# polls nap")]
)
def test_another_program_has_a_row_with_the_line_that_started_it(steps, step, name, line):
    start, end = times_of(steps)[step]
    row = program(steps.found, name)
    assert (row["count"], row["file"], row["line"]) == (1, "job.py", line_of(steps.script_path, line))
    for seconds in (seconds_of(steps.found, row), row["time"]):
        assert 0.65 < seconds < end - start + 0.35


def test_the_users_own_poll_goes_to_the_program_that_works(steps):
    row = program(steps.found, "sha256sum")
    assert row["cpu_time"] > 0 and row["peak_memory"] > 0
    assert seconds_of(steps.found, row) > 0.5 or row["cpu_time"] < 0.06 * row["time"]  # Starved, it looks idle.
    assert row["line"] in (line_of(steps.script_path, "# own poll"), None)


def test_a_window_has_its_own_shares(steps):
    found = between(steps, *times_of(steps)["pool"])
    assert total_share(found) == pytest.approx(1)
    assert found["lines"][0]["line"] == line_of(steps.script_path, "# in worker") and found["lines"][0]["share"] > 0.6
    assert "sleep" not in [each["name"] for each in found["programs"]]
    start, end = times_of(steps)["program"]
    found = between(steps, start, (start + end) / 2)
    assert program(found, "sleep")["share"] > 0.5 and program(found, "sleep")["time"] < 0.8 * (end - start)


def test_folding_in_the_middle_of_waits_changes_no_share(steps, job):
    shutil.copytree(steps.dir, job.dir)
    for step in ("pool", "program"):
        lag = time.time() - sum(times_of(steps)[step]) / 2
        assert fold(str(job.runs()[0]), Retention(str(job.dir), 1 << 30), lag)
    whole, folded = (
        {(row.get("name"), row["file"], row["line"]): row["share"] for row in each["lines"] + each["programs"]}
        for each in (steps.found, report(job))
    )
    for row in whole.keys() | folded.keys():
        assert folded.get(row, 0) == pytest.approx(whole.get(row, 0), abs=0.02), row


def test_the_terminal_and_the_page_give_the_same_shares(steps):
    steps.cli("report", "--html", "page.html")
    page = data_of(steps.folder / "page.html")["lines"]
    top = max((line for line in steps.found["lines"] if line["file"] == "job.py"), key=lambda line: line["share"])
    place, share = f"job.py:{top['line']}", f"{top['share']:.0%}"
    printed = steps.cli("report", "--full").stdout
    assert any(place in row and f" {share} " in row for row in printed.splitlines())
    drawn = {page["places"][number][0]: drawn_share for number, drawn_share, *_ in page["run"]}
    assert any(place in label and drawn[label] == pytest.approx(top["share"], rel=1e-4) for label in drawn)


def test_the_first_line_names_the_peer(job):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        code = f"""
            import socket
            start = time.monotonic()
            until_seen()
            with socket.create_connection(("127.0.0.1", {port}), timeout=1 + 4 * (time.monotonic() - start)) as peer:
                with contextlib.suppress(TimeoutError):
                    peer.recv(1)  # waits
        """
        printed = job.cli("run", script := timed_script(job, code)).stderr
    top = report(job)["lines"][0]
    assert (top["line"], top["waits_on"]) == (line_of(script, "# waits"), f"127.0.0.1:{port}")
    assert f"{top['share']:.0%} at job.py:{top['line']}, waiting for 127.0.0.1:{port}" in first_line(printed)


def test_a_shell_pipeline_has_rows_for_its_time_and_its_memory(job):
    steps = """
        until_dd_is_seen_full() {
            for _ in {1..240}; do
                grep -qsE '"program":"dd".*"peak_memory":1[2-9][0-9]{7}' .instrument/*/processes.*.jsonl && break
                sleep 0.25
            done
        }
        head -c 120M /dev/zero | { dd bs=120M count=1 iflag=fullblock status=none; } |
            { until_dd_is_seen_full; cat; } >/dev/null
        sleep $((SECONDS + 3))
    """
    (job.folder / "steps.sh").write_text(steps)
    printed = job.cli("run", "--", "bash", "steps.sh").stderr
    found = report(job)
    assert total_share(found) == pytest.approx(1) and found["programs"][0]["name"] == "sleep"
    assert program(found, "steps.sh")["share"] < 0.2 and program(found, "dd")["peak_memory"] > 110 * MiB
    assert f"{found['programs'][0]['share']:.0%} in the program sleep" in first_line(printed)
    assert "\ndd " in printed


PHASES = """
    import time

    def _pause(seconds):
        time.sleep(seconds)

    class Trainer:
        def train(self):
            self._loop()

        def _loop(self):
            for _ in range(2):
                self.load()
                self.fit()
                self.save()

        def load(self): _pause(0.2)
        def fit(self): _pause(0.8)
        def save(self): _pause(0.1)
"""


def test_one_long_call_is_broken_down_into_its_phases(job):
    environment = install(job, "learning.py", PHASES)
    script = unedited(job, "import learning\nuntil_seen()\nlearning.Trainer().train()  # trains")
    printed = " ".join(job.cli("run", script, env=environment).stderr.split())
    found = report(job)
    owner = "Trainer" if sys.version_info >= (3, 11) else "learning"
    assert (found["lines"][0]["line"], found["lines"][0]["call"]) == (line_of(script, "# trains"), f"{owner}.train")
    # A delay of a tenth of a second is enough to put `save` before `load`.
    first, *others = (phase["call"] for phase in found["phases"][:3])
    assert first == f"{owner}.fit" and f"{owner}.load" in others
    shares = [phase["share"] for phase in found["phases"]]
    assert shares == sorted(shares, reverse=True)
    assert f"{found['phases'][0]['share']:.0%} {owner}.fit" in printed


LAUNCHER = """
    import subprocess
    until_seen()
    ranks = [subprocess.Popen([sys.executable, "-m", "app"], env=os.environ | {"RANK": str(n)}) for n in range(2)]
    while any(rank.poll() is None for rank in ranks):
        time.sleep(0.05)
"""
# `read` must take longer than `write`, but under two thirds of the whole, from which a call is itself broken down.
APP = """
    import time
    def leaf_1(): time.sleep(0.7)
    def leaf_2(): time.sleep(0.7)
    def leaf_3(): time.sleep(0.7)
    def leaf_4(): time.sleep(1.5)
    def read(): leaf_1(), leaf_2(), leaf_3()
    def write(): leaf_4()
    def build(depth=3):
        if depth:
            return build(depth - 1)
        read()
        write()
    build()
"""


def test_an_installed_program_under_a_launcher_is_told_by_its_phases(job):
    install(job, "launcher.py", UNEDITED + textwrap.dedent(LAUNCHER))
    printed = job.cli("run", "--", sys.executable, "-m", "launcher", env=install(job, "app.py", APP)).stderr
    found = report(job)
    assert [line["call"] for line in found["lines"] if line["function"] == "build"] == ["app.read", "app.write"]
    assert (
        sum(
            seconds_of(found, line)
            for line in found["lines"]
            if "sleep" in line["states"] and "launcher" in line["file"]
        )
        < 1
    )
    assert "→ app.read, sleeping" in first_line(printed)


READER = """
    import time
    from concurrent.futures import ThreadPoolExecutor

    def parse(end):
        while time.monotonic() < end: pass
    def convert(end):
        while time.monotonic() < end: pass
    def join(end):
        while time.monotonic() < end: pass
    def read():
        with ThreadPoolExecutor(1) as pool:
            for stage in parse, convert, join:
                pool.submit(stage, time.monotonic() + 1).result()
"""


@pytest.mark.parametrize(("sleeps", "slowest"), [(1.7, "# reads"), (5, "# sleeps")])
def test_a_call_whose_work_is_spread_over_a_librarys_threads_counts_whole(job, sleeps, slowest):
    script = unedited(job, f"import reader\nuntil_seen()\nreader.read()  # reads\ntime.sleep({sleeps})  # sleeps")
    printed = first_line(job.cli("run", script, env=install(job, "reader.py", READER)).stderr)
    assert re.search(rf"Most time: \d+% at job.py:{line_of(script, slowest)}\b", printed), printed
    assert ("in library code that it waited for" in printed) == (slowest == "# reads")


def test_a_librarys_line_is_said_to_work_for_the_line_that_waited_for_it_and_not_for_a_longer_wait(job):
    script = unedited(
        job,
        """
        import subprocess
        from concurrent.futures import ThreadPoolExecutor
        def steps():
            time.sleep(1)
            time.sleep(1)
            time.sleep(1)
        until_seen()
        ThreadPoolExecutor(1).submit(steps).result()
        subprocess.run([sys.executable, "-m", "tool"])  # runs the tool
        """,
    )
    environment = install(job, "tool.py", "import time\nend = time.time() + 2.5\nwhile time.time() < end: pass")
    printed = first_line(job.cli("run", script, env=environment).stderr)
    waiter = f"for job.py:{line_of(script, '# runs the tool')} → subprocess.run"
    assert re.search(rf"% at \S*tool.py:3, [^;]*, {waiter}", printed), printed


def test_start_up_is_told_apart_and_an_exit_status_keeps_the_first_line(job):
    # However late the first sample comes, most of the import follows it.
    heavy = "start = time.monotonic()\nuntil_seen()\ntime.sleep(2 + time.monotonic() - start)"
    environment = install(job, "heavy.py", UNEDITED + heavy)
    script = unedited(job, "import heavy  # imports\ntime.sleep(0.7)  # works\nsys.exit(3)")
    printed = first_line(job.cli("run", script, env=environment, status=3).stderr)
    assert (
        f"(job.py:{line_of(script, '# imports')} → import heavy); after it, " in printed and "Start-up took" in printed
    )
    assert f"at job.py:{line_of(script, '# works')}, sleeping" in printed


def test_a_lambda_and_the_line_that_holds_it_are_one_row(steps):
    row = line_at(steps.found, steps.script_path, "# applies")
    assert (row["function"], row["call"]) == ("<module>", "heapq.nsmallest")


SEARCH = """
    from sklearn.base import BaseEstimator
    from sklearn.model_selection import GridSearchCV
    class Model(BaseEstimator):
        def __init__(self, seconds=0): self.seconds = seconds
        def fit(self, rows): time.sleep(self.seconds)  # works
        def score(self, rows): return 0
    def search(seconds):
        GridSearchCV(Model(), {"seconds": [seconds]}, cv=2, n_jobs=2, refit=False).fit([[0], [1]])  # waits
    search(0.1)
    with timed("work"):
        search(3)
"""
CLUSTER = """
    from distributed import Client
    def work(seconds): time.sleep(seconds)  # works
    if __name__ == "__main__":
        with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
            client.submit(work, 0.1).result()
            with timed("work"):
                client.gather(client.map(work, [3, 3.01]))  # waits
"""


@pytest.mark.soak
@pytest.mark.parametrize(("module", "code"), [("sklearn", SEARCH), ("distributed", CLUSTER)], ids=["search", "dask"])
def test_a_function_that_is_sent_to_workers_has_the_share_and_its_own_file(job, module, code):
    need_module(module)
    job.cli("run", "-q", script := timed_script(job, code), timeout=300)
    start, end = times_of(job)["work"]
    found = between(job, start, end)
    # The two calls overlap wholly only if both workers are ready at once.
    assert 1.8 < seconds_of(found, line_at(found, script, "# works")) < min(6.1, end - start + 0.1)
    assert line_at(found, script, "# waits")["share"] < 0.3


def test_hosts_share_each_moment(job):
    """Each pid namespace has a sampler of its own, as each host has."""
    if job.command(["unshare", "-rpf", "--mount-proc", "true"], status=None).returncode:
        pytest.skip("there are no pid namespaces")
    code = """
        import threading
        from instrument import profile
        def working(): time.sleep(1.5)  # works
        def on_the_slow_host(): until_seen()
        def waiting():
            while not os.path.exists("done"):
                threading.Event().wait(0.2)  # waits
        with profile("rank"):
            until_seen()
            if sys.argv[1] == "slow":
                on_the_slow_host()
                until_seen("waiting")
                with timed("work"):
                    working()
                open("done", "w").close()
            else:
                waiting()
    """
    script = timed_script(job, code)
    on_a_host = f"unshare -rpf --mount-proc sh -c '{sys.executable} {script} $0; sleep 0.5'"
    job.command(["sh", "-c", f"{on_a_host} slow & {on_a_host} quick; wait"], {"INSTRUMENT_RUN_ID": "both"})
    found = between(job, *times_of(job)["work"])
    assert total_share(found) == pytest.approx(1) and total_share(report(job)) == pytest.approx(1)
    assert line_at(found, script, "# works")["share"] > 0.7 and line_at(found, script, "# waits")["time"] > 0.7


def test_a_module_that_python_runs_as_it_starts_is_not_taken_for_the_users_script():
    starting = (("<module>", "<frozen importlib._bootstrap>", 1, 1),)
    assert Scripts().named(starting, None, is_main=True, is_command=True) == starting
