"""PyTorch's allocator and `synchronize`, against a model of the few calls that they make."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from instrument.gpu._torch import AllocatorPeak, allocator_marks, allocator_peak, synchronize
from tests.missing import need_module


class Cuda:
    """Two devices. It has no way to reset a peak, so code that tried would fail."""

    def __init__(self):
        self.started, self.capturing, self.waited = True, False, []
        self.stats = [{"current": 0, "peak": 0, "allocated": 0} for _ in range(2)]

    def play(self, *changes, device=0):
        stats = self.stats[device]
        for change in changes:
            if change == "reset":
                stats["peak"] = stats["current"]
                continue
            stats["current"] += change
            stats["allocated"] += max(change, 0)
            stats["peak"] = max(stats["peak"], stats["current"])

    def is_initialized(self):
        return self.started

    def device_count(self):
        assert self.started
        return 2

    def memory_stats_as_nested_dict(self, index):
        if self.stats[index] is None:
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")
        return {"allocated_bytes": {"all": dict(self.stats[index])}}

    def is_current_stream_capturing(self):
        return self.capturing

    def synchronize(self, index):
        self.waited.append(index)


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    native = SimpleNamespace(_cuda_hasPrimaryContext=lambda index: index == 1)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, _C=native))
    return cuda


@pytest.mark.parametrize(
    ("before", "during", "expected"),
    [
        pytest.param([10], [90, -90], AllocatorPeak(100, True), id="a new peak"),
        pytest.param([100, -90], [50, -30], AllocatorPeak(30, False), id="under an old peak"),
        pytest.param([100, -90], [90], AllocatorPeak(100, True), id="ends at the old peak"),
        pytest.param([100, -90], [-5], AllocatorPeak(10, True), id="allocates nothing"),
        pytest.param([100, -90], [70, -70, "reset", 20, -20], AllocatorPeak(30, False), id="a reset inside"),
        pytest.param([100, -100], [50, -50], None, id="nothing is known"),
        pytest.param([], [], None, id="no tensors"),
    ],
)
def test_the_allocators_peak_is_exact_or_says_that_it_is_not(cuda, before, during, expected):
    cuda.play(*before)
    start = allocator_marks()
    cuda.play(*during)
    assert allocator_peak(start) == expected


def test_cuda_may_start_inside_the_task(cuda):
    cuda.started = False
    start = allocator_marks()
    cuda.started = True
    cuda.play(40, -40)
    assert allocator_peak(start) == AllocatorPeak(40, True)


def test_an_old_peak_on_another_device_can_hide_the_fullest(cuda):
    cuda.play(100, -100, device=1)
    start = allocator_marks()
    cuda.play(60, -60, device=1)
    cuda.play(50)
    assert allocator_peak(start) == AllocatorPeak(50, False)
    cuda.play(70)
    assert allocator_peak(start) == AllocatorPeak(120, True)


def test_an_allocator_without_statistics_gives_none(cuda):
    cuda.stats = [None, None]
    assert allocator_peak(allocator_marks()) is None


def test_synchronize_waits_only_where_there_is_a_context_and_no_capture(cuda):
    cuda.started = False
    synchronize()
    cuda.started = cuda.capturing = True
    synchronize()
    assert cuda.waited == []
    cuda.capturing = False
    synchronize()
    assert cuda.waited == [1]


@pytest.mark.component
def test_real_torch_is_neither_imported_nor_started():
    need_module("torch")
    code = """if True:
        import sys
        from instrument.gpu._torch import allocator_marks, allocator_peak, synchronize
        assert allocator_peak(allocator_marks()) is None and synchronize() is None
        assert "torch" not in sys.modules
        import torch
        assert allocator_peak(allocator_marks()) is None and synchronize() is None
        assert not torch.cuda.is_initialized()
        assert torch.cuda.memory_stats_as_nested_dict and torch.cuda.is_current_stream_capturing
    """
    subprocess.run([sys.executable, "-c", code], check=True)
