"""The report's sentences and tables agree with each other, on recordings whose content is given."""

import re
import sys

import pytest

from instrument import _units as units
from instrument._analysis import functions, shares
from instrument._analysis.summary import summarize
from instrument._analysis.threads import LastStacks
from instrument._cli import main
from instrument._findings import lines, stalls
from instrument._findings.finding import Finding, Kind, SourceLine
from instrument._findings.report import Report
from instrument._recording.run import Run
from instrument._recording.stacks import places
from instrument._recording.stacks.profile import Weighted
from instrument._remote.states import State
from tests.jobs import MiB
from tests.journal.test_format_1_stored import restore
from tests.missing import need_module
from tests.views.test_html import data_of
from tests.views.test_stragglers import LINES, printed, process, ranks, record, step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def report_of(job):
    run = Run(str(job.runs()[-1]))
    return Report(summarize(run), run)


@pytest.fixture
def stuck_rank(job, monkeypatch):
    """The run's folder. Rank 1 waits on a lock while rank 0 takes the whole wall clock, and a stall names its line."""
    record(job, ranks([step(200, "exchange", "sleep")], [step(200, "read_shard", "lock")]))
    cause = SourceLine("train.py", LINES["read_shard"], "read_shard")
    monkeypatch.setattr(stalls, "of_a_run", lambda *_: [Finding(Kind.STALL, "Nothing moved.", lines=[cause])])
    return str(job.runs()[-1])


def test_the_cause_of_a_stall_has_a_row_without_a_share(stuck_rank, capsys):
    assert not main(["report", stuck_rank])
    text = capsys.readouterr().out
    assert re.search(r"^read_shard \(train.py:10\) +0% +[78]\.\d\d s .* lock", text, re.MULTILINE), text


@pytest.mark.slow
def test_the_page_keeps_the_cause_of_a_stall_in_view(job, stuck_rank):
    need_module("plotly")
    assert not main(["report", stuck_rank, "--html", str(job.folder / "report.html")])
    found = data_of(job.folder / "report.html")["lines"]
    (place,) = found["stalled"]
    assert found["places"][place][0] == "read_shard (train.py:10)" and place in [row[0] for row in found["run"]]


def test_a_pools_task_that_waits_for_a_lock_has_time_and_a_heartbeat_has_none(job):
    def waiting(*frames):
        bootstrap = "_bootstrap", "/usr/lib/python3.12/threading.py", 9, 1
        place = places.place((*frames, bootstrap, (places.BACKGROUND, "", 0, 0)))
        return Weighted(place, 8.0, 0.0, 0, False, State.LOCK)

    record(job, ranks([step(200, "compute", "cpu")]))
    task = waiting(("load", "job.py", 4, 3), ("_worker", "/usr/lib/python3.12/concurrent/futures/thread.py", 9, 1))
    heartbeat = waiting(("beat", "job.py", 7, 6))
    charges = shares.charges_of(report_of(job).summary, [task, heartbeat])
    assert [(each.place.frame[0], each.time, each.clock) for each in charges] == [("load", 8.0, 0.0)]


def test_a_long_wait_has_the_time_of_its_row(job):
    parent = process(0, [step(6000, "next_batch", "lock"), step(2000, "next_batch", "cpu")], times=1)
    record(job, [parent, process(1, [step(6000, "decode", "cpu")], parent=0, times=1)])
    text = printed(job, "--full")
    (time,) = re.findall(r"next_batch \(train.py:50\) \d+% ([\d.]+ s)", text)
    assert re.search(rf"next_batch \(train.py:50\) spent 7\d% of its {time} waiting for others in the run", text), text


def test_a_line_whose_memory_a_death_names_gets_no_second_figure(job):
    restore(job, "stacks")
    summary = report_of(job).summary
    grown = {sample.place.frame: sample.place for sample in functions.of(summary).samples if sample.memory >= 5 * MiB}
    last = LastStacks([], 0.0, False, [(place, 99 * MiB) for place in grown.values()])
    assert lines.growth(summary).startswith("Memory grew by") and lines.growth(summary, already_said=last) == ""


@pytest.mark.parametrize(("ratio", "is_the_same_peak"), [(1.005, True), (1.5, False)])
def test_the_death_of_the_only_process_has_the_runs_exact_peak(job, ratio, is_the_same_peak):
    restore(job, "out-of-memory")
    report = report_of(job)
    (death,) = report.verdict.deaths
    peak = round(death.memory * ratio)
    report.process_count, report.figures = 1, report.figures._replace(peak_memory=peak, peak_exact=True)
    expected = units.size(peak) if is_the_same_peak else units.peak(death.memory, death.exact)
    assert f"peak memory {expected}" in " ".join(report.of_kind(Kind.ENDING)[0].evidence)


def test_a_stragglers_share_is_called_its_excess_and_its_victims_line_is_not_the_answer(job):
    waits = [step(50, "compute", "cpu"), step(150, "exchange", "poll")]
    reads = [step(50, "compute", "cpu"), step(150, "read_shard", "sleep")]
    record(job, ranks(waits, reads, waits, waits))
    text = printed(job)
    assert "the others up: 75% of the run in read_shard" in text and "The share is its excess: " in text
    assert re.search(r"CPU why exchange \(train.py:40\)", text) and "Most time" not in text, text


def test_the_last_line_lists_what_full_adds_with_an_and(job):
    restore(job, "stacks")
    assert re.fullmatch(r"instrument report --full adds .* and [^,]*", job.cli("report").stdout.splitlines()[-1])
