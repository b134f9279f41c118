import socket
import sys
import textwrap

import pytest

from tests.accuracy.measuring import TOOLS, in_plain_python, measure, mebibytes, moved, seconds
from tests.jobs import MiB
from tests.missing import need_module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other systems give less")
IDLE = 0.02


@pytest.mark.slow
def test_tasks_in_threads_each_get_their_own(job):
    used, truth = measure(
        job,
        """
        def round_of(prefix, wrap):
            gate = threading.Barrier(3)
            def one(name, cpu, size):
                with task(prefix + name):
                    began = time.thread_time()
                    burn(cpu / 2)
                    gate.wait()
                    with task(prefix + name + " inner"):
                        burn(cpu / 2)
                        move(size, 2 * size)
                    gate.wait()
                    truth[prefix + name] = time.thread_time() - began
            jobs = ("a", 0.3, 1000), ("b", 0.1, 70_000), ("idle", 0, 0)
            together(*(wrap(lambda job=job: one(*job)) for job in jobs))

        round_of("", lambda function: function)
        with task("bound"):
            burn(0.1)
            round_of("bound ", instrument.bind)
            with task("afterwards"):
                burn(0.05)
        with task("unbound"):
            burn(0.1)
            round_of("unbound ", lambda function: function)
        with task("plain pool"):
            together(lambda: burn(0.15), lambda: (burn(0.15), move(5, 6)))
        """,
    )
    for prefix in ("", "bound ", "unbound "):
        for name, cpu, size in ("a", 0.3, 1000), ("b", 0.1, 70_000), ("idle", 0, 0):
            outer, inner = used[prefix + name], used[f"{prefix}{name} inner"]
            # The gate and the inner task's edges use a few milliseconds of the thread too.
            whole = getattr(truth, prefix + name)
            assert (outer.cpu_time, inner.cpu_time) == (seconds(whole), seconds(cpu / 2)), prefix + name
            assert moved(outer) == moved(inner) == (size, 2 * size), prefix + name
            assert outer.overlapped and inner.overlapped
    assert (used["bound"].cpu_time, used["bound"].overlapped) == (pytest.approx(0.56, abs=0.02), False)
    assert moved(used["bound"]) == (71_000, 142_000)
    assert (used["afterwards"].cpu_time, used["afterwards"].overlapped) == (seconds(0.05), False)
    assert (used["unbound"].cpu_time, used["unbound"].overlapped) == (pytest.approx(0.1, abs=0.01), True)
    assert (used["plain pool"].cpu_time, moved(used["plain pool"])) == (seconds(0.3), (5, 6))


@pytest.mark.parametrize("build", ["as installed", "plain"])
def test_what_we_read_on_one_thread_is_not_charged_to_a_task_on_another(job, build):
    used, _ = measure(
        job,
        """
        def flush_until_over():
            while not over.is_set():
                instrument.flush()
        def idle():
            for number in range(500):
                with task(str(number)):
                    time.sleep(0.0001)
            over.set()
        over = threading.Event()
        wait_for_sampler()
        together(flush_until_over, idle)
        """,
        in_plain_python(job) if build == "plain" else None,
    )
    assert len(used) == 500 and set(map(moved, used.values())) == {(0, 0)}


@pytest.mark.slow
def test_a_signal_handler_may_interrupt_an_edge_and_flush_while_another_thread_flushes(job):
    _, truth = measure(
        job,
        """
        def flush_until_over():
            while not over.is_set():
                instrument.flush()
        def handler(*_):
            instrument.flush()
            truth["handled"] += 1
            signal.setitimer(signal.ITIMER_REAL, 0.002) if truth["handled"] < 100 else over.set()
        over, truth["handled"] = threading.Event(), 0
        wait_for_sampler()
        threading.Thread(target=flush_until_over).start()
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        while not over.is_set():
            with monitored("task"):
                pass
        """,
        in_plain_python(job),
    )
    assert truth.handled == 100


