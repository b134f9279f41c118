"""The hooks that pytest and `opentelemetry-instrument` load in every run, wherever this package is installed.

They stand outside the package, so that a run that has not asked for a recording does not import it.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("instrument").addoption(
        "--instrument", action="store_true", help="record each test as a task, and list those that used most memory"
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    if session.config.getoption("instrument") and not session.config.getoption("collectonly"):
        from instrument.integrations._pytest import register

        register(session.config)


def before_instrumenting() -> None:
    """A distro sets the SDK's provider first, and the API then never looks at this variable."""
    if os.environ.get("OTEL_PYTHON_TRACER_PROVIDER") == "instrument":
        from instrument.integrations.opentelemetry import enable

        enable()
