"""However many names, workers or runs a job has, our processes stay small and the totals whole."""

import contextlib
import json
import sys

import psutil
import pytest

from instrument._analysis.summary import summarize
from instrument._journal import format, layout
from instrument._journal.retention import Retention
from instrument._recording import fold
from instrument._recording.run import Run
from instrument._recording.scan.bounds import Bounds
from tests.components.deadline import wait_until
from tests.jobs import Job, MiB
from tests.journal import segments

NAMES = 12_000


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """Each row comes twice, with a child. One fails, and a slow call comes only at the end."""
    parts, ids = [segments.begin(1, "job", time=0)], iter(range(2, 10**6))
    for step in range(2 * NAMES):
        row, child, start = next(ids), next(ids), 10 * step
        parts += [segments.begin(row, f"row {step % NAMES}", 1, start), segments.begin(child, "parse", row, start + 1)]
        parts += [format.note(format.STATUS, 0, row, "bad row", flags=2)] if step == 11_000 else []
        parts += [segments.end(child, start + 3), segments.end(row, start + 5)]
    parts += [segments.begin(next(ids), "save", 1, 10**6), segments.end(4 * NAMES + 2, 10**7), segments.end(1, 10**7)]
    job = Job(tmp_path_factory.mktemp("names"))
    segments.write_run(job.dir, parts)
    return job


@pytest.mark.slow
def test_rare_paths_are_added_up_and_those_that_stay_are_whole(names):
    rows = names.report()
    children = {path: row for path, row in rows.items() if path.count("/") == 1 and path != "job/save"}
    assert len(rows) <= 10_000 and rows["job/save"]["count"] == rows["job/row 11000"]["errors"] == 1
    assert sum(row["count"] for row in children.values()) == 2 * NAMES
    assert sum(row["self_time"] for row in children.values()) == pytest.approx(2 * NAMES * 3e-9)
    other = children.pop("job/(other)")
    assert other["count"] == rows["job/(other)/parse"]["count"] and other["spread"]["time"]["max"] == 5e-9
    assert {row["count"] for row in children.values()} == {2}


@pytest.mark.soak
def test_a_rare_path_can_still_be_asked_for_and_its_calls_keep_their_names(names):
    assert [row["count"] for row in names.report("--under", "job/row 9999").values()] == [2, 2]
    listed = json.loads(names.cli("spans", "--json", "--under", "row 9999/parse").stdout)["spans"]
    assert [span["path"] for span in listed] == ["job/row 9999/parse"] * 2
    paths = {row["path"] for row in names.load().rows()}
    assert len(paths) == 2 * NAMES + 2 and "job/row 9999/parse" in paths


def write_worker(folder, number, *, killed=False):
    journal, start = f"p-{number + 100:016x}", 100 * number
    parts = [format.facts(format.PROCESS, start, 0, {"pid": number + 100, "start_time": segments.ANCHOR + start})]
    parts.append(segments.begin(number + 100, "work", time=start + 1))
    if not killed:
        parts += [segments.end(number + 100, start + 11), format.facts(format.PROCESS, start + 12, 0, {"exited": True})]
    layout.write_file(layout.segment_path(folder, journal, 1), segments.segment(parts))
    layout.write_json(layout.death_path(folder, journal), {"cause": "killed", "time": segments.ANCHOR + start + 11})
    return journal


