"""A task's GPU figures the whole way: the program, the sampler's GPU child, and the stand-in NVML."""

import csv
import json
import signal
import sys
import textwrap

import pytest

from instrument._analysis.summary import summarize
from instrument._recording.run import Run
from instrument._views.html import table
from tests.gpu.nvml_standin import CONTAINER, H100, LOST, NOT_READY, PATIENT, GiB
from tests.jobs import named
from tests.sampler.programs import program

HELPERS = (
    PATIENT
    + '''
from tests.gpu.nvml_standin import LOST, GiB, attach
machine = attach()

def wait_for_gpu(count=3):
    """Until this many ticks have been recorded, each after its tasks were told."""
    now = time.time_ns()
    wait_for(lambda: len({each.time for each in readings("gpu", now)}) >= count)

def on_gpu(call):
    """A subprocess that makes this call on the machine, and stays until its input is closed."""
    code = f"from tests.gpu.nvml_standin import *; m = attach(); m.{call}; print(flush=True); sys.stdin.read()"
    child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert child.stdout.readline()
    return child

'''
)


@pytest.fixture
def record(job, machine):
    def run(code, env=None, **options):
        unset = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"))
        return job.record(program(HELPERS + textwrap.dedent(code)), unset | machine.environ() | (env or {}), **options)

    return run


def figures(task):
    return task.usage.peak_gpu_memory, task.usage.gpu_utilization, task.usage.gpu_energy


def sampled_energy(watts, task):
    """On a busy machine the sampler may be held up between reading the counter and reading the clock."""
    return pytest.approx(watts * task.usage.wall_time, rel=0.35)


@pytest.mark.slow
def test_from_a_task_to_the_backend_and_the_report(job, machine, record, receiver):
    machine.add_gpu(power=60)
    machine.add_gpu(power=300, utilization=0.75)
    code = """
        machine.use(1, GiB)
        with monitored("warm"):
            wait_for_gpu(1)
        with monitored("train") as task:
            machine.use(1, 5 * GiB)
            wait_for_gpu()
            machine.use(1, 2 * GiB)
        assert task.usage == instrument.load().task("train").usage and instrument.flush(60)
    """
    recording = record(code, receiver.environ())
    job.wait_until_quiet()
    task = recording.task("train")
    memory, utilization, energy = figures(task)
    assert (memory, utilization) == (5 * GiB, pytest.approx(0.75))
    assert 300 * task.usage.wall_time - 0.01 <= energy <= 300 * task.duration + 0.01
    assert "instrument.task.gpu_note" not in task.attributes

    fullest = max((each.values for each in recording.readings), key=lambda values: values["memory_used"])
    assert fullest.pop("energy") > 1000 and fullest == {
        "uuid": machine.uuid(1),
        "index": 1,
        "name": "NVIDIA A100-SXM4-40GB",
        "utilization": 0.75,
        "memory_used": 5 * GiB,
        "memory_total": 40 * GiB,
        "power": 300,
        "temperature": 35,
        "process_memory": {task.process.id: 5 * GiB},
        "pids": [task.process.pid],
        "process_count": 1,
    }

    (sent,) = (span.attributes for span in receiver.spans if span.name == "train")
    names = ("peak_gpu_memory", "gpu_utilization", "gpu_energy")
    assert tuple(sent[f"instrument.task.{name}"] for name in names) == figures(task)
    points = {}
    for metric in receiver.metrics:
        for point in getattr(metric.message, metric.WhichOneof("data")).data_points:
            if metric.name.startswith("hw."):
                assert {pair.key: pair.value.string_value for pair in point.attributes}["hw.id"] == machine.uuid(1)
                points[metric.name] = getattr(point, point.WhichOneof("value"))
    assert points.pop("hw.energy") > 0 and GiB <= points.pop("hw.gpu.memory.usage") <= 5 * GiB
    expected = {"hw.gpu.utilization": 0.75, "hw.gpu.memory.limit": 40 * GiB, "hw.power": 300, "hw.temperature": 35}
    assert points == pytest.approx(expected)

    assert job.report()["train"]["usage"]["peak_gpu_memory"] == 5 * GiB
    report = job.cli("report").stdout
    assert "gpu" in report.lower().replace(str(job.folder).lower(), "") and "75%" in report


