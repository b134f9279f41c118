"""The budget's arithmetic, on a clock that the test moves."""

import pytest

from instrument._sampler import budget as module
from instrument._sampler.budget import Budget, Pace


class Clock:
    wall, cpu = 1000.0, 0.0

    def monotonic(self):
        return self.wall

    def process_time(self):
        return self.cpu

    def work(self, seconds):
        self.wall += seconds
        self.cpu += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(module, "time", clock := Clock())
    return clock


def sample_for(clock, seconds, interval, cost):
    budget, pace, end, slowed = Budget(), Pace(), clock.wall + seconds, []
    while clock.wall < end:
        clock.wall = max(clock.wall, pace.due(interval, budget))
        assert pace.take(interval, budget)
        slowed.append(pace.slowed)
        before = clock.cpu
        clock.work(cost)
        budget.charge(interval, before)
        budget.settle()
    return slowed


def test_cheap_samples_keep_their_interval(clock):
    slowed = sample_for(clock, 100, 0.1, 0.002)
    assert len(slowed) == pytest.approx(1000, abs=2) and not any(slowed)


@pytest.mark.parametrize(("interval", "cost", "share"), [(0.1, 0.01, 0.025), (0.1, 0.5, 0.025), (0.001, 0.004, 0.5)])
def test_dear_samples_are_held_to_the_share(clock, interval, cost, share):
    start = clock.wall
    slowed = sample_for(clock, 10 / share, interval, cost)
    assert (clock.cpu - cost) / (clock.wall - start) == pytest.approx(share, rel=0.02)
    assert not slowed[0] and slowed[-1]


def test_other_work_does_not_stop_the_samples(clock):
    budget = Budget()
    clock.work(30)
    budget.charge(0.1, clock.cpu)
    budget.settle()
    assert budget.resume_at() <= clock.wall


@pytest.mark.parametrize(("light_cost", "light_rate"), [(0.0005, 10), (0.01, 1)])
def test_a_dear_tree_and_light_series_do_not_starve_each_other(clock, light_cost, light_rate):
    budget, start = Budget(), clock.wall
    costs = {Pace(): 0.2, Pace(light=True): light_cost}
    counts = dict.fromkeys(costs, 0)
    while clock.wall < start + 1000:
        clock.wall = max(clock.wall, min(pace.due(0.1, budget) for pace in costs))
        for pace, cost in costs.items():
            if pace.take(0.1, budget):
                before = clock.cpu
                clock.work(cost)
                budget.charge(0.1, before, pace.light)
                counts[pace] += 1
        budget.settle()
    dear, light = (count / 1000 for count in counts.values())
    assert clock.cpu / 1000 == pytest.approx(0.025, rel=0.02)
    assert light == pytest.approx(light_rate, rel=0.15) and dear * 0.2 > 0.0125


def test_a_tiny_interval_does_not_spin(clock):
    assert len(sample_for(clock, 1, 1e-6, 1e-5)) <= 1002


def test_series_that_began_apart_come_to_share_their_wake_ups(clock):
    budget, paces, wakes = Budget(), [Pace() for _ in range(8)], []
    for pace in paces:
        clock.wall += 0.012
        assert pace.take(0.1, budget)
    while len(wakes) < 20:
        clock.wall = min(pace.due(0.1, budget) for pace in paces) + 0.003
        wakes.append(sum(pace.take(0.1, budget) for pace in paces))
    assert wakes[1:] == [8] * 19


def test_waiting_for_the_shared_wake_up_is_not_being_slowed(clock, monkeypatch):
    budget, pace = Budget(), Pace()
    clock.wall = 1000.076
    assert pace.take(0.1, budget)
    monkeypatch.setattr(budget, "resume_at", lambda light: 1000.188)
    clock.wall = pace.due(0.1, budget)
    assert clock.wall == pytest.approx(1000.2, abs=1e-6) and pace.take(0.1, budget) and not pace.slowed
