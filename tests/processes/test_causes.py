"""The report names the program and the cause, also where something else stands in front of them."""

import sys

import pytest

from tests.missing import need_module

GROUP = """
import contextlib

def parse():
    raise ValueError("row 7 is short")

with profile("start"):
    pass
with {block}:
    try:
        parse()
    except ValueError as error:
        caught = error
    raise ExceptionGroup("outer", [ExceptionGroup("inner", [caught])])
"""


def opening(job):
    return " ".join(job.cli("report").stdout.split("\n\n")[0].split())


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
@pytest.mark.parametrize("block", ['profile("load")', "contextlib.nullcontext()"])
def test_an_exception_group_shows_the_error_that_it_holds(job, block):
    job.run(GROUP.format(block=block), status=1)
    assert "outer (1 sub-exception) including ValueError: row 7 is short at job.py:" in opening(job)
    assert opening(job).endswith("in parse")


@pytest.mark.parametrize(
    ("last", "status", "named"), [("sh -c 'kill -SEGV $$'; exit $?", 139, True), ("exit 130", 130, False)]
)
def test_a_shells_exit_status_names_the_signal_that_it_stands_for(job, last, status, named):
    job.cli("run", "-q", "--", "sh", "-c", f"ulimit -c 0; {last}", status=status)
    hint = ", which a shell gives when its command is killed by SIGSEGV"
    assert opening(job) == f"Failed in sh exit status {status}{hint * named}"


@pytest.mark.component
def test_a_run_of_joblibs_workers_is_named_for_their_program(job):
    need_module("joblib")
    recording = job.record("""
        import joblib

        joblib.Parallel(2)(joblib.delayed(profile("work")(lambda: 0))() for _ in range(2))
    """)
    assert {span.process.name for span in recording.spans} == {"job.py"}
    assert "job.py" in job.cli("runs").stdout


@pytest.mark.slow
def test_the_gate_does_not_pass_calls_that_are_fast_because_they_now_fail(job):
    code = """
        for number in range(4):
            try:
                with profile("parse"):
                    if number < int(os.environ["FAILING"]):
                        raise ValueError
            except ValueError:
                pass
    """
    job.run(code, {"FAILING": 0})
    (job.folder / "base.json").write_text(job.cli("report", "--json").stdout)
    gate = "diff", "base.json", "--fail-over", "10%", "--min-change", "60s"
    job.run(code, {"FAILING": 1})
    job.cli(*gate, status=0)
    job.run(code, {"FAILING": 3})
    assert "3 of 4 calls of parse failed" in job.cli(*gate, status=2).stderr
