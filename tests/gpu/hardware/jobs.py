"""The programs that the checks watch from outside: `python -m tests.gpu.hardware.jobs NAME ARGUMENT...`."""

import json
import multiprocessing
import select
import sys
import time

import instrument
from tests.gpu.hardware import cuda


def hold(size, workers):
    """Holds this much and keeps the GPU busy. Each line of input moves it on: into its task, and out of it."""

    def spin_until_told():
        print(flush=True)
        while not select.select([sys.stdin], [], [], 0)[0]:
            context.spin(0.05)
        sys.stdin.readline()

    context, torch = cuda.Context(), cuda.torch_on_gpu()
    with instrument.monitored("warm-up"):
        held = torch.empty(int(size), dtype=torch.uint8, device="cuda") if torch else context.allocate(int(size))
        # As a data loader's are, these are forked after CUDA has started, and never use it.
        for _ in range(int(workers)):
            multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,), daemon=True).start()
        spin_until_told()
    with instrument.monitored("busy") as task:
        spin_until_told()
    del held
    allocator = torch and {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    attributes = dict(instrument.load().task("busy").attributes)
    print(json.dumps({"usage": vars(task.usage), "attributes": attributes, "allocator": allocator}), flush=True)


def overflow():
    context, torch = cuda.Context(), cuda.torch_on_gpu()
    with instrument.monitored("too large"):
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda") if torch else context.allocate(1 << 42)


def take_turns(seconds, on_gpu, on_cpu):
    """Has no spans. Prints how long it spent in calls of the driver, which are all on one line."""
    began = time.monotonic()
    context = cuda.Context()
    waited, deadline = time.monotonic() - began, time.monotonic() + float(seconds)
    while (began := time.monotonic()) < deadline:
        context.spin(float(on_gpu))
        waited += (ended := time.monotonic()) - began
        while time.monotonic() < ended + float(on_cpu):
            sum(range(10_000))
    print(waited)


def spin(seconds):
    context = cuda.Context()
    with instrument.profile("spin"):
        context.spin(float(seconds))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
