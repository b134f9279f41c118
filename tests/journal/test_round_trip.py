"""What is written is what is read, and a recording that is cut or changed anywhere gives nothing false."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import instrument
from instrument._journal import attributes, format, layout
from instrument._journal.writer import Writer
from tests.journal import segments
from tests.journal.segments import JOURNAL, begin, end

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
scalars = [st.text(), st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), st.binary()]
values = st.one_of(*scalars, *(st.lists(scalar, max_size=4).map(tuple) for scalar in scalars))
mappings = st.dictionaries(st.text(max_size=8), values, max_size=4)


@seeded
@given(mappings)
def test_attributes_keep_their_values_and_types(mapping):
    assert repr(attributes.decode(attributes.encode(mapping))) == repr(mapping)


@seeded
@given(st.lists(st.none() | st.floats(-1e29, 1e29) | st.integers(0, 2**53)), st.integers(0, 30))
def test_numbers_come_back_however_many_the_reader_expects(numbers, count):
    payload = format.numbers(format.USAGE, 0, 0, numbers)[format.HEAD.size : -4]
    assert format.parse_numbers(payload, count) == (numbers + [None] * count)[:count]


class Program:
    def __init__(self, root):
        self.folder, self.open, self.ended = f"{root}/run", {}, 0
        layout.make_run(self.folder)
        self.writer = Writer(self.folder, JOURNAL, self, 1 << 30)
        self.writer.open()

    def restate(self):
        return b"".join(self.open.values())


@pytest.mark.slow
@settings(seeded, max_examples=40)
@given(st.lists(st.tuples(st.text(max_size=20), mappings, st.integers(0, 40_000), st.integers(0, 3)), max_size=12))
def test_spans_come_back_across_segments(steps):
    with tempfile.TemporaryDirectory() as root:
        program, expected = Program(root), {}
        for span, (name, mapping, padding, to_end) in enumerate(steps, 1):
            mapping = mapping | {"padding!!": "x" * padding}
            record = begin(span, name, time=span, attributes=attributes.encode(mapping))
            program.writer.append(record)
            program.open[span], expected[span] = record, (name, mapping, None)
            for ending in list(program.open)[:to_end]:
                program.writer.append(program.open.pop(ending) + end(ending, 100 + span), 1)
                program.ended += 1
                expected[ending] = (*expected[ending][:2], 100 + span - ending)
        run = instrument.load(program.folder)
        read = [(s.span_id, (s.name, s.attributes, s.end_time - s.start_time if s.ended else None)) for s in run.spans]
        assert (dict(read), len(read), run.dropped, run.problems) == (expected, len(expected), 0, [])


PARTS = [begin(9, "root"), *(part for n in (1, 2, 3) for part in (begin(n, f"s{n}", 9), end(n, 5 + n))), end(9, 20)]
PARTS.append(format.facts(format.PROCESS, 20, 0, {}))


def read(folder, data):
    Path(layout.segment_path(str(folder), JOURNAL, 1)).write_bytes(data)
    spans = (run := instrument.load(folder)).spans
    assert not any(span.killed for span in spans), "a lost end must not pass for a kill"
    return {(span.name, span.start_time, span.end_time) for span in spans if span.ended}, run.problems


@pytest.mark.slow
def test_cut_at_any_byte_it_gives_every_span_before_the_cut_and_says_so(tmp_path):
    folder, data = segments.write_run(tmp_path, PARTS, dead=True), segments.segment(PARTS)
    whole, _ = read(folder, data)
    for size in range(len(data)):
        found, problems = read(folder, data[:size])
        assert found <= whole and problems
        assert len(found) == sum(part[0] == format.END and part in data[:size] for part in PARTS)


@pytest.mark.slow
def test_any_changed_byte_costs_one_span_at_most_and_is_named(tmp_path):
    folder, data = segments.write_run(tmp_path, PARTS, dead=True), segments.segment(PARTS)
    whole, _ = read(folder, data)
    for at in range(format.LOST_AT, data.index(PARTS[-1])):
        found, problems = read(folder, data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :])
        assert found <= whole and len(found) >= len(whole) - 1 and problems, at


def test_a_record_that_a_kill_cut_short_is_no_damage(tmp_path):
    folder, last = segments.write_run(tmp_path, PARTS, dead=True), begin(7, "torn")
    for size in range(len(last)):
        # A copy may store its first bytes last, or its middle.
        with_a_hole = last[: 16 + size] + bytes(len(last[16 + size : 32 + size])) + last[32 + size :]
        for torn in (last[:size].ljust(len(last), b"\0"), bytes(32) + last[32 : 32 + size], with_a_hole):
            if torn != last:
                found, problems = read(folder, segments.segment([*PARTS, torn], padding=200))
                assert (len(found), problems) == (4, []), size
