"""The compiled reader, against real processes of this interpreter. CI runs this file on every supported Python."""

import collections
import contextlib
import ctypes
import itertools
import json
import os
import random
import re
import sys
import threading
import time

import pytest

from instrument._remote import access
from instrument._remote.runtime import Runtime, maps
from tests.components.deadline import wait_until
from tests.stacks.programs import by_name, need_reader, report, unedited


@pytest.fixture
def frames():
    need_reader()
    from instrument._remote import frames

    return frames


@pytest.fixture
def attach(job, frames):
    """Starts a script that prints a line when it is ready, and returns that line and a reader of the process."""
    with contextlib.ExitStack() as cleanup:

        def start(code, *, by_descriptor=False):
            child = job.spawn([sys.executable, job.script(code, "target.py", prelude=False)])
            ready = child.stdout.readline()
            assert ready, child.stderr.read()
            memory = access.open_memory(child.pid) if by_descriptor else -1
            if by_descriptor:
                cleanup.callback(os.close, memory)
            runtime = Runtime(frames.RUNTIME).find(maps(child.pid))
            return ready, frames.Process(child.pid, runtime, memory)

        yield start


PARKED = """
    import asyncio, json, sys, threading, time

    locks = []
    def park():
        lock = threading.Lock()
        lock.acquire()
        locks.append(lock); lock.acquire()

    def größe_𠀀():
        return [park() for _ in range(1)]
    def generator():
        yield park()
    def delegating():
        yield from generator()
    async def inner():
        park()
    async def outer():
        await inner()
    def recursive(depth):
        return recursive(depth - 1) if depth else park()
    def through_c(depth):
        return list(map(through_c, [depth - 1])) if depth else park()
    class Made:
        def __init__(self, really):
            if really:
                park()
    def specialized():
        for count in range(3000):
            Made(count == 2999)
    exec(compile("def far():\\n" + "    x = 1\\n\\n\\n" * 3000 + "    (park\\n    )()", "far.py", "exec"))
    def handling():
        try:
            1 / 0
        except ZeroDivisionError:
            park()

    work = [größe_𠀀, lambda: list(delegating()), lambda: asyncio.run(outer()), lambda: recursive(800),
            lambda: through_c(40), specialized, far, handling]
    threads = [threading.Thread(target=each, daemon=True) for each in work]
    for thread in threads:
        thread.start()
    while len(locks) < len(work):
        time.sleep(0.01)
    truth = {}
    for thread in threads:
        frame, stack = sys._current_frames()[thread.ident], []
        while frame:
            code = frame.f_code
            stack.insert(0, (code.co_name, code.co_filename, frame.f_lineno, code.co_firstlineno))
            frame = frame.f_back
        truth[thread.ident] = thread.native_id, stack
    print(json.dumps(truth), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("by_descriptor", [False, True])
@pytest.mark.parametrize("running", [False, True])
def test_each_threads_stack_is_the_one_that_python_gives(attach, by_descriptor, running):
    ready, remote = attach(PARKED, by_descriptor=by_descriptor)
    truth = {int(ident): (native, tuple(map(tuple, stack))) for ident, (native, stack) in json.loads(ready).items()}
    read = {ident: (remote.native_id(ident), remote.stack(at, running)) for at, ident in remote.threads()}
    assert len(read) == len(truth) + 1
    assert {ident: read[ident] for ident in truth} == truth


def test_a_stack_too_deep_keeps_its_inner_frames_and_says_so(attach):
    code = """
        import sys
        sys.setrecursionlimit(9000)
        def down(depth):
            return down(depth - 1) if depth else (print(flush=True), sys.stdin.read())
        down(3000)
    """
    _, remote = attach(code)
    stack = remote.stack(remote.threads()[0][0], False)
    assert (len(stack), stack[0][0], stack[-1][0]) == (2049, "…", "down")


# Each function is called only from lines that name it in a call, or in a comment at their end.
CHURN = """
    import _thread, itertools, time
    def a2(x): return x + 1
    def b2(x): return x + 2
    def a1(x): return a2(x) + 1
    def b1(x): return b2(x) + 1
    def a(x): return a1(x)
    def b(x): return b1(x)
    def fail(x): raise ValueError
    def survive(x):
        try: fail(x)
        except ValueError: pass
    def produce():
        while True: yield a1(1)
    def ping(depth): return pong(depth - 1) if depth else a(0)
    def pong(depth): return ping(depth - 1) if depth else b(0)
    def generated(n):
        names = {}
        source = f"def f{n}(): return sum(range(999))\\ndef g{n}(): return f{n}()\\ng{n}()"
        exec(compile(source, f"made{n}", "exec"), names)  # <module>(
        names.clear()
    def brief(done):
        ping(200)
        done.release()
    def churn():
        source = produce()
        for n in itertools.count():
            for _ in range(100):
                a(1)
                b(1)
                next(source)  # produce(
                survive(1)
                list(map(b1, (1,)))  # b1(
            ping(n % 700)
            generated(n)
            done = _thread.allocate_lock()
            done.acquire()
            _thread.start_new_thread(brief, (done,))
            done.acquire()
    print(flush=True)
    churn()
