"""Facts and readings, through the unchanged pynvml."""

import pytest

from tests.gpu.nvml_standin import NOT_READY, GiB, MiB


def test_facts_and_readings_come_in_base_units(machine):
    machine.add_gpu(
        utilization=0.87,
        memory_used=3 * GiB,
        power=251.5,
        throttle_reasons=0x1044,
        processes={11: GiB, 12: None, 13: 0},
        graphics_processes={11: GiB, 14: MiB},
        mps_processes={15: 2 * MiB},
    )
    machine.run("""
        import dataclasses, pickle
        (device,) = gpu.devices()
        assert pickle.loads(pickle.dumps(device)) == gpu.Device(
            uuid=machine.uuid(0), name="NVIDIA A100-SXM4-40GB", index=0, memory_total=40 * GiB,
            power_limit=400, pci_bus_id="00000000:01:00.0",
        )
        reading = device.read()
        assert 1000 < reading.energy < 1000 + 251.5 * 60
        sizes = {11: GiB, 12: None, 13: None, 15: 2 * MiB, 14: MiB}
        assert dataclasses.replace(reading, energy=None) == gpu.Reading(
            utilization=0.87, memory_used=3 * GiB, power=251.5, temperature=35,
            sm_clock=1_410_000_000, memory_clock=1_215_000_000,
            throttle_reasons=("power_cap", "hardware_thermal", "0x1000"),
            processes=tuple(gpu.Process(pid=pid, memory=size) for pid, size in sizes.items()),
        ), reading
    """)


def test_an_older_driver_is_read_through_its_older_calls(machine):
    machine.add_gpu(memory_used=GiB, throttle_reasons=1, processes={11: GiB, 12: MiB})
    code = """
        reading = gpu.device(0).read()
        assert (reading.memory_used, reading.temperature) == (GiB + 500 * MiB, 35)
        assert reading.throttle_reasons == ("idle",)
        assert [(p.pid, p.memory) for p in reading.processes] == [(11, GiB), (12, MiB)]
    """
    machine.run(code, old_driver=True)


def test_unsupported_is_none(machine):
    keys = "utilization memory_total power temperature sm_clock memory_clock throttle_reasons processes"
    machine.add_gpu(**dict.fromkeys([*keys.split(), "name", "pci_bus_id", "power_limit"]), energy=NOT_READY)
    machine.run("""
        assert gpu.device(0) == gpu.Device(uuid=machine.uuid(0), name="NVIDIA GPU", index=0)
        assert gpu.device(0).read() == gpu.Reading()
    """)


@pytest.mark.parametrize(
    ("raw", "name"),
    [(b"GeForce\xae RTX\x01 4090", "GeForce RTX 4090"), (b"\xf8\x95\xa0\x81\x8e\xf8\x91A", "NVIDIA GPU")],
)
def test_a_name_that_does_not_decode_is_readable(machine, raw, name):
    machine.add_gpu(name=raw)
    assert machine.run("print(gpu.device(0).name)") == name + "\n"


def test_a_name_that_comes_as_bytes_is_text(machine):
    machine.add_gpu(name="Tesla T4")
    # Without its decoding wrapper, pynvml returns bytes, as its older releases did.
    machine.run("""
        import pynvml
        pynvml.nvmlDeviceGetName = pynvml.nvmlDeviceGetName.__wrapped__
        assert gpu.device(0).name == "Tesla T4"
    """)


def test_unified_memory_leaves_the_other_readings(machine):
    machine.add_gpu(memory_total=None, utilization=0.5, processes={11: GiB})
    machine.run("""
        device = gpu.device(0)
        reading = device.read()
        assert device.memory_total is None and reading.memory_used is None
        assert (reading.utilization, reading.power, reading.processes[0].memory) == (0.5, 50, GiB)
    """)


def test_a_device_that_falls_off_the_bus_leaves_the_others(machine):
    machine.add_gpu()
    machine.add_gpu(temperature=70)
    machine.run("""
        first, second = gpu.devices()
        machine.set(0, fault=LOST)
        assert first.read() == gpu.Reading()
        assert second.read().temperature == 70
        assert gpu.devices() == (second,) and gpu.status().available
    """)


def test_mig_instances_have_memory_and_no_utilization(machine):
    machine.add_gpu(mig_mode=0, mig_mode_pending=1)
    machine.add_gpu()
    machine.add_instance(1, 0)
    machine.add_instance(1, 3, memory_used=GiB)
    machine.run("""
        whole, split = gpu.devices()
        assert (whole.mig_mode, whole.mig_mode_pending, whole.instances) == (False, True, ())
        assert split.mig_mode and [(i.index, i.mig_index) for i in split.instances] == [(1, 0), (1, 3)]
        assert split.instances[1].memory_total == 5 * GiB
        assert split.instances[1].read() == gpu.Reading(memory_used=GiB, processes=())
    """)


def test_a_device_is_found_by_index_uuid_or_instance(machine):
    machine.add_gpu()
    machine.add_gpu()
    machine.add_instance(1, 2)
    machine.run("""
        uuid, instance = machine.uuid(1), machine.uuid((1, 2))
        assert {gpu.device(key).uuid for key in (1, "1", uuid, uuid.encode(), uuid[:10])} == {uuid}
        assert gpu.device(instance).uuid == gpu.device(f"MIG-{uuid}/9/0").uuid == instance
        for key in (2, -1, "", "GPU-", "GPU-zz", "cuda:0", f"MIG-{uuid}/1/0", b"\\xff"):
            try:
                sys.exit(f"{key!r} gave {gpu.device(key)}")
            except LookupError as error:
                assert "instrument gpus" in str(error)
    """)
