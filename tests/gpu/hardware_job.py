"""A job for a real GPU that needs only the driver: it holds 512 MiB and keeps cuda:0 busy for a few seconds.

It prints "busy" when the load has settled, and its findings as JSON at the end.
"""

import ctypes
import dataclasses
import json
import os
import time

import instrument
from instrument import gpu
from instrument.gpu import _clients

HELD = 512 * 2**20
SETTLE, BUSY = 2, 6

# Spins for 20 ms, far under a display's watchdog. The driver compiles it for whatever GPU is there.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin()
{
    .reg .u64 %now, %end;
    .reg .pred %early;
    mov.u64 %end, %globaltimer;
    add.u64 %end, %end, 20000000;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra again;
    ret;
}
"""


def main():
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *args):
        if code := getattr(cuda, name)(*args):
            raise RuntimeError(f"{name} failed with CUDA error {code}")

    def spin(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            call("cuLaunchKernel", kernel, 64, 1, 1, 128, 1, 1, 0, None, None, None)
            call("cuCtxSynchronize")

    def contexts():
        return {"uuids": [d.uuid for d in gpu.contexts()], "proc": _clients.inspect(os.getpid()).has_context}

    ordinal, pointer = ctypes.c_int(), ctypes.c_uint64()
    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    call("cuInit", 0)
    found = {"before": contexts()}
    call("cuDeviceGet", ctypes.byref(ordinal), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal)
    call("cuCtxSetCurrent", context)
    found["after"] = contexts()
    call("cuModuleLoadData", ctypes.byref(module), PTX)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
    call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(HELD))
    device = gpu.visible_devices()[0]

    spin(SETTLE)
    print("busy", flush=True)
    first, started = device.read(), time.monotonic()
    with instrument.monitored("x") as task, instrument.profile("spin"):
        spin(BUSY)
    last, seconds = device.read(), time.monotonic() - started
    with instrument.monitored("short") as short:
        spin(0.04)
    found |= {
        "pid": os.getpid(),
        "seconds": seconds,
        "first": dataclasses.asdict(first),
        "last": dataclasses.asdict(last),
        "task": dataclasses.asdict(task.usage),
        "short": dataclasses.asdict(short.usage),
    }
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
