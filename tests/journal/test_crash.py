"""Kills a busy job of several processes at seeded random moments. `CRASHES=200` runs the long version."""

import contextlib
import os
import signal
import struct
import time
from collections import defaultdict
from random import Random

import psutil
import pytest

from tests.components.deadline import wait_until

WORKERS = 3
# Each thread counts the spans that it has left in a shared file, which outlives it as the journal does.
PROGRAM = """
    import itertools, mmap, threading
    import instrument._journal.writer as writer
    writer.LARGEST_SEGMENT = 64 << 10  # so that many kills come in mid-roll
    with open("finished", "r+b") as file:
        finished = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    def work(lane):
        with profile("lane", {"lane": lane}):
            for number in itertools.count():
                values = {"lane": lane, "n": number, "text": "x" * (number * 37 % 255)}
                with monitored("step", attributes=values) if number % 50 == 0 else profile("step", values) as span:
                    if number % 10 == 1:
                        span.add_event("event", {"text": "y" * (number % 3000)})
                finished[lane] = number + 1

    with monitored("job"):
        worker = next((n for n in (1, 2) if not os.fork()), 0)
        threading.Thread(target=work, args=(2 * worker + 1,)).start()
        work(2 * worker)
"""


@pytest.mark.parametrize("seed", range(int(os.environ.get("CRASHES", 8))))
def test_every_finished_span_survives_a_kill(job, seed):
    random, counts = Random(seed), job.folder / "finished"
    counts.write_bytes(bytes(16 * WORKERS))

    def finished():
        return struct.unpack(f"{2 * WORKERS}Q", counts.read_bytes())

    program = job.start(PROGRAM, start_new_session=True)
    try:
        goal, deadline = int(10 ** random.uniform(0, 4)), time.monotonic() + 60
        while sum(finished()) < goal:
            assert program.poll() is None, program.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.001)
        time.sleep(random.uniform(0, 0.005))
    finally:
        os.killpg(program.pid, signal.SIGKILL)
    for sampler in job.our_processes() if seed % 2 else ():
        with contextlib.suppress(psutil.Error):
            sampler.kill()
    assert program.communicate()[1] == ""  # The pipe closes when the last worker has gone.

    recording = wait_until(lambda: (r := job.load()) and all(p.state == "dead" for p in r.processes) and r, "deaths")
    assert (recording.problems, recording.dropped) == ([], 0)
    ended = defaultdict(list)
    for span in recording.spans:
        assert span.ended or span.killed
        if span.ended:
            values = span.attributes
            ended[values["lane"]].append(values["n"])
            assert len(span.events) == (values["n"] % 10 == 1)
    for lane, count in enumerate(finished()):
        assert ended[lane] in (list(range(count)), list(range(count + 1)))
    assert recording.task("job").killed
