"""`pytest --instrument`, run by a real pytest."""

import re
import sys

import pytest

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
