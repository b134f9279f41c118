"""A task's GPU figures from samples."""

import random
import textwrap

import pytest

from instrument._journal.usage import rough_gpu_figures
from instrument.gpu._energy import Energy
from tests.gpu.nvml_fixtures import on_the_host
from tests.gpu.nvml_standin import NOT_READY, GiB

host = pytest.mark.skipif(not on_the_host(), reason="needs the host's pids")


def run(machine, code, **options):
    machine.run("from tests.gpu.sampling import Task; task = Task()\n" + textwrap.dedent(code), **options)


def test_without_a_gpu_there_is_no_snapshot(machine):
    machine.run("from instrument.gpu._probe import Probe; assert Probe().read() is None")


@pytest.mark.parametrize("by_uuid", [False, True])
def test_the_visible_device_is_read_and_not_device_0(machine, by_uuid):
    machine.add_gpu(utilization=1, power=400, processes={4_000_000: 30 * GiB})
    machine.add_gpu()
    machine.add_gpu(power=None)
    code = """
        machine.use(2, GiB)
        task.tick()
        machine.use(2, 3 * GiB)
        machine.set(2, utilization=0.8, energy=1300)
        task.tick(seconds=3)
        machine.use(2, 2 * GiB)
        machine.set(2, utilization=0.4, energy=1350)
        usage = task.tick()
        assert (usage.peak_gpu_memory, sum(task.share.memory.values())) == (3 * GiB, 2 * GiB), usage
        assert (round(usage.gpu_utilization, 9), usage.gpu_energy) == (0.7, 350), usage
        assert (usage.devices, usage.reason) == ((machine.uuid(2),), None), usage
    """
    run(machine, code, CUDA_VISIBLE_DEVICES=machine.uuid(2) if by_uuid else "2")


def test_a_task_that_uses_no_gpu_has_no_figures(machine):
    machine.add_gpu(utilization=1, processes={4_000_000: GiB})
    code = """
        from instrument.gpu._meter import GpuUsage
        assert task.tick(3) == GpuUsage(reason="no process of the task was seen on a GPU")
    """
    run(machine, code)


@host
def test_the_tree_is_summed_over_devices_and_a_neighbour_is_left_out(machine):
    machine.add_gpu(utilization=1, power=100, energy=None, processes={4_000_000: 20 * GiB})
    machine.add_gpu(utilization=0.5, power=30, energy=None)
    code = """
        machine.use(0, GiB)
        task.spawn("use(1, 2 * GiB)")
        usage = task.tick(3)
        assert (usage.peak_gpu_memory, usage.gpu_utilization, usage.gpu_energy) == (3 * GiB, 0.75, 260), usage
    """
    run(machine, code, CUDA_VISIBLE_DEVICES="0")


def test_a_mig_instance_gives_memory_and_nothing_of_the_whole_gpu(machine):
    machine.add_gpu()
    machine.add_instance(0, 0)
    machine.add_instance(0, 1)
    code = """
        machine.use((0, 1), GiB)
        usage = task.tick(3)
        assert (usage.peak_gpu_memory, usage.gpu_utilization, usage.gpu_energy) == (GiB, None, None), usage
        assert usage.devices == (machine.uuid((0, 1)),) and "MIG" in usage.reason
    """
    run(machine, code, CUDA_VISIBLE_DEVICES=machine.uuid((0, 1)))


@pytest.mark.parametrize(("energy", "power", "expected"), [(None, 200, 400), (NOT_READY, 200, 400), (None, None, None)])
def test_without_a_counter_power_is_integrated(machine, energy, power, expected):
    machine.add_gpu(energy=energy, power=power)
    run(machine, f"machine.use(0, GiB); assert task.tick(3).gpu_energy == {expected}")


def test_unified_memory_and_a_lost_neighbour_do_not_stop_the_figures(machine):
    machine.add_gpu()
    machine.add_gpu(memory_total=None, utilization=0.5, energy=None)
    code = """
        machine.use(1, GiB)
        task.tick()
        machine.set(0, fault=LOST)
        usage = task.tick(2)
        assert (usage.peak_gpu_memory, usage.gpu_utilization, usage.gpu_energy) == (GiB, 0.5, 100), usage
    """
    run(machine, code)


def test_losing_the_tasks_device_keeps_its_peak_and_gives_no_partial_energy(machine):
    machine.add_gpu(utilization=0.5)
    code = """
        machine.use(0, GiB)
        task.tick(3)
        machine.set(0, fault=LOST)
        usage = task.tick(3)
        assert (usage.peak_gpu_memory, usage.gpu_utilization, usage.gpu_energy) == (GiB, 0.5, None), usage
    """
    run(machine, code)


