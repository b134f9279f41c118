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
from urllib.parse import urlsplit

from instrument._errors import InstrumentError
from instrument._export.otlp.endpoint import Endpoint
from instrument._export.otlp.outcome import ACCEPTED, Outcome
from instrument._guard import warn_once
from instrument._journal.layout import parse_json

_USER_AGENT = "instrument-sdk"
_CHECK_HEADERS = "; check OTEL_EXPORTER_OTLP_HEADERS"
_LARGEST_REPLY = 4 << 20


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
        if words := endpoint.scrub(partial.error_message):
            what = endpoint.signal.lower()
            warn_once(f"backend's {what}", f"{endpoint.shown} accepted the {what}, and warns: {words}")
    return ACCEPTED


def _quoted(endpoint: Endpoint, message: str) -> str:
    return f" (it said: {words})" if (words := endpoint.scrub(message)) else ""


def _explanation(body: bytes, content_type: str) -> str:
    """The message of a failed reply. OTLP asks for a `Status`, and gateways send JSON or plain text instead."""
    from google.protobuf.message import DecodeError
    from google.rpc.status_pb2 import Status

    if fields := parse_json(body):
        return str(
            fields.get("message") or fields.get("error") or fields.get("detail") or body.decode(errors="replace")
        )
    if not content_type.startswith("text/"):
        with contextlib.suppress(DecodeError):
            message = Status.FromString(body).message
            if message or "protobuf" in content_type:
                return str(message)
    return "" if _is_a_page(body) else body.decode(errors="replace").strip()


def _is_a_page(body: bytes) -> bool:
    return body.lstrip()[:9].lower().startswith((b"<html", b"<!doctype"))


def _reply_too_large(to: Endpoint) -> Outcome:
    return Outcome(
        "rejected", f"{to.shown} answered with more than {_LARGEST_REPLY >> 20} MiB; check the endpoint's URL"
    )


def _tls_failed(to: Endpoint) -> Outcome:
    reason = f"TLS with {to.shown} failed; check OTEL_EXPORTER_OTLP_CERTIFICATE, or write http:// if it has no TLS"
    return Outcome("retry", reason, down=True)


def _session(endpoint: Endpoint) -> Any:
    import requests

    class WithoutNetrc(requests.Session):
        """`requests` would put a login from `~/.netrc` in place of the user's, and again after a redirect."""

        def rebuild_auth(self, request: Any, response: Any) -> None:
            if self.should_strip_auth(response.request.url, request.url):  # type: ignore[no-untyped-call, unused-ignore]
                request.headers.pop("Authorization", None)

    if "authorization" not in endpoint.headers and not urlsplit(endpoint.url).username:
        return requests.Session()
    session = WithoutNetrc()
    in_header = "authorization" in endpoint.headers
    session.auth = (lambda request: request) if in_header else requests.utils.get_auth_from_url(endpoint.url)
    return session


def _skip_a_redirects_body(reply: Any, **options: object) -> None:
    """`requests` would read all of it, however long."""
    if reply.is_redirect:
        reply.close()


def _read_body(reply: Any) -> bytes:
    """Unpacked, and cut off just past the limit."""
    body = bytearray()
    with reply:
        for chunk in reply.iter_content(1 << 16):
            body += chunk
            if len(body) > _LARGEST_REPLY:
                break
    return bytes(body)


class Http:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._session = _session(endpoint)
        self._session.hooks["response"].append(_skip_a_redirects_body)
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
            reply = self._session.post(to.url, request, timeout=to.timeout, verify=to.certificate or True, stream=True)
            body = _read_body(reply)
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
        if len(body) > _LARGEST_REPLY:
            return _reply_too_large(to)
        if 200 <= status < 300:
            # A sign-in page, or a backend's own web interface, which answers any path.
            if _is_a_page(body):
                return Outcome("unsupported", f"{to.shown} answered with a web page; check the endpoint's URL")
            return _accepted(to, body)
        reason = f"{to.shown} answered {status}"
        if status in (401, 403):
            reason += _CHECK_HEADERS
        reason += _quoted(to, _explanation(body, reply.headers.get("Content-Type", "")))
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
        options = [("grpc.primary_user_agent", _USER_AGENT), ("grpc.max_receive_message_length", _LARGEST_REPLY)]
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
            code, delay, message = error.code().name, _retry_delay(error), error.details() or ""
        details = message.lower()
        if code == "RESOURCE_EXHAUSTED" and "client: received message larger" in details:
            return _reply_too_large(to)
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
        reason = f"{to.shown} answered {code}"
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            reason += _CHECK_HEADERS
        reason += _quoted(to, message)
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
