"""With many tasks or subprocesses, edges read less. The figures must be as true as with a few."""

import pytest

from tests.accuracy.measuring import measure, mebibytes, moved, seconds
from tests.jobs import MiB

IDLE_CHILDREN = """
idle = [subprocess.Popen(["cat"], stdin=subprocess.PIPE) for _ in range(30)]
def worker(work):
    '''A child that is ready, and does the work when it is told to.'''
    command = burner(0.2, f"print(time.process_time(), flush=True); input(); {work}")
    child = subprocess.Popen(command, stdin=-1, stdout=-1)
    return child, float(child.stdout.readline())
"""


@pytest.mark.slow
def test_one_busy_subprocess_among_many_idle_ones_is_measured(job):
    used, truth = measure(
        job,
        IDLE_CHILDREN
        + """
with task("all"):
    child, before = worker("held = b'x' * (80 << 20); open(os.devnull, 'wb').write(held); print(flush=True); input()")
    with task("grows"):
        child.stdin.write(b"\\n"), child.stdin.flush(), child.stdout.readline()
    with task("ends"):
        truth["child"] = float(child.communicate(b"\\n")[0]) - before
    with task("idle"):
        pass
    for each in idle:
        with task("closing"):
            each.communicate()
""",
    )
    assert used["grows"].cpu_time + used["ends"].cpu_time == pytest.approx(truth.child, abs=0.06)
    assert (used["grows"].memory_growth, used["grows"].write_bytes) == (mebibytes(80), mebibytes(80))
    assert (used["grows"].max_children, used["idle"].max_children) == (31, 30)
    assert used["idle"].cpu_time < 0.02 and moved(used["idle"]) == (0, 0)
    assert used["grows"].start_memory - used["idle"].start_memory == pytest.approx(0, abs=12 * MiB)
    assert used["all"].cpu_time > truth.child


@pytest.mark.slow
def test_a_task_in_a_crowd_of_threads_gets_its_own_cpu_io_subprocess_and_peak(job):
    used, truth = measure(
        job,
        """
        barrier = threading.Barrier(61)
        def idle(name):
            with task(name):
                barrier.wait(), barrier.wait()
        def busy():
            barrier.wait()
            wait_for(lambda: barrier.n_waiting == 60)  # One that has just run may have started the subprocess.
            # What it cost to start the threads is shared out by a guess, at the next edge that reads everything.
            with task("settle"):
                time.sleep(0.05)
            with task("own"):
                start = time.thread_time()
                burn(0.001), move(MiB, 2 * MiB)
                truth["own"] = time.thread_time() - start
            with task("spike"):
                spike(60)
            with task("child"):
                truth["child"] = run_burner(0.3)
            barrier.wait()
        with task("all"):
            start = time.process_time()
            together(*map(instrument.bind, [busy, *(lambda n=n: idle(f"idle {n}") for n in range(60))]))
            truth["all"] = time.process_time() - start
        """,
    )
    assert (used["own"].cpu_time, moved(used["own"])) == (seconds(truth.own), (MiB, 2 * MiB))
    assert used["spike"].memory_growth == mebibytes(60)
    assert used["child"].cpu_time == pytest.approx(truth.child, abs=0.04)
    assert max(used[f"idle {n}"].cpu_time for n in range(60)) < 0.02
    assert used["all"].cpu_time == pytest.approx(truth.all + truth.child, abs=0.04)


@pytest.mark.slow
def test_a_subprocess_is_not_shared_with_idle_threads_however_many_there_are(job):
    """More than the sampler has places for, to note which thread's subprocesses ran."""
    used, truth = measure(
        job,
        """
        wait_for_sampler()
        barrier = threading.Barrier(251)
        def idle(name):
            with task(name):
                barrier.wait(), barrier.wait()
        def busy():
            barrier.wait()
            with task("child", interval="20ms"):
                truth["child"] = run_burner(1)
            barrier.wait()
        together(busy, *(lambda n=n: idle(f"idle {n}") for n in range(250)))
        """,
    )
    assert used["child"].cpu_time == pytest.approx(truth.child, abs=0.1)


def test_only_tasks_beside_another_are_overlapped_however_deep_they_lie(job):
    used, _ = measure(
        job,
        """
        def descend(level):
            with task(f"level {level}"):
                if level < 30:
                    descend(level + 1)
                if level == 20:
                    bound = instrument.bind(task("visitor")(lambda: None))
                    with task("inner"), task("innermost"):
                        together(bound)
                    with task("afterwards"):
                        pass
        descend(1)
        """,
    )
    assert {name for name, usage in used.items() if usage.overlapped} == {"inner", "innermost", "visitor"}
