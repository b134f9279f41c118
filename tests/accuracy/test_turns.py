"""A task never gets another's CPU. Where it cannot be told whose it is, it is left out or the figure is None."""

import sys

import pytest

from tests.accuracy.measuring import measure, moved, seconds
from tests.missing import need_module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other systems give less")


def assert_own_or_none(used, **truth):
    for name, cpu in truth.items():
        assert used[name].cpu_time in (None, seconds(cpu)), name


@pytest.mark.parametrize("ending_first", ["idle", "busy"])
@pytest.mark.parametrize("beginning_first", ["idle", "busy"])
@pytest.mark.component
def test_an_idle_greenlet_does_not_get_its_neighbours_cpu(job, beginning_first, ending_first):
    need_module("greenlet")
    used, _ = measure(
        job,
        f"""
        from greenlet import getcurrent, greenlet
        main = getcurrent()
        def work(name):
            with task(name):
                while (cpu := main.switch()) is not None:
                    burn(cpu), move(100, 0)
        both = {{name: greenlet(work) for name in ("idle", "busy")}}
        for name in sorted(both, key="{beginning_first}".__ne__):
            both[name].switch(name)
        both["busy"].switch(0.1)
        for name in sorted(both, key="{ending_first}".__ne__):
            both[name].switch(None)
        greenlet(task("alone")(burn)).switch(0.05)
        """,
    )
    assert_own_or_none(used, idle=0, busy=0.1)
    assert used["idle"].read_bytes in (None, 0)
    assert used["alone"].cpu_time == seconds(0.05)


@pytest.mark.component
def test_nor_does_an_idle_child_get_what_its_parent_does_in_another_greenlet_or_thread(job):
    need_module("greenlet")
    used, _ = measure(
        job,
        """
        from greenlet import getcurrent, greenlet
        with task("parent"):
            child = greenlet(instrument.bind(task("greenlet")(getcurrent().switch)))
            child.switch(), burn(0.1), child.switch()
            gate = threading.Barrier(2)
            thread = threading.Thread(target=instrument.bind(task("thread")(lambda: (gate.wait(), gate.wait()))))
            thread.start(), gate.wait(), burn(0.1), move(100, 0), gate.wait(), thread.join()
        """,
    )
    assert_own_or_none(used, greenlet=0)
    assert (used["thread"].cpu_time, moved(used["thread"])) == (seconds(0), (0, 0))
    assert used["parent"].cpu_time == pytest.approx(0.2, abs=0.02)


def test_nor_does_a_block_that_a_scheduler_of_the_programs_own_suspends(job):
    used, _ = measure(
        job,
        """
        import contextvars
        def work(name, cpu):
            with task(name):
                yield
                burn(cpu)
                yield
        busy, idle = ((contextvars.Context(), work(*each)) for each in (("busy", 0.1), ("idle", 0)))
        for context, steps in busy, idle, busy, idle, idle, busy:
            context.run(next, steps, None)
        with task("outer"):
            contextvars.Context().run(task("cannot yield")(burn), 0.05)
        """,
    )
    assert_own_or_none(used, idle=0, busy=0.1)
    assert used["cannot yield"].cpu_time == seconds(0.05)


@pytest.mark.parametrize("work", ["together(lambda: burn(0.03))", "pool.apply(burn, [0.03])", "run_burner(0.03)"])
def test_a_little_work_of_unknown_origin_goes_to_no_other_task(job, work):
    used, truth = measure(
        job,
        f"""
        gate = threading.Barrier(2)
        def one(name, function):
            with task(name):
                start = time.thread_time()
                gate.wait(), function(), gate.wait()
                truth[name] = time.thread_time() - start
        with FORK.Pool(1) as pool:
            together(lambda: one("causes", lambda: {work}), lambda: one("other", lambda: burn(0.002)))
        """,
        {"INSTRUMENT_SAMPLER": "off"},
    )
    assert_own_or_none(used, other=truth.other)
