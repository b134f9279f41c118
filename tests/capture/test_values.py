"""Whatever a program passes as an attribute is carried sensibly, and never raises."""

import collections
import datetime
import decimal
import enum
import json
import os
from pathlib import PurePosixPath

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instrument import monitored, profile
from instrument._capture import engines
from instrument._capture.core import hot, primitives, values
from instrument._journal import attributes as codec
from instrument._journal import format
from instrument.testing import capture


class Phase(enum.Enum):
    TRAIN = 1


class Hostile:
    def __getattr__(self, name):
        raise RuntimeError

    def __str__(self):
        raise RuntimeError


CASES = [
    (numpy.float32(0.5), 0.5),
    (numpy.float64(0.25), 0.25),
    (numpy.int64(7), 7),
    (numpy.bool_(True), True),
    (numpy.str_("text"), "text"),
    (numpy.arange(3), (0, 1, 2)),
    (PurePosixPath("/data/x.csv"), "/data/x.csv"),
    ({"a": {"b": [1, None]}}, '{"a": {"b": [1, null]}}'),
    (None, "None"),
    (2**63 - 1, 2**63 - 1),
    (2**63, "9223372036854775808"),
    (1 << 20_000, hex(1 << 20_000)),
    ("caf\udce9", "caf\\udce9"),
    ("naïve ✓", "naïve ✓"),
    (b"\xff", b"\xff"),
    ([1, 2.5], (1.0, 2.5)),
    ([1, "a", None], ("1", "a", "None")),
    ({3, 1}, (1, 3)),
    ([], ()),
    (Phase.TRAIN, "TRAIN"),
    (datetime.date(2020, 1, 2), "2020-01-02"),
    (decimal.Decimal("1.50"), "1.50"),
    (Hostile(), "<Hostile>"),
]


def test_values_are_converted_at_the_start_and_when_set_later():
    with capture() as captured:
        for value, _ in CASES:
            with profile("x", {"early": value}) as span:
                span.set_attribute("late", value)
    for span, (_, expected) in zip(captured.spans, CASES, strict=True):
        assert span.attributes == {"early": expected, "late": expected}
        assert type(span.attributes["early"]) is type(expected)


def test_any_mapping_and_any_key_and_name_will_do():
    class Name(str):
        pass

    with capture() as captured, profile(Name("caf\udce9"), collections.ChainMap({1: "a", (2, 3): "b", "name": None})):
        pass
    assert captured.spans[0].name == "caf\\udce9"
    assert captured.spans[0].attributes == {"1": "a", "(2, 3)": "b", "name": "None"}


def test_a_generator_is_not_used_up():
    items = iter(range(3))
    with capture(), profile("x", {"items": items}):
        pass
    assert list(items) == [0, 1, 2]


def test_past_the_limits_capture_truncates_and_counts():
    cycle = []
    cycle += [cycle] * 50
    with capture() as captured:
        with profile("n" * 100_000):
            pass
        with profile("value", {"text": "é" * 1_000_000}):
            pass
        with profile("count", {f"k{i}": i for i in range(5000)}):
            pass
        with profile("cycle", {"cycle": {"list": cycle}}):
            pass
        with profile("bytes", {f"k{i}": "x" * 60_000 for i in range(100)}):
            pass
    name, value, count, nested, size = captured.spans
    assert len(name.name) == format.MAX_NAME
    assert value.attributes == {"text": "é" * format.MAX_VALUE, format.TRUNCATED: 1}
    assert count.attributes[format.TRUNCATED] == 5000 - format.MAX_ATTRIBUTES
    assert "…" in json.dumps(json.loads(nested.attributes["cycle"]), ensure_ascii=False)
    assert len(size.attributes) - 1 + size.attributes[format.TRUNCATED] == 100
    assert all(span.attributes[format.TRUNCATED] for span in captured.spans)


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary() | st.text(st.characters())
)
ANYTHING = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(SCALARS, inner), max_leaves=8)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.dictionaries(SCALARS, ANYTHING, max_size=4))
def test_whatever_is_cleaned_survives_the_journal(raw):
    cleaned = values.clean(raw)
    assert codec.decode(codec.encode(cleaned)) == cleaned


