"""All the CPU that it takes to deliver spans over OTLP/HTTP: ours, children included, against the SDK's.

Run it with: python benchmarks/export.py
"""

import ctypes
import os
import resource
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import fresh, print_table

SPANS, ROUNDS = 200_000, 3
_PR_SET_CHILD_SUBREAPER = 36

SET_UP = {
    "instrument": "from instrument import profile as span",
    "sdk": """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), max_queue_size={count}))
span = provider.get_tracer("benchmark").start_as_current_span
""",
}
LOOP = """
with span("job"):
    for index in range({count} - 1):
        with span("step"{attributes}):
            pass
"""
ATTRIBUTES = '{"index": index, "split": "train", "loss": index / 7}'


def _start_receiver(counts):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                groups = ExportTraceServiceRequest.FromString(body).resource_spans
                counts.append(sum(len(scope.spans) for group in groups for scope in group.scope_spans))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *arguments: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def cpu_to_deliver(who, attributes, count):
    """CPU seconds of the program and of all that it started. The receiver is this process, and does not count."""
    # Our sampler is detached from the program. Adopting it puts it, and its exporter, in the kernel's sum.
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("cannot adopt orphans")
    counts = []
    variables = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": _start_receiver(counts), "NO_PROXY": "127.0.0.1"}
    argument = f", {'attributes=' * (who == 'sdk')}{ATTRIBUTES}" if attributes else ""
    code = (SET_UP[who] + LOOP).format(count=count, attributes=argument)
    subprocess.run([sys.executable, "-c", code], env=variables | {"INSTRUMENT_EXIT_TIMEOUT": "60s"}, check=True)
    delivered = sum(counts)
    try:
        while True:
            os.wait()
    except ChildProcessError:
        pass
    if not delivered == sum(counts) == count:
        raise AssertionError(f"{who} delivered {delivered} of {count} spans by its exit, and {sum(counts)} in all")
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def measure() -> dict:
    """For each kind of span: the least CPU seconds of each side over the rounds, and their ratio."""
    fresh("export", "cpu_to_deliver", "instrument", False, 10)  # So that bytecode is cached.
    results = {}
    for kind, attributes in (("plain", False), ("three attributes", True)):
        rounds = [
            [fresh("export", "cpu_to_deliver", who, attributes, SPANS) for who in ("instrument", "sdk")]
            for _ in range(ROUNDS)
        ]
        ours, sdk = map(min, zip(*rounds, strict=True))
        results[kind] = {"instrument": ours, "sdk": sdk, "ratio": ours / sdk}
    return results


def show(results):
    print_table(
        [f"all CPU for {SPANS:,} spans over OTLP", "instrument", "SDK", "ratio"],
        [[k, f"{r['instrument']:.2f} s", f"{r['sdk']:.2f} s", f"{r['ratio']:.2f}"] for k, r in results.items()],
    )


if __name__ == "__main__":
    show(measure())