@pytest.mark.slow
def test_a_task_in_a_signal_handler_keeps_its_io_though_the_handler_interrupted_ours(job):
    with socket.create_server(("127.0.0.1", 0)) as never_answers:
        done = job.run(
            TOOLS
            + textwrap.dedent("""
            def tasks_until_over():
                while not over.is_set():
                    with monitored("other"):
                        time.sleep(0.002)
            def handler(*_):
                with task("checkpoint"):
                    for _ in range(10):
                        move(1000, 2000)
                        time.sleep(0.02)
                over.set()
            over = threading.Event()
            wait_for_sampler()
            threading.Thread(target=tasks_until_over).start()
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            while not over.is_set():
                instrument.flush(timeout=1)
            print(used["checkpoint"]["read_bytes"], used["checkpoint"]["write_bytes"], flush=True)
            os._exit(0)
            """),
            {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{never_answers.getsockname()[1]}"},
        )
    assert done.stdout.split() == ["10000", "20000"]


def test_a_timeout_that_a_signal_handler_raises_in_our_io_reaches_the_program(job):
    _, truth = measure(
        job,
        """
        def handler(*_):
            truth["raised"] += 1
            raise TimeoutError("the program's")
        truth.update(raised=0, caught=0)
        wait_for_sampler()
        instrument.flush()
        signal.signal(signal.SIGALRM, handler)
        for number in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while truth["raised"] == number:
                    instrument.flush()
            except TimeoutError:
                truth["caught"] += 1
        """,
    )
    # One that is raised in a finalizer is lost to any program.
    assert truth.caught >= 98


def test_an_idle_task_is_not_charged_for_what_task_threads_and_the_main_thread_do_between_tasks(job):
    used, _ = measure(
        job,
        """
        began, over = threading.Event(), threading.Event()
        @task("idle")
        def idle():
            began.set()
            over.wait()
        with ThreadPoolExecutor(2) as pool:
            pool.submit(idle)
            began.wait()
            pool.submit(task("other")(burn), 0).result()
            pool.submit(burn, 0.1).result()
            burn(0.1)
            over.set()
        """,
    )
    assert used["idle"].cpu_time < IDLE


def test_nor_for_what_a_thread_did_between_its_last_task_and_its_end(job):
    used, _ = measure(
        job,
        """
        with task("idle"):
            thread = threading.Thread(target=lambda: (task("other")(burn)(0), burn(0.1)))
            thread.start(), thread.join()
            wait_for(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
        """,
    )
    assert used["idle"].cpu_time < IDLE


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["shared", "off"])
def test_a_subprocess_goes_to_the_task_that_started_it(job, sampler):
    used, truth = measure(
        job,
        """
        if os.environ["INSTRUMENT_SAMPLER"] != "off":
            wait_for_sampler()
        for first in ("waits", "others"):
            gate, ran, left = threading.Barrier(3), threading.Event(), threading.Semaphore(0)
            def waits():
                with task(first + " waits"):
                    gate.wait()
                    start = time.thread_time()
                    truth[first] = run_burner(0.4, "open('/dev/null', 'wb').write(bytes(1 << 20))")
                    truth[first] += time.thread_time() - start
                    if first == "others":
                        ran.set()
                        left.acquire(), left.acquire()
                ran.set()
            def other(name, cpu):
                with task(f"{first} {name}"):
                    gate.wait()
                    burn(cpu)
                    ran.wait()
                left.release()
            together(waits, lambda: other("computes", 0.3), lambda: other("sleeps", 0))
        """,
        {"INSTRUMENT_SAMPLER": sampler},
    )
    for first in ("waits", "others"):
        slack = 0.012 if sampler == "shared" else 0.08
        if sampler == "off" and used[f"{first} waits"].cpu_time is None:
            # Nothing saw the subprocess, and either of two tasks may have started it.
            assert used[f"{first} computes"].cpu_time is None and (used[f"{first} sleeps"].cpu_time or 0) < slack
            continue
        assert used[f"{first} waits"].cpu_time == pytest.approx(getattr(truth, first), abs=slack)
        assert used[f"{first} computes"].cpu_time == pytest.approx(0.3, abs=slack)
        assert used[f"{first} sleeps"].cpu_time < slack
        assert used[f"{first} waits"].write_bytes == pytest.approx(1 << 20, rel=slack / 0.4)


