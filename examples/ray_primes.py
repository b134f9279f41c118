"""Counts primes with Ray tasks and an actor. Run it, then: instrument report"""

import os
import tempfile
from pathlib import Path

# Keep this demonstration to itself: no usage reports, and loopback only.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray

from instrument import profile
from instrument.integrations.ray import remote

STEP = 50_000


@remote
def count_primes(low, high):
    with profile("test each", {"low": low}):
        return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(max(low, 2), high))


@remote(num_cpus=0)
class Tally:
    def __init__(self):
        self.total = 0

    def add(self, count):
        self.total += count
        return self.total


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        # Ray asks the cloud's metadata address what it runs on, unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = home
        with ray.init(address="local", num_cpus=2, include_dashboard=False), profile("primes"):
            tally = Tally.remote()
            totals = [tally.add.remote(count_primes.remote(low, low + STEP)) for low in range(0, 4 * STEP, STEP)]
            print(f"primes below {4 * STEP}: {ray.get(totals)[-1]}")
