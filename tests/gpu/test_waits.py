"""What the report says of an unedited job that may be waiting for its GPU.

CUDA spins without the GIL while it waits. To the kernel, so does hashing.
"""

import json
import re
import sys
import textwrap

import pytest

from tests.gpu.nvml_standin import CONTAINER, GiB
from tests.stacks.programs import need_reader

pytestmark = pytest.mark.slow
START = """
import hashlib, multiprocessing
from tests.gpu.nvml_standin import GiB, attach
machine, data = attach(), bytes(8 << 20)

def begin(*utilizations):
    # Once the sampler reads the GPUs, they become this busy.
    wait_for(lambda: instrument.load().readings or time.sleep(0.1))
    for index, utilization in enumerate(utilizations):
        machine.set(index, utilization=utilization)

def hold_in_another_process(device):
    def hold():
        machine.use(device, GiB)
        time.sleep(300)
    multiprocessing.get_context("fork").Process(target=hold, daemon=True).start()

def spin(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline: hashlib.sha256(data)

def prepare(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline: hashlib.sha256(data)

def in_python(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline: sum(range(100_000))
"""


@pytest.fixture
def report(job, machine):
    """Gives the screen, the GPU's utilization for each function that may have waited for it, and advice by kind."""
    need_reader()

    def run(code, prefix=()):
        script = job.script(START + textwrap.dedent(code))
        command = [*prefix, sys.executable, "-m", "instrument", "run", script]
        screen = " ".join(job.command(command, machine.environ()).stderr.split())
        found = json.loads(job.cli("report", "--json").stdout)
        marked = {line["function"]: line["gpu_utilization"] for line in found["lines"] if line["gpu_utilization"]}
        return screen, marked, {advice["kind"]: advice for advice in found["advice"]}

    return run


def test_a_busy_gpu_sets_the_pace_and_only_the_line_that_ran_meanwhile_may_wait_for_it(job, machine, report):
    machine.add_gpu()
    screen, marked, advice = report(
        """
        machine.use(0, GiB)
        begin(0)
        prepare(1.5)
        machine.set(0, utilization=1)
        spin(4)
        """
    )
    assert marked == {"spin": pytest.approx(1, abs=0.15)}
    assert advice["gpu_bound"]["busy_time"] == pytest.approx(4, abs=0.8)
    assert "GPU 0 sets the pace" in screen
    assert f"waiting for GPU 0 ({marked['spin']:.0%} busy) or computing" in screen.partition("Most time")[2][:150]


def test_a_gpu_that_is_partly_busy_does_not_set_the_pace_and_python_code_does_not_wait_for_it(machine, report):
    machine.add_gpu()
    _, marked, advice = report("machine.use(0, GiB); begin(0.6); in_python(2); spin(2)")
    assert marked == {"spin": pytest.approx(0.6, abs=0.1)} and "gpu_bound" not in advice


@pytest.mark.parametrize("in_a_container", [False, True])
def test_a_worker_without_a_context_does_not_wait_for_it(machine, report, request, in_a_container):
    machine.add_gpu()
    if in_a_container:
        request.getfixturevalue("containers")
    _, marked, _ = report(
        f"""
        machine.use(0, GiB, listed_as={77777 if in_a_container else None})
        begin(0.6)
        worker = multiprocessing.get_context("fork").Process(target=prepare, args=(3,))
        worker.start()
        spin(3)
        worker.join()
        """,
        CONTAINER if in_a_container else (),
    )
    assert list(marked) == ["spin"]


def test_a_gpu_that_another_job_may_keep_busy_is_not_said_to_set_the_pace(machine, report):
    machine.add_gpu(processes={1: GiB}, memory_used=GiB)
    _, marked, advice = report("machine.use(0, GiB); begin(1); spin(3)")
    assert list(marked) == ["spin"] and "gpu_bound" not in advice


def test_nor_is_one_while_the_jobs_other_gpu_has_time_to_spare(machine, report):
    machine.add_gpu()
    machine.add_gpu()
    on_both = "machine.start_cuda(0, 1); machine.use(0, GiB); machine.use(1, GiB)"
    _, marked, advice = report(f"{on_both}; begin(1, 0.5); spin(3)")
    assert list(marked) == ["spin"] and "gpu_bound" not in advice


def test_nor_is_one_that_a_process_on_the_side_keeps_busy(machine, report):
    machine.add_gpu()
    _, marked, advice = report(
        """
        hold_in_another_process(0)
        begin(1)
        spin(4)
        """
    )
    assert not marked and "gpu_bound" not in advice


def test_a_line_does_not_wait_for_a_gpu_that_its_process_takes_only_later_nor_for_one_in_a_python_lock(machine, report):
    machine.add_gpu()
    machine.add_gpu()
    _, marked, _ = report(
        """
        import threading
        hold_in_another_process(0)
        machine.start_cuda(0, 1)
        machine.use(1, GiB)
        begin(1, 0)
        prepare(2)
        machine.use(0, GiB)
        threading.Event().wait(1.5)
        spin(2)
        """
    )
    assert list(marked) == ["spin"]


def test_a_program_with_only_spans_is_told_too_but_no_span_gets_the_figure_of_another(job, machine):
    need_reader()
    machine.add_gpu()
    code = """
        machine.use(0, GiB)
        with instrument.ResourceMonitor():
            begin(0.4)
            with profile("light"):
                spin(2)
            begin(1)
            with profile("heavy"):
                spin(2)
    """
    job.run(START + textwrap.dedent(code), machine.environ())
    (line,) = (line for line in json.loads(job.cli("report", "--json").stdout)["lines"] if line["gpu_utilization"])
    assert line["gpu_utilization"] == pytest.approx(0.7, abs=0.15)
    screen = " ".join(job.cli("report", "--full").stdout.split())
    assert re.search(r"In light: \d+% spin \(\S+\), waiting for GPU 0 or computing", screen), screen
    assert "waiting for GPU 0 or computing" in " ".join(job.cli("report", "--under", "heavy").stdout.split())
