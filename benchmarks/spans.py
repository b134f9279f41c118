"""The cost of spans and tasks in the program's thread, each beside its peer. `speed.py` runs these."""

import asyncio
import contextlib
import os
import statistics
import threading
import time
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import instrument
from instrument import monitored, profile

ROUNDS = 15
SCHEMA = "https://opentelemetry.io/schemas/1.11.0"


class Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def sdk_provider():
    """Its queue is large enough to drop nothing."""
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Discard(), max_queue_size=1 << 20))
    return provider


def sdk_span():
    """Not from the global provider, so our spans stay our own."""
    return sdk_provider().get_tracer("peer").start_as_current_span


def compare(*loops, clock=time.thread_time):
    """Median seconds for each iteration of each `(loop, count)`, taking turns so that drift hits all alike."""
    times = [[] for _ in loops]
    for _ in range(ROUNDS + 1):
        for found, (loop, count) in zip(times, loops, strict=True):
            began = clock()
            loop(count)
            found.append((clock() - began) / count)
    return [statistics.median(found[1:]) for found in times]


def blocks(span):
    def loop(count):
        with span("parent"):
            for _ in range(count):
                with span("step"):
                    pass

    return loop


def calls(function):
    def loop(count):
        for _ in range(count):
            function()

    return loop


def nothing():
    pass


def plain():
    return compare((blocks(profile), 50_000), (blocks(sdk_span()), 3000))


def roots():
    def loop_of(span):
        def loop(count):
            for _ in range(count):
                with span("step"):
                    pass

        return loop

    return compare((loop_of(profile), 50_000), (loop_of(sdk_span()), 3000))


def with_attributes():
    peer = sdk_span()

    def ours(count):
        for index in range(count):
            with profile("step", {"index": index, "phase": "train", "rate": 0.01}):
                pass

    def theirs(count):
        for index in range(count):
            with peer("step", attributes={"index": index, "phase": "train", "rate": 0.01}):
                pass

    return compare((ours, 50_000), (theirs, 3000))


def not_ascii():
    peer = sdk_span()

    def ours(count):
        for index in range(count):
            with profile("étape", {"index": index, "ville": "Besançon", "段階": "学習"}):
                pass

    def theirs(count):
        for index in range(count):
            with peer("étape", attributes={"index": index, "ville": "Besançon", "段階": "学習"}):
                pass

    return compare((ours, 50_000), (theirs, 3000))


def with_a_list():
    peer = sdk_span()

    def ours(count):
        for index in range(count):
            with profile("step", {"shape": [index, 3, 224, 224]}):
                pass

    def theirs(count):
        for index in range(count):
            with peer("step", attributes={"shape": [index, 3, 224, 224]}):
                pass

    return compare((ours, 50_000), (theirs, 3000))


def setting_attributes():
    def loop_of(span):
        def loop(count):
            for index in range(count):
                with span("step") as step:
                    step.set_attribute("index", index)
                    step.set_attribute("loss", 0.25)

        return loop

    return compare((loop_of(profile), 50_000), (loop_of(sdk_span()), 3000))


def raising():
    def look_up(key):
        return {}[key]

    def loop_of(span):
        def loop(count):
            for index in range(count):
                with contextlib.suppress(KeyError), span("step"):
                    look_up(index)

        return loop

    return compare((loop_of(profile), 5000), (loop_of(sdk_span()), 500))


def under_a_provider():
    trace.set_tracer_provider(sdk_provider())
    return compare((blocks(profile), 3000), (blocks(trace.get_tracer("peer").start_as_current_span), 3000))


def as_the_provider(with_details):
    """`start_as_current_span`, bare or as an instrumentation calls it."""
    from instrument.integrations.opentelemetry import enable

    enable()

    def loop_of(span):
        def loop(count):
            for index in range(count):
                attributes = {"http.method": "GET", "http.url": "http://shop/orders", "index": index}
                with span("GET", kind=trace.SpanKind.CLIENT, attributes=attributes) as request:
                    if request.is_recording():
                        request.set_attribute("http.status_code", 200)

        return loop if with_details else blocks(span)

    ours = trace.get_tracer("opentelemetry.instrumentation.requests", "1.0", schema_url=SCHEMA).start_as_current_span
    return compare((loop_of(ours), 20_000), (loop_of(sdk_span()), 3000))


def as_decorator():
    return compare((calls(profile("step")(nothing)), 50_000), (calls(sdk_span()("step")(nothing)), 3000))


def in_coroutine():
    def loop_of(span):
        @span("step")
        async def step():
            pass

        async def steps(count):
            for _ in range(count):
                await step()

        return lambda count: asyncio.run(steps(count))

    return compare((loop_of(profile), 50_000), (loop_of(sdk_span()), 3000))


def in_threads():
    def loop_of(span):
        def loop(count):
            threads = [threading.Thread(target=blocks(span), args=(count // 8,)) for _ in range(8)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

        return loop

    return compare((loop_of(profile), 160_000), (loop_of(sdk_span()), 8000), clock=time.process_time)


def when_off():
    instrument.configure(enabled=False)
    null = contextlib.nullcontext()

    def null_span(name, extra_data=None):
        return null

    return compare((blocks(profile), 200_000), (blocks(null_span), 200_000))


def empty_task():
    return compare((calls(monitored(nothing)), 2000), (blocks(sdk_span()), 3000))


def beside_viztracer():
    from viztracer import VizTracer

    tracer = VizTracer(verbose=0, max_stack_depth=-1, log_sparse=True)
    tracer.start()
    tracer.pause()

    def theirs(count):
        tracer.resume()
        blocks(tracer.log_event)(count)
        tracer.pause()

    return compare((blocks(profile), 50_000), (theirs, 10_000))


def beside_parsl(sampler, mebibytes):
    """On the wall clock: most of the cost of a monitor process is waiting for it."""
    from parsl_peer import under_parsl_monitor

    ballast = b"x" * (mebibytes << 20)
    ours = calls(monitored(sampler=sampler)(nothing))
    found = compare(
        (ours, 2000 if sampler == "shared" else 20), (calls(under_parsl_monitor(nothing)), 3), clock=time.perf_counter
    )
    del ballast
    return found


def tail():
    """The median, the 99.9th percentile and the most, in seconds, with one reading of the clock in each."""

    def percentiles(span, count):
        clock, costs = time.perf_counter_ns, []
        with span("parent"):
            for _ in range(count):
                began = clock()
                with span("step"):
                    pass
                costs.append(clock() - began)
        costs.sort()
        return [costs[int(share * (count - 1))] / 1e9 for share in (0.5, 0.999, 1)]

    return percentiles(profile, 1_000_000), percentiles(sdk_span(), 50_000)


def bytes_on_disk():
    count = 1_000_000
    blocks(profile)(count)
    return sum(path.stat().st_size for path in Path(os.environ["INSTRUMENT_DIR"]).rglob("p-*.seg")) / count