def test_an_unseen_subprocess_that_was_cheap_to_start_does_not_go_to_a_busier_task(job):
    used, _ = measure(
        job,
        """
        command = ["sh", "-c", "i=0; while [ $i -lt 300000 ]; do i=$((i + 1)); done"]
        gate = threading.Barrier(2)
        def waits():
            with task("waits"):
                gate.wait()
                os.waitpid(os.posix_spawn("/bin/sh", command, {}), 0)
            gate.wait()
        def computes():
            with task("computes"):
                gate.wait()
                burn(0.05)
                gate.wait()
        together(waits, computes)
        """,
        {"INSTRUMENT_SAMPLER": "off"},
    )
    assert (used["waits"].cpu_time, used["computes"].cpu_time) == (None, None)


@pytest.mark.slow
def test_two_tasks_with_a_subprocess_each(job):
    used, truth = measure(
        job,
        """
        wait_for_sampler()
        gate, sampled, first_over = threading.Barrier(2), threading.Event(), threading.Event()
        @task("short")
        def short():
            gate.wait()
            child = subprocess.Popen(burner(0.2, "input()"), stdin=-1, stdout=-1)
            sampled.wait(60)
            truth["short"] = float(child.communicate(b"\\n")[0])
        @task("long")
        def long():
            pause = "while time.process_time() < 0.3: pass\\ninput()"
            child = subprocess.Popen(burner(0.5, pause), stdin=-1, stdout=-1)
            gate.wait()
            first_over.wait()
            truth["long"] = float(child.communicate(b"\\n")[0])
        with ThreadPoolExecutor(2) as pool:
            both = pool.submit(lambda: (short(), first_over.set())), pool.submit(long)
            # No edge sees the short one's subprocess, so a sample must.
            wait_for(lambda: sum(sample.children == 2 for sample in instrument.load().samples()) > 1)
            sampled.set()
            for future in both:
                future.result()
        """,
    )
    assert used["short"].cpu_time == pytest.approx(truth.short, abs=0.015)
    assert used["long"].cpu_time == pytest.approx(truth.long, abs=0.015)


