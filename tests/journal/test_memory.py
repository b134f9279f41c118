import sys

import pytest

from tests.jobs import ROOT


@pytest.mark.component
def test_memory_stays_flat_in_the_program_and_its_children(job):
    done = job.command([sys.executable, ROOT / "benchmarks" / "memory.py", 400_000], timeout=170)
    assert done.stdout.endswith("\nflat\n")
