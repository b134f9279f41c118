"""Threads, pools, forks and subprocesses: one run, right parents, no duplicate, no deadlock."""

import sys
from collections import Counter

import pytest

import instrument
from tests.components.deadline import wait_until
from tests.jobs import named, tree
from tests.missing import need_module
from tests.sampler.programs import program

METHODS = ["fork", "spawn", "forkserver"]


def paths(recording):
    """How many spans there are at each path."""
    spans = {span.span_id: span for span in recording.spans}
    assert len(spans) == len(recording.spans)

    def path(span):
        if span.parent_id is None:
            return span.name
        assert spans[span.parent_id].trace_id == span.trace_id
        return f"{path(spans[span.parent_id])}/{span.name}"

    return Counter(map(path, recording.spans))


def only_run(job):
    assert len(list(job.folder.rglob("run.json"))) == 1
    return job.load()


@pytest.mark.parametrize("method", METHODS)
def test_pools_record_in_their_parents_run(job, method):
    job.record(f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from instrument import bind

        @profile("work")
        def work(number):
            return number * 2

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            pools = {{
                "pool": lambda: context.Pool(1),
                "executor": lambda: ProcessPoolExecutor(1, context),
                "threads": lambda: ThreadPoolExecutor(2),
            }}
            with profile("job"):
                for name, make in pools.items():
                    with make() as pool:
                        assert list(pool.map(work, [1])) == [2]
                        with profile(name):
                            assert list(pool.map(bind(work), [1, 2])) == [2, 4]
        """)
    found = paths(only_run(job))
    bound = {
        f"job/{name}{below}": n for name in ("pool", "executor", "threads") for below, n in (("", 1), ("/work", 2))
    }
    inherits = 2 * (method == "fork") + getattr(sys.flags, "thread_inherit_context", 0)
    assert found == Counter({"job": 1, "job/work": inherits, "work": 3 - inherits, **bound})


@pytest.mark.parametrize("method", METHODS)
def test_workers_that_record_before_their_parent_form_one_run_with_it(job, method):
    job.record(f"""
        import multiprocessing
        context = multiprocessing.get_context({method!r})
        if __name__ != "__main__":
            mark("imported")

        def work(depth):
            os.chdir("elsewhere" if depth else ".")
            if depth:
                start(depth - 1)
            with profile("work"):
                pass

        def start(depth):
            worker = context.Process(target=work, args=[depth])
            worker.start()
            worker.join()
            assert worker.exitcode == 0

        if __name__ == "__main__":
            os.mkdir("elsewhere")
            start(1)
            start(0)
            with profile("parent"):
                pass
        """)
    assert paths(only_run(job)) == {"work": 3, "parent": 1}


def test_workers_that_import_us_only_after_the_fork_form_one_run(job):
    code = """
        import os
        for _ in range(2):
            if not os.fork():
                import instrument
                with instrument.profile("work"):
                    pass
                os._exit(0)
            os.wait()
        """
    job.command([sys.executable, job.script(code, prelude=False)])
    assert paths(only_run(job)) == {"work": 2}


@pytest.mark.slow
def test_a_parent_that_records_nothing_waits_for_its_workers_spans(job, receiver):
    job.record(
        """
        import multiprocessing

        @monitored(interval=0.01)
        def work(number):
            assert multiprocessing.current_process().daemon
            wait_for(lambda: any(s.interval == 0.01 for s in instrument.load().samples()))
            return os.getpid()

        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, range(4))
        """,
        receiver.environ(),
    )
    assert receiver.names == ["work"] * 4


@pytest.mark.slow
def test_after_a_fork_each_span_arrives_once_under_its_own_resource(job, receiver):
    job.record(
        """
        with monitored("job"):
            with profile("before"):
                pass
            if not os.fork():
                with profile("child"):
                    pass
                sys.exit()  # It leaves the block that it inherited, and runs the exit handlers.
            os.wait()
        """,
        receiver.environ(),
    )
    job.wait_until_quiet()
    assert receiver.names == ["before", "child", "job"]
    spans = {span.name: span for span in receiver.spans}
    assert spans["child"].parent_span_id == spans["job"].span_id
    for key in ("process.pid", "service.instance.id"):
        assert spans["before"].resource[key] == spans["job"].resource[key] != spans["child"].resource[key]


def test_subprocesses_join_the_run_and_with_environ_the_trace(job):
    job.script("with profile(sys.argv[1]): pass", "child.py")
    job.run(
        """
        child = os.path.abspath("child.py")
        os.mkdir("elsewhere")
        with profile("job"):
            os.chdir("elsewhere")
            instrument.configure(interval="50ms")
            before = dict(os.environ)
            subprocess.run([sys.executable, child, "carried"], env=os.environ | instrument.environ(), check=True)
            subprocess.run(["sh", "-c", '"$@"; true', "sh", sys.executable, child, "bare"], check=True)
            assert os.environ == before
            with profile("after"):
                pass
        """,
        {"INSTRUMENT_DIR": ".instrument"},
    )
    assert paths(only_run(job)) == {"job": 1, "job/carried": 1, "job/after": 1, "bare": 1}


@pytest.mark.parametrize("first", ["mark('first')", "pass"])
def test_a_daemon_records_on_in_the_run_after_its_parents_are_gone(job, first):
    job.run(f"""
        {first}
        parents = [os.getpid()]
        if os.fork():
            sys.exit()
        os.setsid()
        parents.append(os.getpid())
        if os.fork():
            os._exit(0)
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
        wait_for(lambda: os.getppid() not in parents)
        with monitored("daemon", interval=0.01):
            wait_for(lambda: any(s.interval == 0.01 for s in instrument.load().samples()))
        """)
    assert tree(only_run(job)) == {"daemon": {}}


@pytest.mark.slow
def test_forks_while_other_threads_start_and_record_never_deadlock(job):
    job.run(
        """
        import itertools, threading, warnings
        warnings.simplefilter("ignore")
        sys.setswitchinterval(1e-4)
        stop, turns = threading.Event(), itertools.count()

        def busy(make):
            while not stop.wait(0.001):
                with make("busy"):
                    next(turns)

        threads = [threading.Thread(target=busy, args=[make]) for make in (profile, monitored)]
        for thread in threads:
            thread.start()
        for _ in range(25):
            time.sleep(0.001)
            if not os.fork():
                signal.alarm(60)
                with monitored("child"), profile("inner"):
                    pass
                os._exit(0)
            os.wait()
        stop.set()
        for thread in threads:
            thread.join()
        open("turns", "w").write(str(next(turns)))
        """,
    )
    assert paths(only_run(job)) == {"child": 25, "child/inner": 25, "busy": int((job.folder / "turns").read_text())}


def test_a_fork_from_native_code_runs_no_hooks_and_still_gets_its_own_journal(job):
    recording = job.record("""
        import ctypes
        with monitored("job"):
            if not ctypes.PyDLL(None).fork():
                with monitored("child"):
                    pass
                os._exit(0)
            assert os.wait()[1] == 0
        """)
    assert paths(recording) == {"job": 1, "job/child": 1}
    assert named(recording, "child").process.parent_pid == named(recording, "job").process.pid


def test_exec_stays_in_the_run_and_ends_the_old_programs_spans(job):
    job.script(
        """
        with profile("new"):
            wait_for(lambda: any("instrument.unfinished" in span.attributes for span in instrument.load().spans))
        """,
        "new.py",
    )
    job.record("""
        with profile("old"):
            os.mkdir("elsewhere")
            os.chdir("elsewhere")
            os.execv(sys.executable, [sys.executable, "../new.py"])
        """)
    assert tree(only_run(job)) == {"old": {}, "new": {}}


BOUND = """
import asyncio, functools, inspect, pickle
from instrument import bind

