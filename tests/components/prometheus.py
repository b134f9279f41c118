"""A real Prometheus server that scrapes one port."""

import contextlib
import json
import tempfile
from dataclasses import dataclass
from urllib.parse import urlencode

from tests.components.deadline import wait_until
from tests.components.location import need
from tests.components.network import Network


@dataclass(frozen=True)
class Series:
    labels: dict[str, str]  # The metric's name is under "__name__".
    value: float


@dataclass(frozen=True)
class Prometheus:
    network: Network
    url: str

    def query(self, expression):
        """The series that a PromQL instant vector has now."""
        result = self._ask(f"query?{urlencode({'query': expression})}")["result"]
        return [Series(row["metric"], float(row["value"][1])) for row in result]

    def wait_for(self, expression, timeout=60):
        """The same, once there is at least one."""

        def what():
            errors = [target["lastError"] for target in self._ask("targets")["activeTargets"]]
            return f"{expression}; the last scrape's error: {''.join(errors) or 'none'}"

        return wait_until(lambda: self.query(expression), what, timeout)

    def _ask(self, path):
        return json.loads(self.network.get(f"{self.url}/api/v1/{path}"))["data"]


@contextlib.contextmanager
def prometheus(network, port):
    """Scrape `/metrics` at `port` of `network` every second. Prometheus begins 5 s after its start."""
    program = need("prometheus/usr/bin/prometheus")
    address = f"127.0.0.1:{network.free_port()}"
    settings = {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{"job_name": "test", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}],
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yml") as file:
        json.dump(settings, file)  # JSON is YAML.
        file.flush()
        argv = [
            program,
            f"--config.file={file.name}",
            f"--web.listen-address={address}",
            "--storage.tsdb.path=data",
        ]
        with network.serve(argv, ready_url=f"http://{address}/-/ready"):
            yield Prometheus(network, f"http://{address}")
