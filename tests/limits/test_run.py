"""`instrument run --max-memory --max-time`"""

import json

import psutil
import pytest

LEAK = """
    held = []
    with monitored("fit"):
        while len(held) < 50:
            held.append(hold(10))
            time.sleep(0.01)
        time.sleep(60)
"""


def test_a_command_past_its_memory_is_stopped_and_the_report_says_why(job):
    done = job.cli("run", "--max-memory", "150MiB", job.script(LEAK), status=124)
    assert "past max_memory of 150 MiB" in done.stderr.splitlines()[-1] and "no limit" not in done.stderr
    report = json.loads(job.cli("report", "--json").stdout)
    (death,) = report["deaths"]
    assert (report["run"]["status"], death["cause"], death["certain"]) == ("killed", "limit_exceeded", True)
    assert death["path"][-1] == "fit"


@pytest.mark.slow
def test_sigterm_comes_first_and_sigkill_reaches_what_ignores_it(job):
    script = "(trap '' TERM; sleep 60 & echo $!); trap 'echo asked; exit 0' TERM; sleep 60 & wait"
    orphan, asked = job.cli("run", "-q", "--max-time=2s", "--", "sh", "-c", script, status=124).stdout.split()
    assert asked == "asked"
    assert not psutil.pid_exists(int(orphan)) or psutil.Process(int(orphan)).status() == "zombie"
    (death,) = json.loads(job.cli("report", "--json").stdout)["deaths"]
    assert death["cause"] == "limit_exceeded"


def test_limits_hold_while_recording_is_off(job):
    job.cli("run", "--max-time", "200ms", "--", "sleep", "60", env={"INSTRUMENT_ENABLED": "0"}, status=124)
    assert not job.dir.exists()


def test_a_command_within_its_limits_keeps_its_status(job):
    done = job.cli("run", "-q", "--max-memory", "1G", "--max-time", "2h", "--", "sh", "-c", "exit 3", status=3)
    assert not done.stderr


def test_a_size_without_its_unit_is_refused(job):
    assert "A bare number is in bytes" in job.cli("run", "--max-memory", "8", "--", "true", status=2).stderr
