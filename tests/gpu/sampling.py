"""For a test's program: plays the sampler, on a clock of whole seconds so that the figures are exact."""

import os
import subprocess
import sys

from instrument.gpu._attribution import Attribution
from instrument.gpu._meter import GpuMeter
from instrument.gpu._probe import Probe


class Task:
    def __init__(self):
        self.meter = GpuMeter(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
        self._attribution = Attribution()
        self.pids = [os.getpid()]
        self._probe, self._seconds, self._children = Probe(), 0, []

    def tick(self, times=1, seconds=1):
        for _ in range(times):
            self._seconds += seconds
            snapshot = self._probe.read()
            self.share = self._attribution.share(snapshot, self.pids)
            self.meter.add(self._seconds * 10**9, snapshot, self.share)
        return self.meter.usage()

    def spawn(self, call, *, in_tree=True):
        """Start a process that makes this call on the machine, and lives until this one ends."""
        code = f"import sys; from tests.gpu.nvml_standin import *; m = attach(); m.{call}"
        command = [sys.executable, "-c", f"{code}; print(flush=True); sys.stdin.read()"]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert child.stdout.readline()
        self._children.append(child)
        if in_tree:
            self.pids.append(child.pid)

    def end_children(self):
        for child in self._children:
            child.communicate()

    def forget(self):
        """As when what was read from /proc has grown old."""
        self._probe = Probe()
