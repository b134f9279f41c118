"""The request holds what a scheduler charges, and is withheld or marked where that is not known."""

import json
import os
import re
import signal
import sys
import time

import pytest

from instrument._analysis.advice.growth import _final_rise, _past_rise
from instrument._analysis.charged import Charged
from instrument._journal.model import Sample
from tests.accuracy.test_partial_kernel import masking
from tests.clusters.test_dask import run as run_dask
from tests.components.deadline import wait_until
from tests.jobs import Job, MiB
from tests.sampler.programs import program
from tests.views.test_advice import SLURM, advice_on, requested, side_by_side

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other systems give only resident memory")

SAMPLED = """
def sampled(count=2):
    moment = time.time_ns()
    wait_for(lambda: sum(sample.time > moment for sample in instrument.load().samples()) >= count)
"""


@pytest.mark.slow
def test_segments_that_were_filled_and_closed_are_in_the_request(job):
    code = f"""{SAMPLED}
from multiprocessing.shared_memory import SharedMemory
shard = hold(20)
with monitored("stage"):
    segments = [SharedMemory(create=True, size=len(shard)) for _ in range(8)]
    for segment in segments:
        segment.buf[:] = shard
    # In a cgroup that is shared, only a segment that was seen open is known to be the job's.
    time.sleep(1), sampled()
    for segment in segments:
        segment.close()
    time.sleep(1), sampled()
"""
    job.run(code, prefix=masking("mount -t tmpfs shm /dev/shm"))
    advice = advice_on(job)["request"]
    assert advice.figures["parts"]["shared"] == pytest.approx(160 * MiB, abs=4 * MiB)
    assert 200 * MiB < requested(advice) <= 384 * MiB and "shared memory and tmpfs files" in advice.background


@pytest.mark.slow
def test_a_segment_that_is_closed_just_after_a_spike_counts_once(job):
    code = f"""{SAMPLED}
from multiprocessing.shared_memory import SharedMemory
with monitored("stage"):
    sampled()
    segment = SharedMemory(create=True, size=160 * MiB)
    segment.buf[::4096] = bytes(160 * MiB // 4096)
    time.sleep(1), sampled()
    # Stopped, so that all of this falls between two samples.
    (sampler,) = wait_for(samplers)
    sampler.suspend()
    hold(40)
    segment.close()
    sampler.resume()
    time.sleep(1), sampled()
"""
    job.run(program(code), prefix=masking("mount -t tmpfs shm /dev/shm"))
    parts = advice_on(job)["request"].figures["parts"]
    # A sampler that was stopped in the middle of a sample may miss the spike.
    assert 150 * MiB < parts["shared"] + parts["spike"] < 220 * MiB, parts


def test_a_peak_that_the_sampler_saw_as_memory_fell_is_not_added_again():
    charged, segment = Charged(), {"charged_memory": 170 * MiB, "shared_memory": 160 * MiB}
    charged.add(Sample("p", 1, memory=170 * MiB, highest_memory=170 * MiB, **segment))
    charged.add(Sample("p", 2, memory=10 * MiB, highest_memory=50 * MiB, charged_spike=40 * MiB, **segment))
    assert charged.peak({"p": 210 * MiB}).total == 210 * MiB


@pytest.mark.slow
def test_our_own_processes_are_in_the_request(job):
    job.cli("run", job.script("held = hold(110)\ntime.sleep(2.5)"))
    figures = advice_on(job)["request"].figures
    assert 110 * MiB < figures["parts"]["anonymous"] < 140 * MiB
    # The peak may or may not meet a short-lived helper. It has none of the job's own memory.
    assert 15 * MiB < figures["parts"]["own"] < 110 * MiB


