"""Real Parsl, on the high-throughput and thread executors."""

import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from tests.clusters.local_engines import engine_tasks, files_with, local_job, task_id
from tests.components.deadline import wait_until
from tests.jobs import ROOT, MiB, named, tree
from tests.missing import need_module

pytestmark = pytest.mark.component

SETUP = """
import parsl
from parsl import Config, File, HighThroughputExecutor, ThreadPoolExecutor, bash_app, join_app, python_app
from parsl.providers import LocalProvider
from instrument.integrations.parsl import enable, gather

def pool(blocks=1, workers=2, worker_init="", **options):
    provider = LocalProvider(init_blocks=blocks, max_blocks=blocks, worker_init=worker_init)
    return HighThroughputExecutor(
        label="pool", address="127.0.0.1", max_workers_per_node=workers, cores_per_worker=0.1, provider=provider,
        heartbeat_period=1, **options
    )

@python_app(executors=["pool"])
def dies_once(marker):
    import os
    held = b"x" * (60 << 20)
    if not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), 9)
    return "survived"
"""

WORKLOAD = """
import traceback
from concurrent.futures import Future
from parsl.dataflow import memoization
from parsl.serialize.facade import methods_for_code
from parsl.utils import get_all_checkpoints

def count_primes(low, high):
    from instrument import profile
    with profile("sieve"):
        return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(max(low, 2), high))

def add(inputs=()):
    return sum(inputs)

primes = python_app(count_primes, executors=["pool"])
total = python_app(add, executors=["threads"])

@python_app(executors=["pool"])
def big(after, ticket="a name of ours"):
    return b"x" * (80 << 20) and ticket.encode()

@bash_app(executors=["pool"])
def shell(outputs=(), stdout=None):
    import sys
    return f"echo hello; {sys.executable} -c 'sum(range(20_000_000))'; echo 42 > {outputs[0]}"

@python_app(executors=["pool"])
def read(inputs=()):
    with open(inputs[0]) as file:
        return int(file.read())

@bash_app(executors=["pool"])
def bad_shell():
    return "exit 3"

@python_app(executors=["threads"])
def fails():
    raise KeyError("on purpose")

@join_app
def fan_out(count):
    return [total(inputs=[n, 1]) for n in range(count)]

@python_app(executors=["threads"], cache=True)
def cached(n):
    with open("cached.calls", "a") as file:
        file.write(f"{n}\\n")
    return n * n

def failure(future):
    error = future.exception()
    return [type(error).__name__, [frame.name for frame in traceback.extract_tb(error.__traceback__)]]

def remembering(**options):
    "Older releases take these in `Config` itself."
    return {"memoizer": memoization.BasicMemoizer(**options)} if hasattr(memoization, "BasicMemoizer") else options

def threads(**memo):
    return Config(executors=[ThreadPoolExecutor()], **remembering(**memo))

with parsl.load(threads(checkpoint_mode="task_exit")):
    cached(3).result()
    told["plain failure"] = failure(fails())

memo = remembering(checkpoint_mode="task_exit", checkpoint_files=get_all_checkpoints())
config = Config(executors=[pool(), ThreadPoolExecutor()], retries=1, strategy="none", **memo)
with enable(parsl.load(config)) as dfk, monitored("workflow"):
    assert enable() is dfk
    with profile("count"):
        parts = [primes(low, low + 1000) for low in range(0, 10_000, 1000)]
        told["primes"] = total(inputs=parts).result()
    told["pickled"] = methods_for_code[b"C2"].serialize.cache_info().misses
    gate = Future()
    with profile("early"):
        late = big(gate)
    with profile("opens the gate"):
        gate.set_result(None)
        told["big"] = late.result().decode()
    written = shell(outputs=[File(os.path.abspath("answer"))], stdout="shell.out")
    told["read"] = read(inputs=written.outputs).result()
    told["joined"] = fan_out(3).result()
    told["cached"] = [cached(n).result() for n in (3, 4)]
    # Older releases hand a result over before they remember it.
    wait_for(lambda: len(dfk.memoizer.memo_lookup_table) == 2)
    told["cached"].append(cached(4).result())
    told["bad shell"] = bad_shell().exception().exitcode
    broken = fails()
    told["failure"], told["dependent"] = failure(broken), failure(big(broken))[0]
    told["killed"] = dies_once(os.path.abspath("died")).result()
    told["gathered"] = gather()
    told["states"] = {state.name: count for state, count in dfk.task_state_counts.items()}
    told["run"] = dfk.run_id

with parsl.load(threads(checkpoint_files=get_all_checkpoints())):
    told["cached"].append(cached(4).result())
"""


@pytest.fixture
def local(tmp_path):
    need_module("parsl")
    with local_job(tmp_path) as runner:
        yield runner


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    need_module("parsl")
    with local_job(tmp_path_factory.mktemp("parsl")) as local:
        told = local.run(SETUP + WORKLOAD)
    assert "instrument:" not in told["output"]
    return told, local.job.load(), local.job.folder


