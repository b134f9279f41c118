"""A real OTLP pipeline: the rotel collector, forwarding traces to the Phoenix backend.

Phoenix is slow to start, so share one backend between tests and give each test a project of its own. Phoenix
files spans by project and drops the rest of the resource, `service.name` included.
"""

import contextlib
import json
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from tests.components.deadline import wait_until
from tests.components.location import need
from tests.components.network import HTTPStatusError, Network, loopback_only


@dataclass(frozen=True)
class Backend:
    network: Network
    http_endpoint: str
    grpc_endpoint: str
    phoenix_url: str

    @property
    def prefix(self):
        """Put this before a job's command: the endpoints exist only in the backend's namespace."""
        return self.network.prefix

    def environ(self, project="default", protocol="http/protobuf"):
        """The standard variables that send a job's spans to `project`."""
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.grpc_endpoint if protocol == "grpc" else self.http_endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_RESOURCE_ATTRIBUTES": f"openinference.project.name={quote(project)}",
            "NO_PROXY": "127.0.0.1",
        }

    def spans(self, project="default"):
        """What Phoenix holds now, as its API gives it, in order of start."""
        url = f"{self.phoenix_url}/v1/projects/{quote(project, safe='')}/spans"
        spans, query = [], {"limit": 1000}
        while True:
            try:
                page = json.loads(self.network.get(f"{url}?{urlencode(query)}"))
            except HTTPStatusError as error:
                if error.status == 404:  # A project exists from its first span on.
                    return []
                raise
            spans += page["data"]
            if not page["next_cursor"]:
                return sorted(spans, key=lambda span: span["start_time"])
            query["cursor"] = page["next_cursor"]

    def wait_for_spans(self, project="default", *, count=1, timeout=60):
        """The project's spans, once there are at least `count`."""

        def enough():
            spans = self.spans(project)
            return len(spans) >= count and spans

        def what():
            return f"{count} spans in {project!r}; it has {[span['name'] for span in self.spans(project)]}"

        return wait_until(enough, what, timeout)


@contextlib.contextmanager
def backend():
    phoenix, rotel = need("phoenix/bin/phoenix"), need("rotel/rotel/rotel-agent")
    with loopback_only() as network:
        web, phoenix_grpc, http, grpc = (network.free_port() for _ in range(4))
        phoenix_url = f"http://127.0.0.1:{web}"
        phoenix_settings = {
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_PORT": str(web),
            "PHOENIX_GRPC_PORT": str(phoenix_grpc),
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        }
        rotel_settings = [
            f"--otlp-http-endpoint=127.0.0.1:{http}",
            f"--otlp-grpc-endpoint=127.0.0.1:{grpc}",
            # Phoenix takes traces only. The collector still accepts the other signals.
            "--exporters=phoenix:otlp,nowhere:blackhole",
            "--exporters-traces=phoenix",
            "--exporters-metrics=nowhere",
            "--exporters-logs=nowhere",
        ]
        rotel_exporter = {
            "ROTEL_EXPORTER_PHOENIX_ENDPOINT": phoenix_url,
            "ROTEL_EXPORTER_PHOENIX_PROTOCOL": "http",
        }
        with (
            network.serve([rotel, "start", *rotel_settings], ports=[http, grpc], env=rotel_exporter),
            network.serve([phoenix, "serve"], ready_url=f"{phoenix_url}/healthz", env=phoenix_settings),
        ):
            yield Backend(network, f"http://127.0.0.1:{http}", f"http://127.0.0.1:{grpc}", phoenix_url)
