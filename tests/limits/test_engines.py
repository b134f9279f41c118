"""A task that passes its limit is an ordinary failed task to Dask, Ray and Parsl, and the worker lives on."""

import pytest

from tests.clusters.local_engines import engine_tasks, local_job
from tests.missing import need_module

pytestmark = pytest.mark.component

TASKS = """
def leak():
    import time
    held = []
    while len(held) < 80:
        held.append(b"x" * (10 << 20))
        time.sleep(0.01)
    for _ in range(6000):
        time.sleep(0.01)

def healthy():
    import os, time
    held = b"x" * (50 << 20)
    time.sleep(0.3)
    return os.getpid()

def passed(result):
    try:
        result()
    except instrument.LimitExceeded as error:
        return [error.name, error.limit]
"""
DASK = """
import asyncio, dask
from distributed import Client, LocalCluster
from instrument.integrations.dask import enable

async def waits():
    await asyncio.sleep(60)

options = dict(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
with LocalCluster(**options) as cluster, Client(cluster) as client:
    enable(client, max_memory="400MiB")
    before = client.submit(healthy, pure=False).result()
    told["memory"] = passed(client.submit(leak).result)
    told["same worker"] = client.submit(healthy, pure=False).result() == before
    enable(client, max_time=0.5)
    told["time"] = passed(client.submit(waits).result)
enable(max_time=0.2)
assert passed(dask.delayed(lambda: [time.sleep(0.01) for _ in range(6000)])().compute) == ["max_time", 0.2]
"""
RAY = """
import asyncio, ray
from instrument.integrations.ray import remote

@remote(max_time=0.5, num_cpus=0)
class Actor:
    async def waits(self):
        await asyncio.sleep(60)

ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=80 * MiB)
limited = remote(max_memory="400MiB")
healthy, leak = limited(healthy), limited(leak)
before = ray.get(healthy.remote())
told["memory"] = passed(lambda: ray.get(leak.remote()))
told["same worker"] = ray.get(healthy.remote()) == before
actor = Actor.remote()
told["time"] = passed(lambda: ray.get(actor.waits.remote()))
ray.shutdown()
"""
PARSL = """
import parsl
from parsl import Config, HighThroughputExecutor, bash_app, python_app
from instrument.integrations.parsl import enable

pool = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1)
with enable(parsl.load(Config(executors=[pool])), max_memory="400MiB"):
    before = python_app(healthy)().result()
    told["memory"] = passed(python_app(leak)().result)
    told["same worker"] = python_app(healthy)().result() == before
    enable(max_time=0.5)
    told["time"] = passed(bash_app(lambda: "sleep 60")().result)
"""


@pytest.mark.parametrize(
    ("module", "code"), [("distributed", DASK), ("ray", RAY), ("parsl", PARSL)], ids=["dask", "ray", "parsl"]
)
def test_the_engine_sees_a_failed_task_and_keeps_its_worker(tmp_path, module, code):
    need_module(module)
    with local_job(tmp_path) as local:
        told = local.run(TASKS + code)
        assert "instrument:" not in (output := told.pop("output")), output
        assert told == {"memory": ["max_memory", 400 << 20], "same worker": True, "time": ["max_time", 0.5]}
        (leak,) = engine_tasks(local.job.load(), "leak")
        assert leak.error_type.endswith("LimitExceeded") and not leak.killed
