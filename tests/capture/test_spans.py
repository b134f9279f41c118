"""`profile` and `mark` as context manager and as an OpenTelemetry span."""

import asyncio
import pickle
import random
import threading

import pytest
from opentelemetry import baggage, context, propagate, trace
from opentelemetry.trace import Status, StatusCode

from instrument import iterate, mark, monitored, profile
from instrument.testing import capture
from tests.jobs import named, tree


def test_spans_nest_and_share_a_trace():
    with capture() as captured:
        with profile("job"):
            with profile("load"):
                pass
            with profile("fit"), profile("step"):
                pass
        with profile("other"):
            pass
    assert tree(captured) == {"job": {"load": {}, "fit": {"step": {}}}, "other": {}}
    job, step = named(captured, "job"), named(captured, "step")
    assert job.start_time <= step.start_time <= step.end_time <= job.end_time
    assert job.trace_id == step.trace_id != named(captured, "other").trace_id


def test_our_span_is_the_current_span_with_a_real_context():
    with capture() as captured:
        token = context.attach(baggage.set_baggage("tenant", "a"))
        with profile("job") as span:
            assert isinstance(span, trace.Span)
            assert trace.get_current_span() is span
            assert span.is_recording()
            assert baggage.get_baggage("tenant") == "a"
            propagate.inject(headers := {})
        context.detach(token)
        assert not span.is_recording()
        assert trace.get_current_span() is trace.INVALID_SPAN
    (job,) = captured.spans
    assert headers["traceparent"] == f"00-{job.trace_id:032x}-{job.span_id:016x}-01"


def test_a_remote_parent_is_continued_with_its_state():
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=7"}
    with capture() as captured:
        token = context.attach(propagate.extract(headers))
        with profile("job"), profile("step"):
            propagate.inject(passed := {})
        context.detach(token)
    assert (named(captured, "job").trace_id, named(captured, "job").parent_id) == (int("a" * 32, 16), int("b" * 16, 16))
    assert passed["tracestate"] == "vendor=7"


def test_every_method_of_a_span_reaches_the_recording():
    other = trace.SpanContext(5, 6, is_remote=False)
    with capture() as captured:
        with profile("draft", {"rows": 10, "cached": True}) as span:
            span.set_attribute("cached", False)
            span.set_attributes({"ratio": 0.5})
            span.add_event("halfway", {"n": 1})
            span.add_link(other, {"why": "input"})
            span.record_exception(KeyError("k"))
            span.set_status(Status(StatusCode.ERROR, "bad"))
            span.update_name("final")
        span.set_attribute("too late", 1)
    (span,) = captured.spans
    assert (span.name, span.status) == ("final", "error")
    assert span.attributes == {"rows": 10, "cached": False, "ratio": 0.5}
    assert [event.name for event in span.events] == ["halfway", "exception"]
    assert span.links == ((5, 6, {"why": "input"}),)


def test_ok_is_final_and_end_counts_once():
    with capture() as captured, profile("job") as span:
        span.set_status(StatusCode.OK)
        span.set_status(StatusCode.ERROR, "later")
        span.end()
        assert [(s.ended, s.status) for s in captured.spans] == [(True, "ok")]
        ended = captured.spans[0].end_time
    assert [span.end_time for span in captured.spans] == [ended]
    assert trace.get_current_span() is trace.INVALID_SPAN


def test_extra_data_names_and_colours_a_span_as_in_ray():
    with capture() as captured:
        with profile("task", extra_data={"name": "shown", "cname": "good"}):
            pass
        with profile("task") as span:
            span.set_extra_data({"name": "later", "rows": 3})
    first, second = captured.spans
    assert (first.name, first.attributes["cname"], first.attributes["instrument.event_type"]) == (
        "shown",
        "good",
        "task",
    )
    assert (second.name, second.attributes["rows"]) == ("later", 3)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (ValueError("bad \udcff"), "ValueError"),
        (Unprintable(), f"{__name__}.Unprintable"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (SystemExit(3), "SystemExit"),
        (SystemExit(0), None),
        (GeneratorExit(), None),
        (asyncio.CancelledError(), None),
    ],
)
def test_an_exception_passes_through_and_is_recorded_if_it_is_a_failure(error, kind):
    with capture() as captured, pytest.raises(type(error)) as raised, profile("job"):
        raise error
    assert raised.value is error
    assert error.__context__ is None
    (span,) = captured.spans
    assert (span.error_type, span.status) == (kind, "error" if kind else "unset")
    assert [event.attributes["exception.type"] for event in span.events] == [kind] * bool(kind)
    assert all("raise error" in event.attributes["exception.stacktrace"] for event in span.events)


@pytest.mark.parametrize("arguments", [(1,), (None,), (b"x",), (len,), ("x", [1]), ("x", "y"), ("x", b"y")])
def test_misuse_is_a_type_error_at_once(arguments):
    with capture() as captured:
        for function in (profile, mark):
            with pytest.raises(TypeError):
                function(*arguments)
    assert captured.spans == captured.marks == []


