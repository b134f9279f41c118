"""The program cannot tell that it is being recorded, whatever it does with its children and descriptors."""

import contextlib
import os
import sys

import psutil
import pytest

import instrument
from tests.components.deadline import wait_until
from tests.components.network import loopback_only
from tests.jobs import named, tree
from tests.missing import missing, need_module
from tests.processes.system import as_pid_1, with_own_shm

SAMPLED = "wait_for(lambda: any(s.interval == 0.01 for s in instrument.load().samples()))"


def test_the_sampler_is_no_child_and_holds_none_of_the_programs_descriptors(job):
    program = job.start(f"""
        import select
        reading, writing = os.pipe()
        os.set_inheritable(writing, True)
        with monitored("task", interval=0.01):
            os.close(writing)
            assert select.select([reading], [], [], 0)[0] and os.read(reading, 1) == b""
            try:
                sys.exit(f"reaped {{os.wait()}}")
            except ChildProcessError:
                pass
            {SAMPLED}
            os.close(1)
            os.close(2)
            sys.stdin.read()
        os._exit(0)
        """)
    assert (program.stdout.read(), program.stderr.read()) == ("", "")
    folders = set()
    for process in job.our_processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # The child that notes the run's context ends about now.
            folders.add(process.cwd())
    assert folders - {""} == {"/"}  # A process that is exiting has none.
    program.stdin.close()
    assert program.wait() == 0


@pytest.mark.slow
def test_files_that_reuse_closed_descriptors_are_untouched(job):
    job.record(f"""
        import gc, threading

        def work():
            with monitored("thread"):
                closed.wait()

        closed = threading.Event()
        with monitored("job", interval=0.01):
            (thread := threading.Thread(target=instrument.bind(work))).start()
            wait_for(lambda: len(instrument.load().spans) == 2)
            with monitored("before"):
                pass
            os.closerange(0, 256)
            files = [os.open(f"file{{n}}", os.O_RDWR | os.O_CREAT) for n in range(40)]
            for file in files:
                os.write(file, b"mine")
            closed.set()
            thread.join()
            for _ in range(2000):
                with profile("after"):
                    pass
            with monitored("reader") as task:
                os.pread(files[0], 4, 0)
            {SAMPLED}
        assert task.usage.read_bytes in (4, None)
        if not os.fork():
            with monitored("child"):
                gc.collect()
            os._exit(len([os.fstat(file) for file in files]) - 40)
        assert os.wait()[1] == 0
        instrument.configure(dir="second")
        mark("moved")
        gc.collect()
        for n, file in enumerate(files):
            assert os.path.samestat(os.fstat(file), os.stat(f"file{{n}}")) and os.lseek(file, 0, os.SEEK_CUR) == 4
        """)
    assert {path.read_bytes() for path in job.folder.glob("file*")} == {b"mine"}
    assert tree(job.load()) == {"job": {"thread": {}, "before": {}, "after": {}, "reader": {}}, "child": {}}


@pytest.mark.parametrize(
    "setup",
    [
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
        "import ctypes; assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # a subreaper",
        "os.closerange(0, 3)",
        "open('select.py', 'w').write('1 / 0'); sys.path.insert(0, 'vendor')",
    ],
)
def test_an_unusual_program_is_sampled_and_the_sampler_is_not_counted(job, setup):
    recording = job.record(f"""
        {setup}
        with monitored("task", interval=0.01):
            {SAMPLED}
        """)
    assert recording.task("task").usage.max_children == 0


def test_a_frozen_program_is_never_run_again_and_records_unsampled(job):
    done = job.run("""
        sys.frozen = True
        for _ in range(2):
            with monitored("task"):
                burn(0.01)
        """)
    assert done.stderr.count("\n") == 1 and "cannot start a sampler" in done.stderr
    assert job.load().task("task").usage.cpu_time >= 0.009 and not job.load().samples()


