"""A read in the middle of a list in `/proc` can be short, and what follows it counts too."""

import os
import sys

import pytest

from tests.accuracy.measuring import measure, mebibytes
from tests.accuracy.test_partial_kernel import masking

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other systems have no such files")


def test_mounts_after_a_line_of_over_4_kb_are_known(job):
    # A space takes four bytes in `mountinfo`. Whatever comes before them, the short line between two long ones is
    # alone in its read.
    deep = job.folder.joinpath(*[" " * 250] * 5)
    for folder in deep / "a", deep / "b", job.folder / "short", job.folder / "memory":
        folder.mkdir(parents=True)
    points = deep / "a", job.folder / "short", deep / "b", job.folder / "memory"
    script = "; ".join(f"mount -t tmpfs none '{point}'" for point in points)
    command = [*masking(script), sys.executable, "-m", "instrument", "doctor"]
    text = job.command(command, {"INSTRUMENT_DIR": job.folder / "memory"}, status=None).stdout
    assert "can be written (tmpfs" in " ".join(text.split())


def test_the_peak_mark_is_found_after_a_long_list_of_groups(job):
    if os.geteuid():
        pytest.skip("only root can join a thousand groups")
    code = """
        os.setgroups(range(1_000_000, 1_001_000))
        with task("work"):
            spike(60)
        """
    used, _ = measure(job, code)
    assert (used["work"].memory_growth, used["work"].peak_exact) == (mebibytes(60), True)
