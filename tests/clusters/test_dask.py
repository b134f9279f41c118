"""Real Dask clusters on one host. A cluster is slow to start, so each program serves several tests."""

import json
import sys
from collections import Counter

import pytest

from instrument._journal import engine
from tests.components import nsight
from tests.components.network import loopback_only
from tests.jobs import ROOT, Job, MiB, named
from tests.missing import need_module

pytestmark = pytest.mark.component
TOKEN = "s3cr3t-t0ken"

WORKLOAD = f"""
import asyncio, json, logging, traceback
from concurrent.futures import ProcessPoolExecutor
import dask, numpy as np
from distributed import Client, LocalCluster, Reschedule, WorkerPlugin, get_worker, wait, worker_client
from instrument.integrations import dask as integration

def collections():
    import dask.array as da, dask.dataframe as dd, pandas as pd
    # Whole numbers: with floats, Dask's own results differ from run to run in the last bit.
    x = da.random.default_rng(1).integers(1000, size=(200, 200), chunks=100)
    frame = pd.DataFrame({{"k": np.arange(400) % 7, "v": np.arange(400.0)}})
    return (x @ x.T).sum(axis=0), dd.from_pandas(frame, npartitions=4).groupby("k").v.mean()

def block(seed):
    with profile("inside"):
        return np.ones((512, 256), "float32")

def combine(a, b):
    return float(a.sum() + b.sum())

def meet(name, seconds):
    open(name, "w").close()
    wait_for(lambda: os.path.exists("busy") and os.path.exists("idle"))
    burn(seconds)
    open(name + ".done", "w").close()
    wait_for(lambda: os.path.exists("busy.done"))

def first_time(name):
    return not os.path.exists(name) and not open(name, "w").close()

def flaky():
    if first_time("flaky"):
        raise OSError("not yet")
    return "at last"

def later():
    if first_time("later"):
        raise Reschedule

def broken():
    raise ValueError("no good")

async def coroutine(value):
    with profile("awaiting"):
        await asyncio.sleep(0.01)
    return value + 1

def spawner():
    with worker_client() as client:
        return client.submit(abs, -3, key="spawned").result()

class Tally:
    count = 0
    def add(self):
        self.count += 1
        return self.count

class Awkward:
    @property
    def shape(self):
        raise RuntimeError("no shape")
    def __sizeof__(self):
        raise RuntimeError("no size")

def frames_of_failure(client, key):
    try:
        client.submit(broken, key=key).result()
    except ValueError as error:
        return [frame.name for frame in traceback.extract_tb(error.__traceback__)]

def key_of_a_finished_task(client):
    assert (future := client.submit(abs, -1)).result() == 1
    future.release()
    return future.key

def executed(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

def spill(dask_worker):
    while dask_worker.data.fast:
        dask_worker.data.evict()

if __name__ == "__main__":
    from tests.receiver import Receiver
    dask.config.set({{"distributed.worker.daemon": False}})
    # It drops spare copies on a timer, which could fall between a task's count of results and ours.
    dask.config.set({{"distributed.scheduler.active-memory-manager.start": False}})
    seen = {{}}
    options = dict(host="127.0.0.1", dashboard_address=None, silence_logs=logging.INFO)
    with Receiver() as receiver:
      with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster, Client(cluster) as client:
        # Set after the workers have started, so they can get these only from us.
        os.environ.update(receiver.environ(), OTEL_EXPORTER_OTLP_HEADERS="authorization={TOKEN}")
        plain = [each.tolist() for each in dask.compute(*collections())]
        seen["plain"] = [plain, frames_of_failure(client, "before"), key_of_a_finished_task(client)]
        wait_for(lambda: cluster.scheduler.tasks.keys() <= {{"before"}})
        before = executed(client)

        instrument.configure(interval="50ms")
        integration.enable(client)
        integration.enable(client)
        with profile("collections"):
            recorded = [each.tolist() for each in dask.compute(*collections())]
        key = key_of_a_finished_task(client)
        with profile("job"):
            seen["recorded"] = [recorded, frames_of_failure(client, "broken"), key]
            a, b = (dask.delayed(block)(n, dask_key_name=f"block-{{n}}") for n in (0, 1))
            graph = dask.delayed(combine)(a, b, dask_key_name="combine")
            a, b, total = client.compute([a, b, graph], optimize_graph=False, workers=[0])
            assert total.result() == 2 * 512 * 256
            client.run(spill)
            assert client.submit(len, a, key="moved", workers=[1]).result() == 512
            wait([client.submit(meet, name, cpu, key=name, workers=[0]) for name, cpu in (("busy", 0.3), ("idle", 0))])
            assert client.submit(flaky, key="flaky", retries=1).result() == "at last"
            client.submit(later, key="later").result()
            assert client.submit(coroutine, 1, key="coroutine").result() == 2
            assert client.submit(spawner, key="spawner").result() == 3
            tally = client.submit(Tally, actor=True).result()
            assert [tally.add().result(), tally.add().result()] == [1, 2]
            wait(client.submit(Awkward, key="awkward"))
            client.run(lambda dask_worker: dask_worker.executors.update(pool=ProcessPoolExecutor(1)))
            with dask.annotate(executor="pool"):
                assert client.submit(abs, -5, key="pooled").result() == 5
            wait_for(lambda: not any(client.run(lambda dask_worker: "pooled" in dask_worker.data).values()))
            scattered = client.scatter([11, 12], broadcast=True)
            counts = [client.submit(lambda: len(get_worker().data), key=f"held-{{n}}", workers=[n]) for n in (0, 1)]
            seen["held"] = client.gather(counts)
        seen["executed"] = executed(client) - before
        seen["settings"] = list(client.run(lambda: instrument._settings.current().interval).values())
        seen["gathered"] = integration.gather(client)
        assert instrument.flush()
        ended = len(instrument.load().spans)
        wait_for(lambda: len(receiver.spans) >= ended)
    seen["exported"] = sorted(span.span_id.hex() for span in receiver.spans)
    seen["tokens"] = list({{request.headers.get("authorization") for request in receiver.requests}})
    print(json.dumps(seen))
"""


