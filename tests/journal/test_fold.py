"""Totals outlive the size cap. Each job links its segments into a second folder, which is the same run with no cap."""

import itertools
import json
import os
import shutil
import signal
import threading

import pytest

from instrument._analysis import functions
from instrument._analysis.summary import summarize
from instrument._journal import format, layout
from instrument._journal.retention import Retention
from instrument._journal.sweep import Sweep
from instrument._recording import checkpoint, fold, samples
from instrument._recording.run import Run
from instrument._remote.access import why_no_reader
from tests.jobs import MiB
from tests.journal import segments
from tests.journal.test_retention import size_of
from tests.stacks.programs import UNEDITED

CAP = 512 << 10
PACED = f"""
import contextlib, glob, json

def pace():
    '''Keep every segment in `whole`, and wait for the fold: a loaded machine must not decide the test.'''
    def behind():
        (run,), folded, waiting = glob.glob(".instrument/*/"), {{}}, 0
        with contextlib.suppress(FileNotFoundError), open(run + "folded.json") as file:
            folded = json.load(file)
        for name in filter(lambda name: name.endswith(".seg"), os.listdir(run)):
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                os.link(run + name, "whole/" + name)
            with contextlib.suppress(FileNotFoundError):
                waiting += os.path.getsize(run + name) * (int(name[19:25]) > folded.get(name[:18], 0))
        return waiting > {CAP} // 3
    os.makedirs("whole", exist_ok=True)
    wait_for(lambda: not behind())

def steps(first, count):
    for number in range(first, first + count):
        with contextlib.suppress(ValueError), profile("step", {{"n": number, "text": "x" * 250, "more": "y" * 250}}):
            with profile("forward"):
                time.sleep(0.3 if number == 7 else 0)
            if number % 1000 == 3:
                with profile("check"):
                    raise ValueError("bad batch")
        if number % 25 == 0:
            with monitored("log"):
                pace()

with monitored("prepare", interval="50ms"):
    held = hold(150)
    pace()
    burn(0.3)
    del held
"""
# `prepare` can be over before the reader of stacks has started.
WAIT_FOR_STACKS = """
with monitored("start"):
    until_seen("<module>")
"""
ALONE = """
with monitored("train", interval="10ms"):
    steps(0, 16_000)
    END
"""
POOL = """
import multiprocessing
with monitored("train", interval="50ms"), multiprocessing.get_context("fork").Pool(3, maxtasksperchild=4) as pool:
    pool.starmap(instrument.bind(steps), [(first, 500) for first in range(0, 16_000, 500)], chunksize=1)
    pool.close()
    pool.join()
    END
"""


def numbers(figures):
    return {name: float(value) for name, value in (figures or {}).items() if value is not None}


