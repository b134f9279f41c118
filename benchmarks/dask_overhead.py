"""What recording costs on Dask: `python benchmarks/dask_overhead.py [--tasks N] [--rounds N] [--otlp]`.

Two local clusters, one of which records, each have one single-threaded worker for each core. They take turns in
batches, because a machine's speed drifts by more than what is measured here. Each round has a new pair, because two
equal clusters can differ by 1%. CPU is that of the client, the scheduler, the workers and our children. `--otlp` also
exports, to a receiver on loopback whose CPU is left out. The clock stops at the last result, before any wait for
export.
"""

import argparse
import contextlib
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from subprocess import PIPE

import psutil
from harness import HERE, clean_environment, print_table

SECONDS = 0.01
BATCH, LAYER = 500, 50
IDLE_SECONDS = 10
WORK = {"sleep": "that wait", "burn": "that compute", "graph": "that compute, in a graph"}


def burn(n, *inputs):
    end = time.thread_time() + SECONDS
    while time.thread_time() < end:
        sum(range(200))
    return n


def sleep(n):
    time.sleep(SECONDS)
    return n


def submit(client, work, numbers):
    if work != "graph":
        return client.map({"burn": burn, "sleep": sleep}[work], numbers)
    # Each task takes two results of the layer before, so that there are links and transfers to record.
    futures = client.map(burn, numbers[:LAYER])
    for start in range(LAYER, len(numbers), LAYER):
        above = futures[-LAYER:]
        futures += client.map(burn, numbers[start : start + LAYER], above, above[1:] + above[:1])
    return futures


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


def serve(record):
    """Answers each line of its input, which names a kind of work, with the figures for one batch of it."""
    from distributed import Client, LocalCluster

    import instrument
    from instrument.integrations.dask import enable

    options = {"n_workers": len(psutil.Process().cpu_affinity()), "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", silence_logs=logging.CRITICAL, **options) as cluster, Client(cluster) as client:
        if record:
            enable(client)
        count = 0
        for work in map(str.strip, sys.stdin):
            size, used, began = recorded_bytes(), cpu(client), time.perf_counter()
            if work == "idle":
                time.sleep(IDLE_SECONDS)
            else:
                numbers = range(count, count := count + BATCH)
                assert client.gather(submit(client, work, numbers)) == list(numbers)
            found = {"wall": time.perf_counter() - began}
            assert not record or instrument.flush()
            found |= {part: now - used[part] for part, now in cpu(client).items()}
            found["bytes"] = recorded_bytes() - size
            found["memory"] = sum(process.memory_info().rss for process in our_children())
            print(json.dumps(found), flush=True)
        assert not record or len(instrument.load().tasks) == count


@contextlib.contextmanager
def cluster(record, variables):
    """Yields a function that has it do one batch."""
    code = f"import sys; sys.path.insert(1, {str(HERE)!r}); import dask_overhead; dask_overhead.serve({record})"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options = {"cwd": folder, "env": clean_environment(folder, **variables), "text": True}
        with subprocess.Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE, **options) as process:

            def batch(work):
                print(work, file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            batch("sleep")
            yield batch
            process.communicate()
        assert process.returncode == 0


class Receiver(BaseHTTPRequestHandler):
    received = 0

    def do_POST(self):
        Receiver.received += len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def take_turns(work, plain, recording, tasks):
    """For each batch, its figures without and with recording."""
    for number in range(tasks // BATCH):
        before = Receiver.received
        runs = {side: side(work) for side in ((plain, recording) if number % 2 else (recording, plain))}
        yield runs[plain] | {"sent": 0}, runs[recording] | {"sent": Receiver.received - before}


def column(rounds):
    pairs = [pair for each in rounds for pair in each]

    def added(*parts):
        return statistics.mean(sum(on[part] - off[part] for part in parts) for off, on in pairs) / BATCH

    walls = [[sum(batch["wall"] for batch in side) for side in zip(*each, strict=True)] for each in rounds]
    off, on = map(statistics.mean, zip(*walls, strict=True))
    return {
        "without recording": f"{off:.1f} s",
        "with recording": f"{on:.1f} s",
        "slowdown": f"{on / off - 1:.1%}",
        "in each round": ", ".join(f"{on / off - 1:.1%}" for off, on in walls),
        "CPU added for each task: worker": f"{1e6 * added('workers'):.0f} µs",
        "scheduler and client": f"{1e6 * added('scheduler', 'client'):.0f} µs",
        "sampler and any exporter": f"{1e6 * added('children'):.0f} µs",
        "bytes recorded for each task": f"{added('bytes'):.0f}",
    } | ({"OTLP bytes for each task": f"{added('sent'):.0f}"} if Receiver.received else {})


def compare(tasks, rounds, variables):
    pairs = {work: [] for work in WORK}
    for _ in range(rounds):
        with cluster(False, {}) as plain, cluster(True, variables) as recording:
            for work in WORK:
                pairs[work].append(list(take_turns(work, plain, recording, tasks)))
            idle = recording("idle")
    columns = [column(each) for each in pairs.values()]
    rows = [[name, *(each[name] for each in columns)] for name in columns[0]]
    print_table([f"{tasks:,} tasks of 10 ms", *WORK.values()], rows)
    print(
        f"On an idle host our children take {idle['children'] / idle['wall']:.1%} of a core and "
        f"{idle['memory'] / 2**20:.0f} MiB, and record {idle['bytes'] / idle['wall']:.0f} bytes a second."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--otlp", action="store_true")
    options = parser.parse_args()
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        compare(options.tasks, options.rounds, endpoint if options.otlp else {})
        server.shutdown()


if __name__ == "__main__":
    main()