def test_past_a_bound_a_fold_keeps_only_the_count_of_ended_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(fold, "_BOUNDS", Bounds(processes=8))
    layout.make_run(folder := str(tmp_path / "run"))
    removed = 0
    for first in range(0, 120, 40):
        journals = [write_worker(folder, number, killed=number % 4 == 0) for number in range(first, first + 40)]
        assert fold.fold(folder, Retention(str(tmp_path), 1 << 30))
        for journal in journals[::2]:  # As the size cap would.
            layout.remove(layout.segment_path(folder, journal, 1))
            layout.write_json(f"{folder}/{layout.DROPPED}", {"spans": (removed := removed + 1)})
        summary = summarize(Run(folder))
        work, count = summary.root.children["work"], first + 40
        assert (work.count, work.killed, work.total_ns) == (count, count // 4, 10 * count)
        assert len(summary.processes) <= 8 and len(summary.processes) + summary.retired_processes == count
        assert (summary.dropped, summary.uncounted, summary.lost, summary.problems) == (removed, 0, [], [])
        assert all(span.duration == 10e-9 and span.process.pid for span in work.slowest)
    assert len(summary.table) == 60


def peak_of_our_processes(job, program):
    """Until they have all left, so that the sampler's last work counts too."""
    peak = 0

    def have_left():
        nonlocal peak
        ours = job.our_processes()
        for process in ours:
            with contextlib.suppress(psutil.Error, OSError), open(f"/proc/{process.pid}/status") as status:
                peak = max([peak, *(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))])
        return program.poll() is not None and not ours

    wait_until(have_left, "the job and our processes to end", timeout=600)
    assert program.returncode == 0
    return peak


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_name_for_each_span_leaves_the_sampler_small(job):
    code = """
        for number in range(200_000):
            with profile(f"row {number}"):
                pass
    """
    assert 0 < peak_of_our_processes(job, job.start(code)) < 150 * MiB
    summary = json.loads((job.runs()[0] / "summary.json").read_text())
    assert summary["whole"] and summary["spans"][-1]["count"] > 190_000


WAIT_FOR_THE_FOLD = """
    import contextlib, functools, glob, json
    own_folder = functools.cache(lambda: str(instrument.load().path))
    def unfolded():
        return len(unfolded_segments())
    def unfolded_bytes():
        with contextlib.suppress(FileNotFoundError):
            return sum(os.path.getsize(f"{own_folder()}/{name}") for name in unfolded_segments())
        return 0
    def unfolded_segments():
        folder, folded = own_folder(), {}
        with contextlib.suppress(FileNotFoundError), open(folder + "/folded.json") as file:
            folded = json.load(file)
        names = [name for name in os.listdir(folder) if name.startswith("p-") and name.endswith(".seg")]
        return [name for name in names if int(name[19:25]) >= folded.get(name[:18], 0)]
"""


@pytest.mark.soak
def test_folding_goes_on_through_any_number_of_workers(job):
    code = """
    import multiprocessing
    def work(number):
        with monitored("work"):
            pass
    with profile("main"), multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(30):
            pool.map(instrument.bind(work), range(5), 1)
            wait_for(lambda: unfolded() < 8)  # A loaded machine must not decide the test.
    """
    job.run(WAIT_FOR_THE_FOLD + code, {"INSTRUMENT_MAX_SIZE": "512K"}, timeout=600)
    job.wait_until_quiet()
    report = json.loads(job.cli("report", "--json").stdout)
    assert [(row["path"], row["count"]) for row in report["spans"]] == [(["main"], 1), (["main", "work"], 150)]
    assert (report["run"]["uncounted"], report["run"]["status"]) == (0, "finished")
    assert report["run"]["dropped"] > 100 and report["run"]["processes"] >= 151


@pytest.mark.soak
def test_slow_runs_that_share_one_cap_all_keep_whole_totals(job):
    code = """
    with profile("job"):
        wait_for(lambda: glob.glob(own_folder() + "/s-*.seg"), timeout=300)
        open(f"ready-{os.getpid()}", "w").close()
        wait_for(lambda: len(glob.glob("ready-*")) == 12, timeout=300)
        for _ in range(40):
            for _ in range(20):
                with profile("step", {"text": "x" * 1000}):
                    pass
            # A loaded machine must not decide the test, so keep within this run's twelfth of the cap.
            wait_for(lambda: unfolded_bytes() < 260_000, timeout=300)
        open(f"done-{os.getpid()}", "w").close()
        wait_for(lambda: len(glob.glob("done-*")) == 12, timeout=300)
    """
    programs = [job.start(WAIT_FOR_THE_FOLD + code, {"INSTRUMENT_MAX_SIZE": "6M"}) for _ in range(12)]
    assert [program.wait(600) for program in programs] == [0] * 12
    summaries = [summarize(Run(str(folder))) for folder in job.runs()]
    assert [(each.count, each.lost) for each in summaries] == [(801, [])] * 12
    assert sum(each.dropped for each in summaries) > 3000