@pytest.mark.slow
def test_coroutines_on_one_loop_each_get_their_own(job):
    used, truth = measure(
        job,
        """
        async def steps(cpu, size):
            for _ in range(5):
                burn(cpu / 5)
                move(size, size)
                await asyncio.sleep(0.001)

        @task("outer")
        async def outer():
            burn(0.05)
            with task("block inside"):
                await steps(0.1, 7)

        async def around(name):
            with task(name):
                await steps(0.05, 1)

        async def no_await():
            await asyncio.sleep(0.001)
            with task("no await"):
                burn(0.05)

        @task("parent")
        async def parent():
            await asyncio.gather(task("left")(steps)(0.1, 1), task("right")(steps)(0.05, 2))

        @task("spawns")
        async def spawns():
            child = await asyncio.create_subprocess_exec(*burner(0.3), stdout=-1)
            truth["child"] = float((await child.communicate())[0])

        @task("offloads")
        async def offloads():
            await asyncio.to_thread(task("offloaded")(burn), 0.1)
            await asyncio.to_thread(burn, 0.1)

        async def main():
            idle = task("idle")(asyncio.sleep)(0.05)
            await asyncio.gather(
                task("a")(steps)(0.2, 100), idle, outer(), steps(0.1, 9), around("around"), no_await(), parent()
            )
            await asyncio.gather(task("among plain ones")(steps)(0.05, 3), steps(0.1, 9))
            await around("around, alone")
            await asyncio.gather(spawns(), task("computes")(steps)(0.3, 0))
            await offloads()
        asyncio.run(main())
        """,
    )
    expected = {"a": (0.2, 500), "idle": (0, 0), "outer": (0.15, 35), "block inside": (0.1, 35), "no await": (0.05, 0)}
    # A parent also pays for its children's edges.
    assert used["parent"].cpu_time == pytest.approx(0.15, abs=0.01)
    assert (moved(used["parent"]), used["parent"].overlapped) == ((15, 15), True)
    expected |= {"left": (0.1, 5), "right": (0.05, 10), "computes": (0.3, 0)}
    for name, (cpu, size) in expected.items():
        assert (used[name].cpu_time, moved(used[name]), used[name].overlapped) == (seconds(cpu), (size, size), True), (
            name
        )
    assert (used["around"].cpu_time, moved(used["around"]), used["around"].overlapped) == (None, (None, None), True)
    for name, cpu, size in ("among plain ones", 0.05, 15), ("around, alone", 0.05, 5):
        assert (used[name].cpu_time, moved(used[name]), used[name].overlapped) == (seconds(cpu), (size, size), False)
    assert used["spawns"].cpu_time == pytest.approx(truth.child, abs=0.015)
    assert used["offloads"].cpu_time == pytest.approx(0.2, abs=0.015)


@pytest.mark.slow
def test_a_thousand_coroutines(job):
    used, _ = measure(
        job,
        """
        async def one(number):
            await asyncio.sleep(0)
            burn(0.1 if number % 500 == 7 else 0)
            move(number, 0)
            await asyncio.sleep(0)
        async def main():
            await asyncio.gather(*(task(str(number))(one)(number) for number in range(1000)))
        import gc
        gc.disable()  # A collection is charged to whoever set it off.
        asyncio.run(main())
        """,
    )
    assert [usage.read_bytes for _, usage in sorted(used.items(), key=lambda item: int(item[0]))] == list(range(1000))
    assert (used.pop("7").cpu_time, used.pop("507").cpu_time) == (seconds(0.1), seconds(0.1))
    assert max(usage.cpu_time for usage in used.values()) < IDLE
    assert all(usage.overlapped for usage in used.values())


@pytest.mark.slow
def test_a_generator_is_charged_for_its_own_steps(job):
    used, _ = measure(
        job,
        """
        def produce():
            for _ in range(4):
                burn(0.03)
                move(10, 20)
                yield
        def consume():
            burn(0.03)
            move(1000, 1000)
            together(lambda: burn(0.02))

        with task("consumer"):
            for _ in task("here")(produce)():
                consume()
        moving = task("moves")(produce)()
        for _ in range(5):
            together(lambda: (next(moving, None), burn(0.02)))
            consume()
        dropped = task("dropped")(produce)()
        next(dropped)
        consume()
        together(dropped.close)
        """,
    )
    for name, steps in ("here", 4), ("moves", 4), ("dropped", 1):
        assert (used[name].cpu_time, moved(used[name])) == (seconds(0.03 * steps), (10 * steps, 20 * steps)), name
    assert (used["consumer"].cpu_time, moved(used["consumer"])) == (pytest.approx(0.33, abs=0.015), (4040, 4080))


@pytest.mark.slow
def test_work_that_could_be_either_tasks_is_unknown_and_not_guessed(job):
    used, _ = measure(
        job,
        """
        @task("worker")
        async def worker():
            await asyncio.to_thread(burn, 0.3)
        @task("heartbeat")
        async def heartbeat(work):
            while not work.done():
                await asyncio.sleep(0.1)
        async def main():
            await heartbeat(asyncio.create_task(worker()))
        asyncio.run(main())
        """,
    )
    assert (used["worker"].cpu_time, used["heartbeat"].cpu_time) == (None, None)