def test_results_and_exceptions_are_unchanged(workload):
    told, _, folder = workload
    assert (told["primes"], told["read"], told["joined"], told["big"]) == (1229, 42, [1, 2, 3], "a name of ours")
    assert (told["bad shell"], told["dependent"], told["killed"]) == (3, "DependencyError", "survived")
    assert told["failure"] == told["plain failure"]
    assert (folder / "shell.out").read_text() == "hello\n"
    assert told["gathered"]


def test_every_try_is_under_the_span_that_called_its_app(workload):
    _, recording, _ = workload
    leaves = ("opens the gate", "shell", "read", "cached", "bad_shell", "fails", "dies_once", "dies_once (killed)")
    assert tree(recording) == {
        "workflow": {
            "count": {"count_primes": {"sieve": {}}, "add": {}},
            "early": {"big": {}},
            "fan_out": {"add": {}},
            **{name: {} for name in leaves},
        }
    }
    assert len({span.trace_id for span in recording.spans}) == 1


def test_our_count_is_parsls(workload):
    told, recording, _ = workload
    last_tries = {task_id(span): span for span in engine_tasks(recording)}
    ours = Counter("failed" if span.status == "error" else "exec_done" for span in last_tries.values())
    assert ours == {state: told["states"][state] for state in ("exec_done", "failed")}
    assert len(last_tries) == 22


def test_a_task_has_its_ids_dependencies_and_usage(workload):
    told, recording, _ = workload
    parts, total = engine_tasks(recording, "count_primes"), engine_tasks(recording, "add")[0]
    assert sorted(span.attributes["instrument.parsl.task_id"] for span in parts) == list(range(10))
    assert sorted(total.attributes["instrument.engine.dependencies"]) == sorted(map(task_id, parts))
    assert total.attributes["instrument.engine.worker"].startswith("ThreadPoolExecutor")
    assert total.process is named(recording, "workflow").process
    big, shell = named(recording, "big"), named(recording, "shell")
    expected = {
        "instrument.engine.name": "parsl",
        "instrument.engine.try": 0,
        "instrument.engine.result_size": len("a name of ours"),
        "instrument.parsl.run_id": told["run"],
        "instrument.parsl.block_id": "0",
        "instrument.parsl.executor": "pool",
    }
    assert expected.items() <= big.attributes.items()
    assert big.process.worker and big.process is not total.process
    assert big.usage.memory_growth > 75 * MiB
    assert shell.usage.cpu_time > 0.05
    assert named(recording, "read").attributes["instrument.engine.dependencies"] == (task_id(shell),)


@pytest.mark.parametrize(
    ("app", "errors"),
    [
        ("fails", ["KeyError"] * 2),
        ("bad_shell", ["parsl.app.errors.BashExitFailure"] * 2),
        ("dies_once", ["killed", None]),
    ],
)
def test_a_retry_is_another_span(workload, app, errors):
    tries = engine_tasks(workload[1], app)
    assert [(span.attributes["instrument.engine.try"], span.error_type) for span in tries] == list(enumerate(errors))
    assert len(set(map(task_id, tries))) == 1


def test_memoization_and_checkpoints_work_across_enable(workload):
    told, recording, folder = workload
    assert told["cached"] == [9, 16, 16, 16]
    assert (folder / "cached.calls").read_text().split() == ["3", "4"]
    assert told["states"]["memo_done"] == 2
    assert len(engine_tasks(recording, "cached")) == 1


def test_an_app_is_still_pickled_once(workload):
    assert workload[0]["pickled"] == 1


HOSTS = """
from parsl.monitoring import MonitoringHub

@python_app(executors=["pool"])
def meet(folder):
    import os, time
    open(os.path.join(folder, "block" + os.environ["PARSL_WORKER_BLOCK_ID"]), "w").close()
    while len(os.listdir(folder)) < 2:
        time.sleep(0.02)
    return os.environ["PARSL_WORKER_BLOCK_ID"]

own = f"unset OTEL_EXPORTER_OTLP_ENDPOINT OTEL_EXPORTER_OTLP_HEADERS; export INSTRUMENT_DIR={os.getcwd()}/hosts/$$"
hub = MonitoringHub(resource_monitoring_interval=1)
config = Config(executors=[pool(2, 1, own)], retries=1, strategy="none", monitoring=hub)
os.mkdir("meeting")
with enable(parsl.load(config)) as dfk:
    told["blocks"] = sorted(future.result() for future in [meet(os.path.abspath("meeting")) for _ in range(2)])
    told["killed"] = dies_once(os.path.abspath("died")).result()
    told["before"] = len(instrument.load().tasks)
    told["gathered"] = [gather(), gather()]
    told["tasks"] = dfk.task_count
"""


