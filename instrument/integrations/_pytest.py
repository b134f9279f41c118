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
from opentelemetry.context import Context

from instrument import _settings, _units
from instrument._capture import engines, spans
from instrument._capture.api import configure
from instrument._capture.core import context
from instrument._capture.core.hot import LiveSpan, put
from instrument._capture.usage.totals import amend
from instrument._journal import format, usage
from instrument._journal.usage import Usage
from instrument._real import os, time
from instrument._secrets import mask

_LISTED = 5
_OUTCOME = "pytest.outcome"
# xdist sends these from the controller to a worker, and a report's attributes back.
_SETTINGS, _USAGE = "instrument_sdk_settings", "instrument_usage"
_SUMS = (
    *("wall_time", "cpu_user", "cpu_system", "cpu_time", "gpu_energy"),
    *("read_bytes", "write_bytes", "disk_read_bytes", "disk_write_bytes"),
)
_MAXIMA = "peak_memory", "max_children", "max_threads", "peak_gpu_memory", "overlapped"


def register(config: pytest.Config) -> None:
    own: dict[str, Any] = {"name": _settings.current().name or "pytest"}
    if "exact_peak" not in _settings.configured and not _settings.variable("INSTRUMENT_EXACT_PEAK"):
        own["exact_peak"] = True  # Otherwise a test's peak would be exact only if no earlier test's was higher.
    configure(**getattr(config, "workerinput", {}).get(_SETTINGS, own))
    # Started before collection, so that the memory that imports take is the process's and no test's.
    if (folder := engines.carrier().folder) is not None:
        config.pluginmanager.register(_Tests(), "instrument-sdk-tests")
        config.pluginmanager.register(_Summary(folder), "instrument-sdk-summary")


class _Part(engines.TaskWithSpan):
    """A stretch of a test or fixture. Its duration and usage include those of the stretch before it."""

    def __init__(self, name: str, earlier: _Part | None) -> None:
        super().__init__(name)
        self._earlier = None if earlier is None else earlier.usage
        self._kept_before = 0.0 if earlier is None else earlier.kept
        self.kept: float = self._kept_before
        """The memory that this part and the earlier ones took, and had not given back when it ended."""

    def _make_span(self, name: str) -> LiveSpan:
        span = super()._make_span(name)
        if self._earlier is not None and self._earlier.wall_time is not None:
            spans.details_of(span).start_time = time.time_ns() - int(self._earlier.wall_time * 1e9)
        return span

    def _usage_record(self, record: bytes, totals: Any, last: Any) -> bytes:
        self.kept = self._kept_before + last.memory - totals.first.memory
        if self._earlier is None:
            return record
        own = usage.from_numbers(format.numbers_in(record))
        return amend(record, usage.FIELDS, **_combined(self._earlier, own, self._kept_before))


def _combined(first: Usage, second: Usage, kept_by_first: float) -> dict[str, Any]:
    """The figures of two stretches, as if nothing had come between them."""
    figures: dict[str, Any] = {"peak_exact": first.peak_exact and second.peak_exact}
    for names, combine in (_SUMS, sum), (_MAXIMA, max):
        for name in names:
            pair = getattr(first, name), getattr(second, name)
            figures[name] = None if None in pair else combine(pair)
    if first.memory_growth is None or second.memory_growth is None:
        return figures | {"memory_growth": None}
    growth = max(first.memory_growth, kept_by_first + second.memory_growth)
    return figures | {"memory_growth": growth, "start_memory": figures["peak_memory"] - growth}


class _Work:
    """A test or a shared fixture that has begun. Another shared fixture may interrupt it."""

    def __init__(self, name: str) -> None:
        self.name = mask(name)
        self.error: BaseException | None = None
        self._outer = context.get()
        self._interrupted = False
        self._opened_inside: Context | None = None
        """The context at the interruption, if the test had a span of its own open."""
        self._part = _Part(self.name, None)
        self._part.__enter__()

    def interrupt(self, fixture: str) -> None:
        """End the stretch so far under another name. `resume` begins one that stands for all of the work."""
        if self._interrupted or self._part.span is None:
            return
        self._interrupted = True
        here = context.get()
        self._opened_inside = None if here.get(context.SPAN_KEY) is self._part.span else Context(here)
        self.end(suffix=f"before {fixture}")

    def resume(self) -> None:
        if not self._interrupted:
            return
        self._interrupted = False
        self._part = _Part(self.name, self._part)
        self._part.__enter__()
        if self._opened_inside is not None:
            put(self._opened_inside)

    def stop(self) -> Usage:
        """Stop measuring. The name and the outcome may still change, until `end`."""
        self._part._stop()
        return self._part.usage

    def end(self, outcome: str | None = None, suffix: str | None = None) -> None:
        part, error = self._part, self.error
        part._stop()
        if suffix is not None and part.span is not None:
            part.span.update_name(f"{self.name} ({suffix})")
            error = None
        if outcome is not None:
            part._conclude({_OUTCOME: outcome})
        part.__exit__(None if error is None else type(error), error, None)
        put(self._outer)


