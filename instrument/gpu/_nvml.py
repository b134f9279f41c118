"""Starts NVML and calls it: the one place where its errors become `None`.

NVML is never shut down. Its starts are counted, so ours cannot disturb a program that uses it too.
"""

import functools
import platform
import re
import sys
from dataclasses import dataclass
from typing import Any, Literal

from instrument._real import os
from instrument.gpu import _switch

Cause = Literal["turned_off", "no_bindings", "no_library", "no_driver", "wsl_driver", "error", "no_device"]

NO_PERMISSION = 4
_OLDEST_WSL_DRIVER = (512, 15)


@dataclass(frozen=True)
class Failure:
    cause: Cause
    reason: str


def start() -> Failure | None:
    """Start NVML once in this process, or say why it cannot start."""
    if not _switch.enabled():
        return Failure("turned_off", "GPU readings are turned off by INSTRUMENT_GPU")
    return _start_in(os.getpid())


# Keyed by pid, since a start does not survive a fork. There is no lock for a fork to inherit:
# two threads that race start NVML twice, which is harmless.
@functools.lru_cache(maxsize=1)
def _start_in(pid: int) -> Failure | None:
    if not import_bindings():
        return Failure("no_bindings", "the nvidia-ml-py package is not installed")
    pynvml = sys.modules["pynvml"]
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        return Failure("no_library", "the NVIDIA driver's NVML library was not found")
    except pynvml.NVMLError_DriverNotLoaded:
        return Failure("no_driver", "the NVIDIA driver is not loaded")
    except pynvml.NVMLError as error:
        return Failure("error", f"NVML did not start: {error}")
    if in_wsl():
        version = text("nvmlSystemGetDriverVersion")
        if version and tuple(map(int, re.findall(r"\d+", version))) < _OLDEST_WSL_DRIVER:
            return Failure("wsl_driver", f"NVML under WSL needs driver 512.15 or later, not {version}")
    return None


@functools.cache
def import_bindings() -> bool:
    """Whether `pynvml` is there. Importing it makes no call to NVML."""
    try:
        import pynvml  # noqa: F401
    except ImportError:
        return False
    return True


def in_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def attempt(name: str, *args: object) -> tuple[Any, Any]:
    """Call a function of `pynvml` after `start()`. Gives (result, None) or (None, its NVMLError)."""
    pynvml = sys.modules["pynvml"]
    function = getattr(pynvml, name, None)
    if function is None:
        return None, pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    try:
        return function(*args), None
    except pynvml.NVMLError as error:
        return None, error


def query(name: str, *args: object) -> Any:
    """The result, or `None` if it is unsupported, not permitted, not ready, or the device is lost."""
    return attempt(name, *args)[0]


def newest(names: tuple[str, ...], *args: object) -> Any:
    """The result of the first of these versions of one query that both the bindings and the driver have."""
    for name in names:
        result, error = attempt(name, *args)
        if error is None or error.value != sys.modules["pynvml"].NVML_ERROR_FUNCTION_NOT_FOUND:
            return result
    return None


def memory(handle: object) -> Any:
    # Version 2 leaves out of `used` what the driver reserves, as nvidia-smi does.
    version = getattr(sys.modules["pynvml"], "nvmlMemory_v2", None)
    result = query("nvmlDeviceGetMemoryInfo", handle, version) if version else None
    if result is None:
        result = query("nvmlDeviceGetMemoryInfo", handle)
    return result if result is not None and result.total else None


def text(name: str, *args: object) -> str | None:
    """A string as printable text, whether it came as text, as bytes, or as bytes that do not decode."""
    try:
        value = query(name, *args)
    except UnicodeDecodeError as error:
        value = error.object
    if value is None:
        return None
    decoded: str = value.decode(errors="replace") if isinstance(value, bytes) else value
    kept = "".join(c for c in decoded if c.isprintable() and c != "\ufffd").strip()
    # What is left of a string that was mostly noise is noise too.
    return kept if 2 * len(kept) > len(decoded.strip()) else None
