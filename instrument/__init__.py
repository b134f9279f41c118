"""A flight recorder for Python jobs: where the time went, what each task used, and what was running when it died."""

from instrument._capture.api import configure, iterate, library, profile
from instrument._capture.bind import bind, environ
from instrument._capture.monitor import ResourceMonitor
from instrument._capture.session.flush import flush
from instrument._capture.spans import mark
from instrument._capture.task import monitored
from instrument._journal.usage import Usage
from instrument._load import load

__all__ = [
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
