"""Makes seeded random calls of the OpenTelemetry tracing API, on whatever provider is set."""

import asyncio
import contextlib
import itertools
import threading
from random import Random

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

VALUES = [0, -7, 2**62, 0.5, True, False, "", "text", "é学🙂", "x" * 400, b"\0\xff", (), [1, 2], ("a", "b"), [0.5]]
KEYS = ["a", "b", "name", "cname", "http.route", "ключ", "error.type", "otel.scope.name"]
SCOPES = [
    ("plain",),
    ("plain", "1.0"),
    ("библиотека", "2", None, "https://example.invalid/schema"),
    ("tagged", None, None, None, {"pool": 3, "region": "é"}),
]
GIVEN = 1_500_000_000 * 10**9  # Long before this host booted.
numbers = itertools.count()


class Calls:
    def __init__(self, seed):
        self.random = Random(seed)
        self.spans = []

    def chance(self, share):
        return self.random.random() < share

    def attributes(self):
        return {self.random.choice(KEYS): self.random.choice(VALUES) for _ in range(self.random.randrange(4))}

    def time(self):
        return GIVEN + self.random.randrange(1000)

    def remote(self):
        ids = self.random.getrandbits(128), self.random.getrandbits(64)
        state = TraceState([("vendor", "1"), ("other", "b")] if self.chance(0.4) else [])
        return SpanContext(*ids, self.chance(0.8), TraceFlags(self.chance(0.8)), state)

    def target(self):
        if self.chance(0.1):
            return trace.INVALID_SPAN_CONTEXT
        return self.random.choice(self.spans).get_span_context() if self.spans and self.chance(0.5) else self.remote()

    def arguments(self):
        found = {"attributes": {"n": next(numbers)} | self.attributes()}
        parents = [*self.spans[-3:], trace.NonRecordingSpan(self.remote()), trace.INVALID_SPAN]
        optional = {
            "context": self.random.choice([Context(), *map(trace.set_span_in_context, parents)]),
            "kind": self.random.choice(list(SpanKind)),
            "links": [Link(self.target(), self.attributes()) for _ in range(self.random.randrange(4))],
            "start_time": self.time(),
            "record_exception": False,
            "set_status_on_exception": False,
        }
        return found | {key: value for key, value in optional.items() if self.chance(0.2)}

    def block(self, depth=0):
        for _ in range(self.random.randrange(2, 6)):
            self.change(
                trace.get_current_span() if self.chance(0.6) or not self.spans else self.random.choice(self.spans)
            )
            if depth < 3 and self.chance(0.5):
                with contextlib.suppress(*[Exception, KeyboardInterrupt][: self.random.randrange(3)]):
                    self.span(lambda: self.block(depth + 1))
        if self.chance(0.2):
            raise self.random.choice([ValueError("é"), KeyError(), asyncio.QueueFull(), KeyboardInterrupt()])

    def span(self, inside):
        tracer = trace.get_tracer(*self.random.choice(SCOPES))
        name, arguments = self.random.choice(["GET", "", "étape", "a/b"]), self.arguments()

        async def coroutine():
            inside()

        match self.random.randrange(8):
            case 0:
                self.keep(tracer.start_span(name, **arguments))
            case 1:
                with self.keep(tracer.start_span(name, **arguments)):
                    inside()
            case 2:
                with trace.use_span(self.keep(tracer.start_span(name, **arguments)), end_on_exit=self.chance(0.5)):
                    inside()
            case 3:
                tracer.start_as_current_span(name, **arguments)(inside)()
            case 4:
                with contextlib.suppress(StopIteration):
                    tracer.start_as_current_span(name, **arguments)(coroutine)().send(None)
            case _:
                with tracer.start_as_current_span(name, end_on_exit=self.chance(0.9), **arguments) as span:
                    self.keep(span)
                    inside()

    def keep(self, span):
        self.spans.append(span)
        return span

    def change(self, span):
        match self.random.randrange(11):
            case 0:
                span.set_attribute(self.random.choice(KEYS), self.random.choice(VALUES))
            case 1:
                span.set_attributes(self.attributes())
            case 2:
                span.add_event("évent", self.attributes(), self.time() if self.chance(0.3) else None)
            case 3:
                span.add_link(self.target(), self.attributes())
            case 4:
                span.update_name("renamed")
            case 5:
                span.set_status(self.random.choice(list(StatusCode)), self.random.choice([None, "one", "two"]))
            case 6:
                span.set_status(Status(self.random.choice(list(StatusCode)), self.random.choice([None, "three"])))
            case 7:
                span.record_exception(OSError(2, "gone"), self.attributes(), escaped=self.chance(0.5))
            case 8 if self.chance(0.5):
                ending = threading.Thread(target=span.end)
                ending.start()
                ending.join()
            case 9 if self.chance(0.5):
                span.end(4 * GIVEN // 3 + self.random.randrange(1000))


for seed in range(150):
    calls = Calls(seed)
    with contextlib.suppress(Exception, KeyboardInterrupt):
        calls.block()
    assert trace.get_current_span() is trace.INVALID_SPAN
    for each in calls.spans:
        each.end()
