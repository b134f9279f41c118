"""Each rule on a real program that earns it, and on one that does not."""

import itertools
import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from instrument._analysis.advice.cores import fewest_cores
from instrument._analysis.curves import trace
from instrument._analysis.summary import summarize
from instrument._findings.report import Report
from instrument._recording.run import Run
from tests.gpu.nvml_fixtures import machine, nvml_libraries  # noqa: F401
from tests.jobs import Job, MiB
from tests.sampler.test_limits import cgroup, inside  # noqa: F401

SLURM = {"SLURM_JOB_ID": "7"}
needs_two_cores = pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="one core")


def read(job):
    job.wait_until_quiet()
    run = Run(str(job.runs()[-1]))
    return summarize(run), run


def advice_on(job):
    return {advice.kind: advice for advice in Report(*read(job)).advice}


def about_the_job(advice):
    """Without the advice that a crowded machine earns any job."""
    return [each for kind, each in advice.items() if kind != "starved"]


def side_by_side(folder, **programs):
    """The advice on each `(code, env)`. They mostly sleep, so they can do it together."""

    def one(name):
        (folder / name).mkdir()
        with Job(folder / name) as job:
            job.run(*programs[name])
            return advice_on(job)

    with ThreadPoolExecutor(len(programs)) as pool:
        return dict(zip(programs, pool.map(one, programs), strict=True))


def requested(advice):
    amount, unit = re.search(r"--mem=(\d+)([MG])", advice.text).groups()
    return int(amount) * MiB * (1024 if unit == "G" else 1)


@pytest.mark.slow
def test_a_request_covers_the_peak_in_each_schedulers_words_and_every_report_has_it(job):
    job.run("""
        with monitored("fit"):
            held = hold(300)
            time.sleep(3)
    """)
    (advice,) = about_the_job(advice_on(job))
    peak, memory = job.load().task("fit").usage.peak_memory, requested(advice)
    assert 1.25 * peak <= memory < 1.25 * peak + 70 * MiB
    assert dict(advice.spellings) == {
        "Slurm": f"--mem={memory // MiB}M --cpus-per-task=1 --time=00:01:00",
        "Kubernetes": f"memory: {memory // MiB}Mi, cpu: 1, activeDeadlineSeconds: 60",
        "Ray": f"memory={memory}, num_cpus=1",
    }
    (told,) = about_the_job({each["kind"]: each for each in json.loads(job.cli("report", "--json").stdout)["advice"]})
    assert told.items() >= {"kind": "request", "text": advice.text, "evidence": advice.all_evidence}.items()
    assert (told["memory"], told["cores"], told["peak"]) == (memory, 1, sum(told["parts"].values()))
    assert told["time"] == 60
    assert f"--mem={memory // MiB}M" in job.cli("report", "--full").stdout


@pytest.mark.slow
def test_tiny_short_and_empty_runs_get_nothing(tmp_path):
    found = side_by_side(
        tmp_path,
        tiny=("with monitored('nap'): time.sleep(2.5)", {}),
        short=("held = hold(150)\nwith monitored('quick'): pass", SLURM),
        empty=("mark('only this')", {}),
    )
    assert found == {"tiny": {}, "short": {}, "empty": {}}


@pytest.mark.slow
def test_nested_processes_count_once_even_with_a_shell_between(job):
    script = job.script("""
        with monitored("child"):
            held = hold(200)
            wait_for(lambda: len({s.process_id for s in instrument.load().samples() if s.memory > 200 * MiB}) == 2)
            time.sleep(1)
    """)
    job.cli("run", "--", "sh", "-c", f'"$0" {script}; true', sys.executable)
    (allocation,) = trace(*read(job)).allocations
    assert 200 * MiB < max(allocation.memory.values()) <= allocation.peak < 300 * MiB


def test_forked_children_add_no_second_copy_of_the_pages_that_they_share(job):
    job.run("""
        held = hold(150)
        with monitored("parent", interval=2):
            wait_for(lambda: instrument.load().samples())
            for _ in range(3):
                if not os.fork():
                    with monitored("child", interval=0.05):
                        wait_for(lambda: len({s.process_id for s in instrument.load().samples()}) == 4)
                    os._exit(0)
            for _ in range(3):
                os.wait()
    """)
    (allocation,) = trace(*read(job)).allocations
    assert 150 * MiB < allocation.peak < 300 * MiB


