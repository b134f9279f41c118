"""How the program asks the exporter to catch up, and hears how far it has got. Times are monotonic."""

from typing import NamedTuple

from instrument import _settings
from instrument._control import routes
from instrument._control.rendezvous import Control
from instrument._guard import suppress
from instrument._journal import layout
from instrument._real import os


class ExportProgress(NamedTuple):
    caught_up: float = 0.0
    """Every span that ended before this moment has been dealt with."""
    drained: float = 0.0
    """The same, with metrics and with what earlier runs had left unsent."""
    started: float = 0.0
    advanced: float = 0.0
    """When a batch was last accepted."""
    waiting: float = 0.0
    """Since when a batch has been waiting for the backend to take it, or 0."""
    refused: float = 0.0
    """When the latest attempt began whose failure a moment's wait will not mend. Infinite for bad settings."""
    rejected: int = 0
    """Spans that the backend did not take, and that will not be sent again by themselves."""
    rejection: str = ""
    resendable: bool = False
    """Not all of them were part of a partial success, which is final."""
    reason: str = ""
    """Why the latest attempt failed."""
    metered: float = 0.0
    """As `caught_up`, for metrics: they have been sent, or `metrics_problem` says why not."""
    metrics_waiting: float = 0.0
    """As `waiting`, for metrics."""
    metrics_problem: str = ""
    metrics_optional: bool = True
    """As `metrics_are_optional` says in the exporter, whose variables may not be those of the process that waits."""
    console: bool = False


def read(control: Control, route: str | None = None) -> ExportProgress:
    """Of the first exporter, unless a route is named."""
    route = route or next(iter(routes.table(control).routes), "")
    try:
        return ExportProgress(**layout.read_json(control.file(f"progress-{route}.json")))
    except TypeError:
        return ExportProgress()


def write(control: Control, route: str, progress: ExportProgress) -> None:
    with suppress(OSError):
        layout.write_json(control.file(f"progress-{route}.json"), progress._asdict())


def ask_to_flush(control: Control) -> None:
    layout.write_file(control.file("flush"), os.urandom(8))


def latest_request(control: Control) -> bytes:
    """Changes whenever a process asks for a flush."""
    with suppress(OSError):
        return layout.read_file(control.file("flush"), 8)
    return b""


def watched(control: Control) -> set[str]:
    """Journals that may still grow. The sampler forgets one only after copying it and recording its death."""
    return {name.rpartition(".")[2] for name in control.member_names()}


def metrics_are_optional() -> bool:
    """Whether metrics only ride along to the backend of the traces, which may well not take them."""
    otlp = all(name.startswith("otlp") for name in _settings.exporters("METRICS"))
    apart = _settings.variable("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT")
    return otlp and not apart and bool(_settings.exporters("TRACES"))


def console_files(folder: str) -> list[str]:
    """What the `console` exporter wrote, for the program to print."""
    names = (name for name in layout.names_in(folder) if name.startswith("console-") and name.endswith(".txt"))
    return [os.path.join(folder, name) for name in sorted(names)]
