"""How well the request made after each run holds the next, on seeded histories, beside two common rules.

    python benchmarks/next_request.py [--jobs 200] [--runs 30] [--seed 1]

Each job has a size between 0.5 and 64 GiB, and takes between 10 minutes and 12 hours. An outlier's own run is not
counted, since no rule could foresee it. The rules of the others are not rounded, while ours is.
"""

import argparse
import math
import random
import statistics

from harness import print_table

from instrument._analysis.advice import next_run
from instrument._analysis.advice.request import Need, memory_with_headroom
from instrument._analysis.history.compare import EARLIER_RUNS, History
from instrument._analysis.history.digest import Digest

GIB = 1 << 30


def steady(rng, runs):
    return [rng.lognormvariate(0, 0.02) for _ in range(runs)], None


def noisy(rng, runs):
    return [rng.lognormvariate(0, 0.1) for _ in range(runs)], None


def growing(rng, runs, steps=(0.02, 0.3)):
    """Each run adds between 2% and 30% of what the first needed."""
    step = rng.uniform(*steps)
    return [(1 + step * run) * rng.lognormvariate(0, 0.02) for run in range(runs)], None


def growing_fast(rng, runs):
    """By 30% to 60%, which is more than the headroom. No rule holds the first steps, taken before a trend shows."""
    return growing(rng, runs, (0.3, 0.6))


def with_an_outlier(rng, runs):
    sizes, _ = steady(rng, runs)
    outlier = rng.randrange(runs)
    sizes[outlier] *= rng.uniform(2, 4)
    return sizes, outlier


SHAPES = {
    "steady": steady,
    "noisy": noisy,
    "growing": growing,
    "one outlier": with_an_outlier,
    "growing fast": growing_fast,
}


def ours(peaks, durations):
    """The memory and the time that a report advises after the last of these runs."""
    runs = zip(peaks, durations, strict=True)
    needs = [Need(memory_with_headroom(peak), 1, peak=peak, duration=time) for peak, time in runs]
    earlier = [
        Digest(str(number), needed_memory=need.memory, needed_peak=need.peak, needed_time=need.duration)
        for number, need in enumerate(needs[:-1])
    ]
    history = History(Digest("latest"), earlier[::-1][:EARLIER_RUNS])
    *_, request = next_run.advise(needs[-1], history.past)
    return request.figures["memory"], request.figures["time"]


def last_plus_25(peaks, durations):
    return 1.25 * peaks[-1], 1.25 * durations[-1]


def autoscaler(peaks, durations):
    """Kubernetes's vertical autoscaler keeps one peak a day for eight days, and halves a peak's weight each day."""

    def rule(values):
        weighted = sorted((value, 0.5**age) for age, value in enumerate(reversed(values[-8:])))
        left = 0.9 * sum(weight for _, weight in weighted)
        for value, weight in weighted:
            left -= weight
            if left <= 0:
                return 1.15 * value

    return rule(peaks), rule(durations)


RULES = {"instrument": ours, "last + 25%": last_plus_25, "90th percentile + 15%": autoscaler}


def score(shape, rule, jobs, runs, seed):
    """For memory and for time: the share of next runs that were held, and the mean of the request over the need."""
    rng = random.Random(seed)
    ratios = [], []
    for _ in range(jobs):
        sizes, outlier = shape(rng, runs)
        memory, seconds = 2 ** rng.uniform(-1, 6) * GIB, math.exp(rng.uniform(math.log(600), math.log(12 * 3600)))
        needs = [round(size * memory) for size in sizes], [size * seconds for size in sizes]
        for run in set(range(1, runs)) - {outlier}:
            requests = rule(*(values[:run] for values in needs))
            for found, request, values in zip(ratios, requests, needs, strict=True):
                found.append(request / values[run])
    return [(statistics.fmean(ratio >= 1 for ratio in each), statistics.fmean(each)) for each in ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rows = [], []
    for name, shape in SHAPES.items():
        scores = [score(shape, rule, options.jobs, options.runs, options.seed) for rule in RULES.values()]
        for measure, table in enumerate(rows):
            table.append([name, *(f"{each[measure][0]:.1%} at {each[measure][1]:.2f}" for each in scores)])
    print("The share of next runs that a request held, at its mean size over their need.\n")
    for measure, table in zip(("memory", "time"), rows, strict=True):
        print_table([measure, *RULES], table)


if __name__ == "__main__":
    main()
