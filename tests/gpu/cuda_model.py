"""What the stand-in libcuda does to the machine's first GPU when a program allocates memory or launches a kernel."""

import atexit
import time

from tests.gpu.nvml_standin import MiB, attach

_machine = attach()
_held = _busy_until = 0
_CONTEXT = 520 * MiB


def start(_):
    _machine.start_cuda(0)


def allocate(size):
    global _held
    if not _held:
        atexit.register(_machine.release, 0)
    _held = (_held or _CONTEXT) + size
    _machine.use(0, _held)


def launch(nanoseconds):
    global _busy_until
    _busy_until = _machine.launch(0, nanoseconds / 1e9)


def wait(_):
    time.sleep(max(0, _busy_until - time.monotonic()))
