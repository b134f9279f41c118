"""Everything that the first release stored reads as it did then. `fixtures/format-1/make_runs.py` shows the jobs."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent.parent / "fixtures" / "format-1"
NAMES = ["exported", "failed", "folded", "gathered", "out-of-memory", "removed-runs", "stacks", "two-hosts"]
# These describe the copy that is read, or are counted by a corrected rule: processes that record no spans count too.
NOT_COMPARED = {"size", "processes"}


def restore(job, name):
    shutil.copytree(FIXTURES / "stored" / name, job.dir)
    return FIXTURES / "read-as" / name


def differences(then, now, place=""):
    """The places at which `now` lacks or changes something. Fields may be added."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then.keys() - NOT_COMPARED:
            yield from differences(then[key], now.get(key, "missing"), f"{place}.{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, (old, new) in enumerate(zip(then, now, strict=True)):
            yield from differences(old, new, f"{place}[{index}]")
    elif now != (pytest.approx(then, rel=1e-12, abs=1e-9) if isinstance(then, float) else then):
        yield f"{place}: was {then!r:.300}, is {now!r:.300}"


def printed(job, command):
    return json.loads(job.cli(command, "--json").stdout.replace(str(job.folder), "/home/ada"))


def without_wording(report):
    advice = [
        {key: value for key, value in each.items() if key not in ("text", "evidence")} for each in report["advice"]
    ]
    return report | {"advice": advice, "stack_notes": None}


@pytest.mark.parametrize("name", NAMES)
def test_the_report_has_the_same_figures(job, name):
    then = json.loads((restore(job, name) / "report.json").read_text())
    assert list(differences(without_wording(then), without_wording(printed(job, "report")))) == []


@pytest.mark.parametrize("name", NAMES)
def test_every_call_is_there(job, name):
    then = json.loads(gzip.decompress((restore(job, name) / "spans.json.gz").read_bytes()))
    old, new = ({span["span_id"]: span for span in each["spans"]} for each in (then, printed(job, "spans")))
    assert old and old.keys() == new.keys()
    assert list(differences(old, new)) == []


@pytest.mark.parametrize("name", NAMES)
def test_the_list_of_runs_is_the_same(job, name):
    then = json.loads((restore(job, name) / "runs.json").read_text())
    assert list(differences(then, printed(job, "runs"))) == []


def test_removed_runs_are_still_the_history_of_the_latest(job):
    restore(job, "removed-runs")
    assert [run["removed"] for run in printed(job, "runs")["runs"]] == [True] * 3 + [False] * 3
    compared = json.loads(job.cli("diff", "--last", 5, "--fail-over", "50%", "--metric", "memory", "--json").stdout)
    assert [span["path"] for span in compared["spans"]] == [["job"], ["job", "load"], ["job", "step"]]


@pytest.mark.parametrize("name", ["folded", "two-hosts"])
def test_a_saved_report_is_still_a_baseline(job, name):
    baseline = restore(job, name) / "report.json"
    compared = json.loads(job.cli("diff", baseline, "--fail-over", "1%", "--json").stdout)
    paths = [span["path"] for span in json.loads(baseline.read_text())["spans"]]
    assert sorted(span["path"] for span in compared["spans"]) == sorted(paths)
    assert not compared["regressions"]


def test_export_resumes_where_it_had_got_to(job, receiver):
    restore(job, "exported")
    job.cli("export", env=receiver.environ())
    assert receiver.names == ["rejected", "unsent"]
    job.cli("export", env=receiver.environ())
    assert receiver.names == ["rejected", "unsent"]
