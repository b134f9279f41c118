"""Stops at seeded moments, in code that takes the standard library's locks: none kills the process or keeps a lock."""

import json
import os
import sys

import pytest

PROGRAM = '''
import asyncio, contextlib, json, logging, multiprocessing.pool, queue, random, threading
from concurrent.futures import ThreadPoolExecutor
from instrument import LimitExceeded

sys.setswitchinterval(5e-4)


class Work:
    """Each method runs for ever, around locks that outlive it."""

    def __init__(self):
        self.handler = logging.FileHandler(os.devnull)
        self.logger = logging.Logger("work")
        self.logger.addHandler(self.handler)
        self.items, self.lock, self.condition = queue.Queue(), threading.Lock(), threading.Condition()
        self.semaphore, self.event = threading.Semaphore(), threading.Event()
        self.executor, self.pool = ThreadPoolExecutor(1), multiprocessing.pool.ThreadPool(1)

    def check(self):
        locks = self.handler.lock, logging._lock, self.items.mutex, self.lock, self.condition
        locks += self.semaphore, self.event._cond, self.executor._shutdown_lock
        # On another thread, since this one could take an RLock that it has left held.
        assert prober.submit(lambda: all(each.acquire(True) and not each.release() for each in locks)).result(60)
        assert not self.condition._waiters and not self.items.not_empty._waiters
        while not self.items.empty():
            self.items.get()

    def close(self):
        assert self.executor.submit(abs, -1).result(60) == self.pool.apply_async(abs, [-1]).get(60) == 1
        self.executor.shutdown()
        self.pool.terminate()
        self.handler.close()

    def logs(self):
        while True:
            self.logger.info("row %d", 1)
            logging.getLogger("elsewhere")

    def retries(self):
        while True:
            try:
                int("not yet")
            except Exception:
                self.logger.exception("trying again")

    def retries_anything(self):
        while True:
            try:
                self.queues()
            except BaseException:
                pass

    def queues(self):
        while True:
            self.items.put(1)
            self.items.get()

    def waits(self):
        while True:
            with contextlib.suppress(queue.Empty):
                self.items.get(timeout=0.001)
            self.items.get()

    def locks(self):
        while True:
            with self.lock, self.condition, self.semaphore:
                self.condition.notify_all()
            self.lock.acquire()
            try:
                self.event.set()
            finally:
                self.lock.release()
            self.lock.acquire()
            self.event.clear()
            self.lock.release()

    def pools(self):
        while True:
            self.executor.submit(abs, 1).result()
            self.pool.map(abs, [1, 2])

    def nested(self):
        while True:
            with monitored("roomy", max_time=600):
                self.logger.info("item")
            with contextlib.suppress(LimitExceeded), monitored("tight", max_time=0.001):
                self.locks()

    def any(self, chance):
        kinds = "logs", "retries", "retries_anything", "queues", "waits", "locks", "pools", "nested"
        return getattr(self, chance.choice(kinds))


class AsyncWork(Work):
    def __init__(self):
        super().__init__()
        self.turn, self.messages = asyncio.Lock(), asyncio.Queue()

    async def hands_over(self):
        while True:
            async with self.turn:
                await self.messages.put(1)
                self.logger.info("row")
                await asyncio.sleep(0)
                await self.messages.get()

    async def retries_later(self):
        while True:
            try:
                await asyncio.wait_for(asyncio.sleep(60), 0.002)
            except Exception:
                self.logger.info("trying again")

    async def ignores_cancellation(self):
        while True:
            try:
                await asyncio.sleep(60)
            except BaseException:
                pass

    async def offloads(self):
        while True:
            await asyncio.get_running_loop().run_in_executor(self.executor, abs, 1)

    async def nests(self):
        while True:
            with contextlib.suppress(LimitExceeded):
                async with monitored("tight", max_time=0.001):
                    await self.hands_over()

    def any_coroutine(self, chance):
        async def blocks_the_loop():
            await asyncio.sleep(0)
            self.any(chance)()
        kinds = self.hands_over, self.retries_later, self.ignores_cancellation, self.offloads, self.nests
        return chance.choice([*kinds, blocks_the_loop, blocks_the_loop])


def plain(seed, count):
    chance, work, stops = random.Random(seed), Work(), 0
    for _ in range(count):
        limit, body = chance.uniform(2e-4, 2e-3), work.any(chance)
        try:
            if chance.random() < 0.5:
                monitored("task", max_time=limit)(body)()
            else:
                with monitored("task", max_time=limit):
                    body()
        except LimitExceeded as error:
            stops += error.limit == limit
        work.check()
    work.close()
    return stops


async def coroutines(seed, count):
    chance, work, stops = random.Random(seed), AsyncWork(), 0
    for _ in range(count):
        limit, body = chance.uniform(2e-4, 2e-3), work.any_coroutine(chance)
        try:
            if chance.random() < 0.5:
                await monitored("task", max_time=limit)(body)()
            else:
                async with monitored("task", max_time=limit):
                    await body()
        except LimitExceeded as error:
            stops += error.limit == limit
        await asyncio.sleep(0)  # A cancellation that was left behind would end the program here.
        assert not work.turn.locked()
        work.check()
    work.close()
    return stops


seed, count = map(int, sys.argv[1:])
with ThreadPoolExecutor(1) as prober, ThreadPoolExecutor(2) as others:
    elsewhere = others.submit(plain, seed, count), others.submit(asyncio.run, coroutines(seed + 1, count))
    here = plain(seed + 2, count), asyncio.run(coroutines(seed + 3, count))
    print(json.dumps([*here, *(each.result() for each in elsewhere)]))
'''


@pytest.mark.timeout(660)
@pytest.mark.parametrize("stops", [200, pytest.param(10_000, marks=pytest.mark.soak)])
def test_no_stop_kills_the_process_or_leaves_a_lock_held(job, stops):
    each = stops // 4
    done = job.command([sys.executable, job.script(PROGRAM), os.environ.get("SEED", 1), each], timeout=600)
    assert (json.loads(done.stdout), done.stderr) == ([each] * 4, "")
    row = job.report()["task"]
    assert (row["count"], row["errors"], row["killed"]) == (stops, stops, 0)


# A collection at nearly every allocation, and one in the limits' code lets the other threads run, as a finalizer may.
COLLECTING = """
import gc
def let_others_run(phase, info):
    code = sys._getframe(1).f_code
    if code.co_name in ("stack", "_read_stacks") and "limits" in code.co_filename:
        time.sleep(0.001)
gc.set_threshold(3, 10**6, 10**6)
gc.callbacks.append(let_others_run)
"""


@pytest.mark.soak
def test_a_collection_while_another_threads_frames_are_read_crashes_nothing(job):
    done = job.command([sys.executable, job.script(COLLECTING + PROGRAM), 1, 100])
    assert json.loads(done.stdout) == [100] * 4
