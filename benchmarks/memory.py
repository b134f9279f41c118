"""Whether memory stays flat in the program, the sampler and the exporter: python benchmarks/memory.py [SPANS]

Every span has a name of its own and is exported, at least one in a thousand is a task, and the size cap is reached
early.
"""

import os
import sys
import tempfile
import threading
from http.server import ThreadingHTTPServer

import psutil
from harness import Discard

import instrument
from instrument._export.metrics.tasks import MAX_NAMES

MiB = 1 << 20
STAGES = 10
# From the end of the second stage, when buffers and caches have filled, to the end of the last.
ALLOWED_GROWTH = 4 * MiB


def resident(folder):
    found = {"program": psutil.Process().memory_info().rss}
    for process in psutil.process_iter(["cmdline", "environ", "memory_info"]):
        if (process.info["environ"] or {}).get("INSTRUMENT_DIR") == folder:
            for name, module in (("sampler", "instrument._sampler"), ("exporter", "instrument._export")):
                if module in process.info["cmdline"]:
                    found[name] = process.info["memory_info"].rss
    return found


def measure(spans, folder):
    # The exporter keeps metrics for each task name up to a bound, which a short run must reach in its first stage too.
    task_every = max(1, min(1000, spans // STAGES // MAX_NAMES))
    with instrument.monitored("service"):
        for stage in range(STAGES):
            for number in range(stage * spans // STAGES, (stage + 1) * spans // STAGES):
                with (instrument.profile if number % task_every else instrument.monitored)(f"request {number}"):
                    pass
            if not instrument.flush(600):
                sys.exit("not everything was exported")
            yield resident(folder)
    instrument.flush(60)


def main():
    spans = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000
    server = ThreadingHTTPServer(("127.0.0.1", 0), Discard)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ |= {
            "INSTRUMENT_DIR": folder,
            "INSTRUMENT_MAX_SIZE": str(spans * 25),
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "NO_PROXY": "127.0.0.1",
        }
        # The program is a child, apart from the backend.
        if pid := os.fork():
            threading.Thread(target=server.serve_forever, daemon=True).start()
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        stages = list(measure(spans, folder))
        print(f"Resident MiB over {spans:,} spans, after each tenth")
        flat = True
        for name in ("program", "sampler", "exporter"):
            sizes = [stage[name] for stage in stages]
            flat &= sizes[-1] - sizes[1] <= ALLOWED_GROWTH
            print(f"{name:<9}" + "".join(f"{size / MiB:7.1f}" for size in sizes))
        print("flat" if flat else "NOT flat", flush=True)
        os._exit(not flat)


if __name__ == "__main__":
    sys.exit(main())