@monitored
def plain(x, y=1):
    "Doc."
    return x + y

@profile("coroutine")
async def coroutine(x):
    await asyncio.sleep(0)
    return x

@profile("generator")
def generator(x):
    yield x

async def async_generator(x):
    with profile("async_generator"):
        yield x

class Model:
    def __init__(self, x=0):
        self.x = x
    @monitored("method")
    def method(self, x):
        return x
    async def __call__(self, x):
        return self.method(x)

async def drain(items):
    return [item async for item in items]
"""


def test_decorated_and_bound_callables_pickle_and_keep_their_kind(job):
    recording = job.record(
        BOUND
        + """
for function in (plain, coroutine, generator, Model.method):
    assert pickle.loads(pickle.dumps(function)) is function
with profile("job"):
    here = list(map(bind, (plain, coroutine, generator, async_generator, Model().method, Model(), Model, bind(plain))))
for a, b, c, d, e, f, g, h in (here, pickle.loads(pickle.dumps(here))):
    assert (a.__name__, a.__doc__, inspect.signature(a)) == ("plain", "Doc.", inspect.signature(plain))
    assert inspect.iscoroutinefunction(b) and inspect.isgeneratorfunction(c) and inspect.isasyncgenfunction(d)
    assert (a(1, y=2), asyncio.run(b(1)), asyncio.run(drain(d(1))), e(1)) == (3, 1, [1], 1)
    assert (asyncio.run(f(1)), g(1).x, functools.partial(h, 1)()) == (1, 1, 2)
    for item in c(1):
        with profile("consumer"):
            pass