@pytest.mark.slow
def test_ranks_side_by_side_are_added_up(job):
    code = """
        with monitored("rank"):
            held = hold(120)
            wait_for(lambda: len({s.process_id for s in instrument.load().samples() if s.memory > 120 * MiB}) == 2)
            time.sleep(2)
    """
    ranks = [job.start(code, {"INSTRUMENT_RUN_ID": "both", "RANK": rank}) for rank in (0, 1)]
    assert [rank.wait(90) for rank in ranks] == [0, 0]
    assert 1.25 * 240 * MiB < requested(advice_on(job)["request"]) <= 512 * MiB


@pytest.mark.slow
def test_a_function_is_sized_only_from_calls_that_ran_alone(tmp_path):
    code = """
        import threading
        threads = int(os.environ["THREADS"])
        together = threading.Barrier(threads)
        def call():
            with monitored("fit", attributes={"instrument.engine.name": "ray"}):
                held = hold(240 // threads)
                together.wait()
                time.sleep(2.1)
        for _ in range(threads):
            threading.Thread(target=call).start()
    """
    found = side_by_side(tmp_path, alone=(code, {"THREADS": 1}), overlapped=(code, {"THREADS": 2}))
    assert "each call of fit" in found["alone"]["task_request"].text
    assert "\n  Ray: memory=" in Job(tmp_path / "alone").cli("report").stdout
    assert 300 * MiB < requested(found["alone"]["task_request"]) <= 384 * MiB
    assert set(found["overlapped"]) - {"starved"} == {"request"}


def test_after_an_oom_kill_the_peak_is_only_a_lower_bound(job, cgroup):  # noqa: F811
    _, inner = cgroup("memory", {"memory.limit_in_bytes": 128 * MiB, "memory.swappiness": 0})
    code = """
        with monitored("fit"):
            wait_for(lambda: instrument.load().samples())
            hold(400)
    """
    job.run(code, prefix=inside(inner), status=-signal.SIGKILL)
    (advice,) = about_the_job(advice_on(job))
    assert (advice.kind, requested(advice)) == ("request", 256 * MiB)
    assert advice.figures["time"] is None and "--time" not in advice.text
    assert "limit of 128 MiB" in advice.evidence and "lower bound" in advice.evidence


@pytest.mark.parametrize(("share", "expected"), [(0.93, True), (0.6, False)])
def test_a_peak_near_the_limit(job, cgroup, share, expected):  # noqa: F811
    _, inner = cgroup("memory", {"memory.limit_in_bytes": 256 * MiB})
    code = f"""
        with monitored("before") as before:
            pass
        with monitored("fit"):
            hold(round({share} * 256 - before.usage.start_memory / MiB))
    """
    job.run(code, {"INSTRUMENT_SAMPLER": "off"}, prefix=inside(inner))
    advice = advice_on(job).get("near_limit")
    assert (advice is not None) == expected
    assert not expected or re.search(r"9\d% of the limit of 256 MiB", advice.evidence)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("kept.append(hold(6))", True),
        ("hold(40)", False),
        ("kept.append(hold(60 * (call == 0)))", False),
        ("kept.append(hold(60 * (call == 6)))", False),
        ("kept.append(hold(35)) if call % 3 < 2 else kept.clear()", False),
    ],
    ids=["leak", "freed", "warm-up", "one step", "sawtooth"],
)
def test_memory_that_grows_from_call_to_call(job, body, expected):
    code = f"""
        kept = []
        for call in range(12):
            with monitored("epoch"):
                {body}
    """
    job.run(code, {"INSTRUMENT_SAMPLER": "off"})
    advice = advice_on(job).get("memory_growth")
    assert (advice is not None) == expected
    assert not expected or ("of epoch" in advice.text and re.search(r"about (5\.9|6\.0)\d MiB more", advice.evidence))