def test_a_program_that_is_pid_1_has_exported_when_its_namespace_ends(job, receiver):
    done = job.run(
        f"""
        assert os.getpid() == 1
        with monitored("task", interval=0.01):
            {SAMPLED}
        """,
        receiver.environ(),
        prefix=[*with_own_shm("ls -A /dev/shm"), *as_pid_1()],
    )
    assert (done.stdout, done.stderr, receiver.names) == ("", "", ["task"])
    assert job.load().task("task").usage.max_children == 0


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["shared", "off"])
def test_nothing_is_left_in_shared_memory_and_strict_modes_stay_silent(job, sampler):
    script = job.script("""
        import multiprocessing
        with monitored("job"):
            worker = multiprocessing.get_context("fork").Process(target=monitored(lambda: os._exit(1)))
            worker.start()
            worker.join()
            assert os.listdir("/dev/shm")
            instrument.environ()
        assert instrument.flush() and instrument.load().spans
        """)
    wait = 'for n in $(seq 600); do [ "$(ls -A /dev/shm)" ] && sleep 0.05; done; find /dev/shm -mindepth 1'
    command = [
        *with_own_shm(wait),
        sys.executable,
        "-X",
        "dev",
        "-X",
        "warn_default_encoding",
        "-bb",
        "-Werror",
        script,
    ]
    done = job.command(command, {"INSTRUMENT_SAMPLER": sampler})
    assert (done.stdout, done.stderr) == ("", "")


def test_a_first_span_during_shutdown_is_silent(job):
    done = job.run("""
        class Last:
            def __del__(self, profile=profile):
                with profile("late"):
                    pass
        last = Last()
        """)
    assert done.stderr == ""


@pytest.mark.slow
def test_importing_leaves_what_only_a_recording_needs_for_later(job):
    done = job.run("print(*sys.modules)")
    assert not [name for name in done.stdout.split() if name.startswith(("instrument._control", "instrument._kernel"))]
    code = "import sys, opentelemetry.trace; theirs = set(sys.modules)\n"
    code += "import instrument; instrument.mark('first'); print(*sys.modules.keys() - theirs)"
    loaded = job.command([sys.executable, "-c", code]).stdout.split()
    assert not {"subprocess", "psutil", "opentelemetry.sdk", "instrument._journal.model"} & set(loaded)


LIBRARY = """
profile = instrument.library("my.library")

@profile("decorated")
def work(number=0):
    with profile("block") as span:
        span.set_attribute("rows", 1)
"""
USER = """
import multiprocessing, my_library
if __name__ == "__main__":
    my_library.work()
    with eval(sys.argv[1]):
        my_library.work()
        for method in ("fork", "spawn"):
            worker = multiprocessing.get_context(method).Process(target=my_library.work)
            worker.start()
            worker.join()
"""


def test_a_library_leaves_no_file_and_no_child_where_the_application_never_asked(job, receiver):
    job.script(LIBRARY, "my_library.py")
    command = [*with_own_shm("ls -A /dev/shm"), sys.executable, "-B", job.script(USER), "open(os.devnull)"]
    before = set(job.folder.iterdir())
    done = job.command(command, receiver.environ())
    assert (done.stdout, done.stderr) == ("", "")
    assert set(job.folder.iterdir()) == before and not job.our_processes() and not receiver.requests


@pytest.mark.slow
def test_a_library_records_under_its_own_scope_once_the_application_does(job, receiver):
    job.script(LIBRARY, "my_library.py")
    job.command([sys.executable, job.script(USER), "profile('app')"], receiver.environ())
    expected = [("app", "instrument"), *[("block", "my.library")] * 3, *[("decorated", "my.library")] * 3]
    assert sorted((span.name, span.scope) for span in receiver.spans) == expected


@pytest.mark.slow
def test_configure_turns_recording_off_and_on_and_moves_it(job):
    job.script("with profile('child'): pass", "child.py")
    done = job.run("""
        def span(name):
            with monitored(name):
                pass

        with monitored("across"):
            instrument.configure(enabled=False)
            span("off")
            assert instrument.environ() == {"INSTRUMENT_ENABLED": "0"}
            instrument.configure(enabled=True)
            span("on")
            instrument.configure(dir="second")
            span("moved")
            subprocess.run([sys.executable, "child.py"], check=True)
        instrument.configure(dir=None)
        span("back")
        subprocess.run([sys.executable, "child.py"], check=True)
        """)
    assert done.stderr == "" and len(job.runs()) == 1
    first, second = job.load(), instrument.load(job.folder / "second")
    assert tree(first) == {"across": {"on": {}}, "back": {}, "child": {}} and len(first.processes) == 2
    assert tree(second) == {"moved": {}, "child": {}}
    assert named(second, "moved").parent_id == named(first, "across").span_id


