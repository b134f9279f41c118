"""`pytest --instrument`: each test is a task.

A fixture that several tests share is a task of its own, outside the test that happened to need it first. Otherwise
a test's figures would depend on the order of the tests, and on how xdist dealt them out.
"""

from __future__ import annotations

import heapq
import shlex
from collections.abc import Generator
from typing import Any

import pytest

from instrument import _settings, _units
from instrument._capture import engines
from instrument._capture.api import configure
from instrument._capture.task import Task
from instrument._journal.usage import Usage

_LISTED = 5
# xdist sends a report's attributes from the worker to the controller.
_USAGE = "instrument_usage"


def register(config: pytest.Config) -> None:
    own = {"name": _settings.current().name or "pytest"}
    configure(**getattr(config, "workerinput", {}).get("instrument", own))
    # Started before collection, so that the memory that imports take is the process's and no test's.
    if (folder := engines.carrier().folder) is not None:
        config.pluginmanager.register(_Tasks(), "instrument-tasks")
        config.pluginmanager.register(_Summary(folder), "instrument-summary")


class _Tasks:
    def __init__(self) -> None:
        self._item: pytest.Item | None = None
        """The test that is being set up or run."""
        self._task: Task | None = None
        self._usage: Usage | None = None
        self._error: BaseException | None = None
        self._outcome = "passed"

    def _open(self) -> None:
        if self._task is None and self._item is not None:
            self._task = Task(self._item.nodeid).__enter__()

    def _close(self) -> None:
        task, error = self._task, self._error
        self._task = self._error = None
        if task is not None:
            task._conclude({"pytest.outcome": self._outcome})
            task.__exit__(None if error is None else type(error), error, None)
            self._usage = task.usage

    def _before_shared_teardown(self) -> None:
        # pytest tells of an error in the test's own teardown only after this one.
        if self._item is None and self._task is not None:
            self._task._stop()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._close()
        self._item, self._usage, self._outcome = item, None, "passed"
        try:
            return (yield)
        finally:
            self._open()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        # pytest sets up the widest scopes first.
        if fixturedef.scope == "function":
            self._open()
            return (yield)
        task, error = Task(f"fixture {fixturedef.argname}").__enter__(), None
        try:
            return (yield)
        except BaseException as raised:
            error = None if isinstance(raised, pytest.skip.Exception) else raised
            raise
        finally:
            task.__exit__(None if error is None else type(error), error, None)
            # The last finalizer to be added runs first.
            fixturedef.addfinalizer(self._before_shared_teardown)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._item = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not report.passed and self._outcome != "failed":
            self._outcome = report.outcome
            if report.failed and self._task is not None:
                # A test that was expected to fail, and passed, has no exception.
                self._error = call.excinfo.value if call.excinfo else AssertionError(report.longreprtext)
        if call.when == "teardown":
            self._close()
            if self._usage is not None:
                setattr(report, _USAGE, vars(self._usage))
        return report

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._error, self._outcome = excinfo.value, "interrupted"
        self._close()


class _Summary:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._hungriest: list[tuple[int, str, dict[str, Any]]] = []

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["instrument"] = engines.carrier().as_settings()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if used := getattr(report, _USAGE, None):
            entries = [*self._hungriest, (used["memory_growth"] or 0, report.nodeid, used)]
            self._hungriest = heapq.nlargest(_LISTED, entries, key=lambda entry: entry[0])

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("tests that used most memory")
        write = terminalreporter.write_line
        write(f"{'growth':>10} {'peak':>10} {'CPU':>9} {'time':>9}  test")
        for _, name, fields in self._hungriest:
            used = Usage(**fields)
            growth, peak = (_units.peak(size, used.peak_exact) for size in (used.memory_growth, used.peak_memory))
            times = f"{_units.duration(used.cpu_time):>9} {_units.duration(used.wall_time):>9}"
            write(f"{growth:>10} {peak:>10} {times}  {_units.printable(name)}")
        run = self._folder.removeprefix(_settings.current().root + "/")
        write(f"All of them: instrument report {shlex.quote(run)}")