def test_without_a_gpu_nothing_is_loaded_started_or_shown(job):
    code = """
        with instrument.ResourceMonitor(), monitored("task"):
            wait_for_samples()
            (sampler,) = samplers()
            assert not any("nvidia" in each.path for each in sampler.memory_maps())
        assert not {"pynvml", "instrument.gpu"} & set(sys.modules) and not readings("gpu")
    """
    if job.cli("gpus", "--json").stdout.count("library was not found") != 1:
        pytest.skip("this machine has NVML")
    assert figures(job.record(program(code)).task("task")) == (None, None, None)
    assert "gpu" not in job.cli("report").stdout.lower().replace(str(job.folder).lower(), "")


@pytest.mark.slow
def test_a_driver_without_a_device_is_asked_once_and_is_silent(machine, record):
    code = """
        with monitored("task"):
            wait_for(machine.starts)
            wait_for_samples(12)
            assert len(samplers()) == 1
    """
    assert figures(record(code).task("task")) == (None, None, None) and len(machine.starts()) == 1


@pytest.mark.slow
def test_a_task_that_leaves_the_gpu_alone_gets_nothing_of_anothers(machine, record):
    machine.add_gpu(utilization=1, processes={1: 30 * GiB}, memory_used=30 * GiB)
    machine.add_gpu()
    code = """
        with monitored("task"):
            wait_for(machine.starts)
            wait_for_samples(3)
            assert not readings("gpu")
            with instrument.ResourceMonitor():
                wait_for_gpu(2)
        assert os.getpid() not in machine.starts()
    """
    recording = record(code)
    task, readings = recording.task("task"), [each.values for each in recording.readings if each.kind == "gpu"]
    assert figures(task) == (None, None, None) and "instrument.task.gpu_note" not in task.attributes
    assert {values["index"] for values in readings} == {0, 1} and not any("process_memory" in v for v in readings)


@pytest.mark.parametrize("how", ["variable", "configure", "no sampler"])
def test_turned_off_nvml_is_not_started(machine, record, how):
    machine.add_gpu()
    code = f"""
        if {how == "configure"}:
            instrument.configure(gpu=False)
        if {how != "no sampler"}:
            machine.use(0, GiB)
        with instrument.ResourceMonitor() if {how != "no sampler"} else profile("nothing"), monitored("task"):
            if {how != "no sampler"}:
                wait_for_samples(3)
    """
    env = {"variable": {"INSTRUMENT_GPU": "0"}, "no sampler": {"INSTRUMENT_SAMPLER": "off"}}.get(how)
    assert figures(record(code, env).task("task")) == (None, None, None) and machine.starts() == []


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shared", "per-task"])
def test_subprocesses_on_two_devices_add_up(machine, record, mode):
    machine.add_gpu(power=100, utilization=0.2)
    machine.add_gpu(power=200, utilization=0.6)
    code = f"""
        with monitored("task", sampler={mode!r}):
            children = [on_gpu("use(0, GiB)"), on_gpu("use(1, 2 * GiB)")]
            wait_for_gpu()
            for child in children:
                child.communicate()
    """
    task = record(code).task("task")
    assert figures(task) == (3 * GiB, pytest.approx(0.4), sampled_energy(300, task))


def test_each_task_reads_the_device_that_its_own_variable_names(machine, record):
    """With no list of processes, and no trace of which device, only the variable can tell."""
    for index in range(3):
        machine.add_gpu(utilization=(index + 1) / 10, processes=None, minor=None)
    code = """
        machine._map("nvidia-uvm")
        for name, value in (("index", "2"), ("uuid", machine.uuid(1))):
            os.environ["CUDA_VISIBLE_DEVICES"] = value
            with monitored(name):
                wait_for_gpu()
    """
    recording = record(code, {"CUDA_VISIBLE_DEVICES": "0"})
    assert [figures(task)[:2] for task in recording.tasks] == [(None, pytest.approx(0.3)), (None, pytest.approx(0.2))]
    assert "does not list" in recording.task("uuid").attributes["instrument.task.gpu_note"]


def test_a_mig_slice_has_memory_and_no_utilization(machine, record):
    machine.add_instance(machine.add_gpu(), 1)
    code = """
        with monitored("task"):
            machine.use((0, 1), GiB)
            wait_for_gpu()
    """
    recording = record(code)
    task, values = recording.task("task"), recording.readings[-1].values
    assert figures(task) == (GiB, None, None) and "MIG" in task.attributes["instrument.task.gpu_note"]
    assert (values["uuid"], values["parent"], values["mig_index"]) == (machine.uuid((0, 1)), machine.uuid(0), 1)