def report(job, run):
    found = json.loads(job.cli("report", run, "--json").stdout)
    return found, {"/".join(row["path"]): row for row in found["spans"]}


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True], ids=["ends", "killed"])
@pytest.mark.parametrize("work", [ALONE, POOL], ids=["alone", "pool"])
def test_a_job_of_20_times_the_cap_reports_as_it_would_with_none(job, work, killed):
    ending = "with profile('last'): pace(); os.kill(os.getpid(), signal.SIGKILL)" if killed else "pace()"
    start = "" if why_no_reader() else UNEDITED + WAIT_FOR_STACKS
    job.run(start + PACED + work.replace("END", ending), {"INSTRUMENT_MAX_SIZE": CAP}, -signal.SIGKILL * killed)
    job.wait_until_quiet()
    (capped,), whole = job.runs(), job.folder / "whole"
    for path in capped.iterdir():
        if path.name not in (layout.FOLD, layout.FOLDED, layout.DROPPED) and not (whole / path.name).exists():
            shutil.copy(path, whole)
    assert size_of(job.dir) <= CAP and size_of(whole) >= 20 * CAP
    (found, rows), (truth, true_rows) = report(job, capped), report(job, whole)
    assert found["run"]["dropped"] > 25_000 and (found["run"]["uncounted"], truth["run"]["dropped"]) == (0, 0)
    assert found["run"]["detail_since"] > found["run"]["start_time"] == truth["run"]["start_time"]
    assert list(rows) == list(true_rows) and rows["train/step"]["count"] == 16_000
    for path, row in rows.items():
        true = true_rows[path]
        exact = ("count", "errors", "killed", "open")
        assert [row[key] for key in exact] == [true[key] for key in exact], path
        # A worker that is held up just as a span begins can move that delay into the parent's self time.
        for key in ("total_time", "self_time"):
            assert row[key] == pytest.approx(true[key], abs=0.01 * true["total_time"]), (path, key)
        for ours, theirs in ((row["usage"], true["usage"]), (row["spread"]["time"], true["spread"]["time"])):
            assert numbers(ours) == pytest.approx(numbers(theirs), rel=0.01), path
    assert rows["train"]["killed"] == killed and rows["prepare"]["usage"]["peak_memory"] > 150 * MiB
    asked, truly = ([a["memory"] for a in each["advice"] if a["kind"] == "request"] for each in (found, truth))
    assert asked == truly and (killed or asked[0] > 150 * MiB)
    assert (found["run"]["status"], found["run"]["partial"]) == ("killed" if killed else "finished", False)

    summary, true_summary = summarize(Run(str(capped))), summarize(Run(str(whole)))
    assert summary.lost == [] and len(summary.processes) == len(true_summary.processes)
    step = summary.root.children["train"].children["step"]
    assert [(kind, each.count, each.own) for kind, each in step.failures.items()] == [
        (("ValueError", "bad batch"), 16, 0)
    ]
    assert step.children["check"].failures["ValueError", "bad batch"].own == 16
    slowest = true_summary.root.children["train"].children["step"].slowest[0]
    assert step.slowest[0].attributes["n"] == slowest.attributes["n"] and slowest.duration >= 0.3
    for field in ("memory", "charged_memory", "cpu_user"):
        kept, every = (max(getattr(s, field, 0) or 0 for s in Run(str(run)).samples()) for run in (capped, whole))
        assert kept == every > 0, field
    sampled, true_sampled = (
        sum(sample.wall for sample in functions.of(each).samples) for each in (summary, true_summary)
    )
    assert sampled == pytest.approx(true_sampled, rel=0.01)
    if not why_no_reader():
        shares, true_shares = (
            {(line["file"], line["line"]): line["share"] for line in each["lines"]} for each in (found, truth)
        )
        # The checkpoint of so small a cap keeps few stacks, and leaves the rarest unexplained.
        for line in [line for line, share in true_shares.items() if share > 0.1]:
            assert shares[line] == pytest.approx(true_shares[line], abs=0.05), line
        assert found["run"]["stack_rate"] == pytest.approx(truth["run"]["stack_rate"], rel=0.05)
        assert any(frame[0] == "burn" for stack, *_ in summary.root.children["prepare"].stacks for frame in stack)
    text = " ".join(job.cli("report", "--full").stdout.split())
    assert "The totals cover the whole run. Single calls are kept from" in text and "totals are partial" not in text


def test_with_no_sampler_the_totals_are_partial_and_self_time_is_not_shown_as_whole(job):
    program = """
        with profile("train"):
            for _ in range(10_000):
                with profile("step"):
                    pass
        """
    job.run(program, {"INSTRUMENT_SAMPLER": "off", "INSTRUMENT_MAX_SIZE": "256K"})
    found, rows = report(job, job.runs()[0])
    assert found["run"]["uncounted"] + rows["train/step"]["count"] == 10_000 > rows["train/step"]["count"]
    assert rows["train"]["self_time"] is None and rows["train/step"]["self_time"] > 0
    text = " ".join(job.cli("report").stdout.split())
    assert "with no sampler to fold them" in text and "≤" in text