@pytest.mark.component
@pytest.mark.parametrize("at_import", ["with profile('import'): pass", "pass"])
def test_gunicorn_with_preload_is_one_run(job, at_import):
    need_module("gunicorn")
    job.script(
        f"""
        {at_import}

        @monitored("request")
        def app(environ, start_response):
            start_response("200 OK", [])
            return [b"hello"]
        """,
        "app.py",
    )
    with loopback_only() as network:
        address = f"127.0.0.1:{(port := network.free_port())}"
        options = ["--preload", "--workers=2", "--max-requests=2", "--bind", address]
        server = job.spawn(
            [*network.prefix, sys.executable, "-m", "gunicorn", *options, "app:app"], {"HOME": job.folder}
        )
        wait_until(lambda: network.listening(port), "gunicorn to listen")
        assert [network.get(f"http://{address}/") for _ in range(6)] == ["hello"] * 6
        server.terminate()
        _, log = server.communicate()
    assert server.returncode == 0 and "instrument:" not in log and "Traceback" not in log, log
    requests = [span for span in job.load().spans if span.name == "request"]
    assert len(job.runs()) == 1 and len(requests) == 6 and len({span.process.pid for span in requests}) >= 3
    assert all(span.ended and span.parent_id is None for span in requests)


def test_exit_does_not_wait_for_a_daemon_thread_that_was_stopped_inside_a_task_s_edge(job):
    job.run(
        """
        import threading
        from instrument._capture.session.current import current_recorder
        @monitored
        def batches():
            yield 1
        next(unfinished := batches())
        inside = threading.Event()
        def stall():
            with current_recorder().edges.turn():
                inside.set()
                threading.Event().wait()
        # Its frames must not keep the program's globals, and so the generator, alive.
        scope = {"current_recorder": current_recorder, "inside": inside, "threading": threading}
        threading.Thread(target=type(stall)(stall.__code__, scope), daemon=True).start()
        inside.wait()
        """,
        timeout=60,
    )


@pytest.mark.slow
def test_dropping_privileges_loses_no_span_and_is_not_taken_for_a_deleted_recording(job, receiver):
    if os.geteuid():
        missing("only root can change its user")
    done = job.run(
        """
        with monitored("server"):
            with monitored("boot"):
                pass
            os.setuid(65534)
            for _ in range(2000):
                with profile("request"):
                    pass
    """,
        receiver.environ(),
    )
    assert "Permission denied" in done.stderr and "deleted" not in done.stderr and done.stderr.count("\n") == 1
    job.wait_until_quiet()
    recording = job.load()
    assert (len(recording.spans), recording.dropped, recording.task("server").ended) == (2002, 0, True)
    assert len(receiver.spans) == 2002
    assert not os.path.exists(f"/tmp/instrument-{recording.processes[0].id}")


def test_a_child_that_is_forked_amid_one_of_our_imports_does_not_wait_for_it(job):
    code = """
        import threading

        is_amid, has_forked = threading.Event(), threading.Event()

        def pause(frame, event, argument):
            is_ours = frame.f_globals.get("__name__", "").startswith("instrument._recording.")
            if is_ours and frame.f_code.co_name == "<module>" and not is_amid.is_set():
                is_amid.set()
                has_forked.wait()

        def load():
            sys.settrace(pause)
            instrument.load()

        with profile("main"):
            (thread := threading.Thread(target=load)).start()
            assert is_amid.wait(60)
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(0 if instrument.load().spans else 1)
            has_forked.set()
            thread.join()
            assert os.waitpid(child, 0)[1] == 0
    """
    job.run(code, {"INSTRUMENT_SAMPLER": "off"})