def test_in_a_container_memory_is_the_tasks_own_or_unknown_with_the_reason(machine, record, containers):
    machine.add_gpu(utilization=0.5)
    code = """
        with monitored("alone"):
            machine.use(0, GiB, listed_as=9000)
            wait_for_gpu()
        machine.set(0, processes={9000: GiB, os.getpid(): 30 * GiB})  # A neighbour, with our number on the host.
        with monitored("told apart"):
            wait_for_gpu()
        with monitored("mixed up"):
            pass
    """
    recording = record(code, prefix=CONTAINER)
    assert [figures(recording.task(name))[:2] for name in ("alone", "told apart")] == [(GiB, pytest.approx(0.5))] * 2
    mixed = recording.task("mixed up")
    # Too short for a sample, as a rule, and its edge cannot tell the two apart.
    assert figures(mixed)[0] == GiB or "--pid=host" in mixed.attributes["instrument.task.gpu_note"]
    assert figures(mixed)[0] in (GiB, None)


def test_in_a_container_a_neighbour_that_was_there_first_is_never_ours(machine, record, containers):
    machine.add_gpu(utilization=0.5, processes={1: 30 * GiB})
    code = """
        machine.use(0, GiB, listed_as=9000)
        with monitored("task"):
            wait_for_gpu()
    """
    task = record(code, prefix=CONTAINER).task("task")
    assert figures(task)[:2] == (None, pytest.approx(0.5))
    assert "--pid=host" in task.attributes["instrument.task.gpu_note"]


@pytest.mark.slow
def test_odd_devices_give_what_they_have(machine, record):
    machine.add_gpu(name=b"Tesla \xff K80", energy=NOT_READY, power=150, utilization=0.5)
    machine.add_gpu(memory_total=None, memory_used=None, energy=None, power=None, utilization=0.25)
    machine.add_gpu(fault=LOST)
    code = """
        for device in (0, 1):
            with monitored(str(device)):
                child = on_gpu(f"use({device}, GiB)")
                wait_for_gpu()
                child.communicate()
    """
    recording = record(code)
    old, unified = recording.tasks
    assert figures(old) == (GiB, pytest.approx(0.5), sampled_energy(150, old))
    assert figures(unified) == (GiB, pytest.approx(0.25), None)
    assert "energy" in unified.attributes["instrument.task.gpu_note"]
    first, last = recording.readings[0].values, recording.readings[-1].values
    assert first["name"].split() == ["Tesla", "K80"] and not {"memory_used", "memory_total", "power"} & set(last)


@pytest.mark.slow
def test_a_device_that_falls_off_the_bus_leaves_the_others(machine, record):
    machine.add_gpu(utilization=0.5)
    machine.add_gpu(utilization=0.25)
    code = """
        with monitored("lost"):
            child = on_gpu("use(0, GiB)")
            wait_for_gpu()
            machine.set(0, fault=LOST)
            with instrument.ResourceMonitor():
                wait_for_gpu()
            child.communicate()
        with monitored("next"):
            machine.use(1, 2 * GiB)
            wait_for_gpu()
    """
    recording = record(code)
    assert figures(recording.task("lost")) == (GiB, pytest.approx(0.5), None)
    assert figures(recording.task("next"))[:2] == (2 * GiB, pytest.approx(0.25))


@pytest.mark.slow
def test_a_stuck_or_crashed_nvml_stops_nothing_else_and_leaves_no_half_truth(machine, record):
    machine.add_gpu(utilization=0.5)
    code = """
        with monitored("crashed"):
            with monitored("stuck"):
                child = on_gpu("use(0, 3 * GiB)")
                wait_for_gpu()
                sampler, reader = samplers()
                reader.suspend()
                machine.set(0, processes={child.pid: GiB})
                stopped = time.monotonic()
                wait_for(lambda: wait_for_samples(5) and time.monotonic() > stopped + 5)
            reader.kill()
            wait_for_gpu()
        with monitored("after"):
            wait_for_gpu()
        child.communicate()
        assert samplers()[0] == sampler
    """
    recording = record(code)
    for task in map(recording.task, ("stuck", "crashed")):
        assert figures(task) == (3 * GiB, None, None) and "interrupted" in task.attributes["instrument.task.gpu_note"]
    assert figures(recording.task("after"))[:2] == (GiB, pytest.approx(0.5))


def test_a_killed_task_keeps_its_gpu_figures(job, machine, record):
    machine.add_gpu(power=200, utilization=0.5)
    code = """
        with monitored("task"):
            machine.use(0, 4 * GiB)
            wait_for_gpu()
            os.kill(os.getpid(), signal.SIGKILL)
    """
    record(code, status=-signal.SIGKILL)
    job.wait_until_quiet()
    task = job.load().task("task")
    assert task.killed and figures(task) == (4 * GiB, pytest.approx(0.5), sampled_energy(200, task))
    assert "gpu_utilization" in task.attributes.get("instrument.task.gpu_rough", ()) or task.duration > 5


