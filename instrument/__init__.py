"""A flight recorder for Python jobs: where the time went, what each task used, and what was running when it died.

PYTEST_DONT_REWRITE, or pytest would warn whenever this package was imported before pytest started.
"""

from instrument._capture.api import configure, iterate, library, profile
from instrument._capture.bind import bind, environ
from instrument._capture.monitor import ResourceMonitor
from instrument._capture.session.flush import flush
from instrument._capture.spans import mark
from instrument._capture.task import monitored
from instrument._journal.usage import Usage
from instrument._limit_exceeded import LimitExceeded
from instrument._load import load

__all__ = [
    "LimitExceeded",
    "ResourceMonitor",
    "Usage",
    "bind",
    "configure",
    "environ",
    "flush",
    "iterate",
    "library",
    "load",
    "mark",
    "monitored",
    "profile",
]


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext instrument` calls. It adds the cell magic `%%monitored`."""
    from instrument.integrations._notebook import register

    register(shell)
