"""The standard library's pools of processes, whose workers cannot simply be killed.

An idle worker of a `multiprocessing.Pool` holds the lock of the pool's queue. If it is killed, the pool's clean-up
waits for that lock for ever, so the pool is asked to terminate instead. A `ProcessPoolExecutor` starts its workers when
it first gets work, so those that a task started may well serve other tasks too.

Neither module lists its pools in public, so this reads their private records.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from instrument import _real
from instrument._guard import guarded


def pool_workers() -> set[int]:
    """Those of every `Pool`, even one that is terminating."""
    processes: set[Any] = getattr(sys.modules.get("multiprocessing.process"), "_children", set()).copy()
    return {process._popen.pid for process in processes if "PoolWorker" in process.name and process._popen}


def open_pools_with(workers: set[int]) -> list[Any]:
    pool_class = getattr(sys.modules.get("multiprocessing.pool"), "Pool", None)
    if pool_class is None or not workers:
        return []
    # Each pool registers a finalizer, which goes when the pool begins to terminate.
    finalizers = sys.modules["multiprocessing.util"]._finalizer_registry.copy().values()
    owners = [finalizer._weakref() for finalizer in finalizers if getattr(finalizer, "_weakref", None)]
    pools = [owner for owner in owners if isinstance(owner, pool_class)]
    return [pool for pool in pools if any(getattr(worker, "pid", None) in workers for worker in pool._pool[:])]


def terminate_in_background(pool: Any) -> Any:
    """Returns a lock that is released once it is done. A worker that ignores SIGTERM makes that never."""
    finished = _real.thread.allocate_lock()
    finished.acquire()

    def terminate() -> None:
        with guarded("ending a task's pool"):
            try:
                pool.terminate()
            finally:
                finished.release()

    _real.thread.start_new_thread(terminate, ())
    return finished


def may_start_workers(frame: FrameType) -> bool:
    """Until this call has returned, its executor does not list what it has started."""
    return frame.f_code.co_name == "submit" and frame.f_globals.get("__name__") == "concurrent.futures.process"


def workers_of_open_executors() -> set[int]:
    """Those of every `ProcessPoolExecutor` that nobody has begun to shut down."""
    workers: set[int] = set()
    for manager in list(getattr(sys.modules.get("concurrent.futures.process"), "_threads_wakeups", ())):
        if not manager.is_shutting_down():
            workers.update(manager.processes.copy())
    return workers
