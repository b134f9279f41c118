"""Tells whether two processes export to the same destination, without keeping their credentials.

A destination is more than an address: a header or a certificate may choose the tenant. So the fingerprint covers those
too. It is salted, and the salt stays in the folder of runs. Whoever is given a run cannot try guesses at a token.
"""

from __future__ import annotations

from instrument import _settings
from instrument._journal import delivery, layout
from instrument._journal.delivery import UNKNOWN_DESTINATION, Signal
from instrument._kernel.refusals import exists, tolerated
from instrument._real import open_file, os
from instrument._settings import variable

_SIGNALS: tuple[Signal, ...] = ("TRACES", "METRICS")
_SALT_SIZE = 16
_LARGEST_FILE = 1 << 20


def note(folder: str, journal: str) -> None:
    """Leave beside the journal where this process's variables send it."""
    with tolerated():
        _make_salt(os.path.dirname(folder))
    found: dict[str, object] = {signal: of(signal, folder) for signal in _SIGNALS if _settings.exporters(signal)}
    delivery.note_destinations(folder, journal, found)


def of(signal: Signal, folder: str) -> str:
    """The fingerprint of where this process's variables send `signal`, as it would be for the run in `folder`."""
    from _blake2 import blake2b  # `hashlib` would load OpenSSL.

    salt = _read(os.path.join(layout.own_file(os.path.dirname(folder), layout.SALT), "salt"))[:_SALT_SIZE]
    exporters = _settings.exporters(signal)
    if len(salt) < _SALT_SIZE or is_up_to_others(signal):
        return UNKNOWN_DESTINATION
    described: list[object] = ["console" in exporters]
    if set(exporters) != {"console"}:
        described += _describe_otlp(signal)
    return blake2b(ascii(described).encode(), digest_size=8, key=salt).hexdigest()


def is_up_to_others(signal: Signal) -> bool:
    """A third party's exporter, or provider of credentials, may go by any variable or file."""
    foreign = any(not name.startswith(("otlp", "console")) for name in _settings.exporters(signal))
    providers = (f"{protocol}_{scope}" for protocol in ("HTTP", "GRPC") for scope in ("", f"{signal}_"))
    return foreign or any(variable(f"OTEL_PYTHON_EXPORTER_OTLP_{each}CREDENTIAL_PROVIDER") for each in providers)


def otlp_setting(signal: Signal, name: str) -> str:
    return variable(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or variable(f"OTEL_EXPORTER_OTLP_{name}")


def _describe_otlp(signal: Signal) -> list[object]:
    """The same for the usual ways to write one destination. Timeouts, compression and the like are no part of it."""
    address = otlp_setting(signal, "ENDPOINT").rstrip("/").removesuffix(f"/v1/{signal.lower()}")
    pairs = (item.partition("=") for item in otlp_setting(signal, "HEADERS").split(",") if item.strip())
    headers = {name.strip().lower(): value.strip() for name, _, value in pairs}
    # Containers mount different secrets at one path, so it is the contents that count.
    certificate = _read(otlp_setting(signal, "CLIENT_CERTIFICATE"))
    logins = b"" if "authorization" in headers else _read(os.path.expanduser(variable("NETRC") or "~/.netrc"))
    return [address, sorted(headers.items()), certificate, logins]


def _make_salt(root: str) -> None:
    # In a folder of its own, which git can be told to ignore even where the folder of runs is the user's.
    private = layout.own_file(root, layout.SALT)
    if not exists(path := os.path.join(private, "salt")):
        with tolerated():
            os.mkdir(private, 0o700)
        layout.hide_from_git(private)
    if len(_read(path)) < _SALT_SIZE:
        # Processes that start together all append, and all go by the bytes that came first.
        with open_file(path, "ab", buffering=0) as file:
            file.write(os.urandom(_SALT_SIZE))


def _read(path: str) -> bytes:
    with tolerated():
        return layout.read_file(path, _LARGEST_FILE)
    return b""
