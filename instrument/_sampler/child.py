"""Forks of the sampler."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from instrument._guard import guarded

Wanted = Callable[[], bool]
"""Turns false in the child if the sampler dies."""
Work = Callable[[Wanted], None]
Fork = Callable[[Work], int]


def fork(descriptors: Iterable[int], work: Work) -> int:
    """Run `work` in a child and return its pid.

    `descriptors` are the sampler's lock and pipe, which must die with the sampler.
    """
    sampler, status = os.getpid(), 1
    if pid := os.fork():
        return pid
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        with guarded("a child of the sampler"):
            work(lambda: os.getppid() == sampler)
            status = 0
    finally:
        os._exit(status)
