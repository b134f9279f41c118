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
# The sampler's fork that folds the run grows and shrinks with each fold, so it has a ceiling instead.
MOST_FOR_FOLDING = 150 * MiB


def resident(folder):
    listed = (each.info for each in psutil.process_iter(["pid", "ppid", "cmdline", "environ", "memory_info"]))
    ours = [each for each in listed if (each["environ"] or {}).get("INSTRUMENT_DIR") == folder]
    samplers = {each["pid"] for each in ours if "instrument._sampler" in (each["cmdline"] or ())}
    found = {"program": psutil.Process().memory_info().rss, "folding": 0}
    for each in ours:
        if each["pid"] in samplers:
            found["folding" if each["ppid"] in samplers else "sampler"] = each["memory_info"].rss
        elif "instrument._export" in (each["cmdline"] or ()):
            found["exporter"] = each["memory_info"].rss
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
        for name in ("program", "sampler", "folding", "exporter"):
            sizes = [stage[name] for stage in stages]
            flat &= max(sizes) <= MOST_FOR_FOLDING if name == "folding" else sizes[-1] - sizes[1] <= ALLOWED_GROWTH
            print(f"{name:<9}" + "".join(f"{size / MiB:7.1f}" for size in sizes))
        print("flat" if flat else "NOT flat", flush=True)
        os._exit(not flat)


if __name__ == "__main__":
    sys.exit(main())