"""
    )
    below = {"plain": 4, "coroutine": 2, "generator": 2, "async_generator": 2, "method": 4}
    assert paths(recording) == {"job": 1, "consumer": 2, **{f"job/{name}": n for name, n in below.items()}}


@pytest.mark.component
def test_cloudpickle_carries_decorated_closures_to_a_fresh_process(job):
    need_module("cloudpickle")
    job.script(
        """
        import asyncio, pickle
        plain, coroutine, generator, closure = pickle.load(sys.stdin.buffer)
        assert (plain(1), asyncio.run(coroutine(1)), list(generator(1)), closure()) == (2, 1, [1], 7)
        """,
        "worker.py",
    )
    recording = job.record(
        BOUND
        + """
import cloudpickle
seven = 7
with profile("job"):
    closure = instrument.library("lib")("closure")(lambda: seven)
    sent = cloudpickle.dumps([bind(plain), bind(coroutine), generator, bind(closure)])
subprocess.run([sys.executable, "worker.py"], input=sent, check=True)
"""
    )
    assert paths(recording) == {"job": 1, "job/plain": 1, "job/coroutine": 1, "job/closure": 1, "generator": 1}


SERVER = """
import pickle
exec(sys.argv[1])
for line in sys.stdin:
    if line.startswith("call"):
        pickle.loads(open(line.split()[1], "rb").read())()
    else:
        with profile("own"):
            pass
    print("done", flush=True)
"""
CLIENT = """
import pickle, tasks
for name in sys.argv[1:]:
    instrument.configure(enabled=name != "off", run_id=name)
    with profile("client"), open(name, "wb") as file:
        pickle.dump(instrument.bind(tasks.work), file)
"""


def serve(job, runs, requests, env=None, setup=""):
    job.script("@profile('work')\ndef work(): pass", "tasks.py")
    job.command([sys.executable, job.script(CLIENT), *runs])
    worker = job.spawn([sys.executable, job.script(SERVER), setup], env)
    for request in requests:
        print(request, file=worker.stdin, flush=True)
        assert worker.stdout.readline() == "done\n", worker.stderr.read()
    return worker


def recorded(folder):
    return paths(instrument.load(folder))


@pytest.mark.slow
def test_a_worker_serves_other_runs_and_goes_back_to_its_own(job):
    requests = ["own", "call a", "own", "call b", "call a", "call off", "own", "call c", "call d", "call b"]
    worker = serve(job, ["a", "b", "c", "d", "off"], requests, {"INSTRUMENT_RUN_ID": "home"})
    wait_until(lambda: len(job.our_processes("_sampler")) <= 3, "old runs' samplers to leave")
    assert worker.communicate() == ("", "")
    assert recorded(job.dir / "home") == {"own": 3}
    for run, calls in {"a": 2, "b": 2, "c": 1, "d": 1}.items():
        assert recorded(job.dir / run) == {"client": 1, "client/work": calls}
    assert len(job.runs()) == 5


@pytest.mark.parametrize(
    "off", [{"env": {"INSTRUMENT_ENABLED": "0"}}, {"setup": "instrument.configure(enabled=False)"}]
)
def test_a_worker_that_is_off_stays_off(job, off):
    assert serve(job, ["a"], ["call a", "own"], **off).communicate() == ("", "")
    assert paths(only_run(job)) == {"client": 1}


def test_a_worker_with_a_folder_of_its_own_records_the_callers_run_there(job):
    assert serve(job, ["a"], ["call a"], {"INSTRUMENT_DIR": job.folder / "local"}).communicate() == ("", "")
    (work,) = instrument.load(job.folder / "local" / "a").spans
    assert work.parent_id == named(instrument.load(job.dir / "a"), "client").span_id


@pytest.mark.slow
def test_a_subprocess_does_not_join_a_run_that_its_parent_has_left(job):
    code = """
        from instrument.testing import capture
        with capture():
            with monitored("captured"):
                wait_for(lambda: instrument.load().samples())
            sampler = samplers()[0]
            sampler.suspend()
        try:
            subprocess.run([sys.executable, "-c", "import instrument; instrument.mark('later')"], check=True)
        finally:
            sampler.resume()
    """
    assert [each.name for each in job.record(program(code)).marks] == ["later"]