def test_an_unseen_subprocess_is_not_the_task_s_that_slept_through_it(job):
    used, _ = measure(
        job,
        """
        began, over = threading.Event(), threading.Event()
        def busy():
            began.wait(), time.sleep(0.1)
            with task("busy"):
                burn(0.05)
                subprocess.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=1M", "count=50", "status=none"])
            over.set()
        together(task("idle")(lambda: (burn(0.002), began.set(), over.wait())), busy)
        """,
        # Without the GIL the idle thread is sometimes still running as the other starts, and neither gets a figure.
        {"INSTRUMENT_SAMPLER": "off", "PYTHON_GIL": 1},
    )
    assert (used["busy"].read_bytes, used["idle"].read_bytes) == (mebibytes(50), 0)


def test_what_another_thread_uses_while_we_read_counters_is_charged_once(job):
    used, truth = measure(
        job,
        """
        from instrument._kernel import calls
        reading, ours = threading.Event(), threading.get_ident()
        def slow(read):
            def later(*arguments):
                if reading.is_set() and threading.get_ident() == ours:
                    pool.submit(burn, 0.05).result()
                return read(*arguments)
            return later
        os.pread, calls.process_usage = slow(os.pread), slow(calls.process_usage)
        with ThreadPoolExecutor(1) as pool:
            other = task("other")
            began = pool.submit(lambda: (other.__enter__(), time.thread_time())[1]).result()
            with task("reader"):
                pool.submit(move, 1, 1).result()
                reading.set()
            reading.clear()
            truth["other"] = pool.submit(time.thread_time).result() - began
            pool.submit(other.__exit__, None, None, None).result()
        """,
        in_plain_python(job),
    )
    assert truth.other > 0.1
    assert used["other"].cpu_time + used["reader"].cpu_time == pytest.approx(truth.other, abs=IDLE)


@pytest.mark.slow
def test_a_pool_of_threads_that_works_for_a_sleeping_caller_is_not_charged_to_a_busy_one(job):
    used, _ = measure(
        job,
        """
        def side_by_side(prefix, work):
            gate = threading.Barrier(2)
            waits = lambda: (gate.wait(), together(work), gate.wait())
            computes = lambda: (gate.wait(), burn(0.2), gate.wait())
            together(task(prefix + " waits")(waits), task(prefix + " computes")(computes))
        side_by_side("cpu", lambda: burn(0.2))
        side_by_side("io", lambda: move(8 * MiB, 0))
        side_by_side("little", lambda: (burn(0.002), move(100, 0)))
        """,
    )
    assert (used["cpu waits"].cpu_time, used["cpu computes"].cpu_time) == (None, None)
    assert (used["io waits"].read_bytes, used["io computes"].read_bytes) == (None, None)
    assert (used["little computes"].cpu_time, used["little computes"].read_bytes) == (pytest.approx(0.2, abs=IDLE), 0)


@pytest.mark.component
def test_polars_and_duckdb_have_their_own_figures_or_none(job):
    need_module("polars"), need_module("duckdb")
    used, _ = measure(
        job,
        """
        import duckdb, polars
        polars.select(x=polars.int_range(2_000_000).shuffle(1)).write_csv("rows.csv")
        frame = lambda: [polars.read_csv("rows.csv").sort("x") for _ in range(3)]
        query = lambda: duckdb.connect().sql("select count(distinct x) from 'rows.csv'").fetchall()
        task("polars alone")(frame)(), task("duckdb alone")(query)()
        together(task("polars")(frame), task("duckdb")(query))
        """,
    )
    for name in "polars", "duckdb":
        alone, beside = used[f"{name} alone"], used[name]
        assert alone.cpu_time > 0.05 and alone.read_bytes is not None
        assert beside.cpu_time in (None, pytest.approx(alone.cpu_time, rel=0.5))
        assert beside.read_bytes in (None, mebibytes(alone.read_bytes / MiB))
