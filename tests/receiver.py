"""A small OTLP receiver on loopback, for outages and odd replies that a real collector will not give on demand."""

import gzip
import socket
import threading
import time
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.missing import need_module


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    delay: float = 0
    grpc_code: str = ""


@dataclass
class Request:
    signal: str
    path: str
    headers: dict
    message: object
    time: float
    reply: Reply = None


@dataclass
class Received:
    """A span, a metric or a point, with what it came under."""

    message: object
    resource: dict
    scope: str

    def __getattr__(self, name):
        return getattr(self.message, name)

    @property
    def value(self):
        return getattr(self.message, self.message.WhichOneof("value"))

    @property
    def attributes(self):
        return plain(self.message.attributes)


def plain(attributes):
    def value(any_value):
        found = getattr(any_value, any_value.WhichOneof("value"))
        return tuple(map(value, found.values)) if any_value.HasField("array_value") else found

    return {pair.key: value(pair.value) for pair in attributes}


def need_grpc():
    need_module("grpc")
    import grpc

    return grpc


class Receiver:
    """Trace requests are answered from `replies`, then by `reply`: a `Reply`, or a function of the request."""

    def __init__(self, port=0, tls=None, grpc_tls=None):
        self.requests = []
        self.replies = deque()
        self.reply = Reply()
        self.metrics_reply = Reply()
        self._closing = threading.Event()
        self._grpc = None
        self._grpc_tls = grpc_tls
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                inflate = {"gzip": gzip.decompress, "deflate": zlib.decompress}.get(self.headers["Content-Encoding"])
                headers = {name.lower(): value for name, value in self.headers.items()}
                reply = receiver._answer(self.path, headers, inflate(body) if inflate else body)
                self.send_response(reply.status)
                for name, value in (reply.headers | {"Content-Length": len(reply.body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(reply.body)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self._server.handle_error = lambda *arguments: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.endpoint = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        if self._grpc:
            self._grpc.stop(0).wait()

    def environ(self, protocol="http/protobuf"):
        endpoint = self._start_grpc() if protocol == "grpc" else self.endpoint
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}

    def _start_grpc(self):
        grpc = need_grpc()

        receiver = self

        class Handler(grpc.GenericRpcHandler):
            def service(self, details):
                def export(body, context):
                    reply = receiver._answer(details.method, dict(details.invocation_metadata), body)
                    if reply.grpc_code:
                        context.set_trailing_metadata(tuple(reply.headers.items()))
                        context.abort(grpc.StatusCode[reply.grpc_code], reply.body.decode() or "as the test asked")
                    return reply.body

                return grpc.unary_unary_rpc_method_handler(export)

        if self._grpc is None:
            self._grpc = grpc.server(ThreadPoolExecutor(4), [Handler()])
            if self._grpc_tls:
                self._grpc_port = self._grpc.add_secure_port("127.0.0.1:0", self._grpc_tls)
            else:
                self._grpc_port = self._grpc.add_insecure_port("127.0.0.1:0")
            self._grpc.start()
        return f"http{'s' * bool(self._grpc_tls)}://127.0.0.1:{self._grpc_port}"

    def _answer(self, path, headers, body):
        signal = "metrics" if "metrics" in path else "traces"
        kind = ExportMetricsServiceRequest if signal == "metrics" else ExportTraceServiceRequest
        request = Request(signal, path, headers, kind.FromString(body), time.monotonic())
        self.requests.append(request)
        reply = self.metrics_reply if signal == "metrics" else self.replies.popleft() if self.replies else self.reply
        reply = reply(request) if callable(reply) else reply
        self._closing.wait(reply.delay)
        request.reply = reply
        return reply

    @property
    def trace_requests(self):
        return [request for request in self.requests if request.signal == "traces"]

    def _accepted(self, signal, kind):
        return [
            Received(item, plain(group.resource.attributes), scope.scope.name)
            for request in list(self.requests)
            if request.signal == signal and request.reply and request.reply.status == 200
            if not request.reply.grpc_code
            for group in getattr(request.message, f"resource_{kind}")
            for scope in getattr(group, f"scope_{kind}")
            for item in getattr(scope, kind)
        ]

    @property
    def spans(self):
        return self._accepted("traces", "spans")

    @property
    def metrics(self):
        return self._accepted("metrics", "metrics")

    def points(self, name, **attributes):
        """A metric's accepted points in order of arrival. Keywords are attributes, with `_` for each dot."""
        return [
            point
            for metric in self.metrics
            if metric.name == name
            for each in getattr(metric, metric.WhichOneof("data")).data_points
            if (point := Received(each, metric.resource, metric.scope))
            if attributes.items() <= {key.replace(".", "_"): value for key, value in point.attributes.items()}.items()
        ]

    @property
    def names(self):
        return sorted(span.name for span in self.spans)


class ClosedPort:
    """A loopback port that is ours and refuses connections: a backend that is down."""

    def __enter__(self):
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        return self

    def environ(self, protocol="http/protobuf"):
        if protocol == "grpc":
            need_grpc()
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.port}", "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}

    def __exit__(self, *error):
        self._socket.close()
