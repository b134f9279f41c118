"""A recording of format version 1 opens whole, with the values that it had when it was made."""

import json
from pathlib import Path

import instrument
from tests.jobs import MiB, named, tree

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1"


def contents(recording):
    """What was measured. The names are spelled out, so that a field added later does not change this."""
    return {
        "spans": [
            [span.name, span.trace_id, span.span_id, span.parent_id, span.start_time, span.end_time, span.thread]
            for span in recording.spans
        ],
        "usages": {task.name: vars(task.usage) for task in recording.tasks},
        "samples": [sample._asdict() for sample in recording.samples()],
        "readings": [[reading.kind, reading.time, reading.values] for reading in recording.readings],
        "marks": [[mark.name, mark.time, mark.span_id] for mark in recording.marks],
    }


def test_it_holds_what_the_program_did():
    recording = instrument.load(FIXTURE / "recording")
    assert (recording.dropped, recording.problems) == (0, [])
    assert tree(recording) == {
        "job": {"notes": {}, "failed": {}, "step": {}, "doomed (killed)": {"inner (killed)": {}}}
    }
    assert len(recording.spans) == 205
    job, notes, failed = (named(recording, name) for name in ("job", "notes", "failed"))
    assert (job.trace_id, job.parent_id) == (int("1" * 32, 16), int("2" * 16, 16))
    assert job._notes.lineage == {"trace_state": "vendor=value"}
    assert notes.attributes == {
        "text": "é\U0001f600",
        "yes": True,
        "int": -(2**63),
        "float": 0.5,
        "bytes": b"\0\xff",
        "list": (1, 2),
        "later": "b",
    }
    assert [(event.name, event.attributes) for event in notes.events] == [("event", {"k": 1}), ("inside", {"n": 2})]
    assert [tuple(link) for link in notes.links] == [(0xABC, 0xDEF, {"why": "test"})]
    assert (notes.status, failed.status, failed._notes.description) == ("ok", "error", "bad row")
    assert failed.events[0].attributes["exception.type"] == "ValueError"
    assert [(mark.name, mark.attributes) for mark in recording.marks] == [("alone", {"n": 1}), ("inside", {"n": 2})]
    assert recording.task("doomed").usage.memory_growth > 16 * MiB
    assert sorted((p.state, p.host, p.user) for p in recording.processes) == [
        ("dead", "example", "ada"),
        ("exited", "example", "ada"),
    ]


def test_every_figure_is_what_it_was():
    then, now = json.loads((FIXTURE / "contents.json").read_text()), contents(instrument.load(FIXTURE / "recording"))
    for part in ("spans", "readings", "marks"):
        assert now[part] == then[part]
    assert then["samples"] and then["readings"]
    for old, new in zip(then["samples"], now["samples"], strict=True):
        assert old.items() <= new.items()
    for name in ("job", "doomed"):
        assert then["usages"][name].items() <= now["usages"][name].items()
