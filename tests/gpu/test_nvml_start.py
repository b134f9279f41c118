"""When NVML starts, and what is said when it cannot."""

import ctypes.util

import pytest

from tests.gpu.nvml_standin import DRIVER_NOT_LOADED, LOST, VERSION_MISMATCH

UNAVAILABLE = """
assert gpu.devices() == gpu.visible_devices() == gpu.contexts() == ()
status = gpu.status()
assert not status.available
print(status.cause, status.reason)
"""
WSL = "import platform; platform.release = lambda: '5.15.167.4-microsoft-standard-WSL2'\n"


def test_importing_starts_nothing(machine):
    machine.add_gpu()
    machine.run("""
        import instrument.gpu._edge, instrument.gpu._meter, instrument.gpu._torch
        assert not {"pynvml", "torch", "instrument.gpu.dcgm"} & set(sys.modules)
    """)
    assert machine.starts() == []


def test_nvml_starts_once_per_process_and_again_after_a_fork(machine):
    machine.add_gpu(temperature=61)
    pids = machine.run("""
        (device,) = gpu.devices()
        assert gpu.status() == gpu.Status(available=True, driver_version="570.86.15", cuda_version="12.8")
        if (child := os.fork()) == 0:
            os._exit(0 if device.read().temperature == device.read().temperature == 61 else 1)
        assert os.wait() == (child, 0)
        assert device.read().temperature == 61
        print(os.getpid(), child)
    """)
    assert machine.starts() == [int(pid) for pid in pids.split()]


@pytest.mark.parametrize(
    ("driver", "expected"),
    [
        ({"init": DRIVER_NOT_LOADED}, "no_driver the NVIDIA driver is not loaded"),
        ({"init": VERSION_MISMATCH}, "error NVML did not start: RM has detected an NVML/RM version mismatch"),
        ({}, "no_device the NVIDIA driver sees no GPU"),
    ],
)
def test_a_driver_that_gives_no_gpu_is_explained(machine, driver, expected):
    machine.driver(**driver)
    assert machine.run(UNAVAILABLE).startswith(expected)


def test_a_machine_whose_only_gpu_is_lost_says_so(machine):
    machine.add_gpu(fault=LOST)
    assert machine.run(UNAVAILABLE) == "error no GPU can be opened: GPU is lost\n"


def test_a_machine_without_the_library_is_silent(machine):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has the real library")
    assert machine.run(UNAVAILABLE, LD_LIBRARY_PATH="").startswith("no_library")


def test_missing_bindings_are_named(machine):
    output = machine.run("sys.modules['pynvml'] = None" + UNAVAILABLE)
    assert output == "no_bindings the nvidia-ml-py package is not installed\n"


@pytest.mark.parametrize("value", ["0", " Off "])
def test_the_setting_turns_it_off(machine, value):
    machine.add_gpu()
    assert machine.run(UNAVAILABLE, INSTRUMENT_GPU=value).startswith("turned_off")
    assert machine.starts() == []


def test_wsl_needs_a_recent_driver(machine):
    machine.add_gpu()
    machine.driver(driver_version="512.9")
    assert "wsl_driver NVML under WSL needs driver 512.15" in machine.run(WSL + UNAVAILABLE)
    machine.run("assert gpu.status().available")
    machine.driver(driver_version="512.15")
    machine.run(WSL + "assert gpu.status().available")
