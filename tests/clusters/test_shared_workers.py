"""Workers that serve several programs: each one's tasks, spans and token stay its own."""

import json
import sys

import pytest

import instrument
from tests.clusters.local_engines import files_with, local_environ, local_job
from tests.components.deadline import wait_until
from tests.jobs import tree
from tests.missing import need_module

pytestmark = pytest.mark.component

TASKS = """
import threading

def touch(name):
    open(os.path.join(os.environ["INSTRUMENT_TEST_JOB"], name), "w").close()

def wait_for_file(name):
    wait_for(lambda: os.path.exists(os.path.join(os.environ["INSTRUMENT_TEST_JOB"], name)), 120)

def work(name, wait_for_names=()):
    "Opens a span while the others' tasks are running too, and says which variables it sees."
    touch(f"{name} began")
    for other in wait_for_names:
        wait_for_file(f"{other} began")
    with profile(f"inside {name}"):
        burn(0.1)
    touch(f"{name} recorded")
    for other in wait_for_names:
        wait_for_file(f"{other} recorded")
    return [name for name in os.environ if name.startswith("OTEL_")]

def branches_out():
    thread = threading.Thread(target=mark, args=["on a thread"])
    thread.start()
    thread.join()
    subprocess.run([sys.executable, "-c", "import instrument; instrument.mark('in a subprocess')"], check=True)
"""

DASK_CLUSTER = """
from distributed import LocalCluster
options = dict(n_workers=1, threads_per_worker=3, processes=False, protocol="tcp", dashboard_address=None)
with LocalCluster(host="127.0.0.1", scheduler_port=8786, **options):
    touch("up")
    wait_for_file("down")
"""
DASK_CLIENT = """
import gc, json
from distributed import Client, fire_and_forget, worker_client
from instrument.integrations.dask import enable

def submits():
    with worker_client() as client:
        return client.submit(abs, -1, key="submitted").result()

def left_behind():
    wait_for_file("ann has gone")

def holds_a_token():
    "In any dict of the process that runs both the scheduler and the worker."
    gc.collect()
    needle = "-".join(["authorization=token", "of"])
    dicts = (each for each in gc.get_referents(*gc.get_objects()) if isinstance(each, dict))
    return any(needle in str(value) for each in dicts for value in list(each.values()) if type(value) in (str, bytes))

name = sys.argv[1]
wait_for_file("up")
with Client("tcp://127.0.0.1:8786") as client:
    if name != "ann":
        wait_for_file("ann was alone")  # Joining a client's run counts as a call of that client's.
    if name in ("ann", "bob"):
        enable(client, max_time=100 if name == "ann" else None)
    if name == "ann":
        client.submit(branches_out).result()
        touch("ann was alone")
    others = [] if name == "late" else ["ann", "bob", "eve"]
    seen = client.submit(work, name, others, key=f"{name}-1").result()
    if name == "ann":
        assert client.run_on_scheduler(holds_a_token)
        client.submit(submits).result()
        fire_and_forget(client.submit(str, client.submit(left_behind), key="forgotten"))
        wait_for(lambda: client.processing() and any(client.processing().values()))
    if name == "late":
        wait_for(lambda: not client.run_on_scheduler(holds_a_token))
    print(json.dumps(seen))
"""


def settings_of(local, name, receiver=None):
    variables = local_environ(local.home) | {"INSTRUMENT_DIR": local.job.folder / name}
    if receiver is not None:
        variables |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint,
            "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=token-of-{name}",
            "OTEL_SERVICE_NAME": name,
        }
    return variables


def variables_seen_by(process):
    output, errors = process.communicate(timeout=150)
    assert process.returncode == 0 and "instrument:" not in errors and "max_restarts" not in errors, errors
    return json.loads(output.splitlines()[-1])


def names_in(folder):
    recording = instrument.load(folder)
    return sorted(each.name for each in (*recording.spans, *recording.marks))


def tokens_sent_to(receiver):
    return {request.headers["authorization"] for request in receiver.requests}


@pytest.mark.soak
def test_each_dask_client_has_its_own_tasks_and_backend_and_leaves_nothing_behind(tmp_path):
    need_module("distributed")
    with local_job(tmp_path) as local, local.receiver() as anns, local.receiver() as bobs:
        job = local.job
        cluster = job.start(TASKS + DASK_CLUSTER, prefix=local.prefix)
        script = job.script(TASKS + DASK_CLIENT)

        def client(name, receiver=None):
            return job.spawn([*local.prefix, sys.executable, script, name], settings_of(local, name, receiver))

        together = [client("ann", anns), client("bob", bobs), client("eve")]
        assert [variables_seen_by(each) for each in together] == [[], [], []]
        (tmp_path / "ann has gone").touch()
        assert variables_seen_by(client("late")) == []

        def serves(name):
            return any(name in " ".join(each.environ().values()) for each in job.our_processes())

        wait_until(lambda: not serves("token-of-"), "the samplers and exporters that hold a token to leave")
        (tmp_path / "down").touch()
        assert "instrument" not in cluster.communicate(timeout=60)[1]

    of_ann = ["ann", "branches_out", "dask", "forgotten", "in a subprocess", "inside ann", "left_behind"]
    of_ann += ["on a thread", "submits", "submitted"]
    assert names_in(tmp_path / "ann") == anns.names == of_ann
    assert names_in(tmp_path / "bob") == bobs.names == ["bob", "dask", "inside bob"]
    assert (tokens_sent_to(anns), tokens_sent_to(bobs)) == ({"token-of-ann"}, {"token-of-bob"})
    assert tree(instrument.load(tmp_path / "bob")) == {"dask": {"bob": {"inside bob": {}}}}
    # Spans that an unrecorded task opens by itself go where the worker's own settings say.
    assert names_in(job.dir) == ["inside eve", "inside late"]
    assert not any(span.killed for name in ("ann", "bob") for span in instrument.load(tmp_path / name).spans)
    assert not files_with(tmp_path / "ann", "token-of") and not files_with(tmp_path / "bob", "token-of")


