import sys

import pytest

from tests.jobs import ROOT


@pytest.mark.slow
def test_mutated_recordings_crash_no_reader(job):
    done = job.command([sys.executable, "-m", "tests.fuzz.recordings", "--cases", "120"], {"PYTHONPATH": ROOT})
    assert done.stdout.startswith("120 cases, 0 distinct failures")
