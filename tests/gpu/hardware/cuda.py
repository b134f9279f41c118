"""Memory and kernels of known length on cuda:0, with nothing but the driver."""

import ctypes
import math

# Spins for the nanoseconds that it is given. The driver compiles it for whatever GPU is there.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 length)
{
    .reg .u64 %now, %end;
    .reg .pred %early;
    ld.param.u64 %end, [length];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra again;
    ret;
}
"""
LONGEST_KERNEL = 0.1  # Far under a display's watchdog.
_OUT_OF_MEMORY = 2


def call(name, *args):
    if code := getattr(ctypes.CDLL("libcuda.so.1"), name)(*args):
        raise RuntimeError(f"{name}: CUDA {'out of memory' if code == _OUT_OF_MEMORY else f'error {code}'}")


class Context:
    """The primary context, which PyTorch uses too."""

    def __init__(self):
        device, context, module, self._kernel = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        call("cuInit", 0)
        call("cuDeviceGet", ctypes.byref(device), 0)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuModuleLoadData", ctypes.byref(module), PTX)
        call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"spin")

    def allocate(self, size):
        call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size))

    def launch(self, seconds):
        """Queue this much work, and return at once."""
        kernels = math.ceil(seconds / LONGEST_KERNEL)
        length = ctypes.c_uint64(round(seconds / kernels * 1e9))
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(length))
        for _ in range(kernels):
            call("cuLaunchKernel", self._kernel, 128, 1, 1, 256, 1, 1, 0, None, parameters, None)

    def wait(self):
        call("cuCtxSynchronize")

    def spin(self, seconds):
        self.launch(seconds)
        self.wait()


def torch_on_gpu():
    """PyTorch, if the machine has one that can use the GPU. It is not a dependency of ours."""
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None
