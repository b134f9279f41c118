"""The hooks that pytest and `opentelemetry-instrument` load in every run, wherever this package is installed.

They stand outside the package, so that a run that has not asked for a recording does not import it.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest

_FLAGS = "--instrument", "--instrument-sdk"
_DESTINATION = "instrument_sdk"


def pytest_load_initial_conftests(early_config: Any, args: list[str], parser: Any) -> None:
    """Add our flag only where it is asked for, and after the suite's own options, which may have its name."""
    # An argument that begins with @ names a file of more arguments.
    may_be_given = any(argument in _FLAGS or argument.startswith("@") for argument in map(str, args))
    if not (may_be_given or early_config.known_args_namespace.help):
        return
    groups = parser._anonymous, *parser._groups
    taken = {name for group in groups for option in group.options for name in option.names()}
    parser.getgroup("instrument-sdk").addoption(
        *(flag for flag in _FLAGS if flag not in taken),
        action="store_true",
        dest=_DESTINATION,
        help="record each test as a task, and list those that used most memory",
    )


# What `@pytest.hookimpl(trylast=True)` does, so that this runs after pytest has loaded the conftest files.
# `opentelemetry-instrument` loads this module too, where pytest need not be installed.
vars(pytest_load_initial_conftests)["pytest_impl"] = {"trylast": True}


def pytest_sessionstart(session: pytest.Session) -> None:
    if session.config.getoption(_DESTINATION, False) and not session.config.getoption("collectonly"):
        from instrument.integrations._pytest import register

        register(session.config)


def before_instrumenting() -> None:
    """A distro sets the SDK's provider first, and the API then never looks at this variable."""
    if os.environ.get("OTEL_PYTHON_TRACER_PROVIDER") == "instrument":
        from instrument.integrations.opentelemetry import enable

        enable()