@pytest.mark.slow
def test_instrument_run_gives_an_unedited_command_its_figures(job, machine):
    machine.add_gpu(utilization=0.5)
    script = job.script(program(HELPERS + "machine.use(0, 2 * GiB); wait_for_gpu()"))
    job.cli("run", script, env=machine.environ())
    (usage,) = (row["usage"] for row in json.loads(job.cli("report", "--json").stdout)["spans"])
    assert (usage["peak_gpu_memory"], usage["gpu_utilization"]) == (2 * GiB, pytest.approx(0.5))


@pytest.mark.slow
def test_a_dear_energy_counter_does_not_hold_back_the_other_readings(job, machine):
    machine.add_gpu(power=200, utilization=0.5)
    machine.driver(slow_energy=0.1, spins=1)
    job.cli("run", job.script(program(HELPERS + "machine.use(0, GiB); wait_for_gpu(12)")), env=machine.environ())
    recording = job.load()
    readings = [each.values for each in recording.readings if each.kind == "gpu"]
    assert len({values["energy"] for values in readings}) <= len(readings) / 2
    (task,) = recording.tasks
    assert figures(task) == (GiB, pytest.approx(0.5), sampled_energy(200, task))


def test_a_peak_that_only_an_inner_tasks_edge_saw_counts_for_the_tasks_around_it(machine, record):
    machine.add_gpu()
    code = """
        machine.use(0, GiB)
        with monitored("outer"):
            for name, size in ("large", 5), ("small", 3):
                with monitored(name):
                    machine.use(0, size * GiB)
            machine.use(0, GiB)
        with monitored("later"):
            pass
    """
    peaks = {task.name: task.usage.peak_gpu_memory for task in record(code, {"INSTRUMENT_SAMPLER": "off"}).tasks}
    assert peaks == {"outer": 5 * GiB, "large": 5 * GiB, "small": 3 * GiB, "later": GiB}


@pytest.mark.slow
def test_and_for_the_task_of_a_process_above(job, machine):
    machine.add_gpu()
    code = """
        machine.use(0, GiB)
        with monitored("steady"):
            wait_for_gpu()
            with monitored("spike"):
                machine.use(0, 5 * GiB)
            machine.use(0, GiB)
            wait_for_gpu()
    """
    job.cli("run", job.script(program(HELPERS + textwrap.dedent(code))), env=machine.environ())
    assert [row["usage"]["peak_gpu_memory"] for row in job.report().values()] == [5 * GiB] * 3


TORCH = """
    from types import SimpleNamespace
    from tests.gpu.test_torch import Cuda
    cuda = Cuda()
    sys.modules["torch"] = SimpleNamespace(cuda=cuda, _C=SimpleNamespace(_cuda_hasPrimaryContext=lambda i: i == 0))
"""


def test_the_allocators_peak_is_an_attribute_of_the_task(machine, record):
    machine.add_gpu()
    code = """
    with monitored("first"):
        cuda.play(100, -90)
    with monitored("second"):
        cuda.play(50, -30)
    """
    tasks = record(TORCH + code, {"INSTRUMENT_SAMPLER": "off"}).tasks
    names = ("instrument.task.peak_torch_memory", "instrument.task.peak_torch_memory_exact")
    assert [tuple(map(task.attributes.get, names)) for task in tasks] == [(100, True), (30, False)]


@pytest.mark.parametrize("sync", [True, False])
def test_gpu_sync_gives_a_kernels_time_to_the_span_that_launched_it(machine, record, sync):
    code = """
    queue = []
    cuda.synchronize = lambda index: queue and (time.sleep(0.05), mark_times.append((queue.pop(), time.time_ns())))
    mark_times = []
    queue.append("earlier")
    with profile("span"):
        queue.append("span")
    with monitored("task"):
        queue.append("task")
    with profile("result", dict(mark_times)):
        pass
    """
    recording = record(TORCH + code, {"INSTRUMENT_GPU_SYNC": int(sync), "INSTRUMENT_SAMPLER": "off"})
    span, task, waits = named(recording, "span"), recording.task("task"), named(recording, "result").attributes
    assert set(waits) == ({"earlier", "span", "task"} if sync else set())
    if sync:
        assert span.duration >= 0.05 and task.usage.wall_time >= 0.05 and waits["earlier"] < span.start_time + 1e6


