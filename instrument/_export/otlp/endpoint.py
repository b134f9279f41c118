"""The standard `OTEL_EXPORTER_OTLP_*` variables, read as the official exporters read them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from instrument._control.fingerprint import otlp_setting as setting
from instrument._errors import InstrumentError
from instrument._export.otlp import variables
from instrument._guard import warn_once
from instrument._journal.delivery import Signal
from instrument._settings import variable

_LONGEST_MESSAGE = 500


class Endpoint(NamedTuple):
    signal: Signal
    protocol: Literal["http", "grpc"]
    url: str
    headers: dict[str, str]
    compression: Literal["none", "gzip", "deflate"]
    timeout: float
    insecure: bool
    certificate: str | None
    client_key: str | None
    client_certificate: str | None

    @property
    def shown(self) -> str:
        """Host and port only: the rest of a URL may hold a token."""
        return self.url.rpartition("://")[2].split("/")[0].split("?")[0].rpartition("@")[2]

    def __repr__(self) -> str:
        return f"<Endpoint {self.shown}>"

    def scrub(self, text: str) -> str:
        """A backend's message, fit to print. Some quote the headers or the URL that they did not like."""
        place = self.url.replace(self.shown, " ").removesuffix(f"/v1/{self.signal.lower()}")
        words = " ".join(self.headers.values()).split() + re.split(r"[ /?&=:@]", f"{place} {unquote(place)}")
        for value in filter(None, self.headers.values()):
            # A short value, such as the tenant "1", is hidden only where it stands alone.
            text = re.sub(re.escape(value) if len(value) > 6 else rf"(?<!\w){re.escape(value)}(?!\w)", "…", text)
        for secret in sorted((word for word in words if len(word) > 6), key=len, reverse=True):
            text = text.replace(secret, "…")
        shown = "".join(c if c.isprintable() else " " for c in text[:_LONGEST_MESSAGE]).strip()
        return f"{shown}…" if len(text) > _LONGEST_MESSAGE else shown


def from_environment(signal: Signal, exporter: str = "otlp", warn: Callable[[str], None] | None = None) -> Endpoint:
    """With `warn`, a malformed header is left out and is no error."""
    protocol = {"otlp_proto_grpc": "grpc", "otlp_proto_http": "http/protobuf"}.get(exporter)
    protocol = protocol or setting(signal, "PROTOCOL").lower() or "http/protobuf"
    if protocol not in ("grpc", "http/protobuf"):
        raise InstrumentError(f"OTEL_EXPORTER_OTLP_PROTOCOL={protocol!r} is not supported. Use http/protobuf or grpc")
    grpc = protocol == "grpc"
    url = variable(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    if not url:
        url = variable("OTEL_EXPORTER_OTLP_ENDPOINT") or f"http://localhost:{4317 if grpc else 4318}"
        url = url if grpc else f"{url.removesuffix('/')}/v1/{signal.lower()}"
    try:
        parts = urlsplit(url)
        scheme = parts.scheme if parts.hostname and parts.port != 0 else ""
    except ValueError:
        scheme = ""
    if not grpc and scheme not in ("http", "https"):
        raise InstrumentError("the OTLP endpoint is not a URL. Write it like http://localhost:4318")
    insecure = scheme == "http" if scheme in ("http", "https") else setting(signal, "INSECURE").lower() == "true"
    return Endpoint(
        signal,
        "grpc" if grpc else "http",
        url,
        _headers(setting(signal, "HEADERS"), warn),
        _compression(signal),
        _timeout(signal),
        insecure,
        setting(signal, "CERTIFICATE") or None,
        setting(signal, "CLIENT_KEY") or None,
        setting(signal, "CLIENT_CERTIFICATE") or None,
    )


def pairs(text: str) -> dict[str, str]:
    """`key=value,key=value` with percent-encoding."""
    split = (item.partition("=") for item in text.split(","))
    return {unquote(key).strip(): unquote(value).strip() for key, equals, value in split if equals and key.strip()}


def _headers(text: str, warn: Callable[[str], None] | None) -> dict[str, str]:
    # Not the SDK's parser, which logs a malformed header with its value.
    headers, problem = {}, "OTEL_EXPORTER_OTLP_HEADERS is malformed. Write it like name=value,other=value"
    for name, equals, value in (map(str.strip, item.partition("=")) for item in text.split(",") if item.strip()):
        # A value with a space in it was not percent-encoded, so a percent sign in it is itself.
        value = value if " " in value else unquote(value).strip()
        if equals and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.A) and value.isprintable():
            headers[name.lower()] = value
        elif warn:
            warn(problem)
        else:
            raise InstrumentError(problem)
    return headers


def _compression(signal: Signal) -> Literal["none", "gzip", "deflate"]:
    name = _name_of(signal, "COMPRESSION")
    match variable(name).lower():
        case "gzip":
            return "gzip"
        case "deflate":
            return "deflate"
        case "" | "none":
            return "none"
        case other:
            warn_once(name, f"ignoring {name}={other!r}: expected gzip, deflate or none")
            return "none"


def _timeout(signal: Signal) -> float:
    # The specification says milliseconds and Python's exporters read seconds. Nobody means 1000 seconds.
    return variables.duration(_name_of(signal, "TIMEOUT"), 10.0, lambda bare: bare / 1000 if bare >= 1000 else bare)


def _name_of(signal: Signal, name: str) -> str:
    return variables.first_set(f"OTEL_EXPORTER_OTLP_{signal}_{name}", f"OTEL_EXPORTER_OTLP_{name}")
