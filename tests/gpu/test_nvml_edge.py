"""A task's GPU figures from its edges."""

import textwrap


def run(machine, code, **options):
    imports = "from instrument.gpu._edge import finish, read_edge; from instrument.gpu._meter import GpuUsage\n"
    machine.run(imports + textwrap.dedent(code), **options)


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


def test_after_one_slow_reading_the_program_leaves_the_driver_alone(machine):
    machine.add_gpu(power=200)
    code = """
        import pynvml
        machine.use(0, GiB)
        prompt = pynvml.nvmlDeviceGetPowerUsage
        pynvml.nvmlDeviceGetPowerUsage = lambda handle: time.sleep(1.1) or prompt(handle)
        assert read_edge() is not None
        assert read_edge() is None
    """
    run(machine, code)
