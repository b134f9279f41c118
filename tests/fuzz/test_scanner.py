import sys

import pytest

from tests.jobs import ROOT


@pytest.mark.slow
def test_the_compiled_scanner_agrees_with_plain_python_and_with_the_spans(job):
    done = job.command([sys.executable, "-m", "tests.fuzz.scanner", "--cases", "100"], {"PYTHONPATH": ROOT})
    assert "100 cases, 0 distinct failures" in done.stdout
