"""Chooses sources and sinks from the flags and the environment, and runs them."""

import argparse
import logging
import os
import sys
from contextlib import AbstractContextManager, nullcontext

from instrument import gpu
from instrument._errors import InstrumentError
from instrument._settings import exporters, variable
from instrument._watch import from_dcgm, from_nvml, host, loop, to_terminal
from instrument._watch.loop import Sink, Source

_log = logging.getLogger(__name__)

_DEFAULT_INTERVAL = 10.0
_DEFAULT_PORT = 8000
_EXPORTERS = {"otlp": "otlp", "prometheus": "prometheus", "console": "terminal"}


def run(args: argparse.Namespace) -> None:
    _start_logging(args.log_file, args.log_level)
    milliseconds = _number("OTEL_METRIC_EXPORT_INTERVAL", 1, 86_400_000)
    interval = args.interval or (_DEFAULT_INTERVAL if milliseconds is None else milliseconds / 1000)
    sinks = [_sink(name, args, interval) for name in _sink_names(args)]
    host_source: AbstractContextManager[Source] = nullcontext(host.Host().read)
    sources = [host_source, _gpu_source(args, interval)]
    try:
        loop.run(sources, sinks, interval, args.count)
    except BrokenPipeError:
        # As in `instrument watch | head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _start_logging(path: str | None, level: int) -> None:
    try:
        # Other libraries stay at warnings: their debug lines can show URLs and headers.
        logging.basicConfig(
            filename=path, level=max(level, logging.WARNING), format="%(asctime)s %(levelname)s %(message)s"
        )
    except OSError as error:
        raise InstrumentError(f"cannot write to {path}: {error.strerror}. Choose another --log-file.") from None
    logging.getLogger(__package__).setLevel(level)


def _number(name: str, low: int, high: int) -> int | None:
    text = variable(name)
    if text.isdecimal() and low <= int(text) <= high:
        return int(text)
    if text:
        _log.warning("ignoring %s=%r: expected a whole number from %d to %d", name, text, low, high)
    return None


def _sink_names(args: argparse.Namespace) -> list[str]:
    names = list(args.to or ())
    if not args.to:
        for name in exporters("METRICS"):
            if name in _EXPORTERS:
                names.append(_EXPORTERS[name])
            else:
                _log.warning("ignoring %r in OTEL_METRICS_EXPORTER: use %s", name, ", ".join(_EXPORTERS))
    if args.publish_port is not None or args.publish_hostname:
        names.append("prometheus")
    return list(dict.fromkeys(names)) or ["terminal"]


def _sink(name: str, args: argparse.Namespace, interval: float) -> AbstractContextManager[Sink]:
    # Imported here, so that the terminal does not wait for the SDK to load.
    if name == "otlp":
        from instrument._watch import to_otlp

        return to_otlp.sink(interval)
    if name == "prometheus":
        from instrument._watch import to_prometheus

        hostname = args.publish_hostname or variable("OTEL_EXPORTER_PROMETHEUS_HOST") or "127.0.0.1"
        ports = (args.publish_port, _number("OTEL_EXPORTER_PROMETHEUS_PORT", 0, 0xFFFF), _DEFAULT_PORT)
        return to_prometheus.sink(hostname, next(port for port in ports if port is not None), interval)
    return nullcontext(to_terminal.publish)


def _gpu_source(args: argparse.Namespace, interval: float) -> AbstractContextManager[Source]:
    dcgm_flags = args.embedded or args.hostname or args.field_ids
    if args.source == "nvml" and dcgm_flags:
        raise InstrumentError("--hostname, --embedded and --field-ids are for DCGM. Drop them or --source nvml.")
    if args.source == "dcgm" or dcgm_flags or (args.source is None and variable("DCGM_HOSTNAME")):
        address = None if args.embedded else args.hostname or variable("DCGM_HOSTNAME") or "localhost"
        return from_dcgm.source(address, args.field_ids, interval)
    status = gpu.status()
    if not status.available:
        if args.source == "nvml":
            raise InstrumentError(f"cannot read GPUs: {status.reason}. Drop --source to watch the host alone.")
        _log.debug("no GPU readings: %s", status.reason)
    return nullcontext(from_nvml.read)
