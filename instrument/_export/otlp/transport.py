"""One attempt to deliver one OTLP request, over HTTP or gRPC.

The official exporters take only SDK objects, retry by themselves and report a bare success or failure. Keeping a
cursor needs the backend's own answer: what to send again, when, and in what size.
"""

from __future__ import annotations

import contextlib
import email.utils
import gzip
import os
import time
import zlib
from pathlib import Path
from typing import Any, Protocol

from instrument._errors import InstrumentError
from instrument._export.otlp.endpoint import Endpoint
from instrument._export.otlp.outcome import ACCEPTED, Outcome

_USER_AGENT = "instrument-sdk"
_CHECK_HEADERS = "; check OTEL_EXPORTER_OTLP_HEADERS"


class Transport(Protocol):
    def send(self, request: bytes) -> Outcome: ...


def connect(endpoint: Endpoint) -> Transport:
    for path in filter(None, (endpoint.certificate, endpoint.client_key, endpoint.client_certificate)):
        if not Path(path).exists():
            raise InstrumentError(f"the OTLP certificate or key {path} does not exist. Correct its OTEL_* variable")
    return Grpc(endpoint) if endpoint.protocol == "grpc" else Http(endpoint)


def _accepted(endpoint: Endpoint, reply: bytes) -> Outcome:
    if not reply:
        return ACCEPTED
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    # The reply for metrics has the same fields under other names.
    with contextlib.suppress(DecodeError):
        partial = ExportTraceServiceResponse.FromString(reply).partial_success
        if partial.rejected_spans > 0:
            reason = f"{endpoint.shown} kept only part of a batch ({endpoint.scrub(partial.error_message)})"
            return Outcome("accepted", reason, refused=partial.rejected_spans)
    return ACCEPTED


def _tls_failed(to: Endpoint) -> Outcome:
    reason = f"TLS with {to.shown} failed; check OTEL_EXPORTER_OTLP_CERTIFICATE, or write http:// if it has no TLS"
    return Outcome("retry", reason, down=True)


class Http:
    def __init__(self, endpoint: Endpoint) -> None:
        import requests

        self._endpoint = endpoint
        self._session = requests.Session()
        self._session.headers.update({"User-Agent": _USER_AGENT, "Content-Type": "application/x-protobuf"})
        self._session.headers.update(endpoint.headers)
        if endpoint.compression != "none":
            self._session.headers["Content-Encoding"] = endpoint.compression
        key, certificate = endpoint.client_key, endpoint.client_certificate
        self._session.cert = (certificate, key) if certificate and key else certificate
        self._session.max_redirects = 3

    def send(self, request: bytes) -> Outcome:
        import requests

        to, size = self._endpoint, len(request)
        if to.compression != "none":
            request = gzip.compress(request, 1) if to.compression == "gzip" else zlib.compress(request, 1)
        # The messages of these errors hold the whole URL, so they are never passed on.
        try:
            reply = self._session.post(to.url, request, timeout=to.timeout, verify=to.certificate or True)
        except requests.exceptions.SSLError:
            return _tls_failed(to)
        except requests.Timeout:
            return Outcome("retry", f"{to.shown} did not answer within {to.timeout:g} s")
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as error:
            return Outcome("retry", f"cannot reach {to.shown}", down="Connection aborted" not in str(error))
        except (OSError, ValueError) as error:
            return Outcome("rejected", f"cannot send to {to.shown} ({type(error).__name__})")
        status = reply.status_code
        if reply.request.method != "POST":
            return Outcome("rejected", f"{to.shown} redirects to a page; check the endpoint's URL")
        if 200 <= status < 300:
            # A sign-in page, or a backend's own web interface, which answers any path.
            if reply.content.lstrip()[:9].lower().startswith((b"<html", b"<!doctype")):
                return Outcome("unsupported", f"{to.shown} answered with a web page; check the endpoint's URL")
            return _accepted(to, reply.content)
        reason = f"{to.shown} answered {status}" + _CHECK_HEADERS * (status in (401, 403))
        if status in (429, 502, 503, 504):
            return Outcome("retry", reason, _retry_after(reply.headers.get("Retry-After", "")))
        if status == 413:
            return Outcome("too_large", reason, size=size)
        return Outcome("unsupported" if status in (404, 405, 501) else "rejected", reason)


