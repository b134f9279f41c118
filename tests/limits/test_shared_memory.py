"""Files in `/dev/shm` count against a limit, and in a request, only where they are certainly the job's."""

import json
import sys

import pytest

from tests.accuracy.test_partial_kernel import masking
from tests.jobs import MiB
from tests.sampler.test_limits import cgroup, inside  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other systems have no limits")

FILL = "head -c 150M /dev/zero >/dev/shm/filled"
# It writes as much as the other job does, to somewhere else, and then reads that job's file.
BUSY = """
with monitored("work", max_memory=%s):
    open("go", "w").close()
    with open(os.devnull, "wb") as sink:
        wait_for(lambda: sink.write(bytes(8 * MiB)) and os.path.exists("done"))
    with open("/dev/shm/filled", "rb") as theirs:
        time.sleep(0.5)
"""
# It goes on from there, with the file still open.
UNTIL_SAMPLED = """\
        wait_for(lambda: any((each.unattributed_memory or 0) > 142 * MiB for each in instrument.load().samples()))
"""


def beside_another_job(*command):
    other = f"(until [ -e go ]; do sleep 0.05; done; {FILL}; touch done) >&- 2>&- &"
    return [*masking("mount -t tmpfs shm /dev/shm"), "sh", "-c", f'({other}); "$@"; exit $?', "sh", *command]


def run_with_limit(script):
    return [sys.executable, "-m", "instrument", "run", "-q", "--max-memory", "100MiB", script]


@pytest.mark.slow
def test_another_jobs_file_neither_stops_a_command_nor_raises_its_request(job):
    job.command(beside_another_job(*run_with_limit(job.script(BUSY % None + UNTIL_SAMPLED))))
    job.wait_until_quiet()
    samples = [sample for sample in job.load().samples() if sample.charged_memory]
    assert max(sample.shared_memory for sample in samples) < 8 * MiB
    assert max(sample.unattributed_memory for sample in samples) == pytest.approx(150 * MiB, abs=8 * MiB)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", [[], ["unshare", "--pid", "--fork", "--mount-proc"]], ids=["seen", "unseen"])
def test_nor_does_it_stop_a_task_even_one_that_cannot_see_the_other_job(job, prefix):
    job.command(beside_another_job(*prefix, sys.executable, job.script(BUSY % "'100MiB'")))


@pytest.mark.slow
def test_of_a_file_that_was_there_before_only_the_growth_is_the_jobs(job):
    code = """
        with open("/dev/shm/filled", "ab", buffering=0) as file:
            file.write(bytes(10 * MiB))
            time.sleep(0.5)
        """
    job.command([*masking(f"mount -t tmpfs shm /dev/shm; {FILL}"), *run_with_limit(job.script(code))])


@pytest.mark.slow
@pytest.mark.parametrize("afterwards", ["pass", "os.rename(path, path + '.done')"])
def test_files_that_the_job_was_seen_writing_count_after_it_has_closed_them(job, afterwards):
    code = f"""
        for part in range(5):
            with open(path := f"/dev/shm/part{{part}}", "wb", buffering=0) as file:
                for _ in range(30):
                    file.write(bytes(MiB)), time.sleep(0.01)
            {afterwards}
        time.sleep(30)
        """
    job.command([*masking("mount -t tmpfs shm /dev/shm"), *run_with_limit(job.script(code))], status=124)


@pytest.mark.slow
def test_in_a_cgroup_of_its_own_files_that_nobody_saw_open_count(job, cgroup):  # noqa: F811
    # Each file is open for a moment only. The shell around the job does nothing but wait.
    script = "head -c 150M /dev/zero | split -b 256K - /dev/shm/part; sleep 30"
    prefix = [*inside(cgroup("memory", {})[1]), *masking("mount -t tmpfs shm /dev/shm"), "sh", "-c", '"$@"; exit $?']
    job.command([*prefix, "sh", *run_with_limit("--"), "sh", "-c", script], status=124)
    (death,) = json.loads(job.cli("report", "--json").stdout)["deaths"]
    assert death["cause"] == "limit_exceeded"


@pytest.mark.slow
def test_but_not_while_another_job_shares_that_cgroup(job, cgroup):  # noqa: F811
    job.command([*inside(cgroup("memory", {})[1]), *beside_another_job(*run_with_limit(job.script(BUSY % None)))])
