"""The compiled reader, as it was built for this install, against real processes of every supported Python."""

import collections
import itertools
import json
import re
import time

import pytest

from tests.components import pythons
from tests.stacks.programs import by_name, need_reader, report, unedited


@pytest.fixture(params=["default", *(pytest.param(name, marks=pytest.mark.component) for name in pythons.NAMES[1:])])
def python(request):
    need_reader()
    return pythons.need(request.param)


def start(job, python, code, prefix=()):
    """Starts a script that prints a line when it is ready, and returns that line and its process."""
    child = job.spawn([*prefix, python, "-I", job.script(code, "target.py", prelude=False)])
    ready = child.stdout.readline()
    assert ready, child.stderr.read()
    return ready, child


def interpreter_of(pid):
    from instrument._remote.runtime import Interpreter

    return Interpreter(pid)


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


def assert_is_read_as_it_says(ready, remote):
    truth = {int(ident): (native, tuple(map(tuple, stack))) for ident, (native, stack) in json.loads(ready).items()}
    for running in (False, True):
        read = {ident: (remote.native_id(ident), remote.stack(at, running)) for at, ident in remote.threads()}
        assert len(read) == len(truth) + 1
        assert {ident: read[ident] for ident in truth} == truth


def test_each_threads_stack_is_the_one_that_python_gives(job, python):
    ready, child = start(job, python, PARKED)
    assert_is_read_as_it_says(ready, interpreter_of(child.pid))


def test_a_stack_too_deep_keeps_its_inner_frames_and_says_so(job):
    need_reader()
    code = """
        import sys
        sys.setrecursionlimit(9000)
        def down(depth):
            return down(depth - 1) if depth else (print(flush=True), sys.stdin.read())
        down(3000)
    """
    remote = interpreter_of(start(job, pythons.need("default"), code)[1].pid)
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
def test_under_churn_fewer_than_one_in_a_thousand_stacks_are_impossible(job, python):
    remote = interpreter_of(start(job, python, CHURN)[1].pid)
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
def test_each_functions_share_is_within_three_points_of_what_it_timed_itself(job):
    need_reader()
    spent = json.loads(job.cli("run", "-q", unedited(job, TIMED)).stdout)
    found = by_name(report(job)["functions"])
    total = sum(found[name]["self_time"] for name in spent)
    shares = {name: found[name]["self_time"] / total for name in spent}
    assert shares == pytest.approx({name: time / sum(spent.values()) for name, time in spent.items()}, abs=0.03)
    assert found["sleeps"]["cpu_time"] < 0.1 * found["sleeps"]["self_time"]
    assert 0 < found["pure"]["cpu_time"] <= found["pure"]["self_time"]
