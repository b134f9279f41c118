"""Records every Dask task as a monitored span: `enable(client)`, or `enable()` for the local schedulers.

This module is also a preload: `dask worker --preload instrument.integrations.dask`.
"""

from __future__ import annotations

import asyncio
import functools
import weakref
from typing import Any

from instrument import _settings
from instrument._capture import engines
from instrument._guard import guarded, warn_once
from instrument.integrations import _gather

__all__ = ["enable", "gather"]

_REPLY_TIMEOUT = 60
_with_graph_plugin: weakref.WeakSet[Any] = weakref.WeakSet()
"""The clients whose scheduler has taken our plugin."""


def enable(client: Any = None, *, max_memory: int | str | None = None, max_time: float | str | None = None) -> Any:
    """Record this client's tasks, on the workers that its cluster has and on those that join later.

    With no client, record those of the local schedulers. With an asynchronous client, await the result.
    `max_memory` and `max_time` hold for each task, as in `monitored`.
    """
    limits = engines.limits_for("Dask", max_memory, max_time)
    if client is None:
        from instrument.integrations.dask import _local

        return _local.enable(limits)
    _check(client, "enable")
    return client.sync(_enable, client, engines.carrier_for_workers(), limits)


async def _enable(client: Any, carrier: engines.Carrier, limits: engines.Limits | None) -> None:
    from instrument.integrations.dask import _client, _scheduler, _worker

    client_id, ahead = client.id, None
    if carrier.folder is not None:
        try:
            await client.register_plugin(_scheduler.GraphPlugin())
            ahead = await _scheduler.clock_ahead(client.scheduler)
            _with_graph_plugin.add(client)
        except Exception as error:
            warn_once(
                "dask scheduler",
                f"Dask's scheduler did not take our plugin ({error}), so tasks lack tries, dependents and some "
                "links. Install instrument where the scheduler runs.",
            )
    try:
        # Also while recording is off, since that setting must reach the client's tasks too.
        _client.follow(client, lambda: client_id)
        await client.register_plugin(_scheduler.departure_plugin(client_id))
        await client.register_plugin(_worker.OptionalPlugin(_worker.ClientPlugin(client_id, carrier, ahead, limits)))
    except Exception as error:
        lack = "records" if limits is None else "records or has limits"
        warn_once("dask worker", f"not every Dask worker {lack} ({error}). Call enable() again.")


def gather(client: Any) -> Any:
    """Copy what the workers' hosts have recorded into this process's run, through the client's connection.

    True if all of it came. Call it while the workers are up, as often as you like. With an asynchronous client,
    await the result.
    """
    _check(client, "gather")
    return client.sync(_gather_all, client)


async def _gather_all(client: Any) -> bool:
    if not _settings.current().enabled:
        return True
    loop = asyncio.get_running_loop()

    def ask(address: str, request: _gather.GatherRequest) -> Any:
        async def run() -> Any:
            replies = await asyncio.wait_for(client.run(_serve, request, workers=[address]), _REPLY_TIMEOUT)
            return replies[address]

        return asyncio.run_coroutine_threadsafe(run(), loop).result()

    workers = {address: functools.partial(ask, address) for address in await client.nthreads()}
    has_our_plugin = client in _with_graph_plugin
    departed = await client.scheduler.instrument_departed(client_id=client.id) if has_our_plugin else []
    whole = await asyncio.to_thread(_gather.gather, workers, engines.carrier())
    missed = await asyncio.to_thread(_missed_workers, departed)
    if missed:
        _gather.warn_of_departed("worker", missed)
    return whole and not missed


def _missed_workers(departed: list[tuple[str, int]]) -> list[str]:
    if not departed:
        return []
    finished = {(each.process.worker, each.process.pid) for each in _gather.finished_processes()}
    # A worker inside the client's process does not give the process its name.
    return [name for name, pid in departed if not {(name, pid), (None, pid)} & finished]


async def _serve(request: _gather.GatherRequest) -> _gather.Reply:
    # Off the event loop, which must go on with its heartbeats.
    return await asyncio.to_thread(_gather.serve, request)


def _check(client: Any, caller: str) -> None:
    from distributed import Client

    if not isinstance(client, Client):
        raise TypeError(f"{caller}() takes a distributed.Client, not {type(client).__name__}")
    if client.status in ("closing", "closed"):
        raise RuntimeError(f"{caller}() needs an open client. Call it before the client is closed")


async def dask_setup(server: Any) -> None:
    """Dask calls this when the module is the preload of a worker or a scheduler."""
    from distributed import Scheduler, Worker

    from instrument.integrations.dask import _scheduler, _worker

    with guarded("preloading into Dask"):
        if isinstance(server, Worker):
            await server.plugin_add(plugin=_worker.TaskPlugin(preloaded=True))
        elif isinstance(server, Scheduler):
            await server.register_scheduler_plugin(_scheduler.GraphPlugin(preloaded=True), idempotent=True)
