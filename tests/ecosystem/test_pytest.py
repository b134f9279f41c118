"""`pytest --instrument`, run by a real pytest."""

import re
import sys

import pytest

from tests.missing import need_module

pytestmark = pytest.mark.slow

SUITE = """
import os
import pytest

@pytest.fixture(scope="session")
def model():
    yield b"x" * (120 * MiB)

@pytest.fixture
def broken():
    raise KeyError("no such table")

@pytest.fixture
def messy():
    yield
    raise OSError("cannot clean up")

def test_first_to_need_the_model(model): pass
def test_teardown_fails(messy): pass
def test_hungry(model):
    with profile("allocate"):
        hold(int(os.environ.get("SIZE", 60)))
def test_fails(): assert 1 == 2
def test_setup_fails(broken): pass
@pytest.mark.skip
def test_skipped(): pass
@pytest.mark.xfail
def test_expected_to_fail(): assert False
"""


def run_pytest(job, *arguments, status=0, env=None):
    variables = {"PYTEST_XDIST_WORKER": None, "PYTEST_ADDOPTS": None} | (env or {})
    return job.command([sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", *arguments], variables, status)


@pytest.mark.parametrize("workers", [(), ("-n", "2")], ids=["alone", "xdist"])
def test_each_test_is_a_task_and_the_hungriest_are_listed(job, workers):
    job.script(SUITE, "test_suite.py")
    output = run_pytest(job, "--instrument", *workers, status=1).stdout
    (run,) = job.runs()
    recording = job.load()
    tests = {task.name.removeprefix("test_suite.py::test_"): task for task in recording.tasks if "::" in task.name}
    assert {name: (task.attributes["pytest.outcome"], task.error_type) for name, task in tests.items()} == {
        "first_to_need_the_model": ("passed", None),
        "teardown_fails": ("failed", "OSError"),
        "hungry": ("passed", None),
        "fails": ("failed", "AssertionError"),
        "setup_fails": ("failed", "KeyError"),
        "skipped": ("skipped", None),
        "expected_to_fail": ("skipped", None),
    }
    assert all(span.ended for span in recording.spans)
    assert "test_suite.py::test_hungry/allocate" in job.report()
    assert recording.task("fixture model").usage.memory_growth > 110 << 20
    assert tests["first_to_need_the_model"].usage.memory_growth < 20 << 20
    first = output.partition("tests that used most memory")[2].splitlines()[2]
    assert re.fullmatch(r" *≥?(5[5-9]|6\d)\.\d MiB .* test_suite.py::test_hungry", first), output
    assert f"instrument report {run.name}" in output


def test_the_last_test_fails_by_its_own_teardown_and_is_not_charged_for_a_shared_one(job):
    suite = SUITE.replace('    yield b"x" * (120 * MiB)', '    yield\n    with monitored("unload"): hold(120)')
    job.script(suite, "test_suite.py")
    run_pytest(job, "--instrument", "-k", "first_to_need or teardown_fails", status=1)
    recording = job.load()
    last, unload = recording.task("test_suite.py::test_teardown_fails"), recording.task("unload")
    assert (last.attributes["pytest.outcome"], last.error_type) == ("failed", "OSError")
    assert last.end_time <= unload.start_time and unload.parent_id != last.span_id
    assert last.usage.memory_growth < 20 << 20 and unload.usage.memory_growth > 110 << 20


def test_diff_gates_a_test_that_grew(job):
    job.script(SUITE, "test_suite.py")
    for size in (60, 60, 300):
        run_pytest(job, "--instrument", "-k", "hungry", env={"SIZE": size})
    same, again, grown = job.runs()
    gate = ("--metric", "memory", "--fail-over", "20%")
    job.cli("diff", same, again, *gate)
    assert "test_hungry" in job.cli("diff", again, grown, *gate, status=1).stdout


def test_a_test_that_kills_its_worker_is_a_killed_task(job):
    job.script("def test_dies(): os.kill(os.getpid(), signal.SIGKILL)\ndef test_lives(): pass", "test_suite.py")
    run_pytest(job, "--instrument", "-n", "1", status=1)
    killed = {task.name: task.killed for task in job.load().tasks}
    assert killed == {"test_suite.py::test_dies": True, "test_suite.py::test_lives": False}


def test_without_the_flag_nothing_of_the_package_is_imported(job):
    test = """
    import sys
    def test_modules():
        assert "_instrument_plugins" in sys.modules
        assert not [name for name in sys.modules if name.startswith(("instrument", "opentelemetry"))]
    """
    job.script(test, "test_suite.py", prelude=False)
    assert "most memory" not in run_pytest(job).stdout
    run_pytest(job, "--instrument", "--collect-only")
    assert not job.dir.exists()


def test_a_program_that_imported_the_package_can_call_pytest_without_a_warning(job):
    job.script("def test_nothing(): pass", "test_suite.py")
    assert "warning" not in job.run("import pytest; sys.exit(pytest.main(['-W', 'error']))").stdout.lower()


OWN_NAMES = """
import pytest

def pytest_addoption(parser):
    parser.addoption("--instrument", default="piano")
    parser.addini("instrument", "which one", default="flute")

def pytest_configure(config):
    config.addinivalue_line("markers", "instrument: needs one")
    config.pluginmanager.register(object(), "instrument")

@pytest.fixture
def instrument(request):
    return request.config.getoption("instrument"), request.config.getini("instrument")
"""
USES_OWN_NAMES = """
import pytest

@pytest.mark.instrument
def test_plays(instrument):
    print("playing", *instrument)
"""


def test_a_suite_keeps_its_own_option_fixture_marker_and_key_of_our_name(job):
    (job.folder / "music").mkdir()
    job.script(OWN_NAMES, "music/conftest.py", prelude=False)
    job.script(USES_OWN_NAMES, "music/test_suite.py", prelude=False)
    assert "playing cello flute" in run_pytest(job, "-s", "music", "--instrument", "cello").stdout
    assert "playing piano flute" in run_pytest(job, "-s").stdout  # Its conftest is then loaded during collection.
    assert "--instrument-sdk" in run_pytest(job, "music", "--help").stdout
    assert not job.dir.exists()
    assert "playing cello flute" in run_pytest(job, "-s", "music", "--instrument=cello", "--instrument-sdk").stdout
    assert [task.name for task in job.load().tasks] == ["music/test_suite.py::test_plays"]


PEAKS = """
import resource
from instrument.testing import capture

def test_large(): hold(200)
def test_small(): hold(50)
def test_captured():
    def samples_since(moment):
        return sum(sample.time > moment for sample in instrument.load().samples())

    with capture() as captured:
        samples_since(0)  # So that the reader's imports are not the task's.
        with monitored("inside"):
            held, now = hold(80), time.time_ns()
            wait_for(lambda: samples_since(now) >= 2)  # By the second, the task has been told of the first.
            del held
    assert 75 * MiB < captured.task("inside").usage.memory_growth < 90 * MiB
def test_the_mark_is_kept():
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > 200 * 1024
"""


def test_the_flag_asks_for_exact_peaks_and_capture_does_not(job):
    job.script(PEAKS, "test_suite.py")
    run_pytest(job)
    run_pytest(job, "--instrument", env={"INSTRUMENT_EXACT_PEAK": "0"})
    run_pytest(job, "-k", "not mark", env={"PYTEST_ADDOPTS": "--instrument"})
    small = job.load().task("test_suite.py::test_small").usage
    assert small.peak_exact and 45 << 20 < small.memory_growth < 60 << 20


ANY_ORDER = """
import pytest

@pytest.fixture(scope="session")
def weights():
    burn(0.3)
    yield hold(100)

@pytest.fixture(scope="session")
def model(request):
    return request.getfixturevalue("weights"), hold(30)

@pytest.fixture
def client(request):
    with profile("connected"):
        yield request.getfixturevalue("model")

def test_in_its_body(request):
    before = hold(20)
    burn(0.1)
    request.getfixturevalue("model")
    with profile("after"):
        hold(20)

def test_through_a_fixture(client): pass
def test_as_an_argument(model): pass
"""


def test_a_shared_fixture_that_is_requested_late_is_no_part_of_the_test(job):
    job.script(ANY_ORDER, "test_suite.py")
    names = [f"test_suite.py::test_{name}" for name in ("in_its_body", "through_a_fixture", "as_an_argument")]
    for first in range(3):
        run_pytest(job, "--instrument", *names[first:], *names[:first])
        rows = job.report()
        assert [rows[name]["count"] for name in (*names, "fixture model", "fixture weights")] == [1] * 5
        assert f"{names[0]}/after" in rows
        tasks = {task.name: task for task in job.load().tasks}
        expected = zip((*names, "fixture model", "fixture weights"), (40, 0, 0, 30, 100), strict=True)
        for name, mebibytes in expected:
            used = tasks[name].usage
            assert used.memory_growth / (1 << 20) == pytest.approx(mebibytes, abs=5), name
            assert tasks[name].parent_id is None and not used.overlapped
            # Charged with the weights, a task would have 0.3 s more of both.
            assert used.wall_time - 0.05 < tasks[name].duration < used.wall_time + 0.3
        assert 0.1 <= tasks[names[0]].usage.cpu_time < 0.4
    job.cli("diff", *job.runs()[::-2], "--metric", "growth", "--fail-over", "20%")


SUBTESTS = """
import unittest, pytest

def test_one_is_skipped(subtests):
    with subtests.test():
        pytest.skip()

def test_one_fails(subtests):
    with subtests.test():
        raise KeyError
    with subtests.test():
        pytest.skip()

class Case(unittest.TestCase):
    def test_unittest_skips_one(self):
        with self.subTest():
            self.skipTest("not today")
"""


def outcomes(job):
    tests = (task for task in job.load().tasks if "pytest.outcome" in task.attributes)
    return {task.name.rpartition("::test_")[2]: (task.attributes["pytest.outcome"], task.error_type) for task in tests}


def test_a_skipped_subtest_is_not_the_tests_outcome_and_a_failed_one_is(job):
    job.script(SUBTESTS, "test_suite.py")
    run_pytest(job, "--instrument", status=1)
    assert outcomes(job) == {
        "one_is_skipped": ("passed", None),
        "one_fails": ("failed", "KeyError"),
        "unittest_skips_one": ("passed", None),
    }


FLAKY = """
failures = iter(range(int(os.environ["FAILURES"]), -1, -1))

def test_flaky():
    burn(0.2)
    if next(failures):
        hold(150)
        raise OSError("not this time")
"""


def test_an_attempt_that_is_run_again_is_apart_from_the_test_and_passes_the_gate(job):
    need_module("pytest_rerunfailures")
    job.script(FLAKY, "test_suite.py")
    run_pytest(job, "--instrument", "--reruns=2", env={"FAILURES": 0})
    output = run_pytest(job, "--instrument", "--reruns=2", env={"FAILURES": 2}).stdout
    rerun = ("rerun", None)
    assert outcomes(job) == {"flaky (attempt 1)": rerun, "flaky (attempt 2)": rerun, "flaky": ("passed", None)}
    assert output.partition("most memory")[2].count("test_flaky") == 1
    job.cli("diff", *job.runs(), "--metric", "growth", "--metric", "cpu", "--fail-over", "50%")
    run_pytest(job, "--instrument", "--reruns=1", env={"FAILURES": 2}, status=1)
    assert outcomes(job) == {"flaky (attempt 1)": rerun, "flaky": ("failed", "OSError")}


def test_a_secret_in_a_tests_parameters_is_masked(job):
    suite = "import pytest\n@pytest.mark.parametrize('url', ['postgres://me:hunter22@db/x'])\ndef test_db(url): pass"
    job.script(suite, "test_suite.py")
    assert "hunter22" not in run_pytest(job, "--instrument").stdout
    (task,) = job.load().tasks
    assert task.name.startswith("test_suite.py::test_db[postgres://me:") and "hunter22" not in task.name
