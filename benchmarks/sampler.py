"""What the sampler costs at the default interval, beside Parsl's monitor: python benchmarks/sampler.py [SECONDS]"""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys
import time

import psutil
from harness import fresh, print_table

import instrument

MiB = 1 << 20
# Long enough for the sampler to start, and to spend what its budget has saved up.
WARM_UP = 4

# Each with its children, whether they work, and the target for the sampler's share of a core.
WORKLOADS = {
    "one process": (0, False, 0.01),
    "a tree of 50, idle": (49, False, 0.03),
    "a tree of 50, allocating": (49, True, 0.03),
}
MEMORY_TARGET = 40 * MiB


@contextlib.contextmanager
def tree(children, working):
    pids = []
    try:
        for _ in range(children):
            if not (pid := os.fork()):
                while True:
                    held = b"x" * (MiB * working * (1 + int(time.time()) % 4))
                    time.sleep(0.2 if working else 600)
                    del held
            pids.append(pid)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def watch(find, seconds):
    """The share of a core and the resident memory of the processes that `find()` gives."""

    def cpu():
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)

    time.sleep(WARM_UP)
    processes = find()
    assert processes, "the monitor is not running"
    before, start = cpu(), time.time()
    time.sleep(seconds)
    share, end = (cpu() - before) / (time.time() - start), time.time()
    return {"share": share, "memory": sum(p.memory_info().rss for p in processes), "start": start, "end": end}


def samplers():
    def is_ours(process):
        with contextlib.suppress(psutil.Error):
            same_run = process.environ().get("INSTRUMENT_DIR") == os.environ["INSTRUMENT_DIR"]
            return same_run and "instrument._sampler" in process.cmdline()

    return list(filter(is_ours, psutil.process_iter()))


def with_rate(found):
    taken = sum(found["start"] <= sample.time / 1e9 <= found["end"] for sample in instrument.load().samples())
    return found | {"rate": taken / (found["end"] - found["start"])}


def ours(workload, seconds):
    with tree(*WORKLOADS[workload][:2]), instrument.monitored("job"):
        return with_rate(watch(samplers, seconds))


def parsl(workload, seconds):
    import parsl_peer

    def monitors():
        return [psutil.Process(child.pid) for child in multiprocessing.active_children()]

    with tree(*WORKLOADS[workload][:2]):
        return parsl_peer.under_parsl_monitor(lambda: watch(monitors, seconds))()


def no_task(seconds):
    with instrument.profile("job"):
        return with_rate(watch(samplers, seconds))


def host(seconds):
    with instrument.ResourceMonitor(), instrument.monitored("job"):
        return with_rate(watch(samplers, seconds))


def thousand_tasks(seconds):
    async def main():
        done = asyncio.Event()
        tasks = [asyncio.create_task(instrument.monitored("wait")(done.wait)()) for _ in range(1000)]
        await asyncio.sleep(0)
        found = watch(samplers, seconds)
        done.set()
        await asyncio.gather(*tasks)
        return found

    return with_rate(asyncio.run(main()))


def cells(found):
    return [f"{found['share']:.2%}", f"{found['memory'] / MiB:.0f} MiB", f"{found['rate']:.1f}"]


def main(seconds):
    rows, missed = [], []
    for name, (_, _, target) in WORKLOADS.items():
        found, peer = (fresh("sampler", side, name, seconds) for side in ("ours", "parsl"))
        rows.append([name, *cells(found), f"{peer['share']:.1%}", f"{peer['share'] / found['share']:.0f}x"])
        if found["share"] >= target or found["memory"] >= MEMORY_TARGET:
            missed.append(f"{name}: the target is under {target:.0%} of a core and {MEMORY_TARGET // MiB} MiB")
    for name, function in (
        ("one process, no task open", "no_task"),
        ("one process, 1,000 open tasks", "thousand_tasks"),
        ("one process and a `ResourceMonitor`", "host"),
    ):
        rows.append([name, *cells(fresh("sampler", function, seconds)), "", ""])
    print_table(["job", "share of a core", "memory", "samples a second", "Parsl's monitor", "its CPU to ours"], rows)
    sys.exit("\n".join(f"missed: {line}" for line in missed) or None)


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 10)
