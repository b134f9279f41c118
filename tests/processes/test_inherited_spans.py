"""A span belongs to its own thread, and in a fork to the nearest inherited span that is still open."""

import pytest

from tests.jobs import tree


def test_threads_that_run_one_after_another_each_have_their_own_name(job):
    recording = job.record("""
        import threading
        with profile("MainThread"): pass
        for number in range(30):
            name = f"thread {number}"
            decorate = (profile, monitored, lambda name: profile(name, {"slow path": None}))[number % 3]
            thread = threading.Thread(target=decorate(name)(lambda: None), name=name)
            thread.start()
            thread.join()
            wait_for(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
    """)
    rows = list(recording.rows())
    assert len(rows) == 31 and [row["thread"] for row in rows] == [row["name"] for row in rows]


POOLS = {"Pool": "context.Pool(1)", "executor": "ProcessPoolExecutor(1, context)"}


@pytest.mark.slow
@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_a_forked_pools_spans_are_not_children_of_a_span_that_has_ended(job, pool):
    recording = job.record(f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        context = multiprocessing.get_context("fork")

        def work(name):
            with monitored(name), profile("step"):
                pass

        def elsewhere(name):
            command = [sys.executable, "-c", f"import instrument; instrument.profile({{name!r}})(abs)(1)"]
            subprocess.run(command, env=os.environ | instrument.environ(), check=True)

        with monitored("job"):
            with profile("setup"), monitored("start"):
                pool = {pool}
                list(pool.map(work, ["during"]))
            list(pool.map(work, ["after setup"]))
            list(pool.map(elsewhere, ["subprocess"]))
        with pool:
            list(pool.map(work, ["after all"]))
    """)
    step = {"step": {}}
    job_spans = {"setup": {"start": {"during": step}}, "after setup": step, "subprocess": {}}
    assert tree(recording) == {"job": job_spans, "after all": step}
    assert sum(span.parent_id is None for span in recording.spans) == 2


def test_bind_keeps_its_span_in_a_fork_that_outlives_it(job):
    recording = job.record("""
        import multiprocessing
        context = multiprocessing.get_context("fork")
        go = context.Event()

        def work():
            go.wait()
            with profile("work"): pass

        with profile("submit"):
            worker = context.Process(target=instrument.bind(work))
            worker.start()
        go.set()
        worker.join()
    """)
    assert tree(recording) == {"submit": {"work": {}}}
