"""What happens at a chosen moment inside a task's edge."""

import sys

import pytest

from tests.accuracy.measuring import in_plain_python, measure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other systems give less")


@pytest.mark.parametrize("work", ["block", "generator"])
def test_an_interrupt_at_any_call_of_ours_leaves_no_task_open(job, work):
    _, truth = measure(
        job,
        f"""
        import contextvars, inspect, itertools
        def block():
            with monitored("outer"), monitored("inner"):
                pass
        @monitored
        def steps():
            yield 1
        def generator():
            list(steps())

        def interrupt(frame, event, argument):
            # Nothing written in Python can guard the first instruction of `__exit__`. And on 3.10 a tracer's
            # exception, unlike a signal's, skips the handlers of a generator that is being resumed.
            if frame.f_code.co_name == "__exit__" or frame.f_code.co_flags & inspect.CO_GENERATOR:
                return
            if frame.f_globals["__name__"].startswith("instrument.") and next(calls) == at:
                truth["at"].append(frame.f_code.co_name)
                raise KeyboardInterrupt

        {work}()
        truth.update(at=[], left_open=[])
        for at in itertools.count():
            calls = itertools.count()
            sys.settrace(interrupt)
            try:
                {work}()
            except KeyboardInterrupt:
                pass
            sys.settrace(None)
            probe = monitored("probe")
            contextvars.Context().run(lambda: (probe.__enter__(), probe.__exit__(None, None, None)))
            if probe.usage.overlapped:
                truth["left_open"].append(truth["at"][-1])
            if truth["left_open"] or len(truth["at"]) == at:
                break
        """,
        in_plain_python(job) | {"INSTRUMENT_SAMPLER": "off"},
    )
    assert truth.left_open == []
    assert len(truth.at) > 50


def test_one_thread_uses_no_more_cpu_than_time_however_slow_the_reading(job):
    used, _ = measure(
        job,
        """
        with task("first"):
            from instrument._capture.usage import edges
        read = edges.process_usage
        edges.process_usage = lambda: (burn(0.02), read(), burn(0.02))[1]
        with task("empty"):
            pass
        """,
        in_plain_python(job),
    )
    assert 0.04 < used["empty"].cpu_time < used["empty"].wall_time - 0.03


def test_a_generator_whose_task_could_not_begin_runs_with_one_warning(job):
    done = job.run(
        """
        with monitored("first"):
            from instrument._capture.usage import edges
        edges.has_children = lambda: os.close(-1)
        print(list(monitored(lambda: (yield from range(3)))()))
        """,
        in_plain_python(job),
    )
    assert done.stdout == "[0, 1, 2]\n"
    assert "starting a task" in done.stderr and done.stderr.count("instrument:") == 1
