"""What recording costs on Dask: `python benchmarks/dask_overhead.py [--tasks N] [--rounds N] [--work burn|sleep]`.

Each run is a fresh local cluster with one single-threaded worker for each core. Runs with and without recording
alternate. The slowdown is the median ratio within a pair. CPU is that of the client, the scheduler, the workers
and our sampler, while the tasks run. `--otlp` also exports, to a receiver on loopback whose CPU is left out.
"""

import argparse
import contextlib
import os
import statistics
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
from harness import fresh, print_table

SECONDS = 0.01
IDLE_SECONDS = 10


def burn(n):
    end = time.thread_time() + SECONDS
    while time.thread_time() < end:
        sum(range(200))
    return n


def sleep(n):
    time.sleep(SECONDS)
    return n


def our_children():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            ours = any(argument.startswith("instrument._") for argument in process.cmdline())
            if ours and process.environ().get("INSTRUMENT_DIR") == os.environ["INSTRUMENT_DIR"]:
                found.append(process)
    return found


def cpu(client):
    """Seconds used so far by the scheduler (on the client's second thread), the workers, and our children."""
    return {
        "scheduler": client.run_on_scheduler(lambda: time.thread_time()),
        "client": time.thread_time(),
        "workers": sum(client.run(lambda: time.process_time()).values()),
        "children": sum(sum(process.cpu_times()[:2]) for process in our_children()),
    }


def recorded_bytes():
    return sum(len(path.read_bytes().rstrip(b"\0")) for path in Path(os.environ["INSTRUMENT_DIR"]).rglob("*.seg"))


def measure(record, work, tasks, idle):
    from distributed import Client, LocalCluster

    import instrument
    from instrument.integrations.dask import enable

    function = {"burn": burn, "sleep": sleep}[work]
    options = {"n_workers": len(psutil.Process().cpu_affinity()), "threads_per_worker": 1}
    with LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster, Client(cluster) as client:
        if record:
            enable(client)
        client.gather(client.map(function, range(-100, 0)))
        if record:
            instrument.flush()
        used, size, began = cpu(client), recorded_bytes(), time.perf_counter()
        futures = client.map(function, range(tasks))
        results = client.gather(futures)
        found = {"wall": time.perf_counter() - began}
        assert results == list(range(tasks))
        if record:
            assert instrument.flush()
        found |= {part: (now - used[part]) / tasks for part, now in cpu(client).items()}
        found["bytes"] = (recorded_bytes() - size) / tasks
        if record and idle:
            used, size = cpu(client), recorded_bytes()
            time.sleep(IDLE_SECONDS)
            found["idle_cpu"] = (cpu(client)["children"] - used["children"]) / IDLE_SECONDS
            found["idle_bytes"] = (recorded_bytes() - size) / IDLE_SECONDS
            found["memory"] = sum(process.memory_info().rss for process in our_children())
        assert not record or len(instrument.load().tasks) == tasks + 100
    return found


class Receiver(BaseHTTPRequestHandler):
    received = 0

    def do_POST(self):
        Receiver.received += len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def compare(work, options, variables):
    pairs, Receiver.received = [], 0
    for number in range(options.rounds):
        order = (False, True) if number % 2 else (True, False)
        runs = {on: fresh("dask_overhead", "measure", on, work, options.tasks, not number, **variables) for on in order}
        pairs.append((runs[False], runs[True]))

    def median(of):
        return statistics.median(of(off, on) for off, on in pairs)

    def added(*parts):
        return f"{1e6 * median(lambda off, on: sum(on[part] - off[part] for part in parts)):.0f} µs"

    ratios, first = sorted(on["wall"] / off["wall"] - 1 for off, on in pairs), pairs[0][1]
    rows = [
        ("without recording", f"{median(lambda off, on: off['wall']):.2f} s"),
        ("with recording", f"{median(lambda off, on: on['wall']):.2f} s"),
        ("slowdown (target: under 3%)", f"{statistics.median(ratios):.1%} ({ratios[0]:.1%} to {ratios[-1]:.1%})"),
        ("CPU added per task: worker", added("workers")),
        ("CPU added per task: scheduler and client", added("scheduler", "client")),
        ("CPU per task: sampler and exporter", added("children")),
        ("bytes recorded per task", f"{median(lambda off, on: on['bytes']):.0f}"),
        ("idle host: CPU", f"{first['idle_cpu']:.2%} of a core"),
        ("idle host: bytes recorded per second", f"{first['idle_bytes']:.0f}"),
        ("memory of the sampler and exporter", f"{first['memory'] / 2**20:.0f} MiB"),
    ]
    if options.otlp:
        rows.append(("OTLP bytes per task", f"{Receiver.received / options.rounds / (options.tasks + 100):.0f}"))
    print_table([f"{options.tasks:,} tasks that {work} for 10 ms", "measured"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", choices=["burn", "sleep"], default="burn")
    parser.add_argument("--otlp", action="store_true")
    options = parser.parse_args()
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        compare(options.work, options, endpoint if options.otlp else {})
        server.shutdown()


if __name__ == "__main__":
    main()
