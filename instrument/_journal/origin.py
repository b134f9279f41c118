"""The instrumentation scope of a span that came through the OpenTelemetry API, as its ORIGIN record holds it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from instrument._journal import attributes as codec


class Scope(NamedTuple):
    name: str
    version: str
    schema_url: str
    attributes: dict[str, codec.Value]


def encode(name: str, version: str, schema_url: str, attributes: bytes = b"") -> bytes:
    """The scope's attributes are given encoded."""
    fields: dict[str, codec.Value] = {"name": name, "version": version, "url": schema_url, "attributes": attributes}
    return codec.encode({key: value for key, value in fields.items() if value})


@functools.lru_cache(256)
def decode(data: bytes) -> Scope:
    fields = codec.decode(data)
    name, version, schema_url = (str(fields.get(key, "")) for key in ("name", "version", "url"))
    attributes = fields.get("attributes")
    return Scope(name, version, schema_url, codec.decode(attributes) if isinstance(attributes, bytes) else {})