SCAN = f"""{SAMPLED}
import mmap
with monitored("scan"), open("large", "w+b") as file:
    file.truncate(400 * MiB)
    time.sleep(2), sampled()
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_%s) as data:
        for part in range(4):
            for at in range(part * 100 * MiB, (part + 1) * 100 * MiB, mmap.PAGESIZE):
                %s
            part == 3 or sampled()
os.unlink("large")
"""
SPIKE = f"""{SAMPLED}
with monitored("job", interval=%s):
    sampled(1), time.sleep(2)
    hold(300)
    %s
"""


@pytest.mark.slow
def test_a_mapped_file_is_left_out_but_not_a_private_copy_of_it_or_a_brief_spike(tmp_path):
    found = side_by_side(
        tmp_path,
        read=(SCAN % ("READ", "data[at]"), {}),
        copied=(SCAN % ("COPY", "data[at] = 1"), {}),
        between_samples=(SPIKE % (1, "sampled()"), {}),
        after_the_last=(SPIKE % (60, ""), {}),
        unsampled=(SPIKE.replace("sampled(1), ", "") % (1, ""), {"INSTRUMENT_SAMPLER": "off"}),
    )
    read, copied, *spikes = (advice["request"] for advice in found.values())
    assert requested(read) <= 128 * MiB and "of mapped files are left out" in read.background
    assert read.figures["mapped_files"] >= 300 * MiB
    assert 500 * MiB < requested(copied) <= 704 * MiB and "mapped files" not in copied.all_evidence
    assert all(380 * MiB < requested(spike) <= 512 * MiB for spike in spikes)
    assert [spike.figures["rough"] for spike in spikes] == [False, False, True]
    assert "only resident memory" in spikes[-1].evidence


@pytest.mark.slow
def test_without_smaps_rollup_the_request_still_covers_every_worker(job):
    code = f"""{SAMPLED}
def mask():
    subprocess.run(["mount", "--bind", "/dev/null", f"/proc/{{os.getpid()}}/smaps_rollup"], check=True)
mask()
reading, writing = os.pipe()
with monitored("pool"):
    for number in range(4):
        if not os.fork():
            os.close(writing), mask()
            held = hold(50)
            open(f"ready{{number}}", "w").close()
            os.read(reading, 1), os._exit(0)
    wait_for(lambda: all(os.path.exists(f"ready{{number}}") for number in range(4)))
    time.sleep(2), sampled()
"""
    job.run(code, prefix=masking("true"))
    advice = advice_on(job)["request"]
    assert requested(advice) > 1.25 * 200 * MiB
    assert advice.figures["rough"] and "does not tell which pages are shared" in advice.evidence


@pytest.mark.parametrize(("tree", "expected"), [(58, True), (227, False)])
def test_an_earlier_releases_samples_of_the_largest_process_alone_are_noticed(tree, expected):
    charged = Charged()
    charged.add(Sample("p", 1, memory=20 * MiB, resident_memory=20 * MiB, children=0))
    charged.add(Sample("p", 2, memory=tree * MiB, resident_memory=58 * MiB, children=4))
    assert (charged.largest_alone, charged.peak({})) == (expected, None)


