"""NVTX ranges, for when a profiler such as Nsight Systems is attached.

With no tool attached `nvtx` is not even imported: it brings in numpy. With one, this calls the package's
lowest layer. Its `Domain` asks the tool whether the domain is on and stays silent unless it hears a yes, which
older Nsight versions never give; and its cache of names has no bound.
"""

from __future__ import annotations

import functools
import sys
import zlib
from types import FrameType
from typing import Any

from instrument import _real
from instrument._real import os

DOMAIN = "instrument"
HOW_TO_INSTALL = "pip install nvtx, which needs a C compiler where it has no wheel"
_SUSPENDS = 0x20 | 0x80 | 0x100 | 0x200  # code flags of generators, coroutines and async generators
_PALETTE = (0x4E79A7, 0xF28E2B, 0x59A14F, 0xB07AA1, 0x76B7B2, 0xEDC948, 0xFF9DA7, 0x9C755F, 0x86BCB6, 0x8CD17D)
# Ray's `cname` takes the colour names of chrome://tracing.
_NAMED = {
    "good": 0x007D00,
    "bad": 0xB47D00,
    "terrible": 0xB40000,
    "black": 0x000000,
    "grey": 0xDDDDDD,
    "white": 0xFFFFFF,
    "yellow": 0xFFFF00,
    "olive": 0x646400,
    "red": 0xFF0000,
    "green": 0x008000,
    "blue": 0x0000FF,
    "orange": 0xFFA500,
    "purple": 0x800080,
    "cyan": 0x00FFFF,
    "rail_response": 0x4387FD,
    "rail_animation": 0xF44A3F,
    "rail_idle": 0xEE8E00,
    "rail_load": 0x0DA861,
}


def attached() -> bool:
    return bool(os.environ.get("NVTX_INJECTION64_PATH")) and not os.environ.get("NVTX_DISABLE")


def is_installed() -> bool:
    """It is required only where it has a wheel, so not on macOS or Python 3.15."""
    from importlib.util import find_spec

    return find_spec("nvtx") is not None


def color(name: str, cname: object = None) -> int:
    """ARGB. The same name has the same colour in every process and every run."""
    if isinstance(cname, str):
        if cname.lower() in _NAMED:
            return 0xFF000000 | _NAMED[cname.lower()]
        if len(cname) == 7 and cname[0] == "#" and not cname[1:].strip("0123456789abcdefABCDEF"):
            return 0xFF000000 | int(cname[1:], 16)
        name = cname
    return 0xFF000000 | _PALETTE[zlib.crc32(name.encode()) % len(_PALETTE)]


def running_loop() -> Any:
    asyncio = sys.modules.get("asyncio.events")
    return asyncio and asyncio._get_running_loop()


def _may_suspend() -> bool:
    """Whether the code that opens this span can be left with the span still open."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("instrument.", "contextlib")):
        if frame.f_code.co_flags & _SUSPENDS:
            return True
        frame = frame.f_back
    return bool(frame and frame.f_code.co_flags & _SUSPENDS) or bool(running_loop())


class Domain:
    def __init__(self, name: str = DOMAIN) -> None:
        from nvtx._lib import lib

        self._lib = lib
        self._handle = lib.DomainHandle(name)
        self._attributes = functools.lru_cache(maxsize=4096)(self._describe)

    def _describe(self, name: str, argb: int) -> Any:
        message = self._lib.RegisteredString(self._handle, name.replace("\0", "\\0"))
        return self._lib.EventAttributes(None, message=message, color=argb)

    def open(self, name: str, cname: object = None) -> Any:
        """Returns what `close` needs. Pushed ranges nest in the profiler, but must pair up on their thread."""
        attributes = self._attributes(name, color(name, cname))
        if _may_suspend():
            return self._lib.start_range(attributes, self._handle)
        self._lib.push_range(attributes, self._handle)
        return _real.thread.get_ident()

    def close(self, opened: Any) -> None:
        if isinstance(opened, tuple):
            self._lib.end_range(*opened)
        elif opened == _real.thread.get_ident():
            self._lib.pop_range(self._handle)

    def mark(self, name: str, cname: object = None) -> None:
        self._lib.mark(self._attributes(name, color(name, cname)), self._handle)


@functools.cache
def domain(name: str = DOMAIN) -> Domain:
    """Kept for good: freeing a handle destroys its domain."""
    return Domain(name)