def test_one_profile_object_can_be_used_again_nested_and_from_threads():
    step = profile("step")
    together = threading.Barrier(4)

    def work():
        with step:
            together.wait(30)

    with capture() as captured:
        with step, step:
            pass
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert tree(captured) == {"step": {"step": {}}}
    assert len({span.span_id for span in captured.spans if span.ended}) == 6
    assert pickle.loads(pickle.dumps(step)).label == "step"


def test_ids_do_not_follow_the_programs_seed_or_disturb_it():
    with capture() as captured:
        for _ in range(2):
            random.seed(0)
            with profile("job"):
                assert random.random() == random.Random(0).random()
    assert len({span.trace_id for span in captured.spans}) == 2


def test_a_mark_is_an_event_inside_a_span_and_stands_alone_outside():
    with capture() as captured:
        mark("before", {"n": 1})
        with profile("job"):
            mark("inside")
    (job,) = captured.spans
    assert [(m.name, m.span_id, m.attributes) for m in captured.marks] == [
        ("before", None, {"n": 1}),
        ("inside", job.span_id, {}),
    ]
    assert [event.name for event in job.events] == ["inside"]


def test_a_generator_that_yields_inside_a_span_can_be_closed_anywhere(caplog):
    def numbers():
        with profile("inside"):
            yield 1

    with capture() as captured:
        with profile("first"):
            next(one := numbers())
            next(two := numbers())
        with profile("second") as second:
            one.close()
            assert trace.get_current_span() is second
        closer = threading.Thread(target=two.close)
        closer.start()
        closer.join()
        assert trace.get_current_span() is trace.INVALID_SPAN
    assert all(span.ended for span in captured.spans)
    assert named(captured, "second").parent_id is None
    assert not caplog.records


def test_iterate_times_the_wait_for_each_item_and_not_its_use():
    def loader():
        yield from "ab"

    async def stream():
        yield "c"

    async def consume():
        return [item async for item in iterate("stream", stream())]

    with capture() as captured:
        with profile("epoch"):
            for _ in iterate("load", loader()):
                with profile("compute"):
                    pass
        assert asyncio.run(consume()) == ["c"]
        with pytest.raises(TypeError):
            iterate("load", 5)
    assert tree(captured) == {"epoch": {"load": {}, "compute": {}}, "stream": {}}
    # The wait that finds the end is a wait too.
    assert [span.status for span in captured.spans if span.name == "load"] == ["unset"] * 3


def test_a_timeout_raised_by_a_signal_handler_inside_our_code_is_not_lost(job):
    job.record(
        """
        def expire(*arguments): raise TimeoutError
        signal.signal(signal.SIGALRM, expire)
        with profile("start"): pass
        # A function, because in Python 3.13 the jump back in a loop is outside the `try` around it.
        def until_it_expires(attempt):
            signal.setitimer(signal.ITIMER_REAL, 0.0002 + attempt * 1e-6)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                with profile("step", {"n": None} if attempt % 2 else None): pass
        for attempt in range(200):
            with profile("attempt"):
                try:
                    until_it_expires(attempt)
                    time.sleep(0.01)
                    sys.exit("a timeout was swallowed")
                except TimeoutError:
                    pass
        """,
        {"_INSTRUMENT_STRICT": None},
    )
    assert job.report()["attempt"]["count"] == 200


def test_iterate_goes_on_after_an_error_if_its_source_does():
    class Feed:
        def __init__(self):
            self.items = map(int, ["1", "bad", "3"])

        def __aiter__(self):
            return self

        async def __anext__(self):
            return next(self.items)

    async def consume(items):
        first = await anext(items)
        with pytest.raises(ValueError):
            await anext(items)
        return first, await anext(items)

    with capture():
        items = iterate("load", Feed().items)
        with pytest.raises(ValueError):
            list(items)
        assert list(items) == [3]
        assert asyncio.run(consume(iterate("feed", Feed()))) == (1, 3)


def test_a_base_exception_that_is_no_cancellation_is_an_error():
    class Panic(BaseException):
        pass

    with capture() as captured, pytest.raises(Panic), profile("native"):
        raise Panic
    assert captured.spans[0].attributes["error.type"].endswith("Panic")


def test_only_profile_takes_its_name_from_an_attribute():
    with capture() as captured:
        mark("greeted", {"name": "x"})
        with monitored("greet", attributes={"name": "x"}), profile("event", {"name": "shown"}):
            pass
    assert (tree(captured), captured.marks[0].name) == ({"greet": {"shown": {}}}, "greeted")


@pytest.mark.slow
def test_the_programs_memory_does_not_grow_with_the_number_of_names(job):
    job.run(
        """
        import gc
        from opentelemetry import trace

        def blocks_after(numbers):
            for number in numbers:
                name = f"item {number}"
                with monitored(name), profile(name), instrument.library(name)(name):
                    mark(name)
                    with trace.get_tracer(name).start_as_current_span(name) as span:
                        span.itself = span
            gc.collect()
            return sys.getallocatedblocks()

        before = blocks_after(range(1000))
        assert blocks_after(range(1000, 5000)) - before < 2000
        """,
        {"OTEL_PYTHON_TRACER_PROVIDER": "instrument", "INSTRUMENT_SAMPLER": "off"},
    )
