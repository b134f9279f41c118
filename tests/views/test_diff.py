"""`instrument diff`"""

import csv
import json
import sys

import pytest

from tests.jobs import Job, MiB

pytestmark = pytest.mark.slow

PROGRAM = """
    from instrument._capture import engines
    slow = os.environ["INSTRUMENT_RUN_ID"] == "b"
    def took(name, *milliseconds):
        for each in milliseconds:
            engines.record(name, (now := time.time_ns()), now + round(each * 1e6))
    took("step", *[150 if slow else 100] * 4)
    took("tiny", 2 if slow else 1)
    took("noisy", *([11, 32, 21] if slow else [10, 30, 20]))
    took("added" if slow else "removed", 5)
    with monitored("load"):
        hold(80 if slow else 20)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("diff")) as job:
        for run in "ab":
            job.record(PROGRAM, {"INSTRUMENT_RUN_ID": run})
        # The durations are made up, but on a crowded machine a real wait for a CPU would come off them.
        for run in "ab":
            report = json.loads(job.cli("report", run, "--json").stdout)
            for row in report["spans"]:
                row.update(cpu_wait=None, cpu_speed=None)
            (job.folder / f"{run}.json").write_text(json.dumps(report))
        yield job


def rows_of(done):
    return {"/".join(row["path"]): row for row in json.loads(done.stdout)["spans"]}


def test_changes_by_path_with_new_and_vanished_ones(runs):
    rows = rows_of(runs.cli("diff", "a", "b", "--json"))
    assert rows["step"]["time"] == pytest.approx(
        dict(before=0.4, after=0.6, change=0.2, ratio=0.5, within_spread=False)
    )
    assert rows["noisy"]["time"]["within_spread"]
    assert (rows["added"]["status"], rows["removed"]["status"], rows["step"]["cpu"]) == ("new", "vanished", None)
    assert rows["load"]["memory"]["change"] == pytest.approx(60 * MiB, abs=4 * MiB)
    lines = [line.split() for line in runs.cli("diff", "a").stdout.splitlines()]
    assert ["step", "400", "ms", "600", "ms", "+50%"] in lines
    assert ["noisy", "60.0", "ms", "64.0", "ms", "~+7%"] in lines
    assert ["removed", "5.00", "ms", "-", "vanished"] in lines


@pytest.mark.parametrize(
    ("options", "regressed"),
    [
        ("--fail-over 10% --metric time", {"step"}),
        ("--fail-over 10% --metric time --min-change 0", {"step", "tiny"}),
        ("--fail-over 60 --metric time --min-change 0s", {"tiny"}),
        ("--fail-over 10% --metric time --min-change 50ms", {"step"}),
        ("--fail-over 10% --metric memory --min-change 10M", {"load"}),
        ("--fail-over 10% --min-change 60s --min-change 1GiB", set()),
    ],
)
def test_fail_over_exits_1_on_a_regression(runs, options, regressed):
    done = runs.cli("diff", "a.json", "b.json", "--json", *options.split(), status=int(bool(regressed)))
    found = {path for path, row in rows_of(done).items() if row["regressed"]}
    # The task's duration is real, and so may or may not have grown.
    assert (found if "memory" in options else found - {"load"}) == regressed


def test_a_saved_report_stands_for_a_run_in_any_encoding(runs):
    saved, expected = runs.cli("report", "a", "--json").stdout, rows_of(runs.cli("diff", "a", "b", "--json"))
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (runs.folder / "saved.json").write_text(saved, encoding=encoding, newline="\r\n")
        assert rows_of(runs.cli("diff", "saved.json", "b", "--json")) == expected
    assert "No regression" in runs.cli("diff", "saved.json", "a", "--fail-over", "0%").stdout


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "spans": [1]}', '{"version": 2, "spans": []}'])
def test_a_file_that_is_no_report_is_refused(runs, text):
    (runs.folder / "other.json").write_text(text)
    (line,) = runs.cli("diff", "other.json", "b", status=2).stderr.splitlines()
    assert "other.json" in line


@pytest.mark.parametrize("option", ["--fail-over=0.1", "--metric=speed", "--min-change=lots"])
def test_a_bad_option_is_refused(runs, option):
    assert "expected" in runs.cli("diff", "a", "b", option, status=2).stderr


def test_fail_over_does_not_pass_what_it_could_not_check(job):
    job.run('with profile("job"): time.sleep(0.05)', {"INSTRUMENT_RUN_ID": "whole"})
    job.run('with profile("job"): 1 / 0', {"INSTRUMENT_RUN_ID": "crashed"}, status=1)
    job.run('with profile("job"): os.kill(os.getpid(), 9)', {"INSTRUMENT_RUN_ID": "killed"}, status=-9)
    job.run('with profile("other"): pass', {"INSTRUMENT_RUN_ID": "renamed"})
    for run, why in {"crashed": "failed", "killed": "was killed", "renamed": "no path", "": "empty"}.items():
        assert why in job.cli("diff", "whole", run, "--fail-over", "10%", status=2).stderr
    assert "totals are partial" in job.cli("diff", "whole", "crashed").stderr
    job.cli("diff", "crashed", "crashed", "--fail-over", "10%")


def test_a_closed_pipe_does_not_hide_a_regression(runs):
    command = runs.spawn([sys.executable, "-m", "instrument", "diff", "a", "b", "--fail-over", "10%"])
    command.stdout.close()
    assert command.wait() == 1


EPOCHS = """
    for number in range(4):
        with monitored("epoch"):
            if number == 2:
                exec(os.environ.get("THEN", ""))
