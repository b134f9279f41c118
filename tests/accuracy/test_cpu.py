import sys

import pytest

from tests.accuracy.measuring import measure, seconds
from tests.missing import need_module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other systems give less")


@pytest.mark.slow
def test_subprocesses_count_once_and_only_for_their_work_during_the_task(job):
    used, truth = measure(
        job,
        """
        def timed(name, work):
            with task(name):
                start = time.process_time()
                truth[name] = work()
                truth[name] += time.process_time() - start

        timed("short", lambda: sum(run_burner(0.06) for _ in range(10)))
        wrapped = ["sh", "-c", '"$@"; "$@"; true', "sh", *burner(0.25)]
        timed("grandchildren", lambda: sum(map(float, subprocess.check_output(wrapped).split())))

        def work(amount):
            start = time.process_time()
            burn(amount)
            return time.process_time() - start
        with ProcessPoolExecutor(2, FORK) as pool:
            list(pool.map(work, [0.1] * 2))
            timed("pool", lambda: sum(pool.map(work, [0.1] * 4)))
            list(pool.map(work, [0.05] * 2))

        # It says how far it has come, and waits to be told to go on.
        pause = "while time.process_time() < 0.3: pass\\nprint(time.process_time(), flush=True); input()"
        def begin():
            global child, so_far
            child = subprocess.Popen(burner(0.6, pause), stdin=-1, stdout=-1, text=True)
            so_far = float(child.stdout.readline())
            return so_far
        timed("outlived", begin)
        timed("inherited", lambda: float(child.communicate("\\n")[0]) - so_far)
        timed("brief", lambda: burn(0.02) or 0)
        """,
    )
    for name in ("grandchildren", "pool", "outlived", "inherited"):
        assert used[name].cpu_time == seconds(getattr(truth, name)), name
    # A process cannot time its own exit.
    assert truth.short <= used["short"].cpu_time < truth.short * 1.03 + 10 * 0.001
    assert used["brief"].cpu_time == pytest.approx(truth.brief, abs=0.002)
    assert all(usage.cpu_time == usage.cpu_user + usage.cpu_system for usage in used.values())
    assert (used["pool"].max_children, used["brief"].max_children) == (2, 0)


@pytest.mark.slow
def test_native_threads_count_for_the_task_that_uses_them(job):
    need_module("numpy")
    used, truth = measure(
        job,
        """
        import numpy
        matrix = numpy.ones((600, 600))
        def multiply(name):
            with task(name):
                start, own = time.process_time(), time.thread_time()
                while time.process_time() < start + 0.5:
                    matrix @ matrix
                truth[name], truth[name + "_own"] = time.process_time() - start, time.thread_time() - own
        multiply("alone")
        began, over = threading.Event(), threading.Event()
        @task("idle")
        def idle():
            began.set()
            over.wait()
        together(idle, lambda: (began.wait(), multiply("beside"), over.set()))
        """,
        {"OPENBLAS_NUM_THREADS": 2, "OPENBLAS_THREAD_TIMEOUT": 4},
    )
    assert used["alone"].cpu_time == seconds(truth.alone)
    # A task that waits cannot be told from one whose own pool is at work, so beside one the figures may be withheld.
    assert used["beside"].cpu_time in (None, seconds(truth.beside))
    assert (used["idle"].cpu_time or 0) < 0.02
    if used["alone"].max_threads > 1:
        assert truth.alone_own < 0.9 * truth.alone
