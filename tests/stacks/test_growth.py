"""Which line is charged, for orders of samples that a real process gives only now and then."""

import pytest

from instrument._stacks.growth import Growth
from instrument._stacks.log import Process, StackLog, Thread

MIB = 1 << 20
LOAD, APPEND, SLEEP, COMPUTE = 3, 8, 9, 10


class Samples:
    def __init__(self, folder):
        self.process = Process(StackLog(str(folder), 1 << 24, {}, None), {})
        self.thread = Thread(self.process, 1, 1, main=True)
        self.growth = Growth(self.process)
        self.now, self.level = 0, 50 * MIB
        self.growth.note(self.now, self.level, [])

    def at(self, line, grew=0, times=1, effort=5e6):
        for _ in range(times):
            self.now, self.level = self.now + 20_000_000, self.level + grew * MIB
            self.thread.stack = (("<module>", "job.py", line, 1),)
            self.thread.share, self.thread.effort = 0 if line == SLEEP else 100, effort
            self.growth.note(self.now, self.level if grew else None, [self.thread])

    def held(self):
        return {stack[-1][2]: round(size / MIB) for stack, size in self.process.held}


@pytest.fixture
def samples(tmp_path):
    return Samples(tmp_path)


def test_a_line_that_ran_once_is_not_charged_for_the_loop_after_it(samples):
    for _ in range(5):
        samples.at(LOAD, grew=2)
        samples.at(LOAD)
    for _ in range(10):
        samples.at(SLEEP, times=2)
        samples.at(SLEEP, grew=10)
    samples.at(APPEND, grew=10)
    assert samples.held() == {LOAD: 10, APPEND: 110}


def test_a_line_that_keeps_coming_back_is_charged_for_the_rounds_in_which_it_was_missed(samples):
    for seen in [True] * 3 + [False] * 7:
        samples.at(COMPUTE, times=8)
        samples.at(APPEND if seen else COMPUTE, grew=10)
    assert samples.held()[APPEND] > 90


def test_a_line_keeps_its_growth_when_its_thread_waits_for_a_cpu(samples):
    for _ in range(5):
        samples.at(COMPUTE, times=2)
        samples.at(APPEND, grew=2)
    samples.at(COMPUTE, times=2)
    samples.at(LOAD, grew=30, times=5)
    samples.at(LOAD, times=8, effort=0)
    samples.at(LOAD, grew=30, times=5)
    assert samples.held()[LOAD] == pytest.approx(300, abs=5)


def test_growth_whose_line_is_never_seen_is_listed_at_the_wait_as_uncertain(samples):
    for _ in range(5):
        samples.at(SLEEP, grew=10)
    samples.at(SLEEP, times=60)
    assert samples.held() == {SLEEP: 50}
    assert samples.process.facts["looping"]