"""


def test_a_run_that_stops_early_is_no_side_of_the_gate(job):
    endings = {"whole": "", "killed": "os.kill(os.getpid(), 9)", "failed": "raise MemoryError", "left": "sys.exit(1)"}
    for run, then in endings.items():
        job.run(EPOCHS, {"INSTRUMENT_RUN_ID": run, "THEN": then}, status=None)
    program = job.start(EPOCHS, {"INSTRUMENT_RUN_ID": "live", "THEN": "print(flush=True); input()"})
    program.stdout.readline()
    for run, why in {"killed": "was killed", "failed": "failed", "left": "failed", "live": "has not ended"}.items():
        (job.folder / "saved.json").write_text(job.cli("report", run, "--json").stdout)
        assert f"{run} {why}" in job.cli("diff", "whole", run, "--fail-over", "1000%", status=2).stderr
        assert f"saved.json {why}" in job.cli("diff", "saved.json", "whole", "--fail-over", "1000%", status=2).stderr
        assert json.loads(job.cli("diff", "whole", run, "--json").stdout)["partial"] is True
    program.communicate("\n")
    passed = job.cli("diff", "whole", "live", "--json", "--fail-over", "10%", "--min-change=1h", "--min-change=1G")
    assert json.loads(passed.stdout)["partial"] is False


def test_a_run_that_has_lost_spans_is_marked_and_refused(job):
    for run in ("whole", "cut"):
        job.run("for _ in range(3000):\n    with profile('step'): pass", {"INSTRUMENT_RUN_ID": run})
    job.wait_until_quiet()
    for path in [*(job.dir / "cut").glob("p-*.000002.seg"), *(job.dir / "cut").glob("summary.json")]:
        path.unlink()
    for run in ("whole", "cut"):
        assert json.loads(job.cli("report", run, "--json").stdout)["run"]["partial"] == (run == "cut")
        (row,) = csv.DictReader(job.cli("report", run, "--csv").stdout.splitlines())
        assert row["partial"] == str(run == "cut")
    assert "cut is incomplete" in job.cli("diff", "whole", "cut", "--fail-over", "1000%", status=2).stderr


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"total_time": "0.1"}, "total_time"),
        ({"total_time": float("nan")}, "total_time"),
        ({"total_time": None}, "total_time"),
        ({"count": True}, "count"),
        ({"usage": {"peak_memory": "20 MiB"}}, "peak_memory"),
        ({"path": ["step"]}, "repeats"),
        ({"usage": None}, "no path with memory"),
    ],
)
def test_a_baseline_with_a_figure_that_cannot_be_compared_is_refused(runs, change, named):
    report = json.loads(runs.cli("report", "b", "--json").stdout)
    next(row for row in report["spans"] if row["path"] == ["load"]).update(change)
    (runs.folder / "edited.json").write_text(json.dumps(report))
    assert named in runs.cli("diff", "edited.json", "b", "--fail-over=10%", "--metric=time,memory", status=2).stderr


def test_growth_shows_an_allocation_that_the_peak_hides(job):
    code = "weights = hold(300)\nwith monitored('infer'): hold(int(os.environ['INSTRUMENT_RUN_ID']))"
    for size in (10, 35):
        job.run(code, {"INSTRUMENT_RUN_ID": size})
    job.cli("diff", "10", "35", "--fail-over=10%", "--metric=memory")
    assert "infer: memory growth" in job.cli("diff", "10", "35", "--fail-over=10%", "--metric=growth", status=1).stdout
    job.cli("diff", "35", "10", "--fail-over=10%", "--metric=growth")


def test_a_baseline_that_was_started_another_way_is_refused_with_that_cause(runs):
    report = json.loads(runs.cli("report", "b", "--json").stdout)
    for row in report["spans"]:
        row["path"].insert(0, "etl.py")
    (runs.folder / "wrapped.json").write_text(json.dumps(report))
    refusal = runs.cli("diff", "wrapped.json", "b", "--fail-over=10%", status=2).stderr
    assert "begin with etl.py" in refusal and "start both the same way" in refusal