RAY_DRIVER = """
import contextlib, json, psutil, ray
from instrument.integrations.ray import remote

@remote(num_cpus=0, max_concurrency=2)
class Shared:
    def call(self, *arguments):
        return work(*arguments)

def is_in_the_control_store(text):
    (store,) = (child for child in psutil.Process().children() if child.name() == "gcs_server")
    with open(f"/proc/{store.pid}/mem", "rb") as memory:
        for area in store.memory_maps(grouped=False):
            if area.perms.startswith("rw") and area.rss:
                memory.seek(int(area.addr.partition("-")[0], 16))
                with contextlib.suppress(OSError):  # It may have been unmapped since it was listed.
                    if text in memory.read(area.size):
                        return True
    return False

name = sys.argv[1]
if name == "ann":
    variables = {key: os.environ.pop(key) for key in list(os.environ) if key.startswith(("OTEL_", "INSTRUMENT_DIR"))}
    cluster = ray.init(
        address="local", namespace="all", num_cpus=1, include_dashboard=False, object_store_memory=80 * MiB
    )
    os.environ.update(variables)
    actor = Shared.options(name="shared", lifetime="detached", max_restarts=1).remote()
    with open("address", "w") as file:
        file.write(cluster.address_info["address"])
    touch("up")
else:
    wait_for_file("up")
    ray.init(address=open("address").read(), namespace="all")
    actor = ray.get_actor("shared")
seen = ray.get(actor.call.remote(name, ["ann", "bob"]))
if name == "ann":
    assert is_in_the_control_store(b"traceparent") and not is_in_the_control_store(b"token-of")
    # One worker runs both.
    seen += ray.get(remote(work).remote("recorded")) + ray.get(ray.remote(lambda: list(os.environ)).remote())
    wait_for_file("down")
assert instrument.flush()
print(json.dumps([name for name in seen if name.startswith("OTEL_")]))
"""


@pytest.mark.soak
def test_two_ray_drivers_call_one_actor_at_once(tmp_path):
    need_module("ray")
    with local_job(tmp_path) as local, local.receiver() as anns, local.receiver() as bobs:
        script = local.job.script(TASKS + RAY_DRIVER)
        ann, bob = (
            local.job.spawn([*local.prefix, sys.executable, script, name], settings_of(local, name, receiver))
            for name, receiver in (("ann", anns), ("bob", bobs))
        )
        try:
            assert variables_seen_by(bob) == []
        finally:
            (tmp_path / "down").touch()
        assert variables_seen_by(ann) == []
    of_ann = ["Shared.__init__", "Shared.call", "inside ann", "inside recorded", "ray", "work"]
    assert names_in(tmp_path / "ann") == anns.names == of_ann
    assert names_in(tmp_path / "bob") == bobs.names == ["Shared.call", "inside bob", "ray"]
    assert (tokens_sent_to(anns), tokens_sent_to(bobs)) == ({"token-of-ann"}, {"token-of-bob"})


PARSL = """
import parsl
from parsl import Config, HighThroughputExecutor, bash_app, python_app
from parsl.providers import LocalProvider
from instrument.integrations.parsl import enable

@python_app
def variables():
    import os
    return [name for name in os.environ if name.startswith("OTEL_")]

@bash_app
def step(python):
    return f"{python} -c 'import instrument; instrument.mark(str(1))'"

provider = LocalProvider(worker_init="unset OTEL_EXPORTER_OTLP_ENDPOINT OTEL_EXPORTER_OTLP_HEADERS OTEL_SERVICE_NAME")
pool = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
with enable(parsl.load(Config(executors=[pool]))):
    told["seen"] = variables().result()
    step(sys.executable).result()
    assert instrument.flush()
"""


@pytest.mark.soak
def test_a_parsl_app_sees_no_token_and_its_commands_spans_are_exported(tmp_path):
    need_module("parsl")
    with local_job(tmp_path) as local, local.receiver() as receiver:
        assert local.run(PARSL, settings_of(local, "ann", receiver))["seen"] == []
    assert receiver.names == ["1", "parsl", "step", "variables"]
    assert tokens_sent_to(receiver) == {"token-of-ann"}


def test_a_worker_with_its_own_backend_takes_no_token_of_the_clients(tmp_path):
    need_module("distributed")
    code = """
from distributed import Client, LocalCluster
from instrument.integrations.dask import enable

if __name__ == "__main__":
    options = dict(n_workers=1, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=os.environ["CLIENTS"], OTEL_EXPORTER_OTLP_HEADERS="x-key=mine")
        enable(client)
        client.submit(abs, -1).result()
        assert instrument.flush()
"""
    with local_job(tmp_path) as local, local.receiver() as workers, local.receiver() as clients:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": workers.endpoint, "CLIENTS": clients.endpoint}
        local.run_file(local.job.script(code), env)
    assert (workers.names, clients.names) == (["abs"], ["dask"])
    assert not any("x-key" in request.headers for request in workers.requests)
