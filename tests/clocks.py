"""A real way to set a program's wall clock wrong. Patching `time` does not reach us."""

import subprocess
from pathlib import Path

from tests.components.location import need_program


def skewed(folder, seconds):
    """Variables that put the clock so far ahead. A program can step it by setting `CLOCK_AHEAD` again."""
    source, library = Path(__file__).parent / "clusters/clock_ahead.c", Path(folder, "ahead.so")
    subprocess.run([need_program("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library), "CLOCK_AHEAD": str(seconds)}