def run(job, code, env=None):
    need_module("distributed")
    with loopback_only() as network:
        done = job.run(code, {"PYTHONPATH": ROOT} | (env or {}), prefix=network.prefix, timeout=170)
    assert "instrument:" not in done.stderr, done.stderr
    assert "Plugin" not in done.stderr, done.stderr  # Dask logs what a plugin raises, and goes on.
    return done


def tasks(recording):
    return [span for span in recording.spans if engine.TASK_ID in span.attributes]


def tries(recording, key):
    return [span for span in tasks(recording) if span.attributes[engine.TASK_ID] == key]


def task(recording, key):
    (span,) = tries(recording, key)
    return span


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("dask")) as job:
        done = run(job, WORKLOAD)
    return job, done


@pytest.fixture(scope="module")
def recording(workload):
    return workload[0].load()


@pytest.fixture(scope="module")
def seen(workload):
    return json.loads(workload[1].stdout)


def test_results_tracebacks_and_keys_are_unchanged(seen):
    assert seen["recorded"][::2] == seen["plain"][::2]
    if sys.version_info >= (3, 11):
        assert seen["recorded"][1] == seen["plain"][1]


def test_our_count_of_tasks_is_dasks_own(recording, seen):
    assert len(tasks(recording)) == seen["executed"] > 40
    assert all(span.usage.cpu_time is not None and span.ended for span in tasks(recording))
    assert (recording.dropped, recording.problems) == (0, [])


def test_a_task_is_under_the_span_that_submitted_it(recording):
    by_id = {span.span_id: span for span in recording.spans}
    parents = Counter(by_id[span.parent_id].name for span in tasks(recording))
    assert parents.keys() == {"collections", "job", "dask", "spawner"}
    assert parents["dask"] == parents["spawner"] == 1
    assert all(span.trace_id == by_id[span.parent_id].trace_id for span in tasks(recording))
    inner = {(span.name, by_id[span.parent_id].name) for span in recording.spans if span.name in ("inside", "awaiting")}
    assert inner == {("inside", "block"), ("awaiting", "coroutine")}


