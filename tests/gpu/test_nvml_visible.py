"""CUDA_VISIBLE_DEVICES, and the contexts that a process holds."""

import json

import pytest

from tests.gpu.nvml_fixtures import on_the_host
from tests.gpu.nvml_standin import LOST, NO_PERMISSION


def selected(machine, values):
    code = f"""
        import json
        environs = [{{}} if value is None else {{"CUDA_VISIBLE_DEVICES": value}} for value in {values!r}]
        print(json.dumps([[d.uuid for d in gpu.visible_devices(environ)] for environ in environs]))
    """
    return dict(zip(values, json.loads(machine.run(code)), strict=True))


def test_every_form_of_the_variable(machine):
    for _ in range(4):
        machine.add_gpu()
    first, second = machine.add_instance(3, 1), machine.add_instance(3, 4)
    uuid = machine.uuid
    expected = {
        None: [0, 1, 2, first],
        "": [],
        "2": [2],
        "2, 0": [2, 0],
        "0,2,-1,1": [0, 2],
        "1,9,0": [1],
        "1,,0": [1],
        "1gpu,2": [1, 2],
        "1,1": [],
        "none": [],
        "9" * 5000: [],
        "3": [first],
        f"{uuid(2)},{uuid(0)}": [2, 0],
        uuid(1)[:12]: [1],
        "GPU-": [],
        f"0,GPU-missing,{uuid(1)}": [0],
        uuid(second): [second],
        f"MIG-{uuid(3)}/11/0": [second],
    }
    assert selected(machine, list(expected)) == {k: [uuid(d) for d in v] for k, v in expected.items()}


@pytest.mark.parametrize(("fault", "expected"), [(LOST, {"0": [], "1": [1]}), (NO_PERMISSION, {"0": [1], "1": []})])
def test_a_lost_gpu_keeps_its_number_and_a_forbidden_one_has_none(machine, fault, expected):
    machine.add_gpu(fault=fault)
    machine.add_gpu()
    assert selected(machine, ["0", "1"]) == {k: [machine.uuid(d) for d in v] for k, v in expected.items()}


def test_the_variable_is_read_until_cuda_starts_and_then_the_driver_is(machine):
    for _ in range(3):
        machine.add_gpu()
    code = """
        assert [d.index for d in gpu.visible_devices()] == [2]
        machine.start_cuda(1, 0)
        assert [d.index for d in gpu.visible_devices()] == [1, 0]
    """
    machine.run(code, CUDA_VISIBLE_DEVICES="2")


def test_contexts_are_found_without_loading_cuda(machine):
    for _ in range(3):
        machine.add_gpu()
    machine.add_instance(2, 1)
    machine.run("""
        assert gpu.contexts() == ()
        assert "libcuda" not in open("/proc/self/maps").read()
        machine.start_cuda(0, 1, (2, 1))
        assert gpu.contexts() == ()
        machine.use((2, 1), GiB)
        assert [(d.index, d.mig_index) for d in gpu.contexts()] == [(2, 1)]
        machine.use(1, GiB, primary=False, listed_as=4_000_000)
        assert [d.index for d in gpu.contexts()] == [1, 2]
        if os.fork() == 0:
            os._exit(len(gpu.contexts()))
        assert os.wait()[1] == 0
    """)


@pytest.mark.skipif(not on_the_host(), reason="needs the host's pids")
def test_on_the_host_a_context_that_only_nvml_knows_of_is_found(machine):
    machine.add_gpu()
    machine.run("""
        machine.set(0, graphics_processes={os.getpid(): MiB})
        assert gpu.contexts() == ()
        machine.set(0, processes={os.getpid(): MiB})
        assert gpu.contexts() == gpu.devices()
    """)


def test_in_a_container_a_matching_pid_is_not_taken_for_a_context(machine, containers):
    machine.add_gpu()
    machine.add_gpu()
    code = """
        machine.set(0, processes={os.getpid(): GiB})
        assert gpu.contexts() == ()
        machine.use(1, GiB, listed_as=9000)
        assert [d.index for d in gpu.contexts()] == [1]
    """
    machine.run(code, container=True)
