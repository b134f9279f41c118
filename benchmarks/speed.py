"""What instrument costs, beside its peers in the same run. `make bench` runs this; use an idle machine."""

import importlib.util
import platform
import statistics
import sys

import export
import start
import views
from harness import fresh, print_table

from instrument._capture.core import hot
from instrument._units import duration

SDK = "an SDK span"


def row(what, against, times, *, cheaper=None, at_most=None):
    """A target is either so many times `cheaper`, or `at_most` that share of the peer."""
    ours, peer = times
    ratio = f"{peer / ours:,.1f}× cheaper" if at_most is None else f"{ours / peer:.2f}"
    target = f"{cheaper}×" if cheaper else f"≤ {at_most}" if at_most else ""
    missed = (cheaper and peer / ours < cheaper) or (at_most and ours / peer > at_most)
    print(f"  {what}: {ratio}", file=sys.stderr)
    return [what, duration(ours), against, duration(peer), ratio, target + " MISSED" * bool(missed)]


def have(module):
    if not (found := importlib.util.find_spec(module)):
        print(f"  {module} is not installed, so its rows are left out", file=sys.stderr)
    return found


def spans():
    yield row("a span", f"{SDK} with a batch processor", fresh("spans", "plain"), cheaper=20)
    yield row("a root span", "the same in the SDK", fresh("spans", "roots"), cheaper=20)
    yield row("with three attributes", "the same in the SDK", fresh("spans", "with_attributes"), cheaper=15)
    yield row(
        "with names and values that are not ASCII", "the same in the SDK", fresh("spans", "not_ascii"), cheaper=15
    )
    yield row("with a list attribute", "the same in the SDK", fresh("spans", "with_a_list"), cheaper=10)
    yield row("with two `set_attribute`", "the same in the SDK", fresh("spans", "setting_attributes"), cheaper=10)
    yield row("that raises, with its stack trace", "the same in the SDK", fresh("spans", "raising"), cheaper=4)
    yield row(
        "under the program's own provider", "that provider's span", fresh("spans", "under_a_provider"), at_most=1.25
    )
    for what, detailed in (("`start_as_current_span` of our provider", False), ("the same, as for HTTP", True)):
        yield row(what, "the same in the SDK", fresh("spans", "as_the_provider", detailed), cheaper=8)
    yield row("as a decorator", "the same in the SDK", fresh("spans", "as_decorator"), cheaper=15)
    yield row("in a coroutine", "the same in the SDK", fresh("spans", "in_coroutine"), cheaper=15)
    yield row("in 8 threads, all CPU", "the same in the SDK", fresh("spans", "in_threads"))
    yield row("a span in plain Python", SDK, fresh("spans", "plain", plain_python=True), cheaper=6)
    yield row("a span when off", "a shared null context manager", fresh("spans", "when_off"), at_most=1)
    if have("viztracer"):
        yield row("a span", "viztracer's `log_event`", fresh("spans", "beside_viztracer"))
    ours, peer = fresh("spans", "tail")
    yield row("a span's 99.9th percentile", "the SDK's", (ours[1], peer[1]))
    yield row("the slowest of a million spans", "the SDK's slowest of 50,000", (ours[2], peer[2]))


def tasks():
    yield row("an empty task", SDK, fresh("spans", "empty_task"), at_most=1.5)
    if have("parsl"):
        yield row("an empty task", "Parsl's monitor", fresh("spans", "beside_parsl", "shared", 0), cheaper=300)
        times = fresh("spans", "beside_parsl", "per-task", 2048)
        yield row("the same, `per-task`, in a 2 GB program", "Parsl's monitor", times, cheaper=5)


def the_rest():
    for kind, found in export.measure().items():
        times = found["instrument"], found["sdk"]
        yield row(f"all CPU for 200,000 spans over OTLP, {kind}", "the SDK and its exporter", times, at_most=0.7)
    rounds = [{name: start.seconds(*case) for name, case in start.CASES.items()} for _ in range(start.ROUNDS)]
    took = {name: statistics.median(each[name] for each in rounds) for name in start.CASES}
    yield row("the import", "`import opentelemetry.trace`", (took["import"], took["api"]), at_most=1.5)
    set_up = "an SDK set-up with OTLP, imports included"
    yield row("the first span", set_up, (took["span"], took["sdk"]), cheaper=3)
    yield row("the import and the first span", set_up, (took["both"], took["sdk"]), cheaper=3)
    seconds, _, _ = views.measure(1_000_000, ["report"])["report"]
    yield row("`report` over a million spans, for each", SDK, (seconds / 1e6, fresh("spans", "plain")[1]), at_most=0.25)
    if have("torch"):
        yield row("a PyTorch training step in a span", "the step alone", fresh("training", "slowdown"), at_most=1.01)


def main():
    rows = [*spans(), *tasks(), *the_rest()]
    kind = "plain Python" if hot.__file__.endswith(".py") else "compiled"
    print(f"\nPython {platform.python_version()}, {kind}, {platform.system()} {platform.machine()}\n")
    print_table(["what", "instrument", "against", "peer", "ratio", "target"], rows)
    print(f"A span takes {fresh('spans', 'bytes_on_disk'):.0f} bytes on disk.")


if __name__ == "__main__":
    main()