def _retry_after(header: str) -> float | None:
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(header).timestamp() - time.time()
        except (TypeError, ValueError):
            return None
    return max(0.0, seconds) if seconds < 1e9 else None


class Grpc:
    _RETRIED = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")

    def __init__(self, endpoint: Endpoint) -> None:
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would print each failed handshake.
        try:
            import grpc
        except ImportError:
            raise InstrumentError(
                "OTLP over gRPC needs the extra 'grpc'. Install it, or set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"
            ) from None
        self._grpc: Any = grpc
        self._endpoint = endpoint
        self._channel: Any = None

    def _open(self) -> Any:
        grpc, to = self._grpc, self._endpoint
        target = to.shown if to.url.startswith(("http://", "https://")) else to.url
        compression = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}.get(to.compression)
        options = [("grpc.primary_user_agent", _USER_AGENT)]
        if to.insecure:
            return grpc.insecure_channel(target, options, compression)
        # gRPC aborts the process if it gets one without the other. As over HTTP, one file may hold both.
        key = to.client_certificate and (to.client_key or to.client_certificate)
        files = [path and Path(path).read_bytes() for path in (to.certificate, key, to.client_certificate)]
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(*files), options, compression)

    def send(self, request: bytes) -> Outcome:
        to = self._endpoint
        try:
            self._channel = self._channel or self._open()
        except OSError as error:
            return Outcome("rejected", f"cannot read {error.filename} ({error.strerror})")
        service = "trace.v1.TraceService" if to.signal == "TRACES" else "metrics.v1.MetricsService"
        call = self._channel.unary_unary(f"/opentelemetry.proto.collector.{service}/Export")
        try:
            return _accepted(to, call(request, timeout=to.timeout, metadata=tuple(to.headers.items())))
        except ValueError:
            return Outcome("rejected", f"gRPC cannot carry these headers{_CHECK_HEADERS}")
        except self._grpc.RpcError as error:
            code, delay, details = error.code().name, _retry_delay(error), (error.details() or "").lower()
        down = code == "UNAVAILABLE" and any(
            text in details for text in ("failed to connect", "dns", "errors resolving")
        )
        if down:
            # A channel backs off by itself, for up to two minutes. A new one tries when we do.
            self._channel.close()
            self._channel = None
            return (
                _tls_failed(to) if "handshake" in details else Outcome("retry", f"cannot reach {to.shown}", down=True)
            )
        reason = f"{to.shown} answered {code}" + _CHECK_HEADERS * (code in ("UNAUTHENTICATED", "PERMISSION_DENIED"))
        if code in self._RETRIED or (code == "RESOURCE_EXHAUSTED" and delay is not None):
            return Outcome("retry", reason, delay)
        # The same code means a quota, which smaller requests would only use up faster.
        if code == "RESOURCE_EXHAUSTED" and any(word in details for word in ("large", "size")):
            return Outcome("too_large", reason, size=len(request))
        return Outcome("unsupported" if code == "UNIMPLEMENTED" else "rejected", reason)


def _retry_delay(error: Any) -> float | None:
    from google.protobuf.message import DecodeError
    from google.rpc.error_details_pb2 import RetryInfo
    from google.rpc.status_pb2 import Status

    metadata, info = dict(error.trailing_metadata() or ()), RetryInfo()
    with contextlib.suppress(DecodeError):
        if "google.rpc.retryinfo-bin" in metadata:
            info.ParseFromString(metadata["google.rpc.retryinfo-bin"])
        for detail in Status.FromString(metadata.get("grpc-status-details-bin", b"")).details:
            detail.Unpack(info)
    return max(0.0, float(info.retry_delay.ToNanoseconds() / 1e9)) if info.HasField("retry_delay") else None