def test_a_task_describes_itself_its_result_and_its_worker(recording):
    span = task(recording, "block-0")
    assert (span.name, span.process.worker) == ("block", "0")
    assert span.attributes.items() >= {
        (engine.NAME, "dask"),
        (engine.TRY, 0),
        (engine.WORKER, "0"),
        (engine.RESULT_SIZE, MiB // 2),
        ("host.name", span.process.host),
        ("instrument.dask.state", "memory"),
        ("instrument.dask.result_type", "numpy.ndarray"),
        ("instrument.dask.result_shape", (512, 256)),
        ("instrument.dask.result_dtype", "float32"),
        ("instrument.dask.dependents", ("combine",)),
    }
    held = task(recording, "combine").attributes
    assert MiB <= held["instrument.dask.managed_memory"] < 2 * MiB
    assert held["instrument.dask.task_count"] >= 3
    assert any(span.attributes.get("instrument.dask.result_type", "").endswith("Series") for span in tasks(recording))


def test_the_count_of_results_is_the_workers_own_after_spills_releases_and_an_actor(recording, seen):
    ours = [task(recording, f"held-{n}").attributes["instrument.dask.task_count"] for n in (0, 1)]
    assert ours == [count + 1 for count in seen["held"]]


def test_dependencies_are_links_also_across_workers(recording):
    blocks = [task(recording, f"block-{n}") for n in (0, 1)]
    combine, moved = task(recording, "combine"), task(recording, "moved")
    assert combine.attributes[engine.DEPENDENCIES] == ("block-0", "block-1")
    assert {link.span_id for link in combine.links} == {span.span_id for span in blocks}
    assert [(link.trace_id, link.span_id) for link in moved.links] == [(blocks[0].trace_id, blocks[0].span_id)]
    assert moved.process is not blocks[0].process
    assert all(len(span.links) == len(span.attributes.get(engine.DEPENDENCIES, ())) for span in tasks(recording))


def test_usage_is_that_of_the_tasks_own_thread(recording):
    busy, idle = task(recording, "busy").usage, task(recording, "idle").usage
    assert busy.overlapped
    assert busy.cpu_time >= 0.29
    assert idle.cpu_time < 0.15


def test_each_try_is_a_span(recording):
    def outcomes(key):
        return [
            (s.attributes[engine.TRY], s.attributes["instrument.dask.state"], s.error_type)
            for s in tries(recording, key)
        ]

    assert outcomes("flaky") == [(0, "error", "OSError"), (1, "memory", None)]
    assert outcomes("later") == [(0, "rescheduled", None), (1, "memory", None)]
    assert outcomes("broken") == [(0, "error", "ValueError")]
    assert "instrument.dask.managed_memory" in task(recording, "broken").attributes


def test_a_result_that_cannot_be_described_is_no_failure(recording):
    span = task(recording, "awkward")
    assert span.status == "unset"
    assert not {engine.RESULT_SIZE, "instrument.dask.result_shape"} & span.attributes.keys()


def test_transfers_and_spills_are_spans(recording):
    for name, worker in ("dask.spill", "0"), ("dask.unspill", "0"), ("dask.transfer", "1"):
        (span,) = (
            s for s in recording.spans if s.name == name and s.attributes["instrument.dask.keys"] == ("block-0",)
        )
        assert (span.attributes[engine.WORKER], span.attributes["instrument.dask.bytes"]) == (worker, MiB // 2)
        assert span.parent_id == named(recording, "job").span_id
        assert span.duration > 0


def test_the_host_is_monitored_and_settings_reach_the_workers(recording, seen):
    assert any(reading.kind == "host" and reading.values["memory_used"] for reading in recording.readings)
    assert seen["settings"] == [0.05, 0.05]


def test_every_span_is_exported_once_and_the_token_is_nowhere_else(workload, recording, seen):
    job, done = workload
    assert seen["gathered"] is True
    assert seen["exported"] == sorted(f"{span.span_id:016x}" for span in recording.spans)
    assert seen["tokens"] == [TOKEN]
    assert TOKEN not in done.stderr
    assert not [path for path in job.dir.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_the_local_schedulers(job):
    run(
        job,
        """
        import contextlib, random, dask, dask.array as da, dask.bag as db
        from dask.diagnostics import Profiler
        from instrument.integrations.dask import enable

        def draw(n):
            with profile("inside"):
                return [random.random() for _ in range(50)]

        def work():
            random.seed(1)
            drawn = db.from_sequence(range(4), npartitions=4).map(draw).compute(scheduler="sync")
            return drawn, da.arange(1000, chunks=100).sum().compute()

        if __name__ == "__main__":
            plain = work()
            enable()
            enable()
            with profile("job"), Profiler() as theirs:
                assert work() == plain
            print(len(theirs.results), file=open("count", "w"))
            with profile("rerun"), contextlib.suppress(ZeroDivisionError):
                (1 / dask.delayed(int)(0)).compute(rerun_exceptions_locally=True)
            with profile("processes"):
                assert dask.delayed(abs)(-1).compute(scheduler="processes", num_workers=1) == 1
        """,
    )
    recording = job.load()
    under_job = [span for span in tasks(recording) if span.parent_id == named(recording, "job").span_id]
    assert len(under_job) == int((job.folder / "count").read_text())
    ran = {span.attributes[engine.TASK_ID] for span in under_job}  # Plain data in a graph never runs.
    assert all(len(span.links) == len(ran & {*span.attributes.get(engine.DEPENDENCIES, ())}) for span in under_job)
    assert any(span.links for span in under_job)
    assert len({span.thread for span in under_job}) > 1
    ids = {span.span_id for span in under_job}
    assert sum(span.name == "inside" and span.parent_id in ids for span in recording.spans) == 4
    assert named(recording, "abs").parent_id == named(recording, "processes").span_id
    assert named(recording, "abs").process is not named(recording, "job").process


def test_local_computations_that_overlap_or_nest_are_all_recorded(job):
    run(
        job,
        """
        import threading, dask
        from dask.callbacks import Callback
        from instrument.integrations.dask import enable

        began, may_end = threading.Event(), threading.Event()

        def first():
            began.set()
            may_end.wait()

        def second(*inputs):
            may_end.set()
            thread.join()  # The computation that began first also ends first.

        def outer():
            return dask.delayed(abs)(-1).compute(scheduler="sync")

        enable()
        thread = threading.Thread(target=dask.delayed(first)().compute)
        thread.start()
        began.wait()
        dask.delayed(second)(*(dask.delayed(float)(n) for n in range(10))).compute()
        seen = []
        with Callback(pretask=lambda key, graph, state: seen.append(graph[key]),
                      posttask=lambda key, result, graph, *rest: seen.append(graph[key])):
            dask.delayed(outer)().compute()
        assert seen and all(type(node).__module__.startswith("dask.") for node in seen), seen
        """,
    )
    recording = job.load()
    assert Counter(span.name for span in tasks(recording)) == dict(first=1, second=1, float=10, outer=1, abs=1)
    assert named(recording, "abs").parent_id == named(recording, "outer").span_id


def test_preloads_asynchronous_clients_and_turning_it_off(job):
    run(
        job,
        """
        import asyncio
        from distributed import Client, Scheduler, Worker
        from instrument.integrations.dask import enable, gather

        async def main():
            local = dict(host="127.0.0.1", dashboard_address=None, preload=["instrument.integrations.dask"])
            async with Scheduler(**local) as scheduler, Worker(scheduler.address, **local) as worker:
                async with Client(scheduler.address, asynchronous=True) as client:
                    first = client.submit(abs, -1, key="first")
                    assert await client.submit(abs, first, key="preloaded") == 1
                    await enable(client)
                    async with Worker(scheduler.address, name="late", host="127.0.0.1"):
                        with profile("job"):
                            await client.submit(abs, -2, key="joined", workers=["late"])
                            # Not on the late one. A result that is still wanted as that leaves is computed again.
                            await client.submit(abs, -2, key="enabled", workers=[worker.address])
                    assert await gather(client) is True
                    instrument.configure(enabled=False)
                    await enable(client)
                    assert await client.submit(abs, -3, key="unrecorded") == 3

        asyncio.run(main())
        """,
    )
    recording = job.load()
    assert [span.name for span in tasks(recording)] == ["first", "preloaded", "joined", "enabled"]
    assert [link.span_id for link in task(recording, "preloaded").links] == [task(recording, "first").span_id]
    assert task(recording, "preloaded").attributes[engine.TRY] == 0
    assert task(recording, "joined").parent_id == named(recording, "job").span_id
    assert task(recording, "joined").attributes[engine.WORKER] == "late"


def test_a_worker_without_instrument_and_a_cancelled_task(job):
    need_module("distributed")
    code = """
        from distributed import Client
        from instrument.integrations.dask import enable

        BARE = "import sys; sys.modules['instrument'] = None; from distributed.cli.dask_worker import main; main()"

        def stubborn():
            open("began", "w").close()
            wait_for(lambda: os.path.exists("go"))

        with Client(processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as client:
            enable(client)
            future = client.submit(stubborn, key="stubborn")
            wait_for(lambda: os.path.exists("began"))
            future.cancel()
            wait_for(lambda: client.cluster.workers[0].state.tasks["stubborn"].state == "cancelled")
            open("go", "w").close()
            options = ["--name", "bare", "--host", "127.0.0.1", "--no-nanny", "--no-dashboard"]
            with subprocess.Popen([sys.executable, "-c", BARE, client.scheduler.address, *options]) as bare:
                try:
                    client.wait_for_workers(2, timeout=120)
                    assert client.submit(abs, -1, workers=["bare"]).result(timeout=60) == 1
                finally:
                    bare.kill()
            wait_for(lambda: all(span.ended for span in instrument.load().spans))
        """
    with loopback_only() as network:
        done = job.run(code, prefix=network.prefix, timeout=170)
    assert done.stderr.count("instrument: this worker does not record") == 1
    assert [span.attributes["instrument.dask.state"] for span in tasks(job.load())] == ["cancelled"]


def test_nsight_sees_a_range_for_each_task_on_its_thread(job):
    need_module("distributed")
    script = job.script(
        """
        import threading
        from distributed import Client
        from instrument.integrations.dask import enable

        def fit():
            return threading.get_native_id()

        async def fetch():
            pass

        with Client(processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as client:
            enable(client)
            print(client.submit(fit).result(), file=open("thread", "w"))
            client.submit(fetch).result()
            client.submit(int, "x").exception()
        """
    )
    events = [e for e in nsight.record([sys.executable, script], job.folder, job.environ()) if e.domain == "compute"]
    assert [(e.name, e.kind) for e in events] == [("fit", "push-pop"), ("fetch", "start-end"), ("int", "push-pop")]
    assert events[0].thread == int((job.folder / "thread").read_text())
    assert all(event.end for event in events)


def test_misuse_raises_at_once(job):
    need_module("distributed")
    done = job.run("from instrument.integrations.dask import enable; enable('tcp://127.0.0.1:1')", status=1)
    assert done.stderr.endswith("TypeError: enable() takes a distributed.Client, not str\n")


def test_the_example(job):
    need_module("distributed")
    with loopback_only() as network:
        done = job.command([*network.prefix, sys.executable, ROOT / "examples/dask_arrays.py"])
    assert done.stdout == "mean of the diagonal: 1.000\n"
    assert sum(row["count"] for path, row in job.report().items() if path.endswith("/moments")) == 8
