"""The default report: a few findings in order, on one screen, with the figures that every other view has."""

import json
import re
import signal
import sys

import pytest

from instrument import _units as units
from instrument._findings import ranking
from instrument._findings.finding import Finding, Kind
from instrument._recording.movement import timeline
from tests.components.deadline import wait_until
from tests.jobs import Job
from tests.journal import segments
from tests.journal.test_format_1_stored import NAMES, restore
from tests.stacks.programs import need_reader

SECOND = 10**9
SCHEDULERS = {
    "none": {"KUBERNETES_SERVICE_HOST": None},
    "Slurm": {"SLURM_JOB_ID": "7"},
    "Kubernetes": {"KUBERNETES_SERVICE_HOST": "127.0.0.1"},
}
FLAGS = {"Slurm": "--mem=", "Kubernetes": "activeDeadlineSeconds", "Ray": "num_cpus="}
TRAINS = """
    with monitored("fit"):
        held, since = hold(120), time.time_ns()
        wait_for(lambda: any(sample.time > since for sample in instrument.load().samples()))
        for step in range(25):
            with profile("step"): time.sleep(0.1)
"""
SAVES_ITS_WORK = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    held = hold(120)
    print("ready", flush=True)
    os.read(os.pipe()[0], 1)
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """One job under each scheduler. They mostly sleep, so they run together."""
    found = {name: Job(tmp_path_factory.mktemp(name)) for name in SCHEDULERS}
    with found["none"], found["Slurm"], found["Kubernetes"]:
        started = [
            job.spawn([sys.executable, "-m", "instrument", "run", job.script(TRAINS)], SCHEDULERS[name])
            for name, job in found.items()
        ]
        for job, process in zip(found.values(), started, strict=True):
            _, job.printed = process.communicate(timeout=120)
            job.wait_until_quiet()
        yield found


def titles(*findings):
    return [finding.title for finding in ranking.opening(ranking.ranked(findings))]


def test_findings_go_by_their_share_with_growth_before_the_request():
    assert titles(
        Finding(Kind.NOTE, "note"),
        Finding(Kind.REQUEST, "request"),
        Finding(Kind.RISK, "growth"),
        Finding(Kind.CAUSE, "slight", share=0.06),
        Finding(Kind.CAUSE, "collector", share=0.28),
        Finding(Kind.ANSWER, "line", share=0.45),
        Finding(Kind.CAUSE, "straggler", share=0.2),
    ) == ["line", "collector", "straggler", "growth", "request"]


def test_a_cause_goes_before_the_line_that_it_explains_and_before_a_librarys():
    line, cause = Finding(Kind.ANSWER, "line", share=0.9), Finding(Kind.CAUSE, "cause", share=0.7)
    assert titles(line, cause) == ["cause", "line"]
    assert titles(line._replace(is_in_a_library=True), cause._replace(share=0.3)) == ["cause", "line"]


def test_an_ending_comes_first_and_leaves_less_room_for_the_rest():
    causes = [Finding(Kind.CAUSE, f"cause {share}", share=share) for share in (0.3, 1.0)]
    ending = Finding(Kind.ENDING, "killed", fatal=True)
    assert titles(*causes, Finding(Kind.ADVICE, "idle"), ending) == ["killed", "cause 1.0"]


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_request_is_spelled_for_the_jobs_own_scheduler(jobs, scheduler):
    printed = jobs[scheduler].printed
    assert re.search(r"^Next time, request \d+ MiB", printed, re.MULTILINE), printed
    assert [name for name, flag in FLAGS.items() if flag in printed] == [name for name in FLAGS if name == scheduler]
    assert len(printed.splitlines()) <= 25 and "instrument's own" not in printed, printed
    assert re.search(r"^ +step +25 ", printed, re.MULTILINE), printed
    assert printed.splitlines()[-1].startswith("instrument report --full adds ")


@pytest.mark.slow
def test_full_has_every_schedulers_request_and_how_it_came_about(jobs):
    printed = " ".join(jobs["none"].cli("report", "--full").stdout.split())
    assert all(flag in printed for flag in FLAGS.values())
    assert "instrument's own" in printed and "cores peak memory read written" in printed


@pytest.mark.slow
def test_each_quantity_has_one_figure_in_the_report_its_json_and_the_list_of_runs(jobs):
    job = jobs["none"]
    report = json.loads(job.cli("report", "--json").stdout)
    (listed,) = json.loads(job.cli("runs", "--json").stdout)["runs"]
    run, (request,) = report["run"], (each for each in report["advice"] if each["kind"] == "request")
    assert listed["duration"] == run["elapsed"] == run["duration"] == report["spans"][0]["total_time"]
    assert (listed["peak_memory"], listed["cpu_time"]) == (run["peak_memory"], run["cpu_time"])
    assert request["peak"] == run["charged_memory"]
    printed = " ".join(job.cli("report", "--full").stdout.replace("≥", "").split())
    assert re.findall(r"(?:·|The run) took ([\d.]+ s|\d+m \d+s)", printed) == [units.duration(run["elapsed"])] * 2
    assert f"peak memory {units.size(run['peak_memory'])}" in printed
    assert f"charged memory {units.size(run['charged_memory'])}" in printed


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_fits_the_screen(job, name):
    restore(job, name)
    lines = job.cli("report", env={"COLUMNS": 80}).stdout.splitlines()
    assert len(lines) < 25 and max(map(len, lines)) <= 80, "\n".join(lines)


def test_a_program_that_ran_long_outside_its_spans_gets_both_lengths_by_name(job):
    restore(job, "exported")
    printed = job.cli("report").stdout
    assert "took 11.3 s" in printed and "spans cover 1.00 s" in printed
    assert " 11.3 s " in job.cli("runs").stdout


def test_a_hot_span_shows_however_deep_it_lies(job):
    depth = range(1, 31)
    begins = [segments.begin(level, f"level {level}", level - 1, 0) for level in depth]
    ends = [segments.end(level, 100 * SECOND + (30 - level) * 1000) for level in reversed(depth)]
    printed = job.cli("report", segments.write_run(job.folder, begins + ends)).stdout
    assert re.search(r"level 30 +1 +1m 40s +1m 40s", printed) and len(printed.splitlines()) < 25, printed
    assert "No stacks were recorded" in printed


@pytest.mark.soak
def test_a_job_that_exits_well_when_stopped_in_a_stall_is_asked_no_time(job):
    need_reader()
    wrapper = job.spawn([sys.executable, "-m", "instrument", "run", job.script(SAVES_ITS_WORK)], SCHEDULERS["Slurm"])
    assert wrapper.stdout.readline() == "ready\n"
    wait_until(lambda: timeline.look(str(job.runs()[0])).stall, "a stall", timeout=300)
    wrapper.send_signal(signal.SIGTERM)
    _, printed = wrapper.communicate(timeout=120)
    (request,) = (
        each for each in json.loads(job.cli("report", "--json").stdout)["advice"] if each["kind"] == "request"
    )
    assert request["time"] is None and "ended in a stall" in request["evidence"]
    assert "--mem=" in printed and "--time" not in printed and "Nothing moved" in printed
