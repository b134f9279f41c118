"""`instrument gpus`, and the GPU lines of `instrument doctor`."""

import json

from tests.gpu.nvml_standin import DRIVER_NOT_LOADED, LOST, VERSION_MISMATCH, GiB


def gpus(machine, *arguments, **variables):
    code = f"""
        import argparse
        from instrument._cli import gpus
        parser = argparse.ArgumentParser()
        gpus.add_arguments(parser)
        sys.exit(gpus.main(parser.parse_args({arguments!r})))
    """
    return machine.run(code, **variables)


def checks(machine, **variables):
    code = "import json; from instrument._cli.gpus import checks; print(json.dumps(checks()))"
    return {text: (ok, remedy) for ok, text, remedy in json.loads(machine.run(code, **variables))}


def mixed(machine):
    machine.add_gpu(name="Tesla T4", utilization=0.87, memory_used=GiB, energy=None, processes={11: GiB})
    machine.add_gpu(fault=LOST)
    machine.add_instance(machine.add_gpu(), 1)


def test_no_gpu_is_not_an_error(machine):
    machine.driver(init=DRIVER_NOT_LOADED)
    assert json.loads(gpus(machine, "--json")) == {"devices": [], "reason": "the NVIDIA driver is not loaded"}
    assert gpus(machine) == "No GPU: the NVIDIA driver is not loaded.\n"
    assert checks(machine)["no GPU: the NVIDIA driver is not loaded"][0]


def test_json_has_facts_readings_and_instances(machine):
    mixed(machine)
    document = json.loads(gpus(machine, "--json", CUDA_VISIBLE_DEVICES=machine.uuid((2, 1))))
    first, split = document["devices"]
    assert first.items() >= {"name": "Tesla T4", "utilization": 0.87, "energy": None, "cuda_index": None}.items()
    assert first["processes"] == [{"pid": 11, "memory": GiB}]
    assert split["instances"][0].items() >= {"mig_index": 1, "cuda_index": 0, "utilization": None}.items()
    assert document["unreachable"] == [{"index": 1, "reason": "GPU is lost"}]


def test_the_table_shows_unknown_as_a_dash(machine):
    mixed(machine)
    assert [" ".join(line.split()) for line in gpus(machine).splitlines()] == [
        "NVIDIA driver 570.86.15, CUDA 12.8",
        "GPU CUDA NAME BUSY MEMORY (MiB) POWER TEMP PROCS UUID",
        f"0 0 Tesla T4 87% 1024 / 40960 50 W 35 C 1 {machine.uuid(0)}",
        f"2 - NVIDIA A100-SXM4-40GB - 0 / 40960 50 W 35 C 0 {machine.uuid(2)}",
        f"2:1 1 NVIDIA A100-SXM4-40GB MIG 1g.5gb - 0 / 5120 - - 0 {machine.uuid((2, 1))}",
        "GPU 1 cannot be opened: GPU is lost",
    ]


def test_doctor_gives_every_fault_a_remedy(machine):
    mixed(machine)
    found = checks(machine, CUDA_VISIBLE_DEVICES="7")
    assert found["GPU 0, Tesla T4: energy is integrated from power"] == (True, None)
    assert {text: remedy for text, (ok, remedy) in found.items() if not ok} == {
        "GPU 1 cannot be opened: GPU is lost": "check with nvidia-smi and dmesg",
        "CUDA_VISIBLE_DEVICES=7 selects no GPU": "use indices or UUIDs from: instrument gpus",
        "the GPUs are of different models, so CUDA's indices may differ from these": (
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs"
        ),
    }
    machine.driver(init=VERSION_MISMATCH)
    ((ok, remedy),) = checks(machine).values()
    assert not ok and "reboot" in remedy
