"""Real Ray: tasks, actors, async actors and generators."""

import sys

import pytest

from tests.clusters.local_engines import engine_tasks, files_with, local_job, task_id
from tests.components.deadline import wait_until
from tests.jobs import ROOT, MiB, named, tree
from tests.missing import need_module

pytestmark = pytest.mark.component

SETUP = """
import asyncio, dataclasses, functools, inspect
import ray
from instrument.integrations.ray import gather, remote

def die_once(marker):
    if not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)

@remote
def dies_once(marker):
    die_once(marker)
    return "survived"
"""

WORKLOAD = """
import numpy
import instrument as profiling  # It was: import ray._private.profiling as profiling

@remote
def count_primes(low: int, high: int = 0, /, *more, step=1000, **others) -> int:
    "How many."
    with profiling.profile("custom event", extra_data={"key": "val"}):
        return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(max(low, 2), low + step))

@remote
def add(*parts, extra=0):
    return sum(parts) + extra

@remote(num_cpus=0)
def factorial(n):
    return n * ray.get(factorial.remote(n - 1)) if n > 1 else 1

@remote(num_returns=2, resources={"special": 1}, memory=MiB)
def pair():
    return len(hold(80)), 2

@remote
def array():
    return numpy.zeros(1000)

@remote
def stream(count):
    for n in range(count):
        with profile("item"):
            burn(0.01)
        yield n

def fails():
    raise KeyError("on purpose")

class Base:
    def inherited(self):
        return self.bump(by=10)

@remote(max_restarts=1, max_task_retries=1)
class Counter(Base):
    def __init__(self, start=0):
        self.value = start

    def bump(self, by=1):
        self.value += by
        return self.value

    @ray.method(num_returns=2)
    def two(self):
        return str(inspect.signature(self.bump)), type(self).__name__

    def each(self):
        yield 0
        yield 1

    @staticmethod
    def static(n):
        return n

    @classmethod
    def of_class(cls, n):
        return cls.__name__ * n

    def dies_once(self, marker):
        die_once(marker)
        return self.value

@remote
class Waiter:
    async def wait(self, other, cpu):
        self.events = getattr(self, "events", None) or [asyncio.Event(), asyncio.Event()]
        self.events[1 - other].set()
        await self.events[other].wait()
        with profile(f"after {other}"):
            burn(cpu)
        return await add.remote(other)

    async def each(self):
        for n in range(2):
            await asyncio.sleep(0)
            with profile("item"):
                pass
            yield n

    def plain(self):
        return b"four"

@remote
def uses_actor():
    counter = ray.get_actor("counter")
    return ray.get(counter.bump.remote())

def logged(method):
    @functools.wraps(method)
    def wrapper(self, *args):
        return "logged " + method(self, *args)
    return wrapper

@remote(max_concurrency=2)
@dataclasses.dataclass
class Threaded:
    word: str

    @logged
    def __call__(self, times):
        return self.word * times

@remote(num_cpus=0)
def makes_actor():
    actor = Threaded.remote("ab")
    return ray.get(actor.__call__.remote(2))

def failure(function, *args, **kwargs):
    try:
        ray.get(function.remote(*args, **kwargs))
    except Exception as error:
        return [type(error).__name__, str(error).splitlines()[1:] or str(error)]

def rays_own_count():
    from ray.core.generated.common_pb2 import FAILED, FINISHED
    from ray.core.generated.gcs_pb2 import TaskEvents
    ray.nodes()  # It connects the accessor, which older releases keep under another name.
    state = ray._private.state.state
    accessor = getattr(state, "global_state_accessor", None) or state._connect_and_get_accessor()
    events = map(TaskEvents.FromString, accessor.get_task_events())
    over = [event for event in events if {FAILED, FINISHED} & set(event.state_updates.state_ts_ns)]
    return [[event.task_id.hex(), event.attempt_number, event.task_info.name] for event in over]

ray.init(address="local", num_cpus=2, resources={"special": 1}, include_dashboard=False, object_store_memory=80 * MiB)
told["job"], told["node"] = ray.get_runtime_context().get_job_id(), ray.get_runtime_context().get_node_id()
told["version"] = [int(part) for part in ray.__version__.split(".")[:2]]
told["knows names"] = hasattr(ray.get_runtime_context(), "get_task_name")
told["plain failure"] = failure(ray.remote(name="not ours")(fails))
told["plain misuse"] = failure(ray.remote(fails), 1)
with profile("job"):
    with profile("count"):
        parts = [count_primes.remote(low) for low in range(0, 10_000, 1000)]
        told["primes"] = ray.get(add.options(name="the sum").remote(*parts, extra=ray.put(0)))
        told["parts"] = [part.task_id().hex() for part in parts]
    told["factorial"] = ray.get(factorial.remote(3))
    told["pair"], told["array"] = ray.get(pair.remote()), len(ray.get(array.remote()))
    told["stream"] = [ray.get(item) for item in stream.remote(3)]
    told["failure"] = failure(remote(max_retries=1, retry_exceptions=True)(fails))
    told["misuse"] = failure(remote(fails), 1)
    told["killed"] = ray.get(dies_once.remote(os.path.abspath("task died")))
    told["made"] = ray.get(makes_actor.remote())
    with profile("actor"):
        counter = Counter.options(name="counter", get_if_exists=True).remote(5)
        told["actor"] = counter._actor_id.hex()
        calls = [counter.bump.remote(), counter.inherited.remote()]
        calls += [counter.static.remote(7), counter.of_class.remote(1)]
        told["counter"] = [*ray.get(calls), ray.get(uses_actor.remote()), *ray.get(list(counter.each.remote()))]
        told["two"] = ray.get(counter.two.remote())
        told["restarted"] = ray.get(counter.dies_once.remote(os.path.abspath("actor died")))
    with profile("async"):
        waiter = Waiter.remote()
        told["waiter"] = ray.get([waiter.wait.remote(0, 0.3), waiter.wait.remote(1, 0)])
        told["waiter"] += [*ray.get(list(waiter.each.remote())), len(ray.get(waiter.plain.remote()))]
told["function"] = [str(inspect.signature(count_primes.remote)), count_primes.remote.__doc__]
told["base"] = sorted(vars(Base.inherited).keys() - {"__signature__"})
told["real"] = [isinstance(add, ray.remote_function.RemoteFunction), isinstance(Counter, ray.actor.ActorClass)]

from ray._private import profiling as theirs
told["profile"] = [
    [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(module.profile).parameters.values()]
    for module in (theirs, profiling)
]

ours = {span.attributes.get("instrument.engine.task_id") for span in instrument.load().spans} - {None}
wait_for(lambda: ours <= {row[0] for row in rays_own_count()})
told["theirs"] = rays_own_count()
told["gathered"] = gather()
ray.shutdown()
"""


