import sys

import pytest

from tests.accuracy.measuring import EXACT_PEAK, measure, mebibytes
from tests.jobs import MiB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak mark is Linux's")


@pytest.mark.slow
def test_with_exact_peaks_a_spike_of_any_length_is_exact(job):
    used, _ = measure(
        job,
        """
        for size in (200, 50, 120):
            with task(str(size)):
                spike(size)
        with task("none"):
            pass
        with task("parent"):
            spike(150)
            with task("child"):
                spike(30)
                with task("grandchild"):
                    spike(10)
            with task("sibling"):
                spike(60)
        import ctypes
        with task("native"):
            libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
            libc.malloc.restype = ctypes.c_void_p
            block = ctypes.c_void_p(libc.malloc(80 * MiB))
            libc.memset(block, 1, 80 * MiB)
            libc.free(block)
        with task("many spans"):
            for _ in range(60_000):
                with profile("step"):
                    pass
        kept = hold(70)
        with task("frees"):
            del kept
        with task("after"):
            pass
        """,
        EXACT_PEAK,
    )
    expected = {"200": 200, "50": 50, "120": 120, "none": 0, "parent": 150, "child": 30, "grandchild": 10}
    expected |= {"sibling": 60, "native": 80, "many spans": 0, "frees": 0, "after": 0}
    assert {name: usage.memory_growth for name, usage in used.items()} == {n: mebibytes(v) for n, v in expected.items()}
    assert all(usage.peak_exact and usage.max_children == 0 for usage in used.values())
    assert used["frees"].start_memory - used["after"].start_memory == mebibytes(70)
    (process,) = job.load().processes
    assert process.peak_memory == pytest.approx(used["200"].peak_memory, abs=2 * MiB)


@pytest.mark.parametrize("earlier", [0, 200])
def test_the_size_of_whatever_started_the_program_is_not_its_peak(job, earlier):
    large = [sys.executable, "-c", "import os, sys; kept = b'x' * (120 << 20); os.execv(sys.argv[1], sys.argv[1:])"]
    code = f"""
        hold({earlier})
        for size in (30, 150, 20):
            with task(str(size)):
                spike(size)
        """
    used, _ = measure(job, code, EXACT_PEAK, prefix=large)
    assert [usage.memory_growth for usage in used.values()] == [mebibytes(30), mebibytes(150), mebibytes(20)]


def test_another_threads_tasks_do_not_wipe_a_spike(job):
    used, _ = measure(
        job,
        """
        stop = threading.Event()
        def resetting():
            while not stop.is_set():
                with monitored("short"):
                    spike(1)
        def spiking():
            for number in range(8):
                with task(str(number)):
                    spike(60)
                    time.sleep(0.005)
            stop.set()
        together(resetting, spiking)
        """,
        EXACT_PEAK,
    )
    # A thread that loses its CPU between reading the mark and resetting it can wipe one.
    assert len(used) == 8 and [usage.memory_growth for usage in used.values()].count(mebibytes(60)) >= 7


def test_by_default_the_kernels_mark_is_left_alone(job):
    used, truth = measure(
        job,
        """
        def mark_now():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        with task("record"):
            spike(120)
        truth["before"] = mark_now()
        with task("lower"):
            spike(40)
        truth["after"] = mark_now()
        """,
    )
    assert truth.after >= truth.before > 120 << 10
    assert (used["record"].memory_growth, used["record"].peak_exact) == (mebibytes(120), True)
    assert used["lower"].memory_growth < 44 * MiB and not used["lower"].peak_exact


def test_pages_shared_after_a_fork_count_once(job):
    used, _ = measure(
        job,
        """
        shared = hold(200)
        with task("before"):
            pass
        go, done = os.pipe()
        with task("forks"):
            for _ in range(3):
                ready, tell = os.pipe()
                if os.fork() == 0:
                    os.close(done)
                    private = hold(30)
                    os.write(tell, b".")
                    os.read(go, 1)
                    os._exit(0)
                os.read(ready, 1)
        with task("beside them"):
            spike(50)
        os.close(done)
        """,
    )
    assert used["forks"].memory_growth == pytest.approx(90 * MiB, abs=0.03 * used["forks"].peak_memory)
    assert (used["forks"].max_children, used["forks"].peak_exact) == (3, False)
    assert used["beside them"].start_memory == pytest.approx(used["forks"].peak_memory, rel=0.03)
    assert used["beside them"].memory_growth == mebibytes(50)


