"""Exceptions that pass many spans, come from a signal handler, or are described in a stack trace."""

import asyncio
import gc
import re
import sys
import threading
import traceback
import weakref

import pytest
from opentelemetry import baggage, context, trace

from instrument import mark, monitored, profile
from instrument.testing import capture
from tests.jobs import named, tree


def stack_of(span):
    return span.events[-1].attributes["exception.stacktrace"]


def test_a_stack_trace_reads_as_pythons_own():
    def descend(depth):
        return descend(depth - 1) if depth else {}["key"]

    with capture() as captured, pytest.raises(OSError) as raised, profile("job"):
        try:
            try:
                descend(10)
            except KeyError as error:
                raise ValueError("two\nlines") from error
        except ValueError:
            raise OSError  # noqa: B904
    expected = re.sub(r"(?m)^ +[~^]+\n", "", "".join(traceback.format_exception(raised.value)))
    assert stack_of(captured.spans[0]) == expected


@pytest.mark.skipif(sys.version_info < (3, 11), reason="groups and notes came with Python 3.11")
def test_the_members_of_a_group_and_notes_are_in_the_stack_trace():
    member = KeyError("inner")
    member.add_note("a note")
    with capture() as captured, pytest.raises(Exception, match="many"), profile("job"):
        raise ExceptionGroup("many", [member] + [ValueError()] * 5 + [OSError(n) for n in range(99)])  # noqa: F821
    stack = stack_of(captured.spans[0])
    assert "| KeyError: 'inner'\n  | a note\n" in stack and stack.endswith("more exceptions\n")


@pytest.mark.parametrize("decorate", [profile, monitored], ids=["profile", "monitored"])
@pytest.mark.parametrize("chains", [False, True], ids=["as it is", "raised anew at each level"])
def test_what_is_recorded_of_a_deep_exception_grows_with_the_depth_and_no_faster(decorate, chains):
    @decorate("level")
    def ping(depth):
        try:
            return pong(depth)
        except LookupError as error:
            if chains:
                raise LookupError("the bottom") from error
            raise

    def pong(depth):
        return ping(depth - 1) if depth else {}["the bottom"]

    def stacks(depth):
        with capture() as captured, pytest.raises(LookupError):
            ping(depth)
        assert [span.status for span in captured.spans] == ["error"] * (depth + 1)
        return [stack_of(span) for span in captured.spans]

    shallow, deep = stacks(25), stacks(250)
    assert all("the bottom" in stack.splitlines()[-1] for stack in deep)
    assert sum(map(len, deep)) < 25 * sum(map(len, shallow)) and max(map(len, deep)) < 2 * max(map(len, shallow))


def test_an_exception_is_not_kept_alive_nor_taken_for_an_earlier_one():
    class Tensor:
        pass

    def fail(number, tensor):
        raise KeyError(number)

    with capture() as captured, profile("loop"):
        gc.disable()
        try:
            for number in range(40):
                alive = weakref.ref(tensor := Tensor())
                try:
                    with profile("step"):
                        fail(number, tensor)
                except KeyError:
                    del tensor
                assert alive() is None
        finally:
            gc.enable()
    assert [stack_of(span).splitlines()[-1] for span in captured.spans[1:]] == [f"KeyError: {n}" for n in range(40)]


@pytest.mark.slow
def test_a_recursion_error_passes_unchanged_and_every_span_ends(job):
    job.record("""
        from opentelemetry import trace
        def block():
            with profile("level", {"n": None} if odd else None) as span:
                span.set_attribute("a", 1)
                mark("here")
                block()
        def task():
            with monitored("level"):
                task()
        @profile("level")
        def decorated():
            decorated()
        @monitored("level")
        def generator():
            yield from generator()
        def below(frames, function):
            return below(frames - 1, function) if frames else function()
        instrument.configure(sampler="off")
        sys.setrecursionlimit(150)
        # The first is also the program's first span. The limit falls on another of our calls each time.
        for frames in (135, *range(12)):
            for function in (block, task, decorated, lambda: next(generator())):
                odd = frames % 2
                try:
                    below(frames, function)
                except RecursionError as error:
                    assert error.__context__ is None, function
                assert trace.get_current_span() is trace.INVALID_SPAN, function
        sys.setrecursionlimit(1000)
        with monitored("afterwards") as last:
            pass
        assert last.usage.overlapped is False
    """)
    spans = [span for span in job.load().spans if span.name == "level"]
    assert len(spans) > 2000 and all(span.ended for span in spans)
    assert sum(span.error_type != "RecursionError" for span in spans) <= 2 * 13 * 4  # The deepest have no room.


# A real handler runs at one point of our code after another: wherever a function is entered or returns from C.
EVERY_POINT = """
        import inspect, itertools
        from opentelemetry import trace
        class Timeout(Exception):
            pass
        def ring(number, frame):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            raise raised
        def interrupt(work, point, kind):
            global raised
            raised, points = kind("from the handler"), itertools.count()
            def watch(frame, event, argument):
                # Python runs no handler as it closes a generator, and ignores any exception in a finalizer.
                entered = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
                if (entered or event == "c_return") and frame.f_code.co_name != "__del__" and next(points) == point:
                    sys.setprofile(None)
                    signal.raise_signal(signal.SIGALRM)
            signal.signal(signal.SIGALRM, ring)
            try:
                sys.setprofile(watch)
                work()
                sys.setprofile(None)
            except kind as error:
                assert error is raised
                return True
            assert next(points) <= point, "swallowed:\\n" + "".join(__import__("traceback").format_exception(raised))
        class Value:
            def __str__(self):
                return "text"
"""