"""


def is_possible(stack, source):
    if stack[0][0] not in ("<module>", "brief") or not stack[0][1].endswith("target.py"):
        return False
    for (_, file, line, _), (callee, callees_file, _, _) in itertools.pairwise(stack):
        if made := re.fullmatch(r"made(\d+)", file):
            if (callee, callees_file) != ({2: "f", 3: "g"}.get(line, "") + made[1], file):
                return False
        elif not 0 < line <= len(source) or f"{callee}(" not in re.sub(r"def \w+", "", source[line - 1]):
            return False
    return True


@pytest.mark.slow
def test_under_churn_fewer_than_one_in_a_thousand_stacks_are_impossible(job, attach):
    _, remote = attach(CHURN)
    source = (job.folder / "target.py").read_text().splitlines()
    kept, leaves, impossible, last = 0, collections.Counter(), [], {}
    while kept < 10_000 or not {"a1", "b1", "survive", "ping", "generated", "f"} <= leaves.keys():
        for at, _ in remote.threads() or ():
            # A process that is waiting for a CPU gives one moment again and again.
            if (stack := remote.stack(at, True)) and stack != last.get(at):
                kept, last[at] = kept + 1, stack
                leaves[re.sub(r"^([fg])\d+", r"\1", stack[-1][0])] += 1
                impossible += [] if is_possible(stack, source) else [stack[-4:]]
            else:
                time.sleep(0.0001)
    assert len(impossible) < kept / 1000, impossible[:5]


@pytest.mark.slow
def test_it_survives_any_bytes_where_it_expects_frames(frames):
    """A copy of this process's memory is damaged at random, and then read as if it were a process."""
    lock, chance = threading.Lock(), random.Random(15)
    lock.acquire()

    def nested(depth):
        return list(map(nested, [depth - 1])) if depth else lock.acquire()

    (thread := threading.Thread(target=nested, args=(4,), daemon=True)).start()
    live = frames.Process(os.getpid(), frames.RUNTIME, -1)
    (state,) = (at for at, ident in live.threads() if ident == thread.ident)
    wait_until(lambda: [frame[0] for frame in live.stack(state, False)].count("nested") == 5, "the thread to park")
    whole, own = live.stack(state, False), access.open_memory(os.getpid())
    copy = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)  # No disk's files are as large as an address space.

    # Copy the thread's state, and what its pointers lead to.
    frame, starts = sys._current_frames()[thread.ident], [frames.RUNTIME, state]
    while frame:
        code = frame.f_code
        starts += map(id, (frame, code, code.co_name, code.co_filename, code.co_linetable))
        frame = frame.f_back
    words, pages = {}, set()
    for _ in range(3):
        for start in [start for start in starts if start not in words]:
            with contextlib.suppress(OSError, OverflowError):
                words[start] = memoryview(os.pread(own, 400, start)).cast("Q").tolist()
                for page in {start >> 12, (start >> 12) + 1} - pages:
                    pages.add(page)
                    os.pwrite(copy, os.pread(own, 4096, page << 12), page << 12)
                starts += [word for word in words[start] if 1 << 16 < word < 1 << 47 and word % 8 == 0]
        starts = starts[:3000]
    interpreter_state = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyInterpreterState_Get", ctypes.pythonapi))()
    for page in range(interpreter_state >> 12, (interpreter_state >> 12) + 4):
        os.pwrite(copy, os.pread(own, 4096, page << 12), page << 12)
    lock.release()
    thread.join()

    def read(running):
        remote = frames.Process(0, frames.RUNTIME, copy)
        with contextlib.suppress(OSError):
            remote.threads()
        return remote.stack(state, running)

    assert read(False) == whole
    places, outcomes = list(words), collections.Counter()
    for _ in range(4000):
        damaged = [chance.choice(places[: chance.choice((30, 100, 400))]) + 8 * chance.randrange(24) for _ in range(25)]
        before = [os.pread(copy, 8, at) for at in damaged]
        for at in damaged:
            values = chance.getrandbits(64), chance.getrandbits(8), chance.choice(places), at, 0, (1 << 63) - 1
            os.pwrite(copy, chance.choice(values).to_bytes(8, "little"), at)
        stack = read(chance.random() < 0.5)
        outcomes["refused" if stack is None else "whole" if stack == whole else "other"] += 1
        for at, data in zip(damaged, before, strict=True):
            os.pwrite(copy, data, at)
    os.close(own)
    os.close(copy)
    assert min(outcomes["refused"], outcomes["whole"], outcomes["other"]) > 10, outcomes


