"""How the verdict on a hang grows with the ranks: python benchmarks/hangs.py [RANKS ...]

Each rank is a real process that imports nothing large. Rank 1 reads from a silent peer, and the rest wait for it.
"""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import clean_environment, print_table

from instrument._analysis import stalls
from instrument._analysis.summary import summarize
from instrument._findings.stalls import finding
from instrument._recording.movement import timeline
from instrument._recording.run import Run

ROUNDS = 5
RANK = """
import _socket, _thread, os, sys

def read_shard():
    peer = _socket.socket()
    peer.connect(("127.0.0.1", int(sys.argv[1])))
    peer.recv(1)

def all_reduce():
    lock = _thread.allocate_lock()
    with lock, lock:
        pass

read_shard() if os.environ["RANK"] == "1" else all_reduce()
"""


def record(folder, ranks):
    """Returns the run's folder, once all its ranks have stalled and been sent SIGTERM."""
    Path(folder, "train.py").write_text(RANK)
    with socket.create_server(("127.0.0.1", 0)) as peer:
        rank = shlex.join([sys.executable, "-S", "train.py", str(peer.getsockname()[1])])
        launcher = f"for rank in $(seq 0 {ranks - 1}); do RANK=$rank WORLD_SIZE={ranks} {rank} & done; wait"
        command = [sys.executable, "-m", "instrument", "run", "-q", "--", "sh", "-c", launcher]
        with subprocess.Popen(command, cwd=folder, env=clean_environment(folder), start_new_session=True) as job:
            try:
                while not (runs := [*Path(folder).glob("runs/*/run.json")]) or not has_stalled(runs[0].parent, ranks):
                    if job.poll() is not None:
                        sys.exit("the job ended before it had stalled")
                    time.sleep(1)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGTERM)
    return str(runs[0].parent)


def has_stalled(run, ranks):
    stall = timeline.look(str(run)).stall
    return stall is not None and len(stall.snapshot.threads) >= ranks


def least_cpu(function):
    """In milliseconds, with what the function returned."""
    times = []
    for _ in range(ROUNDS):
        began = time.process_time()
        result = function()
        times.append(time.process_time() - began)
    return min(times) * 1e3, result


def measure(ranks):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run = record(folder, ranks)

        def verdict():
            summary = summarize(Run(run))
            return finding(stalls.explain(summary.movement.stall, run, summary.tree))

        cpu, found = least_cpu(verdict)
        report = [sys.executable, "-m", "instrument", "report", run]
        printed = subprocess.run(report, env=clean_environment(folder), capture_output=True, text=True, check=True)
        assert "Rank 1 has been in read_shard" in found.title, found.title
        return [
            ranks,
            1 + len(found.evidence),
            len(printed.stdout.splitlines()),
            f"{cpu:.0f} ms",
            f"{cpu / ranks:.2f} ms",
        ]


if __name__ == "__main__":
    rows = [measure(int(ranks)) for ranks in sys.argv[1:] or (8, 16, 32, 64)]
    print_table(["ranks", "sentences", "lines of the report", "CPU to read and judge", "per rank"], rows)