@pytest.mark.slow
def test_memory_that_rose_until_the_kill_and_no_request_for_a_job_that_did_not_finish(tmp_path):
    code = f"""{SAMPLED}
kept = []
with monitored("train"):
    for step in range(20):
        %s
        sampled(1)
    time.sleep(%s)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    found = side_by_side(
        tmp_path,
        leak=(code % ("kept.append(hold(6))", 0), {}, -signal.SIGKILL),
        level=(code % ("kept = kept or [hold(120)]", 0), {}, -signal.SIGKILL),
    )
    assert next(iter(found["leak"])) == "still_growing" and "still_growing" not in found["level"]
    # At 6 MiB a sample that is up to 60 MiB a second. Reading the samples takes memory too.
    assert 2 * MiB < found["leak"]["still_growing"].figures["rate"] < 120 * MiB
    assert "when the job was killed" in found["leak"]["still_growing"].text
    assert not any("request" in advice for advice in found.values())


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        (lambda t: 100 + 5 * t, True),
        (lambda t: 100 + 5 * t + 40 * (t % 2), True),
        (lambda t: 100 + 50 * (t // 10), True),
        (lambda t: 100 + 20 * max(0, t - 70), True),
        (lambda t: 100 + 5 * t if t < 99 else 20, True),
        (lambda t: 100 + 5 * min(t, 70), False),
        (lambda t: 100 + 500 * (t > 90), False),
        (lambda t: 100 + 50 * (t % 10), False),
        (lambda t: 9000 + t, False),
    ],
    ids=["steady", "noisy", "in steps", "late", "freed at exit", "filled", "one step", "sawtooth", "slight"],
)
def test_the_shapes_that_count_as_still_growing(level, expected):
    assert (_final_rise([(t, level(t) * MiB) for t in range(100)], 2) is not None) == expected


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        (lambda t: 100 + 5 * min(t, 70), True),
        (lambda t: 100 + 5 * min(max(0, t - 30), 30), True),
        (lambda t: 100 + 5 * t if t < 60 else 900 if t < 80 else 20, True),
        (lambda t: 100 + 50 * min(t, 10), False),
        (lambda t: 100 + 200 * min(t // 15, 4), False),
        (lambda t: 100 + 50 * (t % 10), False),
        (lambda t: 9000 + min(t, 70), False),
    ],
    ids=["then flat", "in the middle", "then saved and freed", "loaded", "a few steps", "sawtooth", "slight"],
)
def test_the_shapes_that_count_as_growth_before_the_end(level, expected):
    assert (_past_rise([(t, level(t) * MiB) for t in range(100)]) is not None) == expected


@pytest.mark.slow
def test_a_leak_is_said_before_the_request_but_filling_an_array_is_no_leak(tmp_path):
    code = f"""{SAMPLED}
import contextlib, mmap
def allocated(mebibytes, flags=0):
    return mmap.mmap(-1, mebibytes * MiB, flags=mmap.MAP_PRIVATE | flags)
MAP_NORESERVE = 0x4000
with monitored("job"):
    kept, array, arena, row = [], allocated(150), allocated(1024, MAP_NORESERVE), b"x" * 6 * MiB
    for step in range(24):
        with %s:
            %s
        sampled(1)
    # The shape of the curve is judged by its samples, so the level part is measured in those.
    sampled(1 + %s * len(instrument.load().samples()))