def test_another_program_is_never_taken_for_our_interpreter(job, frames):
    child = job.spawn(["sh", "-c", "echo; read line"])
    child.stdout.readline()
    assert Runtime(frames.RUNTIME).find(maps(child.pid)) is None
    with pytest.raises(OSError):
        frames.Process(child.pid, frames.RUNTIME, -1).threads()


TIMED = """
    import asyncio, ctypes, json, multiprocessing, threading
    clock, spent = time.perf_counter, {}

    def pure(seconds):
        start = clock()
        while clock() < start + seconds:
            pass
        return clock() - start
    def holds_the_gil():
        start = clock()
        ctypes.PyDLL(None).usleep(999_000)
        return clock() - start
    def sleeps():
        start = clock()
        time.sleep(1.4)
        return clock() - start
    def in_a_thread():
        start = clock()
        while clock() < start + 1.2:
            pass
        spent["in_a_thread"] = clock() - start
    def in_a_generator():
        for _ in range(3):
            start = clock()
            while clock() < start + 0.4:
                pass
            yield clock() - start
    async def in_a_coroutine():
        start = clock()
        while clock() < start + 0.5:
            pass
        return clock() - start
    async def both():
        return sum(await asyncio.gather(in_a_coroutine(), in_a_coroutine()))
    def in_a_pool(seconds):
        start = clock()
        while clock() < start + seconds:
            pass
        return clock() - start
    def warm_up():
        until_seen()

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(warm_up)
            spent["in_a_pool"] = sum(pool.map(in_a_pool, [0.8, 0.8]))
        spent |= {"pure": pure(2.0), "holds_the_gil": holds_the_gil(), "sleeps": sleeps()}
        (thread := threading.Thread(target=in_a_thread)).start()
        thread.join()
        spent |= {"in_a_generator": sum(in_a_generator()), "in_a_coroutine": asyncio.run(both())}
        print(json.dumps(spent))
"""


@pytest.mark.slow
def test_each_functions_share_is_within_three_points_of_what_it_timed_itself(job, frames):
    spent = json.loads(job.cli("run", "-q", unedited(job, TIMED)).stdout)
    found = by_name(report(job)["functions"])
    total = sum(found[name]["self_time"] for name in spent)
    shares = {name: found[name]["self_time"] / total for name in spent}
    assert shares == pytest.approx({name: time / sum(spent.values()) for name, time in spent.items()}, abs=0.03)
    assert found["sleeps"]["cpu_time"] < 0.1 * found["sleeps"]["self_time"]
    assert 0 < found["pure"]["cpu_time"] <= found["pure"]["self_time"]
