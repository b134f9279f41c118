"""A container on a real cgroup v2 kernel dies with its sampler, and is read from outside."""

import json
import sys

import pytest

from tests.jobs import MiB

GROWING = """
held = []
while True:
    held.append(b"x" * (4 << 20))
    time.sleep(0.05)
"""
SAMPLED = """
import glob, os, time
while not glob.glob(f".instrument/{os.environ['INSTRUMENT_RUN_ID']}/s-*.seg"):
    time.sleep(0.5)
"""
IN_SPANS = f"""
with monitored("train"), profile("step", {{"step": 70}}):
    exec({SAMPLED!r})
    exec({GROWING!r})
"""
# The page cache fills the cgroup to its limit, and is no reason to kill.
CACHED = f"""
with monitored("scan"), open("/mnt/tmp/cached", "wb") as file:
    exec({SAMPLED!r})
    for _ in range(120):
        file.write(hold(1))
    file.flush()
    assert int(open("/sys/fs/cgroup/memory.peak").read()) > 120 * MiB
    time.sleep(1.5)
    import ctypes
    ctypes.CDLL(None)._exit(137)  # Unseen, as a kill is. The kernel then kills the rest of the container.
"""


# One test, so that the guest boots once however the tests are spread over processes.
@pytest.mark.component
@pytest.mark.timeout(900)
def test_only_a_container_that_ran_out_of_memory_is_reported_and_exported_so(guest, job, receiver):
    limited = guest.container(128 * MiB)
    unedited = job.script(SAMPLED + GROWING, "unedited.py", prelude=False)
    commands = {
        "spans": [sys.executable, job.script(IN_SPANS)],
        "unedited": [sys.executable, "-m", "instrument", "run", unedited],
        "cached": [sys.executable, job.script(CACHED)],
    }
    for name, command in commands.items():
        guest.command(job, [*limited, *command], {"INSTRUMENT_RUN_ID": name}, status=128 + 9)
        assert ("oom_group_kill 1" in (job.folder / "memory.events").read_text()) == (name != "cached")
    assert not list(job.dir.glob("*/*.end")), "no sampler lived to see a death"

    expected = {
        "spans": ("oom_killed", ["train", "step"]),
        "unedited": ("oom_killed", ["unedited.py"]),
        "cached": ("killed", ["scan"]),
    }
    for name, (cause, path) in expected.items():
        report = json.loads(job.cli("report", name, "--json").stdout)
        (death,) = report["deaths"]
        assert (report["run"]["status"], death["cause"], death["certain"]) == ("killed", cause, False)
        assert (death["path"], death["memory_limit"]) == (path, 128 * MiB)
        job.cli("export", name, env=receiver.environ())
        (sent,) = (span for span in receiver.spans if span.name == path[-1])
        assert (sent.attributes["error.type"], sent.attributes["instrument.inferred"]) == (cause, True)
        assert ("probably ran out of memory" in sent.status.message) == (cause == "oom_killed")
    opening = " ".join(job.cli("report", "spans").stdout.split("\n\n")[0].split())
    assert opening.startswith("Probably out of memory in train/step step: step=70")
    assert "limit 128 MiB · still rising by" in opening and "of its 128 MiB" in opening
