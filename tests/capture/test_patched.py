"""Programs that have replaced parts of the standard library, or closed their standard streams."""

import sys
import textwrap
import time

import pytest

from tests.jobs import ROOT, named, tree
from tests.missing import need_module

# Each is a module to need, and code that gives `start` and `stop`.
PATCHES = {
    "gevent": ("gevent", "from gevent.monkey import patch_all as start; stop = int"),
    "eventlet": ("eventlet", "from eventlet import monkey_patch as start; stop = int"),
    "freezegun": (
        "freezegun",
        "import freezegun; p = freezegun.freeze_time('2003-04-05'); start, stop = p.start, p.stop",
    ),
    "time-machine": (
        "time_machine",
        "import time_machine; p = time_machine.travel(1e9, tick=False); start, stop = p.start, p.stop",
    ),
    "pyfakefs": (
        "pyfakefs",
        "from pyfakefs.fake_filesystem_unittest import Patcher; p = Patcher(); start, stop = p.setUp, p.tearDown",
    ),
    "mock": (
        "unittest",
        """
        from unittest import mock
        import ctypes, opentelemetry.trace, subprocess, threading
        names = '''time.time time.time_ns time.monotonic time.monotonic_ns time.sleep time.thread_time time.strftime
            time.clock_gettime builtins.open io.open os.open os.read os.write os.close os.stat os.listdir os.mkdir
            os.makedirs os.replace os.unlink os.getpid os.getppid os.getcwd os.urandom os.waitpid os.posix_spawn
            os.path.exists os.path.isdir os.path.join os.path.abspath subprocess.Popen threading.Thread
            threading.Lock threading.local threading.current_thread threading.get_native_id'''.split()
        patches, mocks = [mock.patch(name) for name in names], []
        def start():
            mocks.extend(each.start() for each in patches)
        def stop():
            mock.patch.stopall()
            called = {name: each.call_args for name, each in zip(names, mocks) if each.called}
            assert not called, called
        """,
    ),
}
WORK = """
def fail():
    raise KeyError("in the source")
with instrument.monitored("task", interval="10ms"):
    held = b"x" * (50 << 20)
    wait(0.3)
    for _ in range(3000):  # Several segments.
        with instrument.profile("step"):
            pass
    try:
        instrument.profile("fails")(fail)()
    except KeyError:
        pass
    assert instrument.flush(100)
stop()
with instrument.profile("after"):
    pass
"""
ORDERS = {
    "before the import": "start()\nimport instrument",
    "before the first span": "import instrument\nstart()",
    "in mid-run": "import instrument\ninstrument.mark('first')\nstart()",
}


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "patch", [pytest.param(name, marks=[] if name == "mock" else pytest.mark.component) for name in PATCHES]
)
def test_we_use_the_real_clock_files_and_processes(job, receiver, patch, order):
    module, code = PATCHES[patch]
    need_module(module)
    waits = "import functools, select; wait = functools.partial(select.select, [], [], [])"
    script = job.script("\n".join([waits, textwrap.dedent(code), ORDERS[order], WORK]), prelude=False)
    began = time.time_ns()
    done = job.command([sys.executable, script], receiver.environ() | {"PYTHONPATH": ROOT}, timeout=150)
    assert "instrument:" not in done.stderr
    recording = job.load()
    assert tree(recording) == {"task": {"step": {}, "fails": {}}, "after": {}} and len(recording.spans) == 3003
    assert all(began < span.start_time <= span.end_time < time.time_ns() for span in recording.spans)
    assert str(time.localtime(began / 1e9).tm_year) in recording.id
    task = recording.task("task")
    assert task.duration >= 0.3 and task.usage.memory_growth > 45 << 20 and task.usage.cpu_time > 0
    assert 'raise KeyError("in the source")' in named(recording, "fails").events[0].attributes["exception.stacktrace"]
    assert list(task.process.threads.values()) == ["MainThread"]
    assert {"task", "fails", "after"} <= {span.name for span in receiver.spans}


@pytest.mark.component
def test_greenlets_keep_their_own_spans(job):
    need_module("gevent")
    recording = job.record("""
        import gevent.monkey
        gevent.monkey.patch_all()
        def work(name):
            with monitored(name):
                for _ in range(500):
                    with profile("step of " + name):
                        gevent.sleep(0)
        gevent.joinall([gevent.spawn(work, name) for name in "ab"], raise_error=True)
    """)
    assert tree(recording) == {"a": {"step of a": {}}, "b": {"step of b": {}}}


@pytest.mark.slow
def test_a_start_that_failed_is_tried_again(job):
    done = job.run("""
        import resource
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        for _ in range(10_000):
            with profile("lost"):
                pass
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        def recorded():
            with profile("later") as span:
                return span.is_recording()
        wait_for(recorded)
    """)
    assert done.stderr.count("instrument:") == 1
    assert tree(job.load()) == {"later": {}}


@pytest.mark.parametrize("first", ["", "with monitored('before'): pass"], ids=["at the start", "in mid-run"])
def test_our_descriptors_never_take_the_place_of_the_standard_streams(job, first):
    job.run(f"""
        {first}
        import threading
        os.closerange(0, 1000)
        def check():
            with monitored("task"), monitored("inner"):
                for _ in range(3000):
                    with profile("step"): pass
                if any(os.path.lexists(f"/proc/self/fd/{{number}}") for number in range(3)):
                    os._exit(7)
        check()
        thread = threading.Thread(target=check)
        thread.start(), thread.join()
        os._exit(0)
    """)
    assert [task.usage.read_bytes for task in job.load().tasks if task.name == "task"] == [0, 0]
