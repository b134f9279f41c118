"""`monitored(max_memory=, max_time=)`, in real programs."""

import json
import signal
import textwrap

import psutil
import pytest

import instrument
from tests.components.deadline import wait_until
from tests.jobs import MiB, named

COMMON = """
import asyncio, contextlib, pickle, random, threading
from concurrent.futures import ThreadPoolExecutor
from instrument import LimitExceeded

def spin(seconds=60):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass

def leak():
    held = []
    while len(held) < 60:
        held.append(hold(10))
        time.sleep(0.01)
    spin()

def stopped(function, *arguments):
    try:
        function(*arguments)
    except LimitExceeded as error:
        assert type(error) is LimitExceeded
        return error
    raise AssertionError("it was not stopped")

def on_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()

def on_the_main_thread(function, *arguments):
    return function(*arguments)

def sleeper():
    return subprocess.Popen(["sleep", "60"])
"""
THREADS = pytest.mark.parametrize("where", ["on_the_main_thread", "on_a_thread"])


def program(code, where="on_the_main_thread"):
    return f"{COMMON}\nwhere = {where}\n{textwrap.dedent(code)}"


@THREADS
def test_a_leak_fails_its_task_and_the_next_task_runs(job, where):
    code = """
        def both():
            error = stopped(monitored("leaks", max_memory="200MiB")(leak))
            with monitored("healthy", max_memory="200MiB"):  # While the error and its traceback are kept.
                held = hold(50)
                time.sleep(0.3)
            return error
        error = pickle.loads(pickle.dumps(where(both)))
        assert (error.name, error.limit, error.file) == ("max_memory", 200 * MiB, __file__) and error.value > 200 * MiB
        assert f"past max_memory of 200 MiB, at {__file__}:{error.line} in " in str(error), error
    """
    recording = job.record(program(code, where))
    leaks = named(recording, "leaks")
    assert leaks.error_type.endswith("LimitExceeded") and leaks.usage.peak_memory > 190 * MiB
    (event,) = (event for event in leaks.events if event.name == "limit_exceeded")
    assert event.attributes["limit"] == 200 * MiB and any("in leak" in line for line in event.attributes["stack"])
    assert named(recording, "healthy").error_type is None


