"""The request is for the next run: it follows a trend, covers what comes again, and lets go of what came once."""

import json
import sys

import pytest

from instrument._analysis.advice import next_run, wording
from instrument._analysis.advice.request import Need, memory_with_headroom
from tests.jobs import ROOT, MiB


def advice_after(sizes, durations=None):
    """On the last of runs that peaked at these MiB."""
    runs = zip(sizes, durations or [600] * len(sizes), strict=True)
    *earlier, own = (Need(memory_with_headroom(size * MiB), 1, peak=size * MiB, duration=time) for size, time in runs)
    past = [next_run.PastRun(f"run {at}", run.memory, run.peak, 1, run.duration) for at, run in enumerate(earlier)]
    return {advice.kind: advice for advice in next_run.advise(own, past)}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([150, 245, 340], 435),
        ([150, 245, 340, 435, 530], 625),
        ([100, 200, 400, 800], 1600),
        ([500, 505, 495, 500, 600, 700, 800], 900),
        ([500, 600, 700, 4000, 900, 1000], 1100),
        ([500, 510, 490, 505, 495], None),
        ([500, 520, 900], None),
        ([500, 500, 500, 900, 900, 900], None),
        ([500, 600, 700, 800, 800, 800], None),
        ([900, 800, 700, 600], None),
        ([500, 502, 504, 506], None),
    ],
    ids=str,
)
def test_only_a_steady_rise_is_a_trend_and_its_request_holds_the_next_run(sizes, expected):
    found = advice_after(sizes)
    assert list(found) == (["trend", "request"] if expected else ["request"])
    if expected:
        assert found["trend"].figures["expected"] == pytest.approx(expected * MiB, rel=0.03)
        assert 1.2 * expected * MiB < found["request"].figures["memory"] < 1.5 * expected * MiB


def test_wall_time_has_a_trend_too():
    found = advice_after([500] * 4, [3600, 5400, 7200, 9000])
    assert found["trend"].figures.items() >= {"measure": "time", "per_run": 1800, "expected": 10800}.items()
    assert "--time=04:15:00" in found["request"].text and "for 4 h 15 min." in found["request"].text


def test_slurm_counts_days_apart():
    assert dict(wording.spell(1 << 30, None, 90_000))["Slurm"] == "--mem=1G --time=1-01:00:00"


def test_a_large_run_that_came_once_is_named_and_left_out_but_a_weekly_one_is_covered():
    week = [2000] + [500] * 6
    once, weekly = advice_after(week)["request"], advice_after(week * 2)["request"]
    assert once.figures["memory"] == 640 * MiB and "leaves out run 0, which alone peaked at 1.95 GiB" in once.evidence
    assert weekly.figures["memory"] > 2000 * MiB
    assert advice_after(week[::-1])["request"].figures["memory"] > 2000 * MiB


def test_on_seeded_histories_the_request_holds_the_next_run_without_much_waste(job):
    printed = job.command([sys.executable, ROOT / "benchmarks/next_request.py", "--jobs", 12]).stdout
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in printed.splitlines() if " at " in line[20:30]]
    scores = [ours.split("% at ") for shape, ours in rows if shape != "growing fast"]
    assert len(scores) == 8
    assert all(float(held) >= 98 and float(size) <= 1.5 for held, size in scores), printed


@pytest.mark.slow
def test_a_job_that_takes_more_each_night_gets_a_request_for_the_next(job):
    script = job.script("held = hold(int(sys.argv[1]))\ntime.sleep(0.3)")
    for size in 100, 195, 290, 385:
        job.cli("run", "-q", script, size)
    job.wait_until_quiet()
    given = json.loads(job.cli("report", "--json").stdout)["advice"]
    # Filling more memory also takes longer, which may be a trend of its own.
    found = {advice["kind"]: advice for advice in given if advice.get("measure") != "time"}
    assert found["trend"]["per_run"] == pytest.approx(95 * MiB, rel=0.2)
    assert found["request"]["memory"] >= 1.25 * (found["request"]["peak"] + 0.8 * 95 * MiB)
