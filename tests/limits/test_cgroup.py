"""Under a real cgroup limit, a task's own limit comes first."""

import pytest

from tests.jobs import MiB, named

WORKER = """
from concurrent.futures import ThreadPoolExecutor

@monitored(max_memory="128MiB")
def leaks():
    held = []
    while True:  # The cgroup bounds it.
        held.append(hold(4))
        time.sleep(0.02)

@monitored(max_memory="128MiB")
def healthy():
    held = hold(64)
    time.sleep(1)
    return "finished"

with ThreadPoolExecutor(1) as worker:
    first, second = worker.submit(leaks), worker.submit(healthy)
print(type(first.exception()).__name__, second.result())
"""


@pytest.mark.component
@pytest.mark.timeout(600)
def test_a_leak_fails_its_task_and_the_kernel_kills_nothing(guest, job):
    done = guest.run(job, WORKER, prefix=guest.container(256 * MiB))
    assert done.stdout == "LimitExceeded finished\n", done.stderr
    events = dict(line.split() for line in (job.folder / "memory.events").read_text().splitlines())
    assert (events["oom"], events["oom_kill"]) == ("0", "0")
    assert 128 * MiB < int((job.folder / "memory.peak").read_text()) < 256 * MiB
    assert named(job.load(), "leaks").error_type.endswith("LimitExceeded")
