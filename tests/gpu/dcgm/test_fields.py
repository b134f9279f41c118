"""Groups, watches and values."""

import time

import pytest

from instrument.gpu import dcgm
from instrument.gpu.dcgm import DcgmError, Entity, Field
from tests.gpu.dcgm.standin import FP64_BLANK, INT32_BLANK, INT64_BLANK


def known(values):
    return {(value.entity.id, value.field_id): value.value for value in values if value.value is not None}


@pytest.mark.parametrize("release", [303, 406])
def test_a_group_holds_gpu_ids_and_entities_and_is_freed(engine):
    before = engine.group_ids()
    with engine.group("job", [1, Entity("switch", 7)]) as group:
        group.add(Entity("gpu_instance", 0))
        group.remove(1)
        assert group.members() == [("switch", 7), ("gpu_instance", 0)]
        assert engine.group_ids() == [*before, group.id]
    assert engine.group_ids() == before
    with pytest.raises(DcgmError, match="closed"):
        group.members()


def test_an_empty_group_has_no_values(engine):
    assert engine.watch([150], engine.group("empty")).latest() == []


def test_the_default_group_is_the_supported_gpus_and_stays_so(engine):
    with engine.default_group() as group, pytest.raises(DcgmError, match="Not configured"):
        group.add(2)
    assert group.members() == [("gpu", 0), ("gpu", 1)]


def test_what_cannot_be_completed_leaves_nothing_behind(engine, libdcgm):
    before = engine.group_ids()
    with pytest.raises(DcgmError, match="Bad parameter"):
        engine.group("job", [0, 9])
    libdcgm.set({"fail dcgmWatchFields": -33})
    with pytest.raises(DcgmError, match="-33"):
        engine.watch([1002])
    assert (engine.group_ids(), engine.field_groups()) == (before, [])


def test_field_groups_are_made_listed_found_and_freed(engine):
    with engine.field_group("heat", [150, 140, 150]) as heat, engine.field_group("power", [155]):
        assert [each.name for each in engine.field_groups()] == ["heat", "power"]
        found = engine.find_field_group("heat")
        assert (found.id, found.field_ids) == (heat.id, (150, 140))
        with pytest.raises(DcgmError, match="Duplicate"):
            engine.field_group("heat", [155])
    assert engine.find_field_group("heat") is None


def test_another_clients_field_group_can_be_watched_and_is_not_freed(engine):
    with dcgm.connect("stand-in") as other:
        theirs = other.field_group("theirs", [150])
        with engine.find_field_group("theirs") as found, engine.watch(found) as watch:
            assert known(watch.latest()) == {(0, 150): 61, (1, 150): 35}
        assert [each.name for each in other.field_groups()] == ["theirs"]
        with pytest.raises(ValueError, match="another engine"):
            engine.watch(theirs)


def test_a_watch_gives_values_of_each_type_until_it_is_closed(engine, libdcgm):
    with engine.watch([150, 155, 50, 130], engine.group("one", [0]), interval=0.25) as watch:
        temperature, power, name, blob = watch.latest()
    assert (temperature.value, power.value, name.value) == (61, 312.5, "NVIDIA H100")
    assert (len(blob.value), blob.value.rstrip(b"\0")) == (4096, b"blob")
    assert temperature.time == pytest.approx(time.time(), abs=60)
    assert libdcgm.calls("watch")[0].startswith("watch every=250000 ")
    assert known(engine.latest([0], [150])) == {}
    assert known(engine.latest([0], [150], live=True)) == {(0, 150): 61}


def test_a_watch_follows_its_groups_members_and_ends_with_it(engine):
    with engine.group("job", [0]) as group:
        watch = engine.watch([150], group)
        group.add(1)
        group.remove(0)
        assert known(engine.latest([0, 1], [150])) == known(watch.latest()) == {(1, 150): 35}
    assert known(engine.latest([0, 1], [150])) == {}


def test_overlapping_watches_keep_the_shortest_interval_and_end_separately(engine, libdcgm):
    fast = engine.watch([150], interval=1)
    with engine.watch([150, 155], interval=60):
        assert libdcgm.calls("watch")[-1].startswith("watch every=1000000 ")
    assert known(fast.latest()) == {(0, 150): 61, (1, 150): 35}


def test_a_manual_engine_has_no_values_before_an_update(libdcgm):
    with dcgm.embedded(manual=True) as engine, engine.watch([203]) as watch:
        assert [(value.value, value.time) for value in watch.latest()] == [(None, None)] * 2
        engine.update()
        assert known(watch.latest()) == {(0, 203): 87}


@pytest.mark.parametrize("release", [303])
def test_more_entities_than_one_request_takes(engine, libdcgm):
    libdcgm.set({"value 8 99 150": 44})
    values = engine.latest([Entity("cpu_core", core) for core in range(100)], [150], live=True)
    assert (len(values), known(values)) == (100, {(99, 150): 44})


@pytest.mark.parametrize(
    ("field", "raw", "expected"),
    [
        (230, None, None),
        (230, INT64_BLANK, None),
        (230, INT64_BLANK + 3, None),
        (230, 0, 0),
        (155, FP64_BLANK + 2, None),
        (155, "nan", None),
        (50, "<<<NULL>>>", None),
        (156, INT32_BLANK, INT32_BLANK),
        (156, 2**47, 2**47),
        (150, INT32_BLANK + 2, None),
        (203, 101, None),
        (203, 100, 100),
        (1002, 18446.7, None),
        (1002, -0.5, None),
        (252, -1, None),
    ],
)
def test_no_value_and_an_impossible_value_are_none(engine, libdcgm, field, raw, expected):
    libdcgm.set({f"value 1 0 {field}": raw})
    assert engine.latest([0], [field], live=True)[0].value == expected


def test_a_field_is_described_by_id_or_by_tag(engine):
    power = Field(id=155, tag="power_usage", type="float", unit="W", entity_kind="gpu")
    assert engine.field(155) == engine.field("power_usage") == power
    assert engine.field(4) == Field(id=4, tag="device_count", type="int", unit=None, entity_kind=None)
    assert engine.field(200).unit == "KB/s"  # It fills the C array, with no NUL after it.
    assert engine.field(9999) is engine.field("nothing") is None


def test_a_group_takes_127_fields_and_a_single_reading_128(engine, libdcgm):
    ids = list(range(2000, 2128))
    libdcgm.set({f"field {each}": f"field_{each}" for each in ids})
    assert len(engine.field_group("full", ids[:127]).field_ids) == 127
    with pytest.raises(ValueError, match="from 1 to 127, not 128"):
        engine.watch(ids)
    assert len(engine.latest([0], ids, live=True)) == 128
