"""The compiled reader, as it was built for this install, against real processes of every supported Python."""

import collections
import itertools
import json
import os
import re
import shlex
import shutil
import time
from pathlib import Path

import psutil
import pytest

from tests.components import pythons
from tests.components.deadline import wait_until
from tests.missing import missing
from tests.stacks.programs import by_name, every_python, interpreter_of, need_reader, report, start, unedited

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
    def local_class():
        class Outer:
            class Inner:
                def method(self):
                    (lambda: park())()
        Outer.Inner().method()
    def renamed():
        park()
    renamed.__code__ = renamed.__code__.replace(co_name="other")
    def handling():
        try:
            1 / 0
        except ZeroDivisionError:
            park()

    work = [größe_𠀀, lambda: list(delegating()), lambda: asyncio.run(outer()), lambda: recursive(800),
            lambda: through_c(40), specialized, far, handling, local_class, renamed]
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
            name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
            name = code.co_name if name == "renamed" else name
            stack.insert(0, (name, code.co_filename, frame.f_lineno, code.co_firstlineno))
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


@every_python
def test_each_threads_stack_is_the_one_that_python_gives(job, python):
    ready, child = start(job, python, PARKED)
    assert_is_read_as_it_says(ready, interpreter_of(child.pid))


def test_a_python_in_namespaces_of_its_own_is_read_though_we_cannot_see_its_files(job):
    """Its threads also call themselves by other ids than ours."""
    enter = ["unshare", "--map-root-user", "--mount", "--pid", "--kill-child"]
    if job.command([*enter, "true"], status=None).returncode:
        missing("user namespaces are not allowed here")
    (job.folder / "inside").mkdir()
    script = 'mount -t tmpfs none inside && cp "$0" inside/python && exec inside/python "$@"'
    ready, child = start(job, "debian", PARKED, prefix=[*enter, "sh", "-c", script])
    (inner,) = psutil.Process(child.pid).children()
    outer_ids = {}
    for thread in inner.threads():
        ids = re.search(r"NSpid:.*", Path(f"/proc/{inner.pid}/task/{thread.id}/status").read_text())[0].split()
        outer_ids[int(ids[-1])] = thread.id
    truth = {ident: (outer_ids[native], stack) for ident, (native, stack) in json.loads(ready).items()}
    assert not os.path.exists(inner.exe())
    assert_is_read_as_it_says(json.dumps(truth), interpreter_of(inner.pid))


def test_a_python_that_was_upgraded_while_it_ran_is_still_read(job):
    installed = shutil.copy(pythons.need("debian"), job.folder / "python")
    ready, child = start(job, "debian", PARKED, prefix=["sh", "-c", 'exec ./python "$@"'])
    os.replace(shutil.copy("/bin/sh", job.folder), installed)
    assert_is_read_as_it_says(ready, interpreter_of(child.pid))


# A thread that did not make a subinterpreter enters it, and another enters one that starts a thread of its own.
SUBINTERPRETERS = """
    import sys, threading
    if sys.version_info >= (3, 13):
        from _interpreters import create, run_string
    else:
        import _xxsubinterpreters as api
        create, run_string = lambda: api.create(isolated=False), api.run_string

    def waiting_in(name):
        return f"import _thread, os\\ndef {name}(): os.read(0, 1)\\n"
    def borrower():
        run_string(borrowed, waiting_in("guest") + "guest()")
    def maker():
        start = "_thread.start_new_thread(native, ())\\n"
        run_string(create(), waiting_in("native") + waiting_in("own") + start + "own()")

    borrowed, unused = create(), create()
    threading.Thread(target=borrower).start()
    threading.Thread(target=maker).start()
    print(flush=True)
    sys.stdin.read()
"""


@every_python
def test_a_threads_stack_goes_on_into_the_subinterpreter_that_it_runs(job, python):
    remote = interpreter_of(start(job, python, SUBINTERPRETERS)[1].pid)

    def names():
        stacks = [remote.stack(at, False) or () for at, _ in remote.threads() or ()]
        return sorted([frame[0] for frame in stack if not frame[1].endswith("threading.py")] for stack in stacks)

    expected = [["<module>"], ["borrower", "<module>", "guest"], ["maker", "<module>", "own"], ["native"]]
    wait_until(lambda: names() == expected, "each thread to have its own stack")
    assert len(remote.interpreters()) == 4


def test_a_stack_too_deep_keeps_its_inner_frames_and_says_so(job):
    code = """
        import sys
        sys.setrecursionlimit(9000)
        def down(depth):
            return down(depth - 1) if depth else (print(flush=True), sys.stdin.read())
        down(3000)
    """
    remote = interpreter_of(start(job, "default", code)[1].pid)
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
@every_python
def test_under_churn_fewer_than_one_in_a_thousand_stacks_are_impossible(job, python):
    remote = interpreter_of(start(job, python, CHURN)[1].pid)
    source = (job.folder / "target.py").read_text().splitlines()
    kept, leaves, impossible, last = 0, collections.Counter(), [], {}

    def is_decided():
        """One impossible stack among few is no verdict, so it is then given more."""
        has_seen_all = {"a1", "b1", "survive", "ping", "generated", "f"} <= leaves.keys()
        return has_seen_all and kept >= 3000 and (len(impossible) < kept / 1000 or kept >= 30_000)

    while not is_decided():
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
    import ctypes, json, threading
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
        spent["in_a_coroutine"] = await in_a_coroutine() + await in_a_coroutine()
    def ready_NUMBER():
        for number in range(COUNT):
            until_seen(f"ready_{number}")

    # So many interpreters that start at once are dear to sample, and the reader slows down for a while.
    ready_NUMBER()
    time.sleep(2)
    spent |= {"sleeps": sleeps(), "pure": pure(2.0), "holds_the_gil": holds_the_gil()}
    (thread := threading.Thread(target=in_a_thread)).start()
    thread.join()
    spent["in_a_generator"] = sum(in_a_generator())
    list(both().__await__())
    os.write(1, json.dumps([__file__, spent]).encode() + os.linesep.encode())
"""


@pytest.mark.slow
def test_in_one_run_of_every_python_each_share_is_within_three_points_of_what_it_timed_itself(job):
    need_reader()
    commands = []
    for number, python in enumerate(pythons.installed()):
        code = TIMED.replace("NUMBER", str(number)).replace("COUNT", str(len(pythons.installed())))
        commands.append(shlex.join([python, str(unedited(job, code, f"job{number}.py"))]))
    printed = job.cli("run", "-q", "--", "sh", "-c", " & ".join([*commands, "wait"])).stdout.splitlines()
    assert len(printed) == len(commands)
    functions = report(job)["functions"]
    for file, spent in map(json.loads, printed):
        found = by_name([each for each in functions if os.path.basename(each["file"]) == os.path.basename(file)])
        total = sum(found[name]["self_time"] for name in spent)
        shares = {name: found[name]["self_time"] / total for name in spent}
        timed = {name: time / sum(spent.values()) for name, time in spent.items()}
        assert shares == pytest.approx(timed, abs=0.03), file
        assert found["sleeps"]["cpu_time"] < 0.1 * found["sleeps"]["self_time"]
        assert 0 < found["pure"]["cpu_time"] <= found["pure"]["self_time"]