def test_a_driver_that_never_starts_holds_up_no_task_and_the_task_says_so(machine, record):
    machine.add_gpu()
    machine.driver(slow_init=1000)
    code = """
        _bounded.PATIENCE = 0.02
        machine.use(0, GiB)
        with monitored("task"):
            pass
    """
    task = record(code, {"INSTRUMENT_SAMPLER": "off"}).task("task")
    assert figures(task) == (None, None, None) and "NVML" in task.attributes["instrument.task.gpu_note"]


@pytest.mark.slow
def test_a_short_tasks_energy_is_its_power_times_its_time_and_only_it_is_rough(machine, record):
    machine.add_gpu(**H100 | {"power_window": 1000})
    code = """
        machine.use(0, GiB)
        machine.set(0, power=700)
        with monitored("outer"):
            for name, seconds in (("short", 0.11), ("long", 1.5)):
                with monitored(name):
                    time.sleep(seconds)
    """
    recording = record(code, {"INSTRUMENT_SAMPLER": "off"})
    outer, short, long = map(recording.task, ("outer", "short", "long"))
    rough = [task.attributes.get("instrument.task.gpu_rough") for task in (short, long)]
    assert rough == [("gpu_energy",), None] or short.duration > 1
    assert 700 * short.usage.wall_time <= short.usage.gpu_energy <= 700 * short.duration or short.duration > 1
    assert 700 * (long.usage.wall_time - 0.101) <= long.usage.gpu_energy <= 700 * (long.duration + 0.101)
    assert outer.usage.read_bytes == 0  # The stand-in reads a file at every call, which is not the task's I/O.


def test_a_rough_or_withheld_figure_says_so_in_every_view(job, machine, record, containers):
    machine.add_gpu(**H100)
    machine.driver(sandbox=1)
    code = """
        machine.use(0, GiB)
        rank = on_gpu("use(0, 4 * GiB)")
        with monitored("step"):
            pass
        rank.communicate()
    """
    record(code, {"INSTRUMENT_SAMPLER": "off"}, prefix=CONTAINER)
    row = job.report()["step"]
    assert (row["usage"]["peak_gpu_memory"], row["gpu_rough"]) == (None, ["gpu_energy"])
    (note,) = row["gpu_notes"]
    assert "gVisor" in note
    text = " ".join(job.cli("report").stdout.split())
    assert "step - - ~" in text and "~ rough" in text and f"step lacks a GPU figure: {note}" in text
    (flat,) = csv.DictReader(job.cli("report", "--csv").stdout.splitlines())
    assert (flat["gpu_rough"], flat["gpu_notes"]) == ("gpu_energy", note)
    page = table.render(summarize(Run(str(job.runs()[0]))), None)
    assert ">~" in page and "~ rough" in page and "gVisor" in page


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "sampler"), [(1, "shared"), (1, "off"), (2, "shared")])
def test_the_energy_of_a_gpu_that_two_processes_share_is_counted_once(job, machine, gpus, sampler):
    for _ in range(gpus):
        machine.add_gpu(power=200, utilization=0.5)
    rank = f"""
        machine.use(int(sys.argv[1]) % {gpus}, GiB)
        def meet(place):
            open(place + sys.argv[1], "w").close()
            wait_for(lambda: os.path.exists(place + "0") and os.path.exists(place + "1"))
        with monitored("train"):
            meet("began")
            wait_for_gpu() if {sampler == "shared"} else time.sleep(0.3)
            meet("trained")
        meet("ended")
    """
    script = job.script(program(HELPERS + textwrap.dedent(rank)))
    command = ["sh", "-c", '"$@" 0 & "$@" 1; wait', "sh", sys.executable, script]
    job.cli("run", "-q", "--name=job", "--", *command, env=machine.environ() | {"INSTRUMENT_SAMPLER": sampler})
    rows = {path.rpartition("/")[2]: row for path, row in job.report().items()}
    train = rows.pop("train")
    if gpus == 2:
        assert train["usage"]["gpu_energy"] == pytest.approx(200 * train["usage"]["wall_time"], rel=0.35)
    else:
        assert train["count"] == 2 and train["usage"]["gpu_energy"] is None
    if sampler == "shared":
        (whole,) = (row["usage"] for row in rows.values())
        assert whole["gpu_energy"] == pytest.approx(200 * gpus * whole["wall_time"], rel=0.35)
        assert ("cannot be divided" in str(train["gpu_notes"])) == (gpus == 1)