@pytest.fixture
def local(tmp_path):
    need_module("ray")
    with local_job(tmp_path) as runner:
        yield runner


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    need_module("ray")
    # A call that is retried before Ray has heard of its actor's death goes to the dead one, and uses up its one retry.
    delays = {"RAY_task_retry_delay_ms": 2000, "RAY_task_actor_unavailable_retry_delay_base_ms": 2000}
    with local_job(tmp_path_factory.mktemp("ray")) as local:
        told = local.run(SETUP + WORKLOAD, delays)
    assert "instrument:" not in told["output"]
    return told, local.job.load()


def test_results_are_unchanged(workload):
    told, _ = workload
    expected = {
        "primes": 1229,
        "factorial": 6,
        "pair": [80 * MiB, 2],
        "array": 1000,
        "stream": [0, 1, 2],
        "killed": "survived",
        "made": "logged abab",
        "counter": [6, 16, 7, "Counter", 17, 0, 1],
        "restarted": 5,
        "waiter": [0, 1, 0, 1, 4],
        "gathered": True,
    }
    assert {key: told[key] for key in expected} == expected


def test_signatures_and_errors_are_unchanged(workload):
    told, _ = workload
    assert told["function"] == ["(low: int, high: int = 0, /, *more, step=1000, **others) -> int", "How many."]
    # Older releases of Ray add a parameter for their own tracing.
    assert told["two"] in (["(by=1)", "Counter"], ["(by=1, *, _ray_trace_ctx=None)", "Counter"])
    assert (told["real"], told["base"]) == ([True, True], [])
    assert told["misuse"] == told["plain misuse"]
    if sys.version_info >= (3, 11):  # Before that, a frame that raises again cannot leave itself out.
        assert told["failure"] == told["plain failure"]