def test_memory_that_the_driver_does_not_size_is_none(machine):
    machine.add_gpu(utilization=0.5)
    code = """
        machine.use(0, None)
        usage = task.tick(3)
        assert (usage.peak_gpu_memory, usage.gpu_utilization) == (None, 0.5) and "per process" in usage.reason
    """
    run(machine, code)


@pytest.mark.parametrize(("order", "expected"), [("PCI_BUS_ID", 0.5), ("FASTEST_FIRST", None)])
def test_without_a_process_list_the_variable_names_the_device_if_it_can(machine, order, expected):
    machine.add_gpu(name="Tesla T4", minor=None, processes=None, utilization=1)
    machine.add_gpu(minor=None, processes=None, utilization=0.5)
    code = f"""
        assert task.tick().devices == ()
        machine.use(1, GiB)
        usage = task.tick(2)
        assert (usage.peak_gpu_memory, usage.gpu_utilization) == (None, {expected}), usage
        assert "does not list" in usage.reason
    """
    run(machine, code, CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER=order)


@pytest.mark.usefixtures("containers")
class TestInAContainer:
    """The program is pid 1 of a real pid namespace, and NVML lists the host's pids."""

    @pytest.fixture(autouse=True)
    def one_gpu(self, machine):
        machine.add_gpu(utilization=0.5)

    def test_a_gpu_of_its_own_is_attributed(self, machine):
        machine.add_gpu(processes={7000: 30 * GiB})
        code = """
            machine.use(0, GiB, listed_as=9000)
            task.spawn("use(0, 2 * GiB, listed_as=9001)")
            usage = task.tick(2)
            assert (usage.peak_gpu_memory, usage.devices) == (3 * GiB, (machine.uuid(0),)), usage
        """
        run(machine, code, container=True)

    def test_a_stranger_with_our_pid_is_not_us(self, machine):
        machine.set(0, processes={1: 30 * GiB})
        code = """
            assert os.getpid() == 1
            machine.start_cuda(0)
            assert task.tick(3).devices == ()
            machine.use(0, GiB, listed_as=9000)
            usage = task.tick(3)
            assert usage.peak_gpu_memory is None and "--pid=host" in usage.reason, usage
            assert usage.gpu_utilization == 0.5
        """
        run(machine, code, container=True)

    def test_a_neighbour_that_came_first_is_told_apart(self, machine):
        machine.set(0, processes={1: 30 * GiB})
        code = """
            task.tick()
            machine.use(0, GiB, listed_as=9000)
            assert task.tick(2).peak_gpu_memory == GiB
        """
        run(machine, code, container=True)

    def test_a_neighbour_that_comes_later_is_told_apart(self, machine):
        code = """
            machine.use(0, GiB, listed_as=9000)
            task.tick(2)
            machine.set(0, processes={9000: 2 * GiB, 7000: 30 * GiB})
            assert task.tick(2).peak_gpu_memory == 2 * GiB
        """
        run(machine, code, container=True)

    def test_a_forked_worker_does_not_stand_for_a_neighbour(self, machine):
        machine.set(0, processes={7000: 30 * GiB})
        code = """
            machine.use(0, GiB, listed_as=9000)
            if (worker := os.fork()) == 0:
                time.sleep(60)
            task.pids.append(worker)
            assert task.tick(3).peak_gpu_memory is None
        """
        run(machine, code, container=True)

    def test_a_driver_that_translates_pids_is_believed(self, machine):
        code = """
            task.spawn("use(0, 30 * GiB)", in_tree=False)
            machine.use(0, GiB)
            assert task.tick(2).peak_gpu_memory == GiB
        """
        run(machine, code, container=True)


@pytest.mark.usefixtures("containers")
@pytest.mark.parametrize("pid", [1, 9000])
class TestInASandbox:
    """As under gVisor, NVML lists every process under one pid, which may also be that of one of them."""

    @pytest.fixture(autouse=True)
    def two_gpus(self, machine, pid):
        machine.add_gpu(utilization=0.5)
        machine.add_gpu()
        machine.driver(sandbox=pid)

    @pytest.mark.parametrize("first", ["ours", "theirs", "a stranger"])
    def test_ranks_on_one_gpu_get_no_sum(self, machine, first):
        code = f"""
            if {first == "a stranger"}:
                machine.set(0, processes={{7000: 30 * GiB}})
            task.tick()
            if {first != "theirs"}:
                machine.use(0, GiB)
                assert task.tick(3).peak_gpu_memory == GiB
            task.spawn("use(0, 4 * GiB)", in_tree=False)
            task.tick()
            machine.use(0, 2 * GiB)
            usage = task.tick(3)
            assert (usage.peak_gpu_memory, usage.gpu_utilization) == (None, 0.5) and "gVisor" in usage.reason, usage
        """
        run(machine, code, container=True)

    def test_ranks_on_a_gpu_each_get_their_own(self, machine):
        code = """
            task.spawn("use(1, 4 * GiB)", in_tree=False)
            task.tick()
            machine.use(0, GiB)
            usage = task.tick(3)
            assert (usage.peak_gpu_memory, usage.devices) == (GiB, (machine.uuid(0),)), usage
        """
        run(machine, code, container=True)

    def test_the_launcher_of_all_ranks_gets_the_sum(self, machine):
        code = """
            task.spawn("use(0, 4 * GiB)")
            task.spawn("use(0, 2 * GiB)")
            assert task.tick(3).peak_gpu_memory == 6 * GiB
        """
        run(machine, code, container=True)

    def test_a_rank_that_has_left_is_not_ours_while_the_driver_still_counts_it(self, machine):
        code = """
            task.spawn("use(0, 4 * GiB)", in_tree=False)
            machine.use(0, GiB)
            task.tick(3)
            task.end_children()
            task.forget()
            task.tick(3)
            assert not task.share.memory
        """
        run(machine, code, container=True)