class Written:
    """A run of one journal: a span around steps of 10 ns, 100 to a segment."""

    def __init__(self, root):
        self.folder, self.steps, self._end = str(root / "run"), 0, 0
        layout.make_run(self.folder)

    def path(self, number):
        return layout.segment_path(self.folder, segments.JOURNAL, number)

    def add_segment(self, name_and_parent=lambda step: ("step", 1)):
        first, self.steps = self.steps, self.steps + 100
        parts = [format.facts(format.PROCESS, 10 + first * 20, 0, {"pid": 1}), segments.begin(1, "train")]
        for step in range(first, self.steps):
            parts += [
                segments.begin(step + 2, *name_and_parent(step), 10 + step * 20),
                segments.end(step + 2, 20 + step * 20),
            ]
        data = segments.segment(parts, spans_before=first, previous_end=self._end)
        layout.write_file(self.path(self.steps // 100), data)
        self._end = format.end_of_records(data)

    def fold(self):
        assert fold.fold(self.folder, Retention(self.folder + "/..", 1 << 30))

    def totals(self):
        summary = summarize(Run(self.folder))
        train = summary.root.children["train"]
        return train.children["step"].count, train.self_whole, summary.uncounted, summary.problems


def test_a_fold_that_is_killed_at_any_point_counts_nothing_twice(tmp_path, monkeypatch):
    run = Written(tmp_path)
    for step in ("write_file", "write_json"):
        run.add_segment()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(layout, step, lambda *_: signal.default_int_handler(signal.SIGINT, None))
            run.fold()
        assert run.totals() == (run.steps, True, 0, [])
    run.add_segment()
    for number in (1, 2):
        layout.remove(run.path(number))
        assert run.totals() == (300, True, 0, [])


def test_what_goes_before_it_is_folded_is_missing_and_named(tmp_path):
    run = Written(tmp_path)
    run.add_segment()
    run.fold()
    for _ in range(3):
        run.add_segment()
    for number in (1, 2, 3):
        layout.remove(run.path(number))
    for _ in range(2):
        assert run.totals() == (200, False, 200, [])
        assert "before the sampler could fold them" in summarize(Run(run.folder)).lost[0]
        run.fold()


@pytest.mark.parametrize(("excess", "whole"), [(1, True), (5, False)])
def test_what_is_not_folded_goes_only_if_the_rest_does_not_make_room(tmp_path, excess, whole):
    run = Written(tmp_path)
    for number in range(8):
        run.add_segment()
        if number == 3:
            run.fold()
    sweep = Sweep(str(tmp_path), run.folder)
    segment = layout.whole_blocks(os.path.getsize(run.path(1)))
    sweep.free(high=sweep.used - excess * segment, low=sweep.used - 6 * segment)
    assert layout.journals(run.folder)[segments.JOURNAL][0] == (4 if whole else 7)
    assert run.totals() == ((800, True, 0, []) if whole else (600, False, 200, []))


def test_a_damaged_checkpoint_is_named_and_the_detail_is_still_read(tmp_path):
    run = Written(tmp_path)
    for _ in range(2):
        run.add_segment()
    run.fold()
    layout.remove(run.path(1))
    path = tmp_path / "run" / layout.FOLD
    path.write_bytes(path.read_bytes()[:-9])
    assert run.totals() == (100, False, 100, ["totals.fold is damaged"])


def test_a_parent_that_was_folded_still_gets_its_later_children(tmp_path):
    folder = segments.write_run(tmp_path, [segments.begin(1, "submit"), segments.end(1)])
    assert fold.fold(str(folder), Retention(str(tmp_path), 1 << 30)) and checkpoint.load(str(folder))
    later = segments.segment([segments.begin(2, "task", 1, 5), segments.end(2, 9)], spans_before=1)
    layout.write_file(layout.segment_path(str(folder), segments.JOURNAL, 2), later)
    layout.remove(layout.segment_path(str(folder), segments.JOURNAL, 1))
    assert [node.path for node in summarize(Run(str(folder))).root.walk()] == [("submit",), ("submit", "task")]


def test_a_writer_shows_its_next_segment_while_it_waits_for_room(job):
    program = """
        import fcntl, glob, threading
        def free_the_folder():
            wait_for(lambda: glob.glob(".instrument/*/*.000002.seg.tmp"))
            print(len(glob.glob(".instrument/*/*.seg")))
            os.close(folder)
        with profile("train"):
            fcntl.flock(folder := os.open(".instrument", os.O_RDONLY), fcntl.LOCK_EX)
            os.truncate(".instrument/.tally", 1000)
            threading.Thread(target=free_the_folder).start()
            with profile("step", {"text": "x" * 20_000}):
                pass
        """
    assert job.run(program, {"INSTRUMENT_SAMPLER": "off", "INSTRUMENT_MAX_SIZE": "1M"}).stdout == "1\n"


def test_a_fold_waits_for_a_span_that_is_held_up_by_a_new_segment(tmp_path, monkeypatch):
    monkeypatch.setattr(fold, "_PATIENCE", 60.0)
    run = Written(tmp_path)
    run.add_segment()
    late = [segments.begin(500, "late", 1, 1), segments.end(500, 5000), segments.end(1, 5001)]
    layout.write_file(run.path(2) + ".tmp", segments.segment(late, spans_before=100))
    (writer := threading.Timer(0.3, shutil.move, (run.path(2) + ".tmp", run.path(2)))).start()
    run.fold()
    writer.join()
    assert summarize(Run(run.folder)).root.children["train"].self_ns == 1


def test_a_fold_does_not_wait_for_a_writer_that_died_before_its_new_segment(tmp_path):
    run = Written(tmp_path)
    run.add_segment()
    layout.write_file(run.path(2) + ".tmp", b"")
    run.fold()
    assert checkpoint.load(run.folder) and run.totals() == (100, True, 0, [])


def test_a_fold_takes_many_unknown_parents_in_turns_and_goes_on_past_too_many_names(tmp_path, monkeypatch):
    monkeypatch.setattr(fold, "_MOST_MISSED", 50)
    monkeypatch.setattr(fold, "_BOUNDS", fold._BOUNDS._replace(paths=50))
    run = Written(tmp_path)
    for _ in range(3):
        run.add_segment(lambda step: ("request", 10_000 + step))
    run.fold()
    assert layout.read_json(f"{run.folder}/{layout.FOLDED}") == {segments.JOURNAL: 3}
    for _ in range(3):
        run.add_segment(lambda step: (f"step {step}", 1))
    run.fold()
    for number in range(1, 6):
        layout.remove(run.path(number))
    summary = summarize(Run(run.folder))
    assert (summary.root.children["request"].count, summary.uncounted) == (300, 0)
    steps = summary.root.children["train"].children
    assert len(steps) < 50 and sum(node.count for node in steps.values()) == 300 and "(other)" in steps


def test_a_disk_that_was_full_for_a_while_is_named_as_the_cause(tmp_path):
    run = Written(tmp_path)
    for _ in range(3):
        run.add_segment()
    with open(run.path(1), "r+b") as file:
        file.seek(format.LOST_AT)
        file.write(format.lost(200, 100))
    layout.remove(run.path(2))
    assert summarize(Run(run.folder)).lost == ["the disk was full"]


def test_thinned_readings_keep_their_peak_and_their_mean():
    values = [{"utilization": float(time % 10 < 3), "memory_used": 9 if time == 333 else 1} for time in range(1001)]
    rows = samples.thin([[1, time, "reading gpu a", "gpu", "h", each] for time, each in enumerate(values)], 10)
    assert len(rows) < 20 and max(row[-1]["memory_used"] for row in rows) == 9
    busy = sum(row[-1]["utilization"] * (row[1] - before[1]) for before, row in itertools.pairwise(rows))
    assert busy == pytest.approx(300)