@pytest.mark.slow
def test_what_a_signal_handler_raises_reaches_the_program_wherever_it_runs(job):
    job.run(
        f"""{EVERY_POINT}
        @monitored(on_finish=lambda usage: str(Value()))
        def numbers():
            yield 1
        def work():
            with monitored("task", attributes={{"value": Value()}}, on_finish=lambda usage: str(Value())) as task:
                task.set_attribute("late", [Value()])
                mark("here", {{"nested": {{"a": Value()}}}})
                list(instrument.iterate("wait", numbers()))
                try:
                    with profile("fails"):
                        raise ZeroDivisionError(Value())
                except ZeroDivisionError:
                    pass
            instrument.environ(), instrument.bind(len)("")
        instrument.configure(sampler="off")
        work()
        import contextvars
        from instrument._capture import task
        # Plain Python has many times the points, so there it tries every seventh.
        points = itertools.count(0, 7 if task.__file__.endswith(".py") else 1)
        kinds, kept = itertools.cycle((Timeout, TimeoutError, ValueError, RuntimeError)), []
        while contextvars.Context().run(interrupt, work, point := next(points), next(kinds)):
            kept.append(raised)  # Or its generator would be finalized in the midst of a later try.
        assert point > 200
        """,
        {"_INSTRUMENT_STRICT": None},
    )


@pytest.mark.slow
def test_nor_is_it_lost_as_the_recording_starts_or_a_segment_fills(job):
    job.run(
        f"""{EVERY_POINT}
        def work():
            with monitored("first"), profile("large", {{"text": "x" * 30_000}}):
                pass
        instrument.configure(sampler="off")
        import ctypes, json, instrument._capture.session.recorder  # Signals wait while we import.
        for point in itertools.count(0, 151):
            if not (child := os.fork()):
                interrupted = interrupt(work, point, TimeoutError)
                with profile("afterwards") as span:
                    assert span.is_recording()
                sys.exit(0 if interrupted else 3)
            if status := os.waitstatus_to_exitcode(os.wait()[1]):
                assert status == 3 and point > 500, point
                break
        """,
        {"_INSTRUMENT_STRICT": None},
    )


def test_an_exception_that_another_thread_raises_in_this_one_is_not_lost(job):
    job.run(
        """
        import ctypes, threading
        class Timeout(Exception):
            pass
        sys.setswitchinterval(0.0002)
        def expire():
            wait_for(lambda: started)
            main = ctypes.c_ulong(threading.main_thread().ident)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(Timeout))
        def until_it_expires(thread):
            global started
            started = False
            thread.start()
            started = True
            while thread.is_alive():
                with profile("step", {"n": None}): pass
            time.sleep(0.01)
        mark("start")
        # The threads are kept, because freeing one runs a weak reference's callback, which would swallow the exception.
        for thread in (threads := [threading.Thread(target=expire) for _ in range(60)]):
            try:
                until_it_expires(thread)
                sys.exit("a timeout was swallowed")
            except Timeout:
                pass
        """,
        {"_INSTRUMENT_STRICT": None},
    )


@pytest.mark.parametrize("with_baggage", [False, True])
def test_spans_that_were_closed_from_another_thread_are_nobodys_parent(with_baggage):
    def numbers():
        with monitored("outer"), profile("inner"):
            yield 1

    with capture() as captured:
        with profile("job") as job:
            next(generator := numbers())
            if with_baggage:
                context.attach(baggage.set_baggage("tenant", "a"))
            closer = threading.Thread(target=generator.close)
            closer.start()
            closer.join()
            assert with_baggage or trace.get_current_span() is job
            with monitored("next"):
                assert baggage.get_baggage("tenant") == ("a" if with_baggage else None)
            mark("here")
        assert trace.get_current_span() is trace.INVALID_SPAN
    assert tree(captured) == {"job": {"outer": {"inner": {}}, "next": {}}}
    assert captured.marks[0].name == "here" and not named(captured, "next").usage.overlapped


@pytest.mark.parametrize("opens", [profile, monitored], ids=["profile", "monitored"])
def test_nor_is_one_that_a_new_task_closed_as_asyncio_closes_a_dropped_generator(opens):
    async def stream():
        async with opens("stream"):
            yield 1

    async def main():
        with profile("job") as job:
            await anext(items := stream())
            await asyncio.create_task(items.aclose())
            assert trace.get_current_span() is job
            with profile("next"):
                later = asyncio.create_task(background())
        await later

    async def background():
        with profile("outlives its parent"):
            pass

    with capture() as captured:
        asyncio.run(main())
    assert tree(captured) == {"job": {"stream": {}, "next": {"outlives its parent": {}}}}
