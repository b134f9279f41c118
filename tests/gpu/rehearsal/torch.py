"""The few calls of a CUDA build of PyTorch that the hardware checks make, over the stand-in libcuda."""

from types import SimpleNamespace

from tests.gpu.hardware.cuda import Context, call

uint8 = "uint8"
_sizes = []


def empty(size, dtype, device):
    Context().allocate(size)
    _sizes.append(size)


cuda = SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: bool(_sizes),
    is_current_stream_capturing=lambda: False,
    device_count=lambda: 1,
    synchronize=lambda index: call("cuCtxSynchronize"),
    max_memory_allocated=lambda: sum(_sizes),
    max_memory_reserved=lambda: sum(_sizes),
    memory_stats_as_nested_dict=lambda index: {
        "allocated_bytes": {"all": dict.fromkeys(("current", "peak", "allocated"), sum(_sizes))}
    },
)
_C = SimpleNamespace(_cuda_hasPrimaryContext=lambda index: True)
