"""The charge in the samples, against what real programs are known to hold."""

import json
import sys
import textwrap

import pytest

from tests.accuracy.test_partial_kernel import masking
from tests.jobs import MiB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other systems give only resident memory")

# `look` waits for samples that were taken after it was called, and notes the last in MiB.
TOOLS = """
import json, mmap
seen = {}
def sample_after(moment, condition=lambda sample: True):
    later = lambda: [s for s in instrument.load().samples() if s.time > moment and s.charged_memory and condition(s)]
    return wait_for(later, 20)[-1]

def look(name, condition=lambda sample: True):
    sample = sample_after(sample_after(time.time_ns()).time, condition)
    seen[name] = {field: value / MiB for field, value in sample._asdict().items() if type(value) is int}
    seen[name]["rough"] = sample.charge_is_rough

def write(path, mebibytes, before_closing=int):
    with open(path, "wb", buffering=0) as file:
        for _ in range(mebibytes):
            file.write(bytes(MiB))
        before_closing()

def touch(area):
    for at in range(0, len(area), mmap.PAGESIZE):
        area[at] = 1
"""


def looks(job, code, **options):
    """The program has a `/dev/shm` of its own, so that other tests' files are not in it."""
    program = f"{TOOLS}\nwith monitored('job', interval='20ms'):\n{textwrap.indent(textwrap.dedent(code), '    ')}"
    options.setdefault("prefix", masking("mount -t tmpfs shm /dev/shm"))
    done = job.run(program + "\nprint(json.dumps(seen))", **options)
    assert "instrument:" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def about(mebibytes):
    return pytest.approx(mebibytes, abs=6)


@pytest.mark.slow
def test_each_kind_of_memory_is_charged_once_and_a_mapped_file_is_not(job):
    seen = looks(
        job,
        """
        def step(name, shared):
            look(name, lambda sample: abs(sample.shared_memory / MiB - shared) < 6)
        step("start", 0)
        heap = hold(40)
        step("heap", 0)
        write("/dev/shm/closed", 30, lambda: step("closed file", 30))
        step("closed file", 30)
        with open("/dev/shm/closed", "r+b") as file:
            touch(area := mmap.mmap(file.fileno(), 0))
        step("the same, mapped", 30)
        touch(nameless := mmap.mmap(-1, 20 * MiB))
        step("shared mapping", 50)
        import ctypes  # Not every build of Python has os.memfd_create.
        os.posix_fallocate(ctypes.CDLL(None).memfd_create(b"unmapped", 0), 0, 20 * MiB)
        step("memfd", 70)
        os.unlink("/dev/shm/closed"), area.close()
        step("deleted", 40)
        write("on disk", 80)
        with open("on disk", "rb") as file:
            (data := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[:: mmap.PAGESIZE]
        step("mapped file", 40)
        """,
    )
    start = seen.pop("start")
    charged = {name: at["charged_memory"] - at["own_memory"] for name, at in seen.items()}
    before = start["charged_memory"] - start["own_memory"]
    assert 5 < start["own_memory"] < 60 and 0 < before < 35 and start["page_tables"] > 0
    expected = [40, 70, 70, 90, 110, 80, 80]
    assert [size - before for size in charged.values()] == [pytest.approx(size, abs=12) for size in expected]
    assert seen["mapped file"]["mapped_files"] - start["mapped_files"] == about(80)
    assert not any(at["rough"] for at in seen.values())


@pytest.mark.slow
def test_a_short_peak_in_tmpfs_is_seen_among_many_files(job):
    """They make a search dear, so the sampler rests for seconds after each."""
    looks(
        job,
        """
        for number in range(40_000):
            open(f"/dev/shm/empty{number}", "w").close()
        write("/dev/shm/first", 10, lambda: look("searched", lambda sample: sample.shared_memory > 2 * MiB))
        write("/dev/shm/second", 200, lambda: (time.sleep(0.5), look("peak")))
        """,
    )
    # Any one sample may be low: what others free on the host is taken off the job's until the next search.
    assert 185 < max(sample.shared_memory or 0 for sample in job.load().samples()) / MiB < 216


@pytest.mark.slow
def test_files_that_others_made_are_not_the_jobs(job):
    stranger = "(until [ -e go ]; do sleep 0.05; done; head -c 60M /dev/zero >/dev/shm/beside; touch done) >&- 2>&- &"
    before = "head -c 50M /dev/zero >/dev/shm/before; touch -d 2001-01-01 /dev/shm/before; sleep 1.1"
    seen = looks(
        job,
        """
        look("start")
        open("go", "w").close()
        wait_for(lambda: os.path.exists("done"))
        look("end", lambda sample: sample.unattributed_memory + sample.shared_memory > 55 * MiB)
        """,
        prefix=[*masking("mount -t tmpfs shm /dev/shm"), "sh", "-c", f'{before}; ({stranger}); "$@"; true', "sh"],
    )
    assert (seen["start"]["shared_memory"], seen["start"]["unattributed_memory"]) == (about(0), about(0))
    assert seen["end"]["shared_memory"] < 15 and seen["end"]["unattributed_memory"] > 45


POOL = """
    held = hold(80)
    look("alone")
    reading, writing = os.pipe()
    for number in range(3):
        if not os.fork():
            os.close(writing)
            own = hold(20)
            open(f"ready{number}", "w").close()
            os.read(reading, 1), os._exit(0)
    wait_for(lambda: all(os.path.exists(f"ready{number}") for number in range(3)))
    look("pool")
    """


@pytest.mark.slow
def test_a_forked_pool_is_charged_for_what_it_shares_once(job):
    seen = looks(job, POOL)
    # Our own part moves as the sampler's brief children come and go.
    alone, pool = (seen[name]["charged_memory"] - seen[name]["own_memory"] for name in ("alone", "pool"))
    assert 60 < pool - alone < 85
    assert not seen["pool"]["rough"]


def test_a_parent_that_records_nothing_is_part_of_the_job(job):
    code = f"""{TOOLS}
held = hold(80)
if not os.fork():
    with monitored("worker", interval="20ms"):
        open("forked", "w").close()
        wait_for(lambda: os.path.exists("grown"))
        look("worker", lambda sample: sample.charged_memory - sample.own_memory > 160 * MiB)
    print(seen["worker"]["charged_memory"] - seen["worker"]["own_memory"], flush=True)
    sys.exit()
wait_for(lambda: os.path.exists("forked"))
more = hold(80)
open("grown", "w").close()
os.wait()
"""
    assert 160 < float(job.run(code).stdout) < 205