"""
    leak, fill = "kept.append(allocated(6)), kept[-1].write(row)", "array.write(row)"
    plain, task = "contextlib.nullcontext()", "monitored('step')"
    found = side_by_side(
        tmp_path,
        leak=(code % (plain, leak, 0.5), {}),
        leak_in_an_arena=(code % (plain, "arena.write(row)", 0.5), {}),
        filled=(code % (plain, fill, 0), {}),
        filled_by_tasks=(code % (task, fill, 0.5), {}),
    )
    assert list(found["leak"])[:2] == list(found["leak_in_an_arena"])[:2] == ["memory_growth", "request"]
    printed = Job(tmp_path / "leak").cli("report").stdout
    assert re.search(r"^Memory grew by .*^  → More steps .*^Next time, request", printed, re.DOTALL | re.MULTILINE)
    assert set(found["filled"]) - {"starved"} == set(found["filled_by_tasks"]) - {"starved"} == {"request"}


@pytest.mark.slow
def test_importing_large_libraries_is_no_leak(job):
    (job.folder / "site-packages").mkdir()
    job.script("kept = [(hold(5), time.sleep(0.1)) for _ in range(25)]", "site-packages/large.py")
    job.cli("run", "-q", job.script("sys.path.append(os.path.abspath('site-packages'))\nimport large"))
    assert not {"memory_growth", "still_growing"} & set(advice_on(job))


@pytest.mark.slow
def test_a_job_that_stopped_itself_at_its_time_limit_gets_no_time(tmp_path):
    code = """
        os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()) + %s)
        with monitored("job"):
            held = hold(120)
            time.sleep(2.1)
    """
    found = side_by_side(tmp_path, at_the_limit=(code % 2, SLURM), in_time=(code % 600, SLURM))
    assert [advice["request"].figures["time"] is None for advice in found.values()] == [True, False]


@pytest.mark.slow
def test_a_running_job_gets_no_request(job):
    running = job.start("held = hold(120)\nwith monitored('job'):\n    time.sleep(2.1), print(flush=True), input()")
    running.stdout.readline()

    def kinds():
        return [advice["kind"] for advice in json.loads(job.cli("report", "--json").stdout)["advice"]]

    assert "request" not in kinds()
    running.communicate("\n")
    job.wait_until_quiet()
    assert "request" in kinds()


@pytest.mark.slow
def test_a_job_that_waited_for_a_cpu_is_told_so_and_asks_for_what_it_wanted(job, tmp_path):
    pin = f"os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])"
    crowd = [job.spawn([sys.executable, "-c", f"import os\n{pin}\nwhile True: pass"]) for _ in range(2)]
    code = f"""
        import hashlib, threading
        def work(end=time.monotonic() + 3.5, data=bytes(MiB)):
            {pin}
            while time.monotonic() < end:
                %s
        with monitored("work"):
            threads = [threading.Thread(target=work) for _ in range(3)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    found = side_by_side(tmp_path, busy=(code % "hashlib.sha512(data)", SLURM), asleep=(code % "time.sleep(0.5)", {}))
    for process in crowd:
        process.kill()
    assert found["busy"]["starved"].figures["wanted_cores"] == pytest.approx(3, abs=0.5)
    assert found["busy"]["request"].figures["cores"] == 3
    assert "starved" not in found["asleep"]


@pytest.mark.slow
def test_a_thread_that_stays_in_the_queue_between_readings_still_wants_its_core(job):
    busy = job.start("with monitored('work'):\n    print(flush=True)\n    while True: pass")
    busy.stdout.readline()

    def next_readings(count):
        moment = time.time_ns()

        def since():
            return [each for each in job.load().samples() if each.thread_demand is not None and each.time > moment]

        wait_until(lambda: len(since()) >= count, f"{count} readings of its demand")
        return since()

    next_readings(4)
    crowd = [job.spawn([sys.executable, "-c", "while True: pass"]) for _ in range(4)]
    for process in (busy, *crowd):
        os.sched_setaffinity(process.pid, [max(os.sched_getaffinity(0))])
    os.setpriority(os.PRIO_PROCESS, busy.pid, 19)  # It now has a turn about once a second.
    first, *_, last = next_readings(10)
    for process in (*crowd, busy):
        process.kill()
    assert (last.thread_demand - first.thread_demand) / (last.time - first.time) * 1e9 == pytest.approx(1, abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "tasks"),
    [
        (lambda rank: {"SLURM_PROCID": rank}, 2),
        (lambda rank: {"SLURM_PROCID": 0, "RANK": rank, "TORCHELASTIC_RUN_ID": "none"}, 1),
        (lambda rank: {"SLURM_PROCID": 0, "OMPI_COMM_WORLD_RANK": rank}, 2),
    ],
    ids=["srun", "srun torchrun", "mpirun"],
)
def test_cpus_per_task_is_for_a_slurm_task_and_not_a_rank(job, variables, tasks):
    code = """
        with monitored("rank"):
            wait_for(lambda: len({s.process_id for s in instrument.load().samples()}) == 2)
            end = time.monotonic() + 2
            while time.monotonic() < end:
                pass
    """
    ranks = [job.start(code, SLURM | {"INSTRUMENT_RUN_ID": "both"} | variables(rank)) for rank in (0, 1)]
    assert [rank.wait(90) for rank in ranks] == [0, 0]
    advice = advice_on(job)["request"]
    assert advice.figures["cores"] == 2 and f"--cpus-per-task={2 // tasks}" in advice.text


