"""The jobs of scaling.py. Run as: scaling_jobs.py JOB SIZE. It prints the program's CPU and the sampler's."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import instrument
from instrument import monitored, profile
from instrument._capture.session.current import current_recorder
from instrument._control import launch
from instrument._kernel import process


def tasks(count):
    for _ in range(count):
        with monitored("task"):
            pass


def concurrent_tasks(count, work=None):
    arrived, everyone = [], asyncio.Event()

    async def wait_for_the_rest():
        arrived.append(None)
        if len(arrived) == count:
            everyone.set()
        await everyone.wait()

    @monitored("task")
    async def task():
        await (work(wait_for_the_rest) if work else wait_for_the_rest())

    async def main():
        await asyncio.gather(*(task() for _ in range(count)))

    asyncio.run(main())


def concurrent_subprocesses(count):
    async def work(wait_for_the_rest):
        child = await asyncio.create_subprocess_exec("cat", stdin=subprocess.PIPE)
        await wait_for_the_rest()
        child.stdin.close()
        await child.wait()

    concurrent_tasks(count, work)


def threads(count, work=None):
    barrier = threading.Barrier(count)

    @monitored("task")
    def task():
        work(barrier.wait) if work else barrier.wait()

    started = [threading.Thread(target=task) for _ in range(count)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in started:
            step(thread)


def threads_with_subprocesses(count):
    def work(wait_for_the_rest):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
            wait_for_the_rest()

    threads(count, work)


def lasting_subprocesses(count):
    children = []
    for _ in range(count):
        with monitored("task"):
            children.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
    for child in children:
        with monitored("task"):
            child.communicate()


def processes(count):
    for _ in range(count):
        if not (pid := os.fork()):
            with monitored("task"):
                pass
            # Every tenth dies inside a span.
            with profile("last"):
                if os.getpid() % 10 == 0:
                    os._exit(1)
            os._exit(0)
        os.waitpid(pid, 0)


def depth(levels):
    @monitored("task")
    def descend(left):
        with profile("span"):
            return left and descend(left - 1)

    descend(levels)


def coroutine_depth(levels):
    @monitored("task")
    async def descend(left):
        await (descend(left - 1) if left else asyncio.sleep(0))

    async def main():
        await asyncio.gather(descend(levels), descend(levels))

    asyncio.run(main())


def main(job, size):
    sys.setrecursionlimit(20_000)
    threading.stack_size(256 << 10)
    with monitored("warm-up"):
        recorder = current_recorder()
        if recorder is not None:
            recorder.wait_for_sampler(30)
    sampler = launch.sampler_pid(recorder.control) if recorder else None

    def cpu():
        children = os.times()
        forks = children.children_user + children.children_system if job == "processes" else 0
        helpers = Path(f"/proc/{sampler}/task/{sampler}/children").read_text().split() if sampler else ()
        return time.process_time() + forks, sum(process.clock(int(pid)) or 0 for pid in (sampler, *helpers) if pid)

    before = cpu()
    globals()[job](size)
    program = cpu()[0]
    time.sleep(0.3)  # The sampler is still recording the last deaths.
    print(program - before[0], cpu()[1] - before[1])
    instrument.flush()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
