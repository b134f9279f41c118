"""A limit stops the task that passed it, whatever that task catches or waits for, and harms nothing else."""

import importlib.util
import shutil

import pytest

from tests.limits.test_tasks import THREADS, program
from tests.missing import missing, need_module


@pytest.mark.slow
@THREADS
def test_inside_the_task_the_stop_is_no_exception_and_clean_up_runs(job, where):
    code = """
        seen = []
        @monitored(max_time=0.1)
        def retries():
            try:
                while True:
                    try:
                        spin()
                    except Exception:
                        seen.append("swallowed")
            except BaseException as stop:
                seen.append(isinstance(stop, Exception))
                raise
            finally:
                spin(0.3)
                seen.append("cleaned up")
        error = where(stopped, retries)
        assert seen == [False, "cleaned up"] and isinstance(error, Exception), seen
    """
    job.record(program(code, where))


@THREADS
def test_a_sleep_on_the_line_of_its_with_statement_is_stopped(job, where):
    """Python's sleep leaves no `errno` to show that it was interrupted."""
    if where == "on_a_thread" and importlib.util.find_spec("instrument._kernel.blocked_calls") is None:
        pytest.skip("this needs a compiled build, on x86-64")
    code = """
        import threading
        lock = threading.Lock()
        def sleeps():
            with monitored("nap", max_time=0.1), lock: time.sleep(600)
        where(stopped, sleeps)
        assert not lock.locked()
    """
    job.record(program(code, where))


def test_a_sleep_on_a_line_that_only_sounds_like_locking_is_stopped(job):
    job.record(
        """
        def acquire_delay():
            return 600
        try:
            with monitored("nap", max_time=0.1):
                time.sleep(acquire_delay())
        except instrument.LimitExceeded:
            sys.exit(7)
    """,
        status=7,
    )


@pytest.mark.slow
@THREADS
def test_a_task_that_catches_everything_still_fails(job, where):
    code = """
        kept = []
        def keeps_it():
            while True:
                try:
                    spin()
                except BaseException as error:
                    kept.append(error)
                    time.sleep(0.01)
        def returns():
            try:
                spin()
            except:
                return "a default"
        def wraps_it():
            try:
                spin()
            except BaseException as error:
                raise ValueError from error
        def does_nothing():
            while True: pass
        def runs_a_loop():
            async def spins():
                while True:
                    await asyncio.sleep(0)
            asyncio.run(spins())
        for task in keeps_it, returns, wraps_it, does_nothing, runs_a_loop:
            where(stopped, monitored(max_time=0.05)(task))
        assert len(kept) == 1
    """
    job.record(program(code, where))


