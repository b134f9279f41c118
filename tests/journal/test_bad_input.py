"""Damaged, foreign, newer and hostile recordings: what is whole is given, and what is not is named."""

import json
import os
import resource
import shutil
import struct

import pytest

import instrument
from instrument._errors import InstrumentError
from instrument._journal import attributes, format
from tests.journal import segments
from tests.journal.segments import JOURNAL, begin, end, write_run
from tests.journal.test_format_1 import FIXTURE


@pytest.fixture
def run(tmp_path):
    """The fixture's folder, and the two segments of its main process."""
    folder = shutil.copytree(FIXTURE / "recording", tmp_path / "run")
    (second,) = folder.glob("p-*.000002.seg")
    return folder, second.with_name(second.name.replace("000002", "000001")), second


def overwrite(path, at, data):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(data)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, 9000),
    "emptied": lambda path: os.truncate(path, 0),
    "overwritten": lambda path: overwrite(path, 6000, b"\xe1garbage" * 100),
    "a page of zeros": lambda path: overwrite(path, 8192, bytes(4096)),
    "a tail of zeros": lambda path: overwrite(
        path, (data := path.read_bytes()).index(segments.records(data)[100]), bytes(16384)
    ),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "endless": lambda path: (path.unlink(), path.symlink_to("/dev/zero")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_and_counted_and_the_rest_is_read(run, damage):
    folder, first, _ = run
    whole = instrument.load(folder)
    DAMAGE[damage](first)
    recording = instrument.load(folder)
    assert recording.problems and all(first.name in problem for problem in recording.problems)
    assert recording.dropped > 0
    assert len(recording.spans) + len({"alone"} & {m.name for m in recording.marks}) + recording.dropped == 206
    assert {(s.span_id, s.end_time, s.killed) for s in recording.spans} < {
        (s.span_id, s.end_time, s.killed) for s in whole.spans
    }
    assert recording.task("job").usage == whole.task("job").usage


def test_a_damaged_header_costs_no_span_when_an_earlier_segment_has_the_clock(run):
    folder, _, second = run
    overwrite(second, 8, b"\x07")
    recording = instrument.load(folder)
    assert (len(recording.spans), recording.problems) == (205, [f"{second.name} has a damaged header"])


def test_the_report_names_what_it_could_not_read(job, run):
    folder, first, _ = run
    DAMAGE["truncated"](first)
    text = job.cli("report", folder).stdout
    assert f"Not read: {first.name}" in text and "partial" in text and "step" in text
    assert first.name in json.loads(job.cli("report", folder, "--json").stdout)["run"]["problems"][0]


@pytest.mark.parametrize("where", ["marker", "one whole header", "every header"])
def test_a_newer_format_is_refused(job, run, where):
    folder, first, _ = run
    if where == "marker":
        (folder / "run.json").write_text('{"instrument": 2}')
    elif where == "one whole header":
        overwrite(first, 0, format.seal(format.HEADER.pack(format.MAGIC, 2, 0, 0, 0, 0)))
    else:
        for path in folder.glob("*.seg"):
            overwrite(path, 8, b"\x02")
    with pytest.raises(InstrumentError, match=r"format version 2.*Upgrade"):
        instrument.load(folder)
    (line,) = job.cli("report", folder, status=2).stderr.splitlines()
    assert "format version 2" in line


def test_what_is_no_recording_is_refused(job):
    (job.folder / "run.json").write_bytes(b"[" * 100_000)
    for path in (job.folder, job.folder / "run.json"):
        (line,) = job.cli("report", path, status=2).stderr.splitlines()
        assert "is not a run" in line


def test_unknown_records_and_extra_numbers_are_passed_over(tmp_path):
    parts = [begin(1), format.record(0xFE, 1, 1, b"later"), format.numbers(format.USAGE, 1, 1, [2.0] * 40), end(1)]
    recording = instrument.load(write_run(tmp_path, parts))
    assert (recording.spans[0].usage.wall_time, recording.problems) == (2.0, [])


def test_the_reader_stops_at_the_limits(tmp_path):
    many = attributes.encode({f"k{n}": n for n in range(10_000)})
    endless = attributes.encode({"kept": 1}) + b"\1\0l" + b"l" + struct.pack("<I", 2**32 - 1) + b"T" * 100_000
    events = [format.note(format.EVENT, 1, 1, str(n)) for n in range(3000)]
    parts = [begin(1, "x" * 60_000, attributes=many), *events, begin(2, time=2, attributes=endless)]
    first, second = instrument.load(write_run(tmp_path, parts)).spans
    assert (len(first.name), len(first.attributes), len(first.events)) == (4096, 2048, 1024)
    assert second.attributes == {"kept": 1}


def limited():
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))


def test_hostile_sizes_cost_neither_time_nor_memory(job):
    folder = write_run(job.folder, [begin(1), end(1)])
    os.truncate(folder / f"{JOURNAL}.000001.seg", 1 << 40)
    claims = b"\xe1\0" + struct.pack("<I", 500_000)
    pairs = [begin(n) + end(n) + b"!" for n in range(2, 10_002)]
    for number, parts in enumerate([[claims * 170_000], pairs, [b"\xe1\0\xff\xff\xff\xff" * 10]], 2):
        (folder / f"{JOURNAL}.{number:06d}.seg").write_bytes(segments.segment(parts))
    report = json.loads(job.cli("report", folder, "--json", preexec_fn=limited).stdout)
    assert report["spans"][0]["count"] == 10_001 and report["run"]["problems"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["nested", "side by side"])
def test_thousands_of_open_tasks_and_samples_take_no_quadratic_work(job, shape):
    count, parts = 6000, []
    for n in range(1, count + 1):
        parts += [begin(n, "task", n - 1 if shape == "nested" else 0, n), format.numbers(format.FIRST, n, n, [0, 0, 1])]
    samples = [format.numbers(format.SAMPLE, n + 1, 1, [n, 0, 2 * count - n]) for n in range(1, count + 1)]
    folder = write_run(job.folder, parts, dead=True, samples=samples)
    assert "Killed in" in job.cli("report", folder, preexec_fn=limited).stdout
    usages = [task.usage for task in instrument.load(folder).tasks]
    assert [usage.peak_memory for usage in usages] == [2 * count - n for n in range(1, count + 1)]
    assert {(u.overlapped, u.cpu_user) for u in usages} == {(False, count) if shape == "nested" else (True, None)}
