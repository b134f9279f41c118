"""Where the kernel tells less, that figure is None and the others are right."""

import subprocess
import sys

import pytest

from tests.accuracy.measuring import EXACT_PEAK, measure, mebibytes, moved, seconds
from tests.components.location import need_program
from tests.jobs import MiB
from tests.missing import missing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these take parts of Linux away")

WORK = """
    spike(90)
    with task("work"):
        spike(40), burn(0.1), move(11, 22)
        kept = hold(10)
    with task("child"):
        truth["child"] = run_burner(0.2)
    gate = threading.Barrier(2)
    def beside(cpu):
        gate.wait(), burn(cpu), gate.wait()
    together(lambda: task("idle")(beside)(0), lambda: task("busy")(beside)(0.1))
    """


def masking(script):
    """A prefix that runs a command, under the same pid, after `script` in a mount namespace of its own."""
    unshare = [need_program("unshare"), "--map-root-user", "--mount", "sh", "-ec"]
    if subprocess.run([*unshare, script], capture_output=True).returncode:
        missing("cannot mask files of /proc in a mount namespace")
    return [*unshare, f'{script}; exec "$@"', "sh"]


def assert_cpu_is_right(used, truth):
    assert (used["work"].cpu_time > 0.1, used["busy"].cpu_time, used["idle"].cpu_time < 0.02) == (
        True,
        seconds(0.1),
        True,
    )
    assert used["child"].cpu_time == pytest.approx(truth.child, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["io", "clear_refs", "status", "statm"])
def test_one_file_is_masked(job, name):
    used, truth = measure(job, WORK, EXACT_PEAK, prefix=masking(f"mount --bind /dev/null /proc/$$/{name}"))
    work = used["work"]
    assert_cpu_is_right(used, truth)
    assert moved(work) == ((None, None) if name == "io" else (11, 22))
    assert work.peak_exact == (name in ("io", "statm"))
    if work.peak_exact:
        assert work.memory_growth == mebibytes(40)
    else:
        assert 8 * MiB < work.memory_growth < 44 * MiB


def test_there_is_no_proc_at_all(job):
    done = job.run(
        """
        with monitored("work") as task:
            burn(0.1)
        print(task.usage.cpu_time, task.usage.peak_memory, task.usage.read_bytes, task.usage.peak_exact)
        """,
        prefix=masking("mount -t tmpfs none /proc"),
    )
    assert "failed" not in done.stderr, done.stderr
    cpu, *rest = done.stdout.split()
    assert (float(cpu), rest) == (seconds(0.1), ["None", "None", "False"])


def test_psutil_stands_in_for_proc(job):
    program = job.script(
        """
        import runpy, sys
        from instrument._real import os
        exists = os.path.exists
        os.path.exists = lambda path: not str(path).startswith("/proc") and exists(path)
        import instrument._kernel.files
        os.path.exists = exists
        runpy.run_path(sys.argv[2], run_name="__main__")
        """,
        "without_proc.py",
        prelude=False,
    )
    more = """
    child = subprocess.Popen(burner(0.3, "print(flush=True); input()"), stdin=-1, stdout=-1)
    child.stdout.readline()
    with task("alive"):
        child.stdin.write(b"\\n"), child.stdin.flush()
        child.stdout.readline()
    truth["psutil"] = "psutil" in sys.modules
    """
    used, truth = measure(job, WORK + more, {"INSTRUMENT_SAMPLER": "off"}, prefix=[sys.executable, program])
    assert truth.psutil
    assert_cpu_is_right(used, truth)
    work = used["work"]
    assert (work.memory_growth, work.peak_exact, moved(work), work.max_threads) == (
        mebibytes(10),
        False,
        (None, None),
        1,
    )
    assert used["alive"].max_children == 1 and 0.15 < used["alive"].cpu_time < 0.35


def test_the_program_closes_our_descriptors_and_reuses_their_numbers(job):
    used, truth = measure(
        job,
        """
        with monitored("opens them"):
            together(instrument.bind(monitored(lambda: None)))
        for name, reuse in ("closed", 0), ("reused", 12):
            with task(name):
                os.closerange(3, 200)
                files = [open(f"file{number}", "w+") for number in range(reuse)]
                for file in files:
                    file.write("1 2 3 4 5 6 7"), file.flush()
                with task(name + " inner"):
                    spike(30), move(100, 200)
        truth["texts"] = [(file.tell(), file.seek(0), file.read()) for file in files]
        """,
        EXACT_PEAK,
    )
    assert truth.texts == [[13, 0, "1 2 3 4 5 6 7"]] * 12
    for name, usage in used.items():
        assert moved(usage) == (100, 200 + 12 * 13 * (name == "reused")), name
        assert (usage.memory_growth, usage.peak_exact) == (mebibytes(30), True), name


def test_with_no_descriptor_to_read_its_children_a_task_is_not_charged_their_past(job):
    used, _ = measure(
        job,
        """
        import contextlib, logging, resource
        wait_for_sampler()
        child = subprocess.Popen(["sh", "-c", '"$@"; read line', "sh", *burner(0.2)], stdin=-1, stdout=-1)
        child.stdout.readline()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        files = []
        logging.disable()  # Waking the sampler takes a descriptor too, so there may be a warning.
        with contextlib.suppress(OSError):
            while True:
                files.append(open(os.devnull))
        with task("idle"):
            for file in files:
                file.close()
        child.communicate()
        """,
        EXACT_PEAK,
    )
    assert (used["idle"].cpu_time, used["idle"].read_bytes) == (None, None)
