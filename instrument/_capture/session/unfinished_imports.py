"""Keeps a forked child from waiting for ever on one of our imports.

We import much of our code only when it is first needed. If another thread forks just then, as a pool's does when it
replaces a worker, the child inherits half-made modules, and their locks are held by a thread that it does not have.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

from instrument import _real


def forget() -> None:
    """In the child: let it import anew whatever such a thread was importing for us."""
    references: dict[str, Any] = vars(importlib)["_bootstrap"]._module_locks
    owners = {name: getattr(reference(), "owner", None) for name, reference in list(references.items())}
    lost_threads = {owner for name, owner in owners.items() if name.startswith("instrument.")}
    lost_threads -= {None, _real.thread.get_ident()}
    for name, owner in owners.items():
        if owner in lost_threads:
            references.pop(name, None)
            sys.modules.pop(name, None)