@pytest.mark.slow
@needs_two_cores
def test_cores_are_idle_only_where_they_were_set_aside(tmp_path):
    code = """
        with monitored("wait"):
            wait_for(lambda: instrument.load().samples())
            time.sleep(6)
    """
    found = side_by_side(tmp_path, allotted=(code, SLURM), laptop=(code, {}))
    assert re.search(r"1 of the \d+ would do", found["allotted"]["idle_cores"].text)
    (process,) = Job(tmp_path / "laptop").load().processes
    set_aside = (process.cpu_quota or 0) >= 2 or (not process.cpu_quota and process.cpu_affinity < process.cpu_count)
    assert ("idle_cores" in found["laptop"]) == set_aside


@pytest.mark.slow
@pytest.mark.parametrize(("work", "expected"), [("burn(0.01)", True), ("time.sleep(0.1)", False)])
def test_cpu_throttling(job, cgroup, work, expected):  # noqa: F811
    outer, inner = cgroup("cpu", {"cpu.cfs_period_us": 100_000})
    # A quota so small that it binds on a busy machine too would make the start take long, so it begins later.
    quota = 4_000 if expected else 150_000
    (outer / "cpu.cfs_quota_us").write_text("150000")
    code = f"""
        with monitored("task"):
            wait_for(lambda: instrument.load().samples())
            with open("{outer}/cpu.cfs_quota_us", "w") as file:
                file.write("{quota}")
            end = time.monotonic() + 3
            while time.monotonic() < end:
                {work}
            with open("{outer}/cpu.cfs_quota_us", "w") as file:
                file.write("150000")
            seen = time.time_ns()
            wait_for(lambda: instrument.load().samples()[-1].time > seen)
    """
    job.run(code, prefix=inside(inner))
    found = advice_on(job)
    assert ("throttled" in found) == expected
    assert "idle_cores" not in found
    # One thread has no use for a second core, whatever held it back.
    assert Report(*read(job)).history.own.needed_cores == 1
    # The quota holds the sampler up too, at any point of a sample.
    counted = [sample for sample in job.load().samples() if sample.thread_demand is not None]
    for before, after in itertools.pairwise(counted):
        assert after.thread_demand - before.thread_demand <= after.threads * (after.time - before.time) / 1e9 + 0.01


@pytest.mark.component
def test_a_gpu_that_sat_idle_and_not_the_busy_one_or_someone_elses(job, machine):  # noqa: F811
    for utilization in (0.9, 0.05, 0):
        machine.add_gpu(utilization=utilization)
    code = """
        from tests.gpu.nvml_standin import attach
        machine = attach()
        machine.start_cuda(0, 1, 2)
        for device in {devices}:
            machine.use(device, 500 * MiB)
        with monitored("train"):
            wait_for(lambda: instrument.load().readings)
            time.sleep(6)
    """
    job.run(code.format(devices=[0]), machine.environ() | {"INSTRUMENT_RUN_ID": "a"})
    assert "idle_gpu" not in advice_on(job)
    job.run(code.format(devices=[0, 1]), machine.environ() | {"INSTRUMENT_RUN_ID": "b"})
    advice = advice_on(job)["idle_gpu"]
    assert advice.text.startswith("GPU 1 sat mostly idle") and "busy for 5%" in advice.evidence


@pytest.mark.slow
def test_a_job_that_crashed_is_not_told_that_what_it_had_used_is_enough(tmp_path):
    code = """
        import contextlib
        with monitored("job"):
            kept = hold(120)
            with contextlib.suppress(KeyError), profile("handled"):
                raise KeyError
            time.sleep(2.1)
            {}
    """
    found = side_by_side(tmp_path, whole=(code.format(""), {}), crashed=(code.format("raise MemoryError"), {}, 1))
    assert ("request" in found["whole"], "request" in found["crashed"]) == (True, False)


@pytest.mark.parametrize(
    ("curve", "cores"), [([1] * 92 + [64] * 8, 29), ([1.05] * 100, 1), ([1] * 99 + [4], 1), ([1e300] * 9, 1 << 16)]
)
def test_the_cores_asked_for_keep_the_job_within_a_tenth_of_its_time(curve, cores):
    assert fewest_cores(dict(enumerate(curve)), 1.0) == cores
