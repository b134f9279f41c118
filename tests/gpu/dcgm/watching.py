"""Runs `instrument watch` as a user would, and reads what it publishes."""

import contextlib
import os
import re
import subprocess
import sys
import urllib.request

from tests.components.deadline import wait_until
from tests.receiver import plain

COMMAND = [sys.executable, "-c", "import sys; from instrument._cli import main; sys.exit(main())", "watch"]


def environ(variables=None):
    """Without the settings of whoever runs the tests, which could name a real collector or host engine."""
    ours = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "DCGM_HOSTNAME"))}
    return ours | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | (variables or {})


def run(*flags, env=None):
    return subprocess.run([*COMMAND, *flags], env=environ(env), capture_output=True, text=True, timeout=60)


class Watcher:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def log(self):
        return self._log.read_text()

    def url(self):
        return wait_until(lambda: re.search(r"serving (\S+)", self.log()), self.log, 30)[1]

    def scrape(self):
        """Each sample's value by its name and, for a GPU's, its id."""
        from prometheus_client.parser import text_string_to_metric_families

        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url(), timeout=30) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return {(s.name, s.labels.get("hw_id")): s.value for family in families for s in family.samples}

    def scrape_until(self, condition):
        return wait_until(lambda: (found := self.scrape()) and condition(found) and found, self.log, 30)

    def stop(self, signal):
        self.process.send_signal(signal)
        return self.process.wait(30)


@contextlib.contextmanager
def start(log, *flags, env=None):
    with log.open("w") as file:
        process = subprocess.Popen([*COMMAND, *flags], env=environ(env), stdout=file, stderr=file)
    with process:
        try:
            yield Watcher(process, log)
        finally:
            process.kill()


def metrics(request):
    """By name: the kind, the unit, and each point's attributes and value."""
    found = {}
    for metric in request.message.resource_metrics[0].scope_metrics[0].metrics:
        kind = "gauge" if metric.HasField("gauge") else "counter" if metric.sum.is_monotonic else "updowncounter"
        points = getattr(metric, metric.WhichOneof("data")).data_points
        found[metric.name] = (
            kind,
            metric.unit,
            [(plain(p.attributes), getattr(p, p.WhichOneof("value"))) for p in points],
        )
    return found
