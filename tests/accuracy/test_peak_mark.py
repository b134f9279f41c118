"""By default the kernel's peak mark is left to the program, and the sampler finds the peaks that it hides."""

import signal
import sys

import pytest

from tests.accuracy.measuring import TOOLS, measure, mebibytes
from tests.jobs import MiB, named

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak mark is Linux's")

BRIEF = """
from instrument._capture.session.current import current_recorder
from instrument._control import launch
from instrument._kernel import process

def pause(seconds):
    '''And then for as long as the sampler is kept from its CPU, as it can be on a crowded machine.'''
    sampler = launch.sampler_pid(current_recorder().control)
    time.sleep(seconds)
    while sampler and process.stat(sampler).status != "sleeping":
        time.sleep(0.001)

def plateau(size):
    held = hold(size)
    for _ in range(3):
        pause(0.01)

def ramp(size):
    '''It rises for 30 ms, and is gone as soon as it has reached its top.'''
    with mmap.mmap(-1, size * MiB, flags=mmap.MAP_PRIVATE) as area:
        for step in range(30):
            part = slice(len(area) * step // 30, len(area) * (step + 1) // 30, mmap.PAGESIZE)
            area[part] = b"x" * len(area[part])
            pause(0.001)
"""


def within_a_tenth(size):
    return pytest.approx(size * MiB, rel=0.1)


def test_the_programs_own_measurements_of_its_peak_stay_as_they_are(job):
    code = """
        import resource, tracemalloc
        tracemalloc.start()
        len(b"x" * (200 * MiB))
        with monitored("small"), monitored("inner"):
            hold(20)
        mark = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        traced = tracemalloc.get_traced_memory()[1]
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, mark << 10, traced)
        """
    # As `time -v` gets it.
    timing = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss << 10)"
    figures = list(map(int, job.run(code, prefix=[sys.executable, "-c", timing]).stdout.split()))
    assert len(figures) == 4 and min(figures) >= 200 * MiB


@pytest.mark.slow
def test_a_new_high_is_exact_and_a_lower_spike_of_30_ms_is_caught_from_the_first_task_on(job):
    used, _ = measure(
        job,
        BRIEF
        + """
spike(150)
with task("first"):
    plateau(60)
for number in range(5):
    with task(f"ramp {number}"):
        ramp(60)
with task("high"):
    spike(200)
with task("parent"):
    with task("per-task", sampler="per-task"):
        plateau(80)
    with task("nothing"):
        hold(1), time.sleep(0.03)
time.sleep(1.3)  # The watch has ended by now.
with task("after a pause"):
    plateau(60)
with ProcessPoolExecutor(1, FORK) as pool:
    pool.submit(int).result()
    with task("beside a worker"):
        plateau(60)
""",
    )
    assert (used["high"].memory_growth, used["high"].peak_exact) == (mebibytes(200), True)
    expected = {"first": 60, "parent": 80, "per-task": 80, "after a pause": 60, "beside a worker": 60}
    assert {name: used[name].memory_growth for name in expected} == {n: within_a_tenth(v) for n, v in expected.items()}
    assert not any(used[name].peak_exact for name in expected)
    assert used["nothing"].memory_growth < 4 * MiB
    # On a busy machine the sampler can be kept from its CPU just at the top.
    ramps = sorted(used[f"ramp {number}"].memory_growth for number in range(5))
    assert ramps[2:] == [within_a_tenth(60)] * 3


def test_a_hidden_spike_is_in_the_curve_and_in_the_peak_of_a_task_that_is_killed(job):
    code = f"""{TOOLS}{BRIEF}
spike(200)
with monitored("fit"):
    plateau(80)
    since = time.time_ns()
    wait_for(lambda: any(sample.time > since for sample in instrument.load().samples()))
    os.kill(os.getpid(), signal.SIGKILL)
"""
    job.run(code, status=-signal.SIGKILL)
    job.wait_until_quiet()
    recording = job.load()
    fit = named(recording, "fit")
    assert (fit.usage.memory_growth, fit.usage.peak_exact) == (within_a_tenth(80), False)
    assert max(sample.memory for sample in recording.samples(fit)) - fit.usage.start_memory == within_a_tenth(80)
    assert "≥" in job.cli("report").stdout


def test_a_change_in_the_size_of_our_journal_does_not_pass_for_a_new_high(job):
    used, _ = measure(
        job,
        """
        spike(100)
        def spans(count):
            for _ in range(count):
                with profile("step"):
                    pass
        with task("grows"):
            spans(30_000)
        with task("shrinks"):
            instrument.configure(max_size="1MiB")
            spans(60_000)
        """,
    )
    assert [(usage.memory_growth < 20 * MiB, usage.peak_exact) for usage in used.values()] == [(True, False)] * 2


def test_a_peak_that_the_program_has_wiped_from_the_mark_is_not_called_exact(job):
    used, _ = measure(
        job,
        """
        held = hold(50)
        with task("resets"):
            spike(40)
            del held
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")
        """,
    )
    assert not used["resets"].peak_exact


@pytest.mark.slow
def test_a_hidden_spike_on_top_of_what_the_job_has_taken_since_is_in_its_charge(job):
    code = f"""{TOOLS}{BRIEF}
spike(100)
with monitored("job"):
    holding = "held = b'x' * (100 << 20); print(flush=True); input()"
    child = subprocess.Popen([sys.executable, "-IS", "-c", holding], stdin=-1, stdout=-1)
    child.stdout.readline(), time.sleep(0.3)
    for _ in range(3):
        ramp(80), time.sleep(0.2)
    child.communicate(b"\\n")
"""
    charges = [each for each in job.record(code).samples() if each.charged_memory]
    assert max(each.charged_memory + each.charged_spike - each.own_memory for each in charges) > 180 * MiB
