"""Asks the CUDA driver about this process, if the program has loaded and started it.

The driver's answer needs no pid, so it holds in a container, and for every framework. Nothing here loads
the library, calls `cuInit` or creates a context: each would break a later fork of the program.
"""

import ctypes
import sys
import uuid

from instrument._guard import pass_on_if_the_programs
from instrument._real import os, time

_library: ctypes.CDLL | None = None
_next_search = 0.0


def _loaded() -> ctypes.CDLL | None:
    global _library, _next_search
    if _library is None and sys.platform == "linux" and time.monotonic() >= _next_search:
        try:
            _library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
        except OSError as error:
            pass_on_if_the_programs(error)
            # A miss searches the whole library path. Where the driver is not even installed, spare most
            # tasks that cost; the program could still load a copy from elsewhere.
            if "No such file" in str(error):
                _next_search = time.monotonic() + 1
    return _library


def _handles(cuda: ctypes.CDLL) -> list[int] | None:
    count, handle = ctypes.c_int(), ctypes.c_int()
    # This fails before the program's cuInit, and in a fork of a process that had called it.
    if cuda.cuDeviceGetCount(ctypes.byref(count)):
        return None
    return [handle.value for i in range(count.value) if not cuda.cuDeviceGet(ctypes.byref(handle), i)]


def _uuids(cuda: ctypes.CDLL, handles: list[int]) -> tuple[str, ...]:
    # Only version 2 names a MIG instance rather than its GPU.
    get = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    raw = ctypes.create_string_buffer(16)
    return tuple(str(uuid.UUID(bytes=raw.raw)) for handle in handles if not get(raw, handle))


def visible() -> tuple[str, ...] | None:
    """The UUIDs, without `GPU-` or `MIG-`, in CUDA's order. `None` until the program starts CUDA."""
    cuda = _loaded()
    handles = None if cuda is None else _handles(cuda)
    return None if cuda is None or handles is None else _uuids(cuda, handles)


def held() -> tuple[str, ...]:
    """The UUIDs of the devices with an active primary context, or with this thread's current one."""
    cuda = _loaded()
    handles = None if cuda is None else _handles(cuda)
    if cuda is None or not handles:
        return ()
    current, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    own = None if cuda.cuCtxGetDevice(ctypes.byref(current)) else current.value

    def has_primary(handle: int) -> bool:
        failed = cuda.cuDevicePrimaryCtxGetState(handle, ctypes.byref(flags), ctypes.byref(active))
        return not failed and bool(active.value)

    return _uuids(cuda, [handle for handle in handles if handle == own or has_primary(handle)])
