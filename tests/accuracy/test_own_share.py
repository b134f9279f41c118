"""What we do ourselves is no task's, and every place that shows a task agrees."""

import dataclasses
import json
import os
import signal
import sys
import time
from textwrap import dedent

import pytest

from instrument._kernel import process, tree
from tests.accuracy.measuring import TOOLS, measure, mebibytes, moved, seconds
from tests.components.deadline import wait_until
from tests.jobs import MiB, named

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other systems give less")


@pytest.mark.slow
def test_our_reads_journal_and_sampler_are_not_the_tasks(job):
    used, truth = measure(
        job,
        """
        with task("starts the sampler", sampler="off"):
            with task("first"):
                pass
        spike(30)
        with task("resets"):
            for _ in range(300):
                with monitored("inner"):
                    spike(1)
        with task("rolls"):
            for _ in range(40_000):
                with profile("step"):
                    pass
        with task("fails inside"):
            try:
                with profile("step"):
                    raise ValueError
            except ValueError:
                pass
        with task("own sampler", sampler="per-task", interval="1ms"):
            time.sleep(0.3)
        with task("moves"):
            move(12_345, 678)
        with task("disk"), open("data", "wb", buffering=0) as file:
            import resource
            before = resource.getrusage(resource.RUSAGE_SELF).ru_oublock
            file.write(bytes(8 * MiB))
            os.fsync(file.fileno())
            truth["disk"] = (resource.getrusage(resource.RUSAGE_SELF).ru_oublock - before) * 512
        with task("child"):
            subprocess.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=1M", "count=9", "status=none"])
        """,
    )
    for name in ("starts the sampler", "first", "resets", "rolls", "fails inside", "own sampler"):
        usage = used[name]
        assert (*moved(usage), usage.disk_write_bytes, usage.max_children, usage.max_threads) == (0, 0, 0, 0, 1), name
    assert used["own sampler"].cpu_time < 0.03
    assert moved(used["moves"]) == (12_345, 678)
    assert used["disk"].write_bytes == 8 * MiB
    assert used["disk"].disk_write_bytes == pytest.approx(truth.disk, abs=MiB)
    assert moved(used["child"]) == (pytest.approx(9 * MiB, rel=0.01), 9 * MiB)


def test_a_sampler_that_the_program_adopts_is_not_its_child(job):
    used, truth = measure(
        job,
        """
        import ctypes
        assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER
        with task("first"):
            time.sleep(0.3)
        wait_for_sampler()
        truth["adopted"] = open("/proc/thread-self/children").read().split()
        with task("later", interval="5ms"):
            time.sleep(0.3)
        """,
    )
    assert truth.adopted
    for usage in used.values():
        assert (*moved(usage), usage.max_children, usage.memory_growth) == (0, 0, 0, mebibytes(0))
        assert usage.cpu_time < 0.02


def test_a_child_of_ours_is_known_even_in_the_middle_of_its_exec():
    for _ in range(200):
        # This returns once the child has left our memory, which is before it has a command line.
        pid = os.posix_spawnp("sleep", [tree.WITNESS, "60"], {})
        try:
            while process.stat(pid).forked:  # Until then it may show our own command line.
                os.sched_yield()
            assert tree.is_ours(pid)
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def test_a_child_of_ours_that_was_seen_before_its_exec_is_known_after_it(job):
    program = """
        from instrument._kernel import process, tree
        go, may_go = os.pipe()
        if not (child := os.fork()):
            os.read(go, 1)
            os.execvp("sleep", [tree.WITNESS, "60"])
        family, root = tree.Tree(), process.stat(os.getpid())
        try:
            for _ in range(3):
                assert [state.pid for state in family.descendants(root).alive] == [child]
            os.write(may_go, b"!")
            wait_for(lambda: tree.is_ours(child) and process.stat(child).status == "sleeping")
            print(family.descendants(root).alive)
        finally:
            os.kill(child, signal.SIGKILL)
        """
    assert job.run(program).stdout == "()\n"


def test_python_otlp_and_the_report_agree(job, receiver):
    code = """
        with task("work"):
            spike(20), burn(0.05), move(3, 4), run_burner(0.05)
        assert instrument.flush(60)
        """
    used, _ = measure(job, code, receiver.environ())
    known = {name: value for name, value in dataclasses.asdict(used["work"]).items() if value is not None}
    assert len(known) >= 15
    assert named(job.load(), "work").usage == used["work"]
    (span,) = receiver.spans
    assert {name: span.attributes[f"instrument.task.{name}"] for name in known} == known
    reported = job.report()["work"]["usage"]
    assert {name: reported[name] for name in known} == pytest.approx(known)


def test_a_killed_tasks_last_usage_leaves_our_share_out_too(job):
    code = """
        with monitored("earlier"):
            for _ in range(1000):
                with monitored("inner"):
                    pass
        with monitored("doomed", interval="20ms"):
            for _ in range(1000):
                with monitored("inner"):
                    pass
            move(5000, 6000)
            print(flush=True)
            time.sleep(600)
        """

    process = job.start(TOOLS + dedent(code))
    process.stdout.readline()
    since = time.time_ns()
    wait_until(lambda: any(sample.time > since + 10**7 for sample in job.load().samples()), "a sample")
    process.kill()
    process.wait()
    usage = named(job.load(), "doomed").usage
    assert (*moved(usage), usage.disk_write_bytes) == (5000, 6001, pytest.approx(0, abs=2 * MiB))


@pytest.mark.slow
@pytest.mark.parametrize("records", [False, True])
def test_the_task_of_instrument_run_is_the_command_alone(job, records):
    code = f"""
        import json, mmap, os, time
        if {records}:
            from instrument import monitored
            with monitored("spike"):
                mmap.mmap(-1, 120 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
            with monitored("resets"):
                pass
        else:
            mmap.mmap(-1, 120 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
        rest = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        while time.process_time() < 0.5:
            pass
        read = int(open("/proc/self/io").read().split()[1])
        print(json.dumps([rest, read, time.process_time()]), flush=True)
        os._exit(0)
        """
    rest, read, cpu = json.loads(job.cli("run", "-q", job.script(code, prelude=False)).stdout)
    usage = named(job.load(), "job.py").usage
    assert (usage.peak_memory, usage.peak_exact, usage.max_children) == (mebibytes(120 + rest / MiB), True, 0)
    assert usage.cpu_time == seconds(cpu)
    assert read < usage.read_bytes < read + 200


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "TimeoutError"])
def test_a_signal_handler_that_raises_in_mid_edge_is_heard_and_later_tasks_are_right(job, error):
    used, truth = measure(
        job,
        f"""
        armed = False
        def interrupt(number, frame):
            global armed
            edges = "edges", "overlap", "totals", "threads", "own", "calls"
            if armed and frame.f_globals["__name__"].endswith(edges):
                armed = False
                truth["raised"] += 1
                raise {error}
        truth.update(raised=0, heard=0)
        spike(32)  # Tasks below an earlier peak have more to do at their edges.
        with monitored("warm-up"):
            signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        for _ in range(1500):
            armed = True
            try:
                with monitored("outer"), monitored("inner"):
                    pass
            except {error}:
                truth["heard"] += 1
            armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        truth["compiled"] = not sys.modules["instrument._capture.usage.edges"].__file__.endswith(".py")
        with task("later"):
            burn(0.05), move(1, 2)
        """,
    )
    assert truth.heard == truth.raised and (truth.raised or truth.compiled)
    assert (used["later"].cpu_time, moved(used["later"]), used["later"].overlapped) == (seconds(0.05), (1, 2), False)