def test_every_call_is_under_the_span_that_submitted_it(workload):
    _, recording = workload
    methods = ("__init__", "bump", "inherited", "static", "of_class", "each", "two", "dies_once", "dies_once (killed)")
    assert tree(recording) == {
        "job": {
            "count": {"count_primes": {"custom event": {}}, "add": {}},
            "factorial": {"factorial": {"factorial": {}}},
            "stream": {"item": {}},
            "makes_actor": {"Threaded.__init__": {}, "Threaded.__call__": {}},
            "actor": {"uses_actor": {"Counter.bump": {}}} | {f"Counter.{name}": {} for name in methods},
            "async": {
                "Waiter.__init__": {},
                "Waiter.wait": {"after 0": {}, "after 1": {}, "add": {}},
                "Waiter.each": {"item": {}},
                "Waiter.plain": {},
            },
            **{name: {} for name in ("pair", "array", "fails", "dies_once", "dies_once (killed)")},
        }
    }
    assert len({span.trace_id for span in recording.spans}) == 1


def test_our_count_is_rays(workload):
    told, recording = workload
    ours = [(task_id(span), span.attributes.get("instrument.engine.try", 0)) for span in engine_tasks(recording)]
    theirs = [(task, attempt) for task, attempt, name in told["theirs"] if name not in ("not ours", "")]
    # Ray's list leaves out the second run of a restarted actor's constructor.
    restart = engine_tasks(recording, "Counter.__init__")[1]
    ours.remove((task_id(restart), 1 if told["version"] >= [2, 61] else restart.attributes["instrument.engine.try"]))
    assert sorted(ours) == sorted(theirs)
    assert len(ours) == 42


def test_a_task_has_its_ids_dependencies_and_usage(workload):
    told, recording = workload
    pair, total = named(recording, "pair"), engine_tasks(recording, "add")[0]
    expected = {
        "instrument.engine.name": "ray",
        "instrument.engine.try": 0,
        "instrument.ray.job_id": told["job"],
        "instrument.ray.node_id": told["node"],
        "instrument.ray.resources.CPU": 1,
        "instrument.ray.resources.special": 1,
        "instrument.ray.resources.memory": MiB,
        "code.function.name": "__main__.pair",
    }
    assert expected.items() <= pair.attributes.items()
    assert "instrument.ray.actor_id" not in pair.attributes
    assert pair.usage.memory_growth > 75 * MiB and pair.process.worker
    assert total.attributes["instrument.engine.dependencies"] == tuple(told["parts"])
    assert total.attributes.get("instrument.ray.task_name") == ("the sum" if told["knows names"] else None)
    assert named(recording, "array").attributes["instrument.engine.result_size"] == 8000
    assert named(recording, "Waiter.plain").attributes["instrument.engine.result_size"] == 4
    method = named(recording, "Counter.inherited").attributes
    assert (method["instrument.ray.actor_id"], method["instrument.ray.actor_class"]) == (told["actor"], "Counter")


def test_concurrent_calls_of_an_async_actor_are_each_charged_their_own(workload):
    _, recording = workload
    by_id = {span.span_id: span for span in recording.spans}
    busy, idle = (by_id[named(recording, f"after {n}").parent_id] for n in range(2))
    assert task_id(busy) != task_id(idle)
    assert busy.usage.cpu_time >= 0.29 > idle.usage.cpu_time
    assert "instrument.engine.try" not in busy.attributes


