"""Records a reading of the whole host, while any process of the run has a `ResourceMonitor` running."""

import time

from instrument._journal import format
from instrument._kernel.host import HostCounters
from instrument._sampler.log import Log


class Host(HostCounters):
    def sample(self, log: Log, interval: float, slowed: bool) -> None:
        now, values = time.monotonic_ns(), {"interval": interval, **self.read()}
        log.write(format.facts(format.HOST, now, 0, values | {"slowed": True} if slowed else values))
