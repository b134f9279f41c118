"""Which exporter sends which journal, and how a process gets one that sees what it sees.

A route is one way of exporting: the processes of a run that have the same destination and credentials share it, and
the sampler keeps one exporter for each. That exporter runs with the interpreter, variables, module path and working
directory of the process that offered the route. The variables may hold tokens, so they reach the sampler only in its
environment or through its pipe, never in a file.
"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import NamedTuple

from instrument import _settings
from instrument._control.rendezvous import Control
from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import os

OFFER_VARIABLE = "_INSTRUMENT_OFFER"
# These are recorded with each process, or act inside it.
_PER_PROCESS = ("OTEL_SERVICE_NAME", "OTEL_RESOURCE_ATTRIBUTES", "OTEL_TRACES_SAMPLER", "OTEL_PYTHON_TRACER_PROVIDER")
_OF_THE_CLIENTS = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_", "NETRC", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
# With its head, a piece stays under the 512 bytes that every system writes to a pipe at one stroke.
_PIECE = 480


class Offer(NamedTuple):
    route: str
    python: str
    directory: str
    variables: dict[str, str]
    journal: str = ""
    """That of a process which took this route after its first span, and so could not open its journal with it."""

    def environment(self) -> dict[str, str]:
        """For a child of ours, which finds this offer in it."""
        return self.variables | {OFFER_VARIABLE: json.dumps(self._replace(variables={}))}

    def pieces(self) -> list[bytes]:
        """Lines for the sampler's pipe, where those of other processes may come between them."""
        text, sender = json.dumps(self).encode(), os.urandom(4).hex().encode()
        starts = range(0, len(text), _PIECE)
        return [b"\n%s %d %s\n" % (sender, at == starts[-1], text[at : at + _PIECE]) for at in starts]


def inherited() -> Offer | None:
    """The offer that this child of ours was started with."""
    if not (text := os.environ.pop(OFFER_VARIABLE, "")):
        return None
    return Offer(*json.loads(text))._replace(variables=dict(os.environ))


class Inbox:
    """Puts offers together again from what is read from the sampler's pipe."""

    def __init__(self) -> None:
        self._rest = b""
        self._begun: dict[bytes, bytes] = {}

    def take(self, data: bytes) -> Iterator[Offer]:
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest.lstrip(b"!")
        for words in (line.split(b" ", 2) for line in lines):
            if len(words) == 3:
                sender, last, piece = words
                self._begun[sender] = self._begun.get(sender, b"") + piece
                if last == b"1":
                    # Its first pieces may have gone to a sampler that has died since.
                    with contextlib.suppress(ValueError, TypeError):
                        yield Offer(*json.loads(self._begun.pop(sender)))


def settings() -> dict[str, str]:
    """This process's variables that decide where its spans go, and how."""
    return {
        name: value
        for name in [*os.environ, *_settings.borrowed_variables]
        if name.startswith(("OTEL_", *_OF_THE_CLIENTS)) or name.upper().endswith("_PROXY")
        if not name.startswith(_PER_PROCESS) and (value := _settings.variable(name))
    }


def name(variables: dict[str, str], *, wrapper: bool) -> str:
    from _blake2 import blake2b  # `hashlib` would load OpenSSL.

    # A third party's code may need any of the program's variables and modules, which `instrument run` lacks.
    names = _settings.exporters("TRACES") + _settings.exporters("METRICS")
    foreign = any(not each.startswith(("otlp", "console")) for each in names) or "CREDENTIAL_PROVIDER" in str(variables)
    # The name goes into the recording. Its readers lack this salt, and so cannot try guesses at a token against it.
    installed = os.stat(os.path.dirname(sys.executable or "") or "/")
    described = sys.prefix, installed.st_ino, installed.st_ctime_ns, wrapper and foreign, sorted(variables.items())
    return blake2b(ascii(described).encode(), digest_size=4).hexdigest()


class Table(NamedTuple):
    """Written by the sampler."""

    routes: list[str]
    """Those that have an exporter. The first also sends the readings of the host."""
    moved: dict[str, str]
    """The route of each journal that does not go by the one in its facts."""

    def route_of(self, journal: str, recorded: str | None) -> str | None:
        return self.moved.get(journal, recorded)

    def write(self, control: Control) -> None:
        with tolerated():
            layout.write_json(control.file("routes.json"), self._asdict())


def table(control: Control) -> Table:
    saved = layout.read_json(control.file("routes.json"))
    return Table(saved.get("routes", []), saved.get("moved", {}))
