"""What it costs to import `instrument` and to record a first span, beside the OpenTelemetry API and SDK.

Each figure is the program's own thread's time in a fresh interpreter, as the median of alternating runs.
"""

import statistics
import subprocess
import sys
import tempfile

from harness import clean_environment, print_table

ROUNDS = 15
IMPORT = "from instrument import profile, monitored"
SPAN = "with profile('first'): pass"
SDK = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint="http://127.0.0.1:9")))
trace.set_tracer_provider(provider)
with trace.get_tracer("bench").start_as_current_span("first"): pass
"""
# Each is what comes before the clock starts, and what is timed.
CASES = {
    "api": ("", "import opentelemetry.trace"),
    "import": ("", IMPORT),
    "sdk": ("", SDK),
    "both": ("", f"{IMPORT}\n{SPAN}"),
    "span": (IMPORT, SPAN),
}
# It leaves before anything is sent. On a busy machine, pass --cpu to count CPU time instead.
PROGRAM = "import os, time\n{}\n_t = time.{clock}()\n{}\nprint(time.{clock}() - _t, flush=True)\nos._exit(0)"


def seconds(before, timed):
    code = PROGRAM.format(before, timed, clock="thread_time" if "--cpu" in sys.argv else "perf_counter")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        output = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=clean_environment(folder))
    return float(output)


def main():
    rounds = [{name: seconds(*case) for name, case in CASES.items()} for _ in range(ROUNDS)]
    ms = {name: 1000 * statistics.median(each[name] for each in rounds) for name in CASES}
    api, sdk = "import opentelemetry.trace", "SDK set-up with an OTLP exporter, and a span"
    rows = [
        (f"`{IMPORT}`", "import", f"`{api}`", "api"),
        ("the first span", "span", sdk, "sdk"),
        ("the import and the first span", "both", sdk, "sdk"),
    ]
    print_table(
        ["what", "ms", "against", "ms", "ratio"],
        [[what, f"{ms[a]:.1f}", peer, f"{ms[b]:.1f}", f"{ms[a] / ms[b]:.2f}"] for what, a, peer, b in rows],
    )


if __name__ == "__main__":
    main()