@pytest.mark.parametrize(
    ("readings", "joules"),
    [
        pytest.param([(10, 100), (10, 150), (10, 150)], 50, id="the counter beats power"),
        pytest.param([(10, None), (30, None)], 20, id="power as a trapezoid"),
        pytest.param([(10, None), (10, 500), (10, 600)], 110, id="the counter becomes ready"),
        pytest.param([(10, 100), (None, None), (None, None), (10, 400)], 300, id="the counter spans a gap"),
        pytest.param([(10, 100), (10, 200), (10, None)], 110, id="the counter stops answering"),
        pytest.param([(10, 100), (10, 200), (10, 1), (10, 51)], 160, id="the counter is reset"),
        pytest.param([(10, 100), (10, 100), (10, 100)], 20, id="the counter is stuck"),
        pytest.param([(None, 100), (None, 100)], None, id="a stuck counter alone is not 0"),
        pytest.param([(10, None), (None, None), (None, None), (10, None)], None, id="a gap in power"),
        pytest.param([(10, 100)], None, id="one reading"),
    ],
)
def test_energy_from_power_and_counter_a_second_apart(readings, joules):
    energy = Energy()
    for second, (power, counter) in enumerate(readings):
        energy.add(second * 10**9, power, counter)
    assert energy.joules() == joules


@pytest.mark.parametrize("step", [0, 30])
def test_a_task_shorter_than_the_counters_step_gets_neither_nothing_nor_a_whole_step(step):
    energy = Energy()
    energy.add(0, 300, 1000)
    energy.add(5_000_000, 300, 1000 + step)
    assert energy.joules() == pytest.approx(1.5)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_task_of_110_ms_gets_its_77_joules_however_many_steps_fall_in_it(steps):
    energy = Energy()
    energy.add(0, 700, 1000)
    energy.add(110_000_000, 700, 1000 + 70 * steps)
    assert energy.joules() == pytest.approx(77)
    assert rough_gpu_figures(0.11, None, 77, energy.counted()) == ["gpu_energy"]


def test_the_counter_is_believed_where_power_missed_a_burst():
    energy = Energy()
    energy.add(0, 70, 1000)
    energy.add(500_000_000, 70, 1280)
    assert energy.joules() == 280


def test_energy_that_is_not_marked_as_rough_is_within_a_tenth():
    rng, sure = random.Random(19), 0
    for _ in range(500):
        start, seconds, watts = rng.random(), 10 ** rng.uniform(-2, 1), rng.uniform(50, 700)
        energy = Energy()
        for moment in (0, *sorted(rng.uniform(0, seconds) for _ in range(rng.randrange(20))), seconds):
            energy.add(int(moment * 1e9), rng.choice([watts, 70]), 1 + watts * int((start + moment) * 10) / 10)
        if not rough_gpu_figures(seconds, None, energy.joules(), energy.counted()):
            sure += 1
            assert energy.joules() == pytest.approx(watts * seconds, rel=0.1)
    assert sure > 100


def test_a_tick_may_leave_the_counter_alone_unless_there_is_no_power(machine):
    machine.add_gpu()
    machine.add_gpu(power=None)
    machine.run("""
        from instrument.gpu._probe import Probe
        assert [reading.energy for _, reading in Probe().read(counter=False).readings] == [None, 1000]
    """)


def test_the_rates_for_a_tasks_ends_are_the_counters_nearest_to_them(machine):
    machine.add_gpu(power=None)
    machine.add_gpu(power=None)
    code = """
        from tests.gpu.sampling import Task
        task = Task()
        machine.use(0, GiB)
        for joules in (1000, 1050, 1500, 1800):
            machine.set(0, energy=joules)
            machine.set(1, energy=9 * joules)
            task.tick()
        assert task.meter.rates() == (50, 300), task.meter.rates()
    """
    machine.run(code)