@pytest.mark.parametrize("seed", range(3))
def test_the_hot_path_writes_the_same_bytes_as_the_general_one(seed):
    """With the compiled hot path, this holds `primitives.h` to `primitives.py`."""
    draw = numpy.random.default_rng(seed)
    choices = [True, False, 0, -(2**63), 2**63 - 1, 0.1, float("inf"), "", "text", "x" * 255]
    choices += ["é学🙂", [1, 2], [0.5], (), (512, -(2**63)), ("a", "", "x" * 255)]
    with capture():
        for _ in range(100):
            name = "n" * int(draw.integers(40))
            data = {
                "k" * int(draw.integers(1, 256)): choices[draw.integers(len(choices))] for _ in range(draw.integers(65))
            }
            with profile(name, data) as span:
                assert span.details is None
                _, flags, _, *numbers, _ = format.BEGIN_HEAD.unpack_from(span.record)
                assert span.record == primitives.begin_record(flags, *numbers, name, codec.encode(data))


LONG = "x" * 255


@pytest.mark.parametrize(
    ("data", "simple"),
    [
        ({"a": (1,) * 256}, True),
        ({"a": (1,) * 257}, False),
        ({"a": (1, "b")}, False),
        ({"a": (1, True)}, False),
        ({"a": (1.5, 2.5), "b": [True, False], "c": [1, 2], "d": []}, True),
        ({"a": os.terminal_size((80, 24))}, True),
        ({"a": [1, 2.5]}, False),
        ({"a": (1, 2**63)}, False),
        ({"a": ("b", "é"), "é" * 255: "学習🙂" * 1000}, True),
        ({"é" * 256: 1}, False),
        ({"a": "\udce9"}, False),
        ({"\udce9": 1}, False),
        ({"a": ["b", "\udce9"]}, False),
        ({"a": "🙂" * 8270}, True),
        ({"a": "🙂" * 8271}, False),
        ({"a": "🙂" * 8270, "🙂" * 255: [1.5]}, False),
        ({"a": ((1,), (2,))}, False),
        ({"a": (LONG,) * 127}, True),
        ({"a": (LONG,) * 256}, False),
        ({"a": (LONG,) * 127 + ("x" * 55,)}, True),
        ({"a": (LONG,) * 127 + ("x" * 56,)}, False),
        ({"a": (LONG,) * 127 + ("x" * 55,), LONG: (LONG,)}, False),
        ({"a": (LONG,) * 127 + ("x" * 55,), LONG: LONG}, False),
    ],
)
def test_tuples_at_the_limits_of_the_hot_path(data, simple):
    expected = codec.encode(values.clean(data)) if simple else None
    assert hot.encode_if_simple(data) == primitives.simple_attributes(data) == expected
    with capture() as captured, profile("span", data):
        pass
    assert captured.spans[0].attributes == values.clean(data)


def test_a_task_writes_its_links_and_last_attributes_as_the_general_encoder_does():
    with capture() as captured:
        with profile("before") as before:
            pass
        task = engines.TaskWithSpan("task", {})
        task._links = [before._link()] * 2
        with task:
            task._conclude({"shape": (2, 3)})
            span = task.span
        assert span.details is None
    assert format.note(format.ATTRIBUTES, 0, span.id, "", codec.encode({"shape": (2, 3)})) in span.record
    first, second = captured.spans
    assert second.links == ((first.trace_id, first.span_id, {}),) * 2


def test_a_task_writes_its_numbers_as_the_general_encoder_does():
    with capture(), monitored("task") as task:
        span = task._span
    end = format.HEAD.unpack_from(span.record, -(format.SMALLEST + 8 * len(vars(task.usage))))[3]
    assert span.record.endswith(format.numbers(format.USAGE, end, span.id, list(vars(task.usage).values())))
