"""`report --under`, `--since` and `--until`, percentiles, and single calls as columns."""

import datetime
import json
import random
from collections import Counter

import pytest

from instrument._analysis.summary import summarize
from instrument._journal import format, layout
from instrument._journal.retention import Retention
from instrument._recording import fold
from instrument._recording.run import Run
from instrument._recording.window import Window
from tests.journal import segments

SECOND = 10**9


@pytest.fixture
def run(job):
    """100 s of `job`: `train` has a step of half a second in each of the first 80, and `GET /a` takes the last 10."""
    parts = [segments.begin(1, "job", 0, 0), segments.begin(2, "train", 1, 0)]
    for step in range(80):
        parts += [
            segments.begin(10 + step, "step", 2, step * SECOND),
            segments.end(10 + step, step * SECOND + SECOND // 2),
        ]
    parts += [segments.end(2, 80 * SECOND), segments.begin(3, "GET /a", 1, 90 * SECOND)]
    return segments.write_run(job.dir, [*parts, segments.end(3, 100 * SECOND), segments.end(1, 100 * SECOND)])


def figures(job, *arguments):
    return {path: (row["count"], row["total_time"], row["self_time"]) for path, row in job.report(*arguments).items()}


@pytest.mark.slow
def test_under_takes_a_path_or_its_end_and_names_the_closest_when_there_is_none(job, run):
    train = {"job/train": (1, 80, 40), "job/train/step": (80, 40, 40)}
    assert figures(job, "--under", "job/train") == figures(job, "--under", "train/") == train
    assert list(figures(job, "--under", "job/GET /a")) == ["job/GET /a"]
    assert "job/train" in job.cli("report", "--under", "job/trian", status=2).stderr
    text = job.cli("report", "--under", "train").stdout
    assert "Only the spans under train." in text and "GET" not in text and "81 spans" in text


@pytest.mark.slow
def test_a_window_counts_only_the_time_inside_it(job, run):
    inside = {"job": (1, 9.5, 0), "job/train": (1, 9.5, 4.75), "job/train/step": (10, 4.75, 4.75)}
    assert figures(job, "--since", "29.75s", "--until", "20.25s") == inside
    moment = datetime.datetime.fromtimestamp(segments.ANCHOR // SECOND + 85, datetime.timezone.utc)
    late = {"job": (1, 15, 5), "job/GET /a": (1, 10, 10)}
    for spelling in (f"{moment:%Y-%m-%dT%H:%M:%SZ}", f"{moment.astimezone():%Y-%m-%d %H:%M:%S}", "15s"):
        assert figures(job, "--since", spelling) == late
    assert "such as 10m" in job.cli("report", "--since", "yesterday", status=2).stderr
    assert "later than" in job.cli("report", "--since", "5s", "--until", "10s", status=2).stderr
    empty = json.loads(job.cli("report", "--json", "--until", "1h").stdout)
    assert empty["spans"] == [] and empty["run"]["window"]["until"] == segments.ANCHOR / SECOND + 100 - 3600


def test_the_terminal_shows_the_median_and_p99_of_a_path_with_many_calls(job, run):
    lines = [line.split() for line in job.cli("report").stdout.splitlines()]
    assert ["span", "count", "total", "self", "median", "p99"] in lines
    assert next(line for line in lines if "step" in line)[-5:-1] == ["500", "ms", "500", "ms"]
    assert "ms" not in next(line for line in lines if "train" in line)


@pytest.mark.parametrize("count", [10_000, 12_000])
def test_percentiles_are_exact_and_then_within_1_percent(tmp_path, count):
    draw = random.Random(count)
    times = [round(draw.lognormvariate(12, 2)) for _ in range(count)]
    parts = [part for at, time in enumerate(times, 1) for part in (segments.begin(at, time=0), segments.end(at, time))]
    found = summarize(Run(str(segments.write_run(tmp_path, parts)))).root.children["span"].spread()
    exact = [sorted(times)[max(0, count * percent // 100 - 1)] / 1e9 for percent in (0, 50, 95, 99, 100)]
    assert list(found[:5]) == (exact if count == 10_000 else pytest.approx(exact, rel=0.004))


def test_batches_have_each_call_in_the_window_once(run):
    def paths(**window):
        found = summarize(Run(str(run)), window=Window(**window)).batches()
        return Counter("/".join(node.path) for batch in found for node in batch.nodes)

    assert paths() == {"job": 1, "job/train": 1, "job/train/step": 80, "job/GET /a": 1}
    assert paths(under="train", since=segments.ANCHOR + 78 * SECOND) == {"job/train": 1, "job/train/step": 2}


@pytest.mark.parametrize("folded", [False, True])
def test_children_follow_a_parent_that_is_renamed_after_them(tmp_path, folded):
    parts = [segments.begin(1, "request"), segments.begin(2, "query", 1), segments.end(2)]
    folder = str(segments.write_run(tmp_path, parts))
    if folded:
        fold.fold(folder, Retention(str(tmp_path), 1 << 30))
    parts += [format.note(format.RENAME, 3, 1, "GET /users"), segments.end(1, 4)]
    layout.write_file(layout.segment_path(folder, segments.JOURNAL, 1), segments.segment(parts))
    assert [node.path for node in summarize(Run(folder)).root.walk()] == [("GET /users",), ("GET /users", "query")]