@pytest.mark.slow
def test_a_pool_without_bind_is_explained(tmp_path):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        @monitored
        def work(seconds):
            burn(seconds)
        with ThreadPoolExecutor(2) as pool:
            %s
    """
    found = side_by_side(
        tmp_path,
        unbound=(code % "monitored('fit')(lambda: list(pool.map(work, [0.05] * 4)))()", {}),
        bound=(code % "monitored('fit')(lambda: list(pool.map(instrument.bind(work), [0.05] * 4)))()", {}),
        peers=(code % "pool.submit(monitored('nap')(time.sleep), 1.5), time.sleep(0.1), pool.submit(work, 0.1)", {}),
    )
    # Free-threaded Python hands a new thread its starter's context.
    if not getattr(sys.flags, "thread_inherit_context", False):
        assert "fit lacks the CPU of work" in (text := found["unbound"]["unbound"].text) and "bind(work)" in text
    assert "unbound" not in found["bound"] and "unbound" not in found["peers"]


DASK = """
def part(number):
    return os.urandom(30 * MiB)

def hog():
    kept = []
    while True:
        kept.append(hold(10)), time.sleep(0.05)

if __name__ == "__main__":
    import dask
    from distributed import Client, wait
    from instrument.integrations.dask import enable
    dask.config.set({"distributed.scheduler.allowed-failures": 1})
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with Client(n_workers=1, threads_per_worker=1, memory_limit=os.environ["LIMIT"], **options) as client:
        enable(client)
        with profile("compute"):
            wait(parts := client.map(part, range(int(os.environ["PARTS"]))))
            time.sleep(0 if os.environ.get("HOG") else 2)  # A shorter run gets no request.
        del parts
        if os.environ.get("HOG"):
            wait_for(lambda: not any(client.has_what().values()))
            wait(client.submit(hog))
"""


@pytest.mark.component
def test_dask_does_not_spill_under_the_advised_memory_limit(job):
    run_dask(job, DASK, {"PARTS": 20, "LIMIT": "500MiB", "INSTRUMENT_RUN_ID": "a"})
    found = advice_on(job)
    memory, limit = found["spilling"].figures["memory"], re.search(r"memory_limit='(\w+)'", found["spilling"].text)[1]
    printed = job.cli("report").stdout
    assert f"\n  Dask: memory_limit='{limit}'\n" in printed and "Give each" not in printed
    assert printed.index("Dask's workers spilled") < printed.index("Next time")
    assert found["task_request"].figures["memory"] == memory < 3 * 600 * MiB
    assert found["request"].figures["memory"] > 1.25 * 600 * MiB
    run_dask(job, DASK, {"PARTS": 20, "LIMIT": limit, "INSTRUMENT_RUN_ID": "b"})
    found = advice_on(job)
    assert "spilling" not in found and "dask.spill" not in {span.name for span in job.load().spans}
    assert found["task_request"].figures["memory"] <= memory


@pytest.mark.component
def test_dask_workers_that_spill_and_are_killed_at_their_limit(job):
    run_dask(job, DASK, {"PARTS": 12, "LIMIT": "400MiB", "HOG": 1})
    found, spans = advice_on(job), job.load().spans
    spilled = sum(span.attributes["instrument.dask.bytes"] for span in spans if span.name == "dask.spill")
    assert found["spilling"].figures["spilled_bytes"] == spilled > 100 * MiB
    assert found["spilling"].figures["pauses"] >= 1
    assert {span.process.memory_limit for span in spans if span.name == "hog"} == {400 * MiB}
    advice = found["task_request"]
    assert "for hog" in advice.text and "memory_limit='832MiB'" in advice.text
    assert "2 workers" in advice.evidence and "memory_limit of 400 MiB" in advice.evidence
    assert "request" not in found