class _Tests:
    def __init__(self) -> None:
        self._item: pytest.Item | None = None
        self._attempt = 0
        self._pid = 0
        self._test: _Work | None = None
        self._outcome = "passed"
        self._phase: str | None = None
        """Setup, call or teardown, while pytest is inside it. Between them it makes their reports."""
        self._fixtures: list[_Work] = []
        """The shared ones that are being set up, outermost first."""

    def _begin_test(self) -> None:
        if self._test is None and self._item is not None and self._phase == "setup":
            self._test = _Work(self._item.nodeid)

    def _end_test(self, *, is_rerun: bool = False) -> None:
        test, self._test = self._test, None
        if test is not None and is_rerun:
            test.end("rerun", suffix=f"attempt {self._attempt}")
        elif test is not None:
            test.end(self._outcome)

    # A test's phases

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._item, self._attempt, self._pid = item, 0, os.getpid()
        try:
            return (yield)
        except KeyboardInterrupt as error:
            self._note("interrupted", error)
            raise
        finally:
            self._end_test()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        # Whichever plugin reruns a test, it sets the test up again.
        self._end_test(is_rerun=item is self._item)
        self._attempt += 1
        self._item, self._outcome, self._phase = item, "passed", "setup"
        try:
            return (yield)
        finally:
            self._begin_test()
            self._phase = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._phase = "call"
        try:
            return (yield)
        finally:
            self._phase = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        self._phase = "teardown"
        try:
            return (yield)
        finally:
            self._phase = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        is_subtest = self._phase is not None
        if report.failed:
            # A test that was expected to fail, and passed, has no exception.
            self._note("failed", call.excinfo.value if call.excinfo else AssertionError(report.longreprtext))
        elif report.skipped and not is_subtest:
            self._note("skipped", None)
        if call.when == "teardown" and self._test is not None:
            setattr(report, _USAGE, vars(self._test.stop()))
            # A test that failed may yet be run again. In pytest-forked's child, though, no later hook is called.
            if self._outcome != "failed" or os.getpid() != self._pid:
                self._end_test()
        return report

    def _note(self, outcome: str, error: BaseException | None) -> None:
        if self._test is not None and self._outcome != "failed":
            self._outcome, self._test.error = outcome, error

    # Shared fixtures

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        # pytest sets up the widest scopes first, except for those that `getfixturevalue` asks for later.
        if fixturedef.scope == "function":
            self._begin_test()
            return (yield)
        name = f"fixture {fixturedef.argname}"
        requester = self._interrupt(name)
        fixture = _Work(name)
        self._fixtures.append(fixture)
        try:
            return (yield)
        except BaseException as error:
            fixture.error = None if isinstance(error, pytest.skip.Exception) else error
            raise
        finally:
            self._fixtures.pop().end()
            if requester is not None:
                requester.resume()
            # The last finalizer to be added runs first.
            fixturedef.addfinalizer(lambda: self._before_shared_teardown(name))

    def _interrupt(self, fixture: str) -> _Work | None:
        running = self._fixtures[-1] if self._fixtures else self._test
        if running is not None:
            running.interrupt(fixture)
        return running

    def _before_shared_teardown(self, fixture: str) -> None:
        if self._phase in ("setup", "call"):
            self._interrupt(fixture)  # It is about to be set up again, with another parameter.
        elif self._test is not None:
            self._test.stop()  # pytest tells of an error in the test's own teardown only after this one.


class _Summary:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._usages: dict[str, Usage] = {}
        """Of each test's last attempt."""

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SETTINGS] = engines.carrier().as_settings()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if fields := getattr(report, _USAGE, None):
            self._usages[report.nodeid] = Usage(**fields)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("tests that used most memory")
        write = terminalreporter.write_line
        write(f"{'growth':>10} {'peak':>10} {'CPU':>9} {'time':>9}  test")
        hungriest = heapq.nlargest(_LISTED, self._usages.items(), key=lambda item: item[1].memory_growth or 0)
        for name, used in hungriest:
            growth, peak = (_units.peak(size, used.peak_exact) for size in (used.memory_growth, used.peak_memory))
            times = f"{_units.duration(used.cpu_time):>9} {_units.duration(used.wall_time):>9}"
            write(f"{growth:>10} {peak:>10} {times}  {_units.printable(mask(name))}")
        run = self._folder.removeprefix(_settings.current().root + "/")
        write(f"All of them: instrument report {shlex.quote(run)}")