@pytest.mark.slow
@THREADS
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_tasks_pools_end_with_it(job, where, method):
    code = f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        context, workers = multiprocessing.get_context("{method}"), []
        def in_a_block():
            with context.Pool(2) as pool:
                workers.extend(multiprocessing.active_children())
                pool.map(time.sleep, [600, 0], 1)
        def left_open():
            pool = context.Pool(2)
            workers.extend(multiprocessing.active_children())
            pool.map(time.sleep, [600, 0], 1)
        def executor():
            with ProcessPoolExecutor(2, context) as pool:
                result = pool.submit(time.sleep, 600)
                workers.extend(multiprocessing.active_children())
                result.result()
        if __name__ == "__main__":
            for task in in_a_block, left_open, executor:
                where(stopped, monitored(max_time=0.7)(task))
                wait_for(lambda: not any(worker.is_alive() for worker in workers))
    """
    job.record(program(code, where))


@pytest.mark.slow
def test_a_limit_that_passes_while_an_executor_starts_its_fork_server_leaves_both_alone(job):
    job.script("import time; open('loads', 'a').write('.'); time.sleep(0.5)", "slow_to_load.py", prelude=False)
    code = """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        if __name__ == "__main__":
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["slow_to_load"])
            with ProcessPoolExecutor(1, context) as shared:
                stopped(monitored(max_time=0.2)(lambda: shared.submit(time.sleep, 1).result()))
                assert shared.submit(abs, -1).result() == 1
    """
    job.record(program(code))
    assert (job.folder / "loads").read_text() == "."


@pytest.mark.slow
def test_an_executor_from_before_the_task_keeps_the_workers_that_it_started_for_it(job):
    code = """
        from concurrent.futures import ProcessPoolExecutor
        if __name__ == "__main__":
            with ProcessPoolExecutor(1) as shared:
                stopped(monitored(max_time=0.5)(lambda: shared.submit(time.sleep, 1).result()))
                assert shared.submit(abs, -1).result() == 1
    """
    job.record(program(code))


@pytest.mark.soak
def test_thousands_of_coroutines_are_stopped_together(job):
    code = """
        async def one():
            async with monitored("call", max_time=0.5):
                await asyncio.sleep(600)
        async def main():
            errors = await asyncio.gather(*(one() for _ in range(3000)), return_exceptions=True)
            assert {type(error) for error in errors} == {LimitExceeded}
        asyncio.run(main())
    """
    assert job.run(program(code)).stderr == ""


def test_a_cancellation_from_outside_stays_one_and_an_outer_limit_passes_an_inner(job):
    code = """
        async def inner():
            with contextlib.suppress(LimitExceeded), monitored(max_time=50):
                await asyncio.sleep(60)
        async def main():
            task = asyncio.ensure_future(inner())
            await asyncio.sleep(0.05)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            await monitored(max_time=0.1)(inner)()
        assert stopped(asyncio.run, main()).limit == 0.1
    """
    job.record(program(code))


@pytest.mark.slow
def test_another_thread_is_stopped_while_it_waits_for_a_queue_an_event_or_a_future(job):
    code = """
        import queue
        from concurrent.futures import Future
        items, event = queue.Queue(), threading.Event()
        neighbour = ThreadPoolExecutor(1).submit(items.get)
        went_on = []
        for waits in items.get, event.wait, lambda: event.wait(600), Future().result, threading.Semaphore(0).acquire:
            on_a_thread(stopped, monitored(max_time=0.05)(lambda: went_on.append(waits())))
        items.put("for the neighbour")
        assert neighbour.result() == "for the neighbour" and not went_on
    """
    job.record(program(code))


@pytest.mark.slow
def test_another_thread_is_stopped_while_it_sleeps_or_waits_for_io(job):
    if importlib.util.find_spec("instrument._kernel.blocked_calls") is None:
        pytest.skip("this needs a compiled build, on x86-64")
    code = """
        import select, socket
        from time import sleep
        reader, writer = os.pipe()
        near, far = socket.socketpair()
        server = socket.create_server(("127.0.0.1", 0))
        earlier, caught = sleeper(), []
        def retries(waits):
            try:
                waits()
            except Exception as error:
                caught.append(error)
        calls = [lambda: sleep(600), lambda: os.read(reader, 1), lambda: near.recv(1), server.accept, earlier.wait]
        calls += [near.makefile().readline, lambda: select.select([reader], [], [], 600)]
        for waits in calls:
            on_a_thread(stopped, monitored(max_time=0.05)(retries), waits)
        assert not caught and earlier.poll() is None
        earlier.kill()
        far.send(b"!")
        assert near.recv(1) == b"!"
    """
    job.record(program(code))


@pytest.mark.slow
def test_a_native_library_never_sees_its_call_fail(job):
    if not shutil.which("cc"):
        missing("there is no C compiler")
    source = """
        #include <errno.h>
        #include <stdlib.h>
        #include <time.h>
        void nap(void) {
            struct timespec left = {1, 0};
            while (nanosleep(&left, &left))
                if (errno != EINTR) abort();
        }
    """
    job.command(["cc", "-shared", "-fPIC", job.script(source, "strict.c", prelude=False), "-o", "strict.so"])
    code = """
        import ctypes
        on_a_thread(stopped, monitored(max_time=0.05)(lambda: ctypes.CDLL("./strict.so").nap()))
    """
    job.record(program(code))


def test_a_stop_in_a_join_leaves_the_other_thread_running(job):
    code = """
        done = threading.Event()
        other = threading.Thread(target=done.wait)
        other.start()
        stopped(monitored(max_time=0.05)(other.join))
        is_alive = other.is_alive()
        done.set()
        assert is_alive
    """
    job.record(program(code))


@pytest.mark.slow
def test_a_regular_expression_that_holds_the_gil_is_stopped(job):
    job.record(program('import re; stopped(monitored(max_time=0.1)(lambda: re.match("(a+)+b", "a" * 80)))'))


@pytest.mark.slow
def test_a_module_is_not_left_half_imported(job):
    job.script("import time\nfor _ in range(30):\n    time.sleep(0.01)\nWHOLE = True", "slow.py", prelude=False)
    code = """
        with contextlib.suppress(LimitExceeded), monitored(max_time=0.05):
            import slow
            spin()
        assert sys.modules["slow"].WHOLE
    """
    job.record(program(code))


@pytest.mark.slow
def test_a_leak_on_one_thread_spares_the_task_on_another(job):
    code = """
        began, leaked = threading.Event(), threading.Event()
        @monitored(max_memory="200MiB")
        def healthy():
            began.set()
            while not leaked.wait(0.01):
                pass
            return "finished"
        def slow_leak():
            held = []
            while True:
                held.append(hold(4))
                time.sleep(0.02)
        with ThreadPoolExecutor(1) as pool:
            neighbour = pool.submit(healthy)
            began.wait()
            stopped(monitored(max_memory="200MiB")(slow_leak))
            time.sleep(0.3)
            leaked.set()
            assert neighbour.result() == "finished"
    """
    job.record(program(code))


@pytest.mark.soak
def test_a_thread_that_cannot_be_woken_does_not_cost_the_process_its_life(job):
    code = """
        import select
        lock = threading.Lock()
        lock.acquire()
        threading.Thread(target=lambda: (select.select([sys.stdin], [], [], 60), lock.release())).start()
        def waits():
            with lock:
                print("went on")
        on_a_thread(stopped, monitored("waits", max_time=0.1)(waits))
        assert not lock.locked()
    """
    process = job.start(program(code))
    # The warning comes after the time at which a task that has not stopped is killed.
    assert "'waits' has passed its limit in a call that cannot be interrupted" in process.stderr.readline()
    output, errors = process.communicate("", timeout=60)
    assert (process.returncode, output) == (0, ""), errors


@pytest.mark.soak
def test_a_clean_up_that_never_ends_is_stopped_too(job):
    code = """
        def task():
            try:
                spin()
            finally:
                time.sleep(600)
        stopped(monitored(max_time=0.1)(task))
    """
    job.record(program(code))


@pytest.mark.soak
def test_a_suspended_process_gets_its_time_to_stop(job):
    code = """
        def task():
            subprocess.Popen(f"sleep 7; kill -CONT {os.getpid()}", shell=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            spin()
        stopped(monitored(max_time=1)(task))
    """
    job.record(program(code))


@THREADS
@pytest.mark.component
def test_coverage_is_no_debugger_and_goes_on_measuring(job, where):
    need_module("coverage")
    code = """
        import coverage, inspect
        def main():
            stopped(monitored(max_time=0.1)(spin))
            return inspect.currentframe().f_lineno
        measure = coverage.Coverage(data_file=None)
        measure.start()
        line = where(main)
        measure.stop()
        assert line in measure.get_data().lines(__file__)
    """
    assert job.run(program(code, where)).stderr == ""