def test_hosts_with_their_own_folders_export_and_are_gathered_beside_parsls_monitoring(local):
    need_module("sqlalchemy")
    with local.receiver() as receiver:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint, "OTEL_EXPORTER_OTLP_HEADERS": "x-key=hush-hush"}
        told = local.run(SETUP + HOSTS, env)
        wait_until(lambda: len(receiver.spans) >= 5, lambda: f"more than {receiver.names}")
        local.job.wait_until_quiet()
    assert (told["blocks"], told["killed"], told["tasks"]) == (["0", "1"], "survived", 3)
    assert (told["before"], told["gathered"]) == (0, [True, True])
    assert len(list(local.job.folder.glob("hosts/*"))) == 2
    recording = local.job.load()
    assert tree(recording) == {"parsl": {"meet": {}, "dies_once (killed)": {}, "dies_once": {}}}

    assert receiver.names == ["dies_once", "dies_once", "meet", "meet", "parsl"]
    assert len({span.trace_id for span in receiver.spans}) == 1
    assert {request.headers["x-key"] for request in receiver.requests} == {"hush-hush"}
    assert not files_with(local.job.folder, "hush-hush")

    with closing(sqlite3.connect(local.job.folder / "runinfo" / "monitoring.db")) as database:
        theirs = database.execute("select run_id, task_id, try_id, block_id from try").fetchall()
        assert database.execute("select count(*) from resource").fetchone()[0] > 0
    keys = ("parsl.run_id", "parsl.task_id", "engine.try", "parsl.block_id")
    ours = [tuple(span.attributes[f"instrument.{key}"] for key in keys) for span in engine_tasks(recording)]
    assert sorted(ours) == sorted(theirs)


@pytest.mark.soak
def test_gather_says_that_a_block_was_scaled_in_too_early(local):
    code = """
own = f"export INSTRUMENT_DIR={os.getcwd()}/hosts/$$"
with enable(parsl.load(Config(executors=[executor := pool(2, 1, own)], strategy="none"))):
    python_app(lambda: None)().result()
    wait_for(lambda: len(executor.connected_managers()) == 2)
    executor.provider.cancel([executor.blocks_to_job_id["1"]])
    wait_for(lambda: len(executor.connected_managers()) == 1)
    told["gathered"] = gather()
"""
    told = local.run(SETUP.replace("heartbeat_period=1,", "heartbeat_period=1, heartbeat_threshold=10,") + code)
    assert told["gathered"] is False and "instrument: 1 block (1) ended before gather()" in told["output"]


def test_a_failure_of_ours_fails_no_task_and_off_writes_nothing(local):
    told = local.run(
        SETUP
        + """
class Odd:
    @property
    def nbytes(self):
        raise RuntimeError("no size")

double = python_app(lambda n: 2 * n)
try:
    enable(Config())
except TypeError as error:
    told["misuse"] = str(error)
with enable(parsl.load(Config(executors=[ThreadPoolExecutor()]))):
    instrument.configure(enabled=False)
    told["off"] = [double(1).result(), os.path.exists(".instrument")]
    instrument.configure(enabled=True)
    told["odd"] = type(python_app(lambda: Odd())().result()).__name__
    from instrument._capture import engines
    from instrument.integrations import parsl as ours
    told["broken"] = []
    task = engines.TaskWithSpan
    for owner, name in ((engines, "submitter"), (ours, "_describe"), (engines, "Under"), (task, "_close")):
        good = getattr(owner, name)
        setattr(owner, name, None)
        told["broken"].append(double(double(1)).result())
        setattr(owner, name, good)

from concurrent.futures import Future
from parsl.executors.base import ParslExecutor

class Inline(ParslExecutor):
    label = "inline"
    def start(self): pass
    def shutdown(self): pass
    def monitor_resources(self): return False
    def submit(self, func, resource_specification, *args):
        future = Future()
        future.set_result(func(*args))
        return future

with enable(parsl.DataFlowKernel(Config(executors=[Inline()]))) as dfk:
    told["other"] = python_app(lambda n: n, data_flow_kernel=dfk)(5).result()
""",
        {"_INSTRUMENT_STRICT": None},
    )
    assert told["misuse"] == "enable() takes what parsl.load(config) returns, not Config"
    assert (told["off"], told["odd"], told["broken"]) == ([2, False], "Odd", [4] * 4)
    assert told["other"] == 5 and "tasks on Parsl's Inline are not recorded" in told["output"]


def test_the_example_runs(local):
    output = local.run_file(ROOT / "examples" / "parsl_word_count.py")
    assert "most common" in output
    expected = {"word count": {"find_sources": {}, "count_words": {"read": {}}, "merge": {}}}
    assert tree(local.job.load()) == expected
    assert local.critical_path() == ["find_sources", "count_words", "merge"]
