import sys

import pytest

from tests.stacks.programs import by_name, need_reader, report, unedited

pytestmark = pytest.mark.slow


def test_spans_shorter_than_the_interval_get_their_own_stacks(job):
    need_reader()
    code = """
        from instrument import configure, profile
        def forward(): time.sleep(0.008)
        def backward(): time.sleep(0.008)
        configure(stack_interval="30ms")
        while not (seen("forward") and seen("backward")):
            for _ in range(100):
                with profile("forward"): forward()
                with profile("backward"): backward()
    """
    job.command([sys.executable, unedited(job, code)])
    right = wrong = 0
    for row in report(job)["spans"]:
        times = {each["name"]: each["self_time"] for each in row["functions"]}
        right += times.pop(row["path"][-1], 0)
        wrong += times.get("forward", 0) + times.get("backward", 0)
    assert wrong < right / 3


def test_a_process_that_ends_just_after_its_first_span_has_its_stacks_in_that_span(job):
    """Its stacks are being read before it records, so the reader has yet to learn which journal is its own."""
    need_reader()
    code = """
        import subprocess
        from instrument import profile
        if len(sys.argv) == 1:
            for step in "abc":
                subprocess.run([sys.executable, __file__, step], check=True)
            sys.exit()
        step = sys.argv[1]
        def be_seen_in(name):
            exec(compile(f"def {name}(): until_seen()\\n{name}()", __file__, "exec"), globals())
        be_seen_in(f"before_{step}")
        with profile(step):
            be_seen_in(f"first_{step}")
            be_seen_in(f"second_{step}")
        os._exit(0)
    """
    job.cli("run", "-q", unedited(job, code))
    times = {row["path"][-1]: sum(each["self_time"] for each in row["functions"]) for row in report(job)["spans"]}
    assert all(times[step] > 0 for step in "abc"), times


def test_a_python_that_is_slow_to_start_is_not_given_up_on(job):
    """A busy machine does this to any process. Here the loader is held up, by a library that is a pipe."""
    need_reader()
    code = """
        import subprocess
        def late(): until_seen(timeout=30)
        if sys.argv[1:]:
            sys.exit(late())
        until_seen()
        os.mkfifo(pipe := os.path.abspath("slow.so"))
        child = subprocess.Popen([sys.executable, __file__, "child"], env=os.environ | {"LD_PRELOAD": pipe})
        time.sleep(1.5)
        open(pipe, "wb").close()
        sys.exit(child.wait())
    """
    job.cli("run", "-q", unedited(job, code))
    found = report(job)
    assert "late" in by_name(found["functions"]) and not any("No stacks" in note for note in found["stack_notes"])
