"""The advice put to the test: each job must finish under a real limit of the size advised, on cgroup v2."""

import json
import shutil
import sys

import pytest

from tests.jobs import MiB

pytestmark = [pytest.mark.component, pytest.mark.timeout(600)]

# The truth is the kernel's own count for the container, which the job reads while it holds most.
PROGRAM = """
import glob, mmap
from instrument._journal import format
# Searching the tmpfs is dear in the guest, so the sampler may rest from it for its longest.
BETWEEN_SEARCHES = 6

def samples():
    "Counted by hand, since importing the reader takes long in the guest."
    count = 0
    for path in glob.glob(".instrument/*/s-*.seg"):
        data, at = open(path, "rb").read(), format.RECORDS_AT
        while size := format.whole_size(data, at):
            count, at = count + (data[at] == format.SAMPLE), at + size
    return count

def sampled():
    if "AS_ADVISED" in os.environ:
        return  # This run only has to finish.
    before = samples()
    wait_for(lambda: time.sleep(0.5) or samples() > before + 2, 200)

def at_the_peak(linger=1):
    if linger:
        time.sleep(1 if "AS_ADVISED" in os.environ else linger), sampled()
    counts = dict(line.split() for line in open("/sys/fs/cgroup/memory.stat"))
    print(sum(int(counts[name]) for name in ("anon", "shmem", "pagetables")), flush=True)

def write(path, mebibytes):
    with open(path, "wb") as file:
        for _ in range(mebibytes):
            file.write(bytes(MiB))

def heap():
    held = hold(200)
    at_the_peak()

def shared_memory():
    from multiprocessing.shared_memory import SharedMemory
    shard, segments = hold(30), []
    for _ in range(8):
        segments.append(SharedMemory(create=True, size=len(shard)))
        segments[-1].buf[:] = shard
        segments[-1].close()
    at_the_peak(BETWEEN_SEARCHES)
    for segment in segments:
        segment.unlink()

def tmpfs_files():
    subprocess.run("for n in 1 2 3; do head -c 80M /dev/zero >/dev/shm/part$n; done", shell=True, check=True)
    at_the_peak(BETWEEN_SEARCHES)

def forked_pool():
    import multiprocessing
    weights, context = hold(120), multiprocessing.get_context("fork")
    gate = context.Barrier(5)
    workers = [context.Process(target=lambda: (hold(30), gate.wait(), gate.wait())) for _ in range(4)]
    for worker in workers:
        worker.start()
    gate.wait(), at_the_peak(), gate.wait()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0

def mapped_file():
    held = hold(60)  # Or the job's peak would be that of our own start.
    with open("large", "w+b") as file:
        file.truncate(300 * MiB)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            data[:: mmap.PAGESIZE]
            at_the_peak()
    os.unlink("large")

def spike():
    held = hold(200)
    at_the_peak(linger=0)

with monitored("start"):
    time.sleep(1), sampled()
with monitored("job", interval=600 if sys.argv[1] == "spike" else None):
    globals()[sys.argv[1]]()
"""


@pytest.mark.parametrize("kind", ["heap", "shared_memory", "tmpfs_files", "forked_pool", "mapped_file", "spike"])
def test_a_job_finishes_under_the_limit_advised_which_is_not_wasteful(job, guest, kind):
    wrapper = ["-m", "instrument", "run"] if kind == "tmpfs_files" else []
    command = [sys.executable, *wrapper, job.script(PROGRAM), kind]
    # Samples are dear in the guest, so at the default interval the sampler's budget puts them many seconds apart.
    env = {} if kind == "spike" else {"INSTRUMENT_INTERVAL": "10ms"}
    peak = int(guest.command(job, [*guest.container(), *command], env).stdout.split()[0])
    advice = {each["kind"]: each for each in json.loads(job.cli("report", "--json").stdout)["advice"]}["request"]
    print(f"{kind}: the kernel counts {peak // MiB} MiB, we {advice['peak'] // MiB}; {advice['memory'] // MiB} advised")
    assert peak < advice["memory"] <= 1.6 * peak + 64 * MiB
    # A segment that is mapped and unmapped between two samples counts as a file, and as a spike too.
    twice = min(advice["parts"]["spike"], 40 * MiB) if kind == "shared_memory" else 0
    # Our fork that reads the run's context lives for seconds in the guest. It may be gone when the job counts.
    our_fork = 20 * MiB
    assert 0.9 * peak <= advice["peak"] - twice <= 1.1 * peak + our_fork
    assert (advice["mapped_files"] > 290 * MiB) == (kind == "mapped_file")

    shutil.rmtree(job.dir)
    guest.command(job, [*guest.container(advice["memory"]), *command], {"AS_ADVISED": 1})
    assert "oom_kill 0" in (job.folder / "memory.events").read_text()