def test_the_main_thread_is_stopped_in_a_sleep_a_read_and_a_wait(job):
    code = """
        lock = threading.Lock(); lock.acquire()
        ticks = []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        for blocks in (lambda: time.sleep(60), lambda: os.read(os.pipe()[0], 1), lambda: lock.acquire()):
            error = stopped(monitored(max_time="100ms")(blocks))
            assert (error.name, error.limit, error.line) == ("max_time", 0.1, blocks.__code__.co_firstlineno), error
            assert error.value >= 0.1
        ticks.clear()
        wait_for(lambda: ticks)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    job.record(program(code))


@THREADS
def test_only_the_subprocesses_that_the_task_started_count_as_its_own_to_end(job, where):
    code = """
        import psutil
        def main():
            before, others, tree = sleeper(), ThreadPoolExecutor(1), []
            @monitored(max_memory="150MiB")
            def task():
                tree.append(others.submit(sleeper).result())
                hog = f"{sys.executable} -S -c 'import os, time; print(os.getpid(), flush=True); input(); "
                hog += "held = bytes([1]) * (200 << 20); time.sleep(60)'; true"
                shell = subprocess.Popen(hog, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
                tree.extend([shell, psutil.Process(int(shell.stdout.readline()))])
                shell.stdin.write(b"\\n")
                shell.wait()
            assert stopped(task).name == "max_memory"
            another_threads, shell, hog = tree
            shell.wait(30)
            with contextlib.suppress(psutil.NoSuchProcess):
                wait_for(lambda: hog.status() == "zombie")
            for spared in (before, another_threads):
                spared.terminate()
                assert spared.wait() == -15
        where(main)
    """
    job.record(program(code, where))


@THREADS
def test_one_coroutine_is_stopped_and_its_neighbours_go_on(job, where):
    code = """
        children = {}
        async def waits(name):
            await asyncio.sleep(0)
            children[name] = sleeper()
            await asyncio.sleep(60)
        async def block():
            with monitored(max_time=0.3):
                await waits("block")
        async def async_block():
            async with monitored(max_time=0.3):
                await waits("async")
        async def busy():
            with monitored(max_time=0.5):
                await asyncio.sleep(0.4)
                spin()
        @monitored(max_time=0.3)
        async def stream():
            yield 1
            await waits("stream")
        async def consume():
            async for _ in stream():
                pass
        async def main():
            neighbour = asyncio.create_task(monitored(max_time=50)(waits)("neighbour"))
            tasks = block(), async_block(), monitored(max_time=0.3)(waits)("decorated"), consume(), busy()
            errors = await asyncio.gather(*tasks, return_exceptions=True)
            assert all(type(error) is LimitExceeded and error.file == __file__ for error in errors), errors
            assert not neighbour.done()
            children["neighbour"].terminate()
            assert children.pop("neighbour").wait() == -15
            assert {child.wait() for child in children.values()} == {-9}
            neighbour.cancel()
        where(asyncio.run, main())
    """
    job.record(program(code, where))


@pytest.mark.slow
@THREADS
def test_a_suspended_generator_does_not_pass_its_exception_to_its_consumer(job, where):
    code = """
        @monitored(max_time=0.1)
        def decorated():
            while True:
                yield
        def block():
            with monitored(max_time=0.1):
                yield
                spin()
        async def stream():
            with monitored(max_time=0.1):
                yield
                await asyncio.sleep(60)
        async def consume():
            items = stream()
            await anext(items)
            await asyncio.sleep(0.4)
            print("consumed")
            await anext(items)
        @contextlib.contextmanager
        def wrapping():
            with monitored(max_time=0.1):
                yield
        def main():
            for generator in decorated(), block():
                next(generator)
                for _ in range(30):  # In parts, or a pause of the machine could leave no time to notice the limit.
                    spin(0.01)
                stopped(next, generator)
            stopped(asyncio.run, consume())
            stopped(wrapping()(spin))
        where(main)
    """
    assert job.run(program(code, where)).stdout == "consumed\n"


@THREADS
def test_nested_limits(job, where):
    code = """
        @monitored(max_time=0.5)
        def outer():
            for _ in range(10):
                with contextlib.suppress(LimitExceeded), monitored(max_time=0.2):
                    spin()
        def main():
            with monitored(max_time=50):
                assert stopped(monitored(max_time=0.1)(spin)).limit == 0.1
            assert stopped(outer).limit == 0.5
        where(main)
    """
    job.record(program(code, where))


def test_an_exception_that_arrives_as_the_block_ends_still_closes_the_task(job):
    code = """
        class Slow:
            # No call follows it. It sleeps in parts, so that one pause of the machine cannot use it all up.
            __neg__ = staticmethod(__import__("functools").partial(list, map(time.sleep, [0.05] * 10)))
        def task():
            with monitored("late", max_time=0.1):
                -Slow()
        def main():
            stopped(task)
            with profile("after"):
                pass
        on_a_thread(main)
    """
    recording = job.record(program(code))
    assert named(recording, "late").error_type.endswith("LimitExceeded")
    assert not named(recording, "after").parent_id


@pytest.mark.soak
@pytest.mark.timeout(660)
def test_ten_thousand_tasks_that_end_at_their_deadline_leak_no_exception(job):
    code = """
        sys.setswitchinterval(1e-4)
        def tasks(seed, count):
            chance, raised = random.Random(seed), 0
            for _ in range(count):
                limit = chance.uniform(2e-4, 1e-3)
                work, seconds = chance.choice([spin, time.sleep]), limit + chance.uniform(-2e-4, 6e-4)
                try:
                    if chance.random() < 0.5:
                        monitored("task", max_time=limit)(work)(seconds)
                    else:
                        with monitored("task", max_time=limit):
                            work(seconds)
                except LimitExceeded as error:
                    assert error.limit == limit
                    raised += 1
                work(1e-4)  # An exception here ends the program.
            return raised
        async def coroutines(seed, count):
            chance, raised = random.Random(seed), 0
            for _ in range(count):
                limit = chance.uniform(5e-4, 2e-3)
                try:
                    with monitored("task", max_time=limit):
                        await asyncio.sleep(chance.choice([0, limit - 5e-4]))
                        spin(chance.uniform(0, limit))
                except LimitExceeded:
                    raised += 1
                await asyncio.sleep(0)
            return raised
        print(tasks(1, 4000), on_a_thread(tasks, 2, 4000), end=" ")
        print(asyncio.run(coroutines(3, 1000)), on_a_thread(asyncio.run, coroutines(4, 1000)))
    """
    done = job.run(program(code), timeout=600)
    raised = list(map(int, done.stdout.split()))
    assert done.stderr == ""
    # Both outcomes are common, so the tasks do end at their deadlines.
    assert all(10 < count < total - 10 for count, total in zip(raised, (4000, 4000, 1000, 1000), strict=True)), raised
    row = job.report()["task"]
    assert (row["count"], row["errors"], row["killed"]) == (10_000, sum(raised), 0)


@pytest.mark.soak
def test_a_task_in_native_code_is_killed_and_the_report_says_why(job):
    code = """
        import ctypes
        with monitored("stuck", max_time=0.5):
            print(sleeper().pid, flush=True)
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.PyDLL(None).sleep(60)
    """
    child = int(job.run(program(code), status=-signal.SIGKILL).stdout)
    job.wait_until_quiet()
    (death,) = json.loads(job.cli("report", "--json").stdout)["deaths"]
    assert (death["cause"], death["certain"], death["path"]) == ("limit_exceeded", True, ["stuck"])
    assert "past max_time of 500 ms, and the task had not stopped 5 s later" in " ".join(
        job.cli("report").stdout.split()
    )
    wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", "its child to end")


@pytest.mark.parametrize(
    ("variables", "reason"),
    [({"INSTRUMENT_ENABLED": "0"}, "recording is off"), ({"INSTRUMENT_SAMPLER": "off"}, 'the sampler is "off"')],
)
def test_a_limit_that_cannot_be_enforced_is_said_before_the_task_runs(job, variables, reason):
    done = job.run('with monitored("fit", max_memory="1G"): print("ran", file=sys.stderr)', variables)
    assert done.stderr == f"instrument: max_memory of 'fit' cannot be enforced: {reason}.\nran\n"


@pytest.mark.slow
def test_without_a_limit_there_is_no_thread_and_no_handler(job):
    code = """
        def state():
            return len(os.listdir("/proc/self/task")), [signal.getsignal(each) for each in signal.valid_signals()]
        before = state()
        with monitored():
            assert state() == before and "instrument._capture.limits" not in sys.modules
        with monitored(max_time=60):
            assert state()[0] == before[0] + 1
            if not (pid := os.fork()):
                try:
                    with monitored(max_time=0.1):
                        time.sleep(60)
                except instrument.LimitExceeded:
                    os._exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        wait_for(lambda: state()[0] == before[0])
    """
    job.record(code)


@pytest.mark.parametrize("given", [{"max_memory": "lots"}, {"max_memory": 8}, {"max_time": 0}, {"max_time": "-1s"}])
def test_a_bad_limit_is_refused_by_name(given):
    with pytest.raises(ValueError, match=f"{next(iter(given))}=.*expected"):
        instrument.monitored(**given)


@pytest.mark.slow
def test_a_limit_uses_no_cpu_while_its_task_waits(job):
    code = """
        with monitored("first", max_time="1min"):
            pass
        with monitored("waits", max_time="1min", max_memory="1GiB"):
            time.sleep(2)
    """
    assert named(job.record(code), "waits").usage.cpu_time < 0.2


@pytest.mark.slow
def test_on_another_thread_it_is_raised_inside_a_generator_and_ends_a_coroutines_block(job):
    code = """
        sys.setswitchinterval(1e-4)
        def numbers(raised):
            try:
                with monitored("numbers", max_time=0.002):
                    while True:
                        yield
            except LimitExceeded:
                raised.append(True)
        async def brief(chance):
            with contextlib.suppress(LimitExceeded), monitored("brief", max_time=0.001):
                spin(chance.uniform(0.001, 0.0015))
        async def work(raised, chance=random.Random(1)):
            for _ in range(1000):
                await brief(chance)
            for _ in range(100):
                for _ in numbers(raised):
                    pass
        on_a_thread(asyncio.run, work(raised := []))
        assert len(raised) == 100
    """
    job.run(program(code))
    assert {path: row["count"] for path, row in job.report().items()} == {"brief": 1000, "numbers": 100}