@pytest.mark.parametrize(
    ("name", "errors"),
    [("fails", ["KeyError"] * 2), ("dies_once", ["killed", None]), ("Counter.dies_once", ["killed", None])],
)
def test_a_retry_is_another_span(workload, name, errors):
    tries = engine_tasks(workload[1], name)
    assert [(span.attributes["instrument.engine.try"], span.error_type) for span in tries] == list(enumerate(errors))
    assert len(set(map(task_id, tries))) == 1


def test_code_for_rays_profile_needs_only_another_import(workload):
    told, recording = workload
    theirs, ours = told["profile"]
    assert ours == theirs
    assert [span.attributes for span in recording.spans if span.name == "custom event"] == [{"key": "val"}] * 10


HOSTS = """
from ray.cluster_utils import Cluster

@remote(resources={"first": 1})
def outer():
    return ray.get(dies_once.options(resources={"second": 1}).remote(os.path.abspath("died")))

@remote(resources={"second": 1})
def double(n):
    return 2 * n

# The nodes get folders of their own, and hear of the collector only through their tasks.
export = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OTEL_")}
cluster = Cluster()
try:
    for name in ("first", "second"):
        os.environ["INSTRUMENT_DIR"] = os.path.abspath(f"hosts/{name}")
        cluster.add_node(num_cpus=1, resources={name: 1}, include_dashboard=False, object_store_memory=80 * MiB)
    del os.environ["INSTRUMENT_DIR"]
    ray.init(address=cluster.address)
    os.environ.update(export)
    told["killed"] = ray.get(outer.remote())
    told["before"] = len(instrument.load().tasks)
    told["gathered"] = [gather(), gather()]

    instrument.configure(enabled=False)
    told["unrecorded"] = [ray.get(double.remote(1))]
    told["records while off"] = ray.get(remote(lambda: profile("inside").__enter__().is_recording()).remote())
    instrument.configure(enabled=None)
    from instrument.integrations import _submission
    good = _submission.of_this_call
    for _submission.of_this_call in (None, lambda name: good(name)._replace(carrier=None)):
        told["unrecorded"].append(ray.get(double.remote(1)))
finally:
    ray.shutdown()
    cluster.shutdown()
"""


def test_nodes_with_their_own_folders_export_and_are_gathered_and_our_failures_fail_no_task(local):
    with local.receiver() as receiver:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint, "OTEL_EXPORTER_OTLP_HEADERS": "x-key=hush-hush"}
        told = local.run(SETUP + HOSTS, env | {"_INSTRUMENT_STRICT": None})
        wait_until(lambda: len(receiver.spans) >= 4, lambda: f"more than {receiver.names}")
        local.job.wait_until_quiet()
    assert (told["killed"], told["before"], told["gathered"]) == ("survived", 0, [True, True])
    assert (told["unrecorded"], told["records while off"]) == ([2, 2, 2], False)
    assert "noting who submitted a Ray task failed" in told["output"]
    assert sorted(path.name for path in local.job.folder.glob("hosts/*")) == ["first", "second"]
    recording = local.job.load()
    assert tree(recording) == {"ray": {"outer": {"dies_once (killed)": {}, "dies_once": {}}}}
    assert len({span.attributes["instrument.ray.node_id"] for span in engine_tasks(recording)}) == 2

    assert receiver.names == ["dies_once", "dies_once", "outer", "ray"]
    assert len({span.trace_id for span in receiver.spans}) == 1
    assert {request.headers["x-key"] for request in receiver.requests} == {"hush-hush"}
    assert not files_with(local.job.folder, "hush-hush") and not files_with(local.home, "hush-hush")


def test_the_example_runs(local):
    assert "primes below 200000: 17984" in local.run_file(ROOT / "examples" / "ray_primes.py")
    assert tree(local.job.load()) == {
        "primes": {"Tally.__init__": {}, "count_primes": {"test each": {}}, "Tally.add": {}}
    }
    assert local.critical_path() == ["count_primes", "Tally.add"]