def test_a_subprocess_that_no_sample_saw_counts_where_the_kernel_can_tell(job):
    used, truth = measure(
        job,
        """
        def child(size):
            report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
            return [sys.executable, "-IS", "-c", f"len(b'x' * ({size} << 20)); {report}"]
        with task("brief"):
            truth["brief"] = int(subprocess.check_output(child(150))) << 10
        with task("later"):
            subprocess.run(["true"])
        early = subprocess.Popen(child(200), stdout=subprocess.DEVNULL)
        os.waitid(os.P_PID, early.pid, os.WEXITED | os.WNOWAIT)
        with task("reaps another's"):
            early.wait()
        with ProcessPoolExecutor(1, FORK) as pool:
            pool.submit(int).result()
            with task("worker spikes"):
                pool.submit(spike, 100).result()
            with task("worker rests"):
                pool.submit(int).result()
        ballast = hold(250)
        with task("small child of a large parent"):
            subprocess.run(["true"])
        """,
        {"INSTRUMENT_SAMPLER": "off"},
    )
    # The two interpreters share their code.
    assert truth.brief - 16 * MiB < used["brief"].memory_growth < truth.brief + 2 * MiB
    assert (used["brief"].max_children, used["brief"].peak_exact) == (1, False)
    assert used["worker spikes"].memory_growth == mebibytes(100)
    for name in ("later", "reaps another's", "worker rests", "small child of a large parent"):
        assert used[name].memory_growth == mebibytes(0), name


def test_a_subprocess_that_lasts_is_added_to_the_process(job):
    used, truth = measure(
        job,
        """
        ballast = hold(150)
        code = "kept = b'x' * (60 << 20); print(open('/proc/self/status').read(), flush=True); input()"
        wait_for_sampler()  # Which imports the reader, and that takes memory.
        with task("sampled", interval="20ms"):
            child = subprocess.Popen([sys.executable, "-IS", "-c", code], stdin=-1, stdout=-1, text=True)
            truth["child"] = int(next(line for line in child.stdout if "RssAnon" in line).split()[1]) << 10
            since = time.time_ns()
            wait_for(lambda: sum(sample.time > since for sample in instrument.load().samples()) > 1)
            child.communicate("\\n")
        """,
    )
    # Reading the recording takes a few MiB too.
    assert truth.child - 4 * MiB < used["sampled"].memory_growth < truth.child + 10 * MiB


@pytest.mark.slow
def test_a_peak_that_is_not_exact_is_not_too_high(job):
    used, _ = measure(
        job,
        """
        import contextlib
        area = mmap.mmap(-1, 150 * MiB)
        def touch():
            area[:: mmap.PAGESIZE]
            area.madvise(mmap.MADV_DONTNEED)
        with FORK.Pool(1) as pool:
            area[:: mmap.PAGESIZE] = b"x" * (len(area) // mmap.PAGESIZE)
            with task("shared"):
                pool.apply(exec, ("import __main__; __main__.touch()",))
        area.close()
        kept = hold(150)
        with task("reload"):
            del kept
            run_burner(0, "b'x' * (250 << 20)")
            kept = hold(150)
        def in_huge_pages():
            area = mmap.mmap(-1, 150 * MiB, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                area.madvise(mmap.MADV_HUGEPAGE)
            area[:: mmap.PAGESIZE] = b"x" * (len(area) // mmap.PAGESIZE)
            return area
        del kept
        kept = in_huge_pages()
        with task("reload huge pages"):
            del kept
            run_burner(0, "b'x' * (320 << 20)")
            kept = in_huge_pages()
        """,
        {"INSTRUMENT_SAMPLER": "off"},
    )
    assert used["shared"].memory_growth < 20 * MiB
    assert 250 * MiB < used["reload"].peak_memory < 300 * MiB
    assert 320 * MiB < used["reload huge pages"].peak_memory < 370 * MiB
