"""Two hosts that share no folder: network namespaces joined by a veth pair.

Their workers have the same host name and the same pids, and the far one's clock is an hour ahead.
"""

import json
import subprocess
from pathlib import Path

import pytest

import instrument
from instrument._journal import engine
from tests.components.location import need_program
from tests.components.network import loopback_only
from tests.jobs import Job, named
from tests.missing import need_module

pytestmark = pytest.mark.component

PROGRAM = """
import contextlib, json
from distributed import Client, LocalCluster
from instrument.integrations import dask as integration

def make(n):
    return bytes(1000)

def fragile(a, b):
    with profile("working"):
        if not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
    return len(a + b)

@contextlib.contextmanager
def host(name, address, scheduler, namespaces, **env):
    options = f"--host {address} --name {name} --nthreads 1 --no-dashboard"
    # It waits for a line, so that its network can be wired first.
    script = f'''
        echo; read go
        ip link set lo up
        ip address replace {address}/24 dev {name}
        ip link set {name} up
        {sys.executable} -IS -c 'import socket; socket.sethostname("node")'
        {sys.executable} -m distributed.cli.dask_worker {scheduler} {options}
    '''
    argv = ["unshare", *namespaces, "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script]
    variables = os.environ | env | {"INSTRUMENT_DIR": os.path.abspath(name)}
    with subprocess.Popen(argv, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            if namespaces:
                subprocess.run(["ip", "link", "set", "far", "netns", str(process.pid)], check=True)
            process.stdin.write(b"\\n")
            process.stdin.flush()
            yield
        finally:
            process.kill()

for command in "link add near type veth peer name far", "address add 192.0.2.1/24 dev near", "link set near up":
    subprocess.run(["ip", *command.split()], check=True)
with LocalCluster(n_workers=0, host="192.0.2.1", dashboard_address=None) as cluster, Client(cluster) as client:
    integration.enable(client)
    with (
        host("near", "192.0.2.1", cluster.scheduler_address, []),
        host("far", "192.0.2.2", cluster.scheduler_address, ["--net"], LD_PRELOAD=os.path.abspath("ahead.so")),
    ):
        client.wait_for_workers(2, timeout=120)
        # A nanny gives up if its worker dies before it has heard that the worker is up.
        wait_for(lambda: all(client.run(lambda dask_worker: dask_worker.status.name == "running", nanny=True).values()))
        with profile("job"):
            a = client.submit(make, 0, key="make-0", workers=["192.0.2.1"])
            b = client.submit(make, 1, key="make-1", workers=["192.0.2.2"])
            assert client.submit(fragile, a, b, key="fragile", workers=["192.0.2.2"]).result(timeout=60) == 2000
        before = len(instrument.load().tasks)
        gathered = [integration.gather(client), integration.gather(client)]
        print(json.dumps({"before": before, "gathered": gathered}))
"""


@pytest.fixture(scope="module")
def job_done(tmp_path_factory):
    need_module("distributed")
    with Job(tmp_path_factory.mktemp("hosts")) as job, loopback_only() as network:
        source = Path(__file__).with_name("clock_ahead.c")
        subprocess.run([need_program("cc"), "-shared", "-fPIC", "-o", job.folder / "ahead.so", source], check=True)
        done = job.run(PROGRAM, prefix=network.prefix, timeout=170)
    assert "instrument:" not in done.stderr, done.stderr
    return job, json.loads(done.stdout)


@pytest.fixture(scope="module")
def recording(job_done):
    return job_done[0].load()


def test_each_host_records_in_its_own_folder_until_it_is_gathered(job_done, recording):
    job, seen = job_done
    assert seen == {"before": 0, "gathered": [True, True]}
    near, far = (instrument.load(job.folder / name) for name in ("near", "far"))
    assert near.id == far.id == recording.id
    assert {span.attributes[engine.WORKER] for span in near.tasks} == {"near"}
    assert {span.attributes[engine.WORKER] for span in far.tasks} == {"far"}
    lists = {path.name for name in ("near", "far") for path in job.folder.glob(f"{name}/*/processes.*.jsonl")}
    assert len(lists) == 2 and lists <= {path.name for path in job.dir.glob("*/processes.*.jsonl")}
    assert sorted(span.span_id for span in recording.tasks) == sorted(s.span_id for s in near.tasks + far.tasks)


def test_it_is_one_whole_trace(recording):
    root, ids = named(recording, "job"), {span.span_id for span in recording.spans}
    assert {span.trace_id for span in recording.spans} == {root.trace_id}
    assert all(span.parent_id in ids for span in recording.spans if span is not root)
    assert all(link.span_id in ids for span in recording.spans for link in span.links)
    assert (recording.dropped, recording.problems) == (0, [])
    assert any(span.name == "dask.transfer" for span in recording.spans)


def test_the_task_is_killed_and_its_retry_is_another_span(job_done, recording):
    killed, retry = (span for span in recording.spans if span.name == "fragile")
    assert (killed.killed, killed.error_type, killed.attributes[engine.TRY]) == (True, "killed", 0)
    assert (retry.killed, retry.attributes["instrument.dask.state"], retry.attributes[engine.TRY]) == (
        False,
        "memory",
        1,
    )
    assert killed.process is not retry.process
    assert [span.name for span in recording.spans if span.killed] == ["fragile", "working"]
    row = job_done[0].report()["job/fragile"]
    assert (row["count"], row["killed"]) == (2, 1)


def test_the_critical_path_follows_the_dependencies(job_done):
    path = json.loads(job_done[0].cli("report", "--json").stdout)["cluster"]["critical_path"]
    # The input that died with the worker is made again, which may take longer than the try that was killed.
    assert [step["name"] for step in path] in (["make", "fragile", "fragile"], ["make", "fragile"])


def test_hosts_with_one_name_and_the_same_pids_stay_distinct(recording):
    near, far = (next(s for s in recording.tasks if s.attributes[engine.WORKER] == w).process for w in ("near", "far"))
    assert (near.host, near.pid) == (far.host, far.pid) == ("node", near.pid)
    assert near.id != far.id
    assert (near.worker, far.worker) == ("near", "far")


def test_a_clock_that_is_an_hour_ahead_is_put_right(recording):
    root, slack = named(recording, "job"), 2 * 10**9
    assert all(root.start_time - slack < s.start_time <= s.end_time < root.end_time + slack for s in recording.spans)
    assert len(recording.readings) >= 2
    assert all(abs(reading.time - root.end_time) < 600 * 10**9 for reading in recording.readings)


@pytest.mark.soak
def test_gather_says_that_a_worker_with_its_own_folder_has_left(job):
    need_module("distributed")
    code = """
        from distributed import Client, LocalCluster
        from instrument.integrations.dask import enable, gather

        if __name__ == "__main__":
            options = dict(n_workers=1, host="127.0.0.1", dashboard_address=None)
            for env, whole in ({}, True), ({"INSTRUMENT_DIR": os.path.abspath("far")}, False):
                with LocalCluster(env=env, **options) as cluster, Client(cluster) as client:
                    enable(client)
                    client.submit(abs, -1).result()
                    cluster.scale(0)
                    wait_for(lambda: not client.nthreads())
                    assert gather(client) is whole
        """
    with loopback_only() as network:
        done = job.run(code, prefix=network.prefix, timeout=170)
    assert done.stderr.count("instrument: 1 worker (0) ended before gather() had all") == 1
