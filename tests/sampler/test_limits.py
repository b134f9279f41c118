"""The job's real limits: in real cgroups of version 1, and in version 2's files laid out in a mount namespace."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.components.deadline import wait_until
from tests.jobs import MiB
from tests.missing import missing
from tests.sampler.programs import program


@pytest.fixture
def cgroup(job):
    """Makes a group with these settings below the tests' own, and one inside it. Gives both folders."""
    made = []

    def make(controller, settings):
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        own = [path for _, names, path in lines if controller in names.split(",")]
        outer = Path(f"/sys/fs/cgroup/{controller}{''.join(own)}/instrument-test-{os.getpid()}")
        try:
            for folder in (outer, outer / "inner"):
                folder.mkdir()
                made.append(folder)
        except OSError as error:
            pytest.skip(f"a version 1 {controller} cgroup cannot be made here: {error}")
        for name, value in settings.items():
            (outer / name).write_text(str(value))
        return outer, outer / "inner"

    def remove(folder):
        with contextlib.suppress(OSError):
            folder.rmdir()
        return not folder.exists()

    yield make
    for folder in reversed(made):
        wait_until(lambda folder=folder: remove(folder), f"{folder} to be empty")


def inside(folder):
    return ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"]


def in_mount_namespace(script):
    if subprocess.run(["unshare", "-rm", "true"], stderr=subprocess.DEVNULL).returncode:
        missing("a mount namespace cannot be made here with: unshare -rm true")
    return ["unshare", "-rm", "sh", "-ec", f'{script}\nexec "$@"', "sh"]


def test_a_memory_limit_on_an_ancestor_and_a_death_by_it(job, cgroup):
    _, inner = cgroup("memory", {"memory.limit_in_bytes": 256 * MiB, "memory.swappiness": 0})
    code = """
        with monitored("task"):
            held = hold(100)
            wait_for_samples()
            hold(400)
    """
    job.run(program(code), prefix=inside(inner), status=-signal.SIGKILL)
    job.wait_until_quiet()
    recording = job.load()
    task = recording.task("task")
    assert (task.process.memory_limit, task.error_type) == (256 * MiB, "oom_killed")
    assert 100 * MiB < task.usage.peak_memory < 290 * MiB
    sample = recording.samples()[-1]
    assert sample.memory_percent == pytest.approx(100 * sample.memory / (256 * MiB))


def test_a_container_is_told_the_limit_of_an_ancestor_that_it_cannot_see(job, cgroup):
    _, inner = cgroup("memory", {"memory.limit_in_bytes": 300 * MiB})
    prefix = inside(inner) + in_mount_namespace(f"mount --bind {inner} /sys/fs/cgroup/memory")
    (process,) = job.record("mark('here')", {"INSTRUMENT_SAMPLER": "off"}, prefix=prefix).processes
    assert process.memory_limit == 300 * MiB


@pytest.mark.slow
def test_a_cpu_quota_on_an_ancestor_and_its_throttling(job, cgroup):
    outer, inner = cgroup("cpu", {"cpu.cfs_period_us": 20_000, "cpu.cfs_quota_us": 6_000})
    code = """
        with monitored("task"):
            wait_for(lambda: burn(0.1) or len({sample.throttled_time for sample in samples()}) > 1)
    """
    recording = job.record(program(code), prefix=inside(inner))
    job.wait_until_quiet()
    truth = int(dict(line.split() for line in (outer / "cpu.stat").read_text().splitlines())["throttled_time"]) / 1e9
    throttled = [sample.throttled_time for sample in recording.samples()]
    assert recording.processes[0].cpu_quota == pytest.approx(0.3)
    assert throttled == sorted(throttled) and 0 <= throttled[0] < throttled[-1] <= truth


@pytest.mark.parametrize(
    ("memory", "cpu", "expected"),
    [
        pytest.param(
            (2048 * MiB, 512 * MiB), ("250000 100000", "max 100000"), (512 * MiB, 2.5, 1.5), id="the tightest"
        ),
        pytest.param(("max", "max"), ("max 100000", "max 100000"), (None, None, None), id="none"),
    ],
)
def test_version_2(job, memory, cpu, expected):
    """The kernel binds a controller to one version at a time, so this cannot count on a real one."""
    root = job.folder / "unified"
    for folder, most, quota in zip(("job", "job/step"), memory, cpu, strict=True):
        (root / folder).mkdir(parents=True)
        (root / folder / "memory.max").write_text(f"{most}\n")
        (root / folder / "memory.events").write_text("low 0\nhigh 0\nmax 9\noom 2\noom_kill 1\noom_group_kill 0\n")
        (root / folder / "cpu.max").write_text(f"{quota}\n")
        (root / folder / "cpu.stat").write_text("usage_usec 9000000\nnr_throttled 12\nthrottled_usec 1500000\n")
    (job.folder / "cgroup").write_text("0::/job/step\n")
    mount = f"999 1 0:99 / {root} rw,nosuid - cgroup2 cgroup2 rw,nsdelegate"
    prefix = in_mount_namespace(f"""
        {{ grep -v ' - cgroup' /proc/$$/mountinfo; echo '{mount}'; }} > mountinfo
        mount --bind mountinfo /proc/$$/mountinfo
        mount --bind cgroup /proc/$$/cgroup""")
    code = """
        with monitored("task"):
            wait_for_samples(1)
    """
    recording = job.record(program(code), prefix=prefix)
    (process,) = recording.processes
    assert (process.memory_limit, process.cpu_quota, recording.samples()[0].throttled_time) == expected
