"""A task's GPU figures from its edges."""

import textwrap

import pytest

from tests.gpu.nvml_standin import H100, PATIENT, GiB


def run(machine, code, **options):
    imports = "from instrument.gpu._edge import finish, read_edge; from instrument.gpu._meter import GpuUsage\n"
    machine.run(PATIENT + imports + textwrap.dedent(code), **options)


def test_a_process_without_a_context_never_starts_nvml(machine):
    machine.add_gpu()
    code = """
        sampled = GpuUsage(GiB, 0.5, 7.0, (machine.uuid(0),), None)
        assert read_edge() is None and finish(None) == GpuUsage()
        machine.start_cuda(0)
        assert read_edge() is None and finish(None, sampled) == sampled
        assert "pynvml" not in sys.modules
    """
    run(machine, code)
    assert machine.starts() == []


def test_the_setting_turns_edges_off(machine):
    machine.add_gpu()
    run(machine, "machine.use(0, GiB); assert finish(read_edge()) == GpuUsage()", INSTRUMENT_GPU="0")


def test_an_unsampled_task_gets_energy_and_memory(machine):
    machine.add_gpu(power=400)
    machine.add_gpu(power=200, utilization=1)
    code = """
        machine.use(1, GiB)
        read_edge()
        before = time.monotonic()
        start = read_edge()
        inside = time.monotonic()
        machine.use(1, 2 * GiB)
        least = time.monotonic() - inside
        usage = finish(start)
        assert 200 * least - 0.002 <= usage.gpu_energy <= 200 * (time.monotonic() - before) + 0.002, usage
        assert (usage.peak_gpu_memory, usage.gpu_utilization) == (2 * GiB, None), usage
        assert usage.devices == (machine.uuid(1),) and "not sampled" in usage.reason
    """
    run(machine, code)


def test_edges_beat_samples_only_where_they_cover_the_same_devices(machine):
    machine.add_gpu(power=None)
    machine.add_gpu()
    code = """
        machine.use(0, GiB)
        start = read_edge()
        machine.set(0, energy=1060)
        ours, both = (machine.uuid(0),), tuple(sorted([machine.uuid(0), machine.uuid(1)]))
        assert finish(start, GpuUsage(3 * GiB, 0.5, 55, ours, None)) == GpuUsage(3 * GiB, 0.5, 60, ours, None)
        assert finish(start, GpuUsage(3 * GiB, 0.5, 99, both, None)) == GpuUsage(3 * GiB, 0.5, 99, both, None)
        assert finish(None, GpuUsage(MiB, 0.5, 55, ours, None)) == GpuUsage(GiB, 0.5, 55, ours, None)
    """
    run(machine, code)


def test_power_at_the_edges_does_not_stand_for_a_long_task(machine):
    machine.add_gpu(energy=None)
    code = """
        import dataclasses
        machine.use(0, GiB)
        start = read_edge()
        assert finish(dataclasses.replace(start, time_ns=start.time_ns - 60 * 10**9)).gpu_energy is None
    """
    run(machine, code)


def test_in_a_container_memory_is_ours_only_on_a_gpu_of_our_own(machine, containers):
    machine.add_gpu()
    code = """
        machine.use(0, GiB, listed_as=9000)
        assert finish(read_edge()).peak_gpu_memory == GiB
        machine.set(0, processes={9000: GiB, os.getpid(): 30 * GiB})
        usage = finish(read_edge())
        assert usage.peak_gpu_memory is None and "--pid=host" in usage.reason, usage
    """
    run(machine, code, container=True)


@pytest.mark.parametrize("call", ["init", "power", "energy", "processes"])
def test_an_edge_does_not_wait_for_a_call_that_hangs(machine, call):
    """The call outlasts the test, so an edge that waited for it would time the test out."""
    machine.add_gpu()
    machine.driver(**{f"slow_{call}": 1000})
    code = """
        _bounded.PATIENCE = 0.02
        machine.use(0, GiB)
        threads = len(os.listdir("/proc/self/task"))
        for _ in range(100):
            usage = finish(read_edge())
            assert usage.peak_gpu_memory is None and "would have slowed it" in usage.reason, usage
        assert len(os.listdir("/proc/self/task")) <= threads + 3
        sampled = GpuUsage(GiB, 0.5, 7.0, (machine.uuid(0),), None)
        assert finish(read_edge(), sampled) == sampled
    """
    run(machine, code)


def test_edges_come_back_once_a_slow_start_is_over(machine):
    machine.add_gpu()
    machine.driver(slow_init=0.5)
    code = """
        _bounded.PATIENCE = 0.001
        machine.use(0, GiB)
        assert not read_edge().answered
        _bounded.PATIENCE = 30
        if (child := os.fork()) == 0:  # The fork waits for the call, so the child finds NVML's locks free.
            os._exit(0)
        assert os.wait() == (child, 0)
        assert finish(read_edge()).peak_gpu_memory == GiB
    """
    run(machine, code, PYTHONWARNINGS="ignore::DeprecationWarning")


def test_once_the_waiting_is_spent_energy_is_estimated_from_the_last_power(machine):
    machine.add_gpu(power=200)
    code = """
        from instrument.gpu import _edge
        _edge._LONGEST_ESTIMATE_NS *= 60
        machine.use(0, GiB)
        machine.driver(slow_power=0.05)
        _bounded.SAVED, _bounded.SHARE = 0.01, 0
        assert read_edge().answered
        start = read_edge()
        end = time.monotonic_ns()
        usage = finish(start)
        assert not start.answered and usage.counted == 0
        assert end - start.time_ns <= usage.gpu_energy / 200 * 1e9 <= time.monotonic_ns() - start.time_ns
    """
    run(machine, code)


def test_a_burst_is_read_at_its_own_power_and_not_at_the_mean_of_a_second(machine):
    machine.add_gpu(**H100 | {"power_window": 1000})
    machine.add_gpu(**H100 | {"power_window": 1000}, no_instant_power=1)
    code = """
        machine.use(0, GiB)
        machine.set(0, power=700)
        machine.set(1, power=700)
        (power, _), = read_edge().sensors.values()
        assert power == gpu.device(0).read().power == 700
        assert 70 <= gpu.device(1).read().power < 100
    """
    run(machine, code)


@pytest.mark.parametrize(("other", "expected"), [(0, None), (1, GiB)])
def test_in_a_sandbox_the_one_entry_is_ours_only_if_no_other_rank_is_on_the_gpu(machine, containers, other, expected):
    machine.add_gpu()
    machine.add_gpu()
    machine.driver(sandbox=1)
    code = f"""
        from tests.gpu.sampling import Task
        machine.use(0, GiB)
        assert finish(read_edge()).peak_gpu_memory == GiB
        (ranks := Task()).spawn("use({other}, 4 * GiB)", in_tree=False)
        usage = finish(read_edge())
        assert usage.peak_gpu_memory == {expected} and ("gVisor" in usage.reason) == {expected is None}, usage
    """
    run(machine, code, container=True)
