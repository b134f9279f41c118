"""Past `memory.high` a job is throttled, so where that is below `memory.max` it is the limit."""

import json

import pytest

from tests.jobs import MiB
from tests.sampler.programs import program
from tests.sampler.test_limits import in_mount_namespace


def with_limits(job, high, most):
    """A prefix under which a command's cgroup is the folder `cgroups/job/step`, and the limits are on its parent."""
    (job.folder / "cgroups/job/step").mkdir(parents=True)
    files = {"memory.high": high, "memory.max": most, "memory.events": "high 0", "step/memory.high": "max"}
    for name, text in files.items():
        (job.folder / "cgroups/job" / name).write_text(f"{text}\n")
    (job.folder / "cgroup").write_text("0::/job/step\n")
    (job.folder / "mountinfo").write_text(f"1 1 0:1 / {job.folder}/cgroups rw - cgroup2 none rw\n")
    return in_mount_namespace("mount --bind cgroup /proc/$$/cgroup; mount --bind mountinfo /proc/$$/mountinfo")


def advice_of(job):
    return {each["kind"]: each for each in json.loads(job.cli("report", "--json").stdout)["advice"]}


@pytest.mark.parametrize(("high", "most", "limit"), [(300, 400, 300), (300, "max", 300), (500, 400, 400)])
def test_the_lower_of_the_two_is_the_limit(job, high, most, limit):
    prefix = with_limits(job, high * MiB, most if most == "max" else most * MiB)
    (process,) = job.record("mark('here')", {"INSTRUMENT_SAMPLER": "off"}, prefix=prefix).processes
    assert process.memory_limit == limit * MiB


@pytest.mark.parametrize("waited", [0, 30])
def test_throttling_is_named_if_it_made_the_job_wait(job, waited):
    code = f"""
        def count(times, seconds):
            open("cgroups/job/memory.pressure", "w").write(f"some avg10=0.00 total={{seconds * 10**6}}\\nfull")
            open("cgroups/job/memory.events", "w").write(f"low 0\\nhigh {{times}}\\nmax 0\\n")
        count(0, 0)
        with monitored("task"):
            wait_for(samples)
            count(7, {waited})
            wait_for(lambda: samples()[-1].memory_throttles == 7)
    """
    job.record(program(code), prefix=with_limits(job, 300 * MiB, 400 * MiB))
    advice = advice_of(job).get("memory_throttled")
    assert (advice and (advice["memory_limit"], advice["times"], advice["wait_time"])) == (
        (300 * MiB, 7, 30) if waited else None
    )


@pytest.mark.component
@pytest.mark.soak
@pytest.mark.timeout(600)
def test_under_a_real_memory_high(job, guest):
    # Page cache takes it to the limit. With memory that cannot be reclaimed, the sampler would stand still too.
    code = """
        with monitored("task", interval="10ms"):
            held = hold(100)
            wait_for(samples)
            with open("large", "wb") as file:
                while not samples()[-1].memory_throttles:
                    file.write(bytes(32 * MiB))
        os.unlink("large")
    """
    high = ["sh", "-c", 'echo 256M >/sys/fs/cgroup/memory.high && exec "$@"', "sh"]
    guest.run(job, program(code), prefix=[*guest.container("512M"), *high])
    recording = job.load()
    assert recording.processes[0].memory_limit == 256 * MiB and recording.samples()[-1].memory_throttles > 0
