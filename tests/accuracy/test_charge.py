"""The meter behind the advice on memory, on a real process."""

import pytest

from instrument._kernel import process
from instrument._kernel.charge import TreeMeter
from instrument._kernel.tree import Tree
from tests.jobs import MiB


@pytest.mark.parametrize("kept", [True, False])
def test_growth_in_the_middle_of_a_reading_counts_once(job, kept):
    program = job.start(f"""
        def pause(): print(flush=True), input()
        pause()
        held = hold(50)
        pause()
        more = hold(50)
        if not {kept}: del more
        pause()
        """)

    def advance():
        program.stdin.write("\n")
        program.stdin.flush()
        program.stdout.readline()

    meter, tree = TreeMeter(), Tree()
    program.stdout.readline()
    start = meter.read(tree, [process.stat(program.pid)]).charge.total
    advance()
    stale = process.stat(program.pid)
    advance()
    # As for a busy process, there are page faults enough to explain a spike.
    found = meter.read(tree, [stale._replace(faults=stale.faults + 100_000)]).charge
    assert found.total + found.spike - start == pytest.approx(100 * MiB, abs=10 * MiB)
    assert (found.spike == 0) == kept
    program.communicate("\n")
