import re
import sys

import pytest

from tests.components import location
from tests.jobs import ROOT
from tests.stacks.programs import need_reader


@pytest.mark.slow
def test_the_stack_reader_survives_wrong_bytes_and_refuses_wrong_layouts(job):
    need_reader()
    variables = {"PYTHONPATH": ROOT, "INSTRUMENT_TEST_COMPONENTS": location.root()}
    printed = job.command([sys.executable, "-m", "tests.fuzz.stacks", "--cases", "1000"], variables).stdout
    assert "1000 cases, 0 failures" in printed
    # The damage must reach the reader, and must not always stop it.
    assert set(re.findall(r"wrong_bytes (\w+):", printed)) == {"refused", "whole", "other"}
