"""Chooses sources and publishers from the flags and the environment, and runs them."""

import argparse
import logging
import os
import sys
from contextlib import AbstractContextManager, nullcontext

from instrument import gpu
from instrument._errors import InstrumentError
from instrument._export.metrics import data
from instrument._settings import exporters, variable
from instrument._watch import from_dcgm, from_host, loop, to_otlp, to_terminal
from instrument._watch.loop import Publisher, Source

_log = logging.getLogger(__name__)

_DEFAULT_INTERVAL = 10.0
_DEFAULT_PORT = 8000
_EXPORTERS = {"otlp": "otlp", "prometheus": "prometheus", "console": "terminal"}


def run(args: argparse.Namespace) -> None:
    _start_logging(args.log_file, args.log_level)
    interval = args.interval or data.interval(_DEFAULT_INTERVAL)
    publishers = [_publisher(name, args, interval) for name in _publisher_names(args)]
    host: AbstractContextManager[Source] = nullcontext(from_host.HostSource().read)
    try:
        loop.run([host, _gpu_source(args, interval)], publishers, interval, args.count)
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


def _port() -> int:
    text = variable("OTEL_EXPORTER_PROMETHEUS_PORT")
    if text.isdecimal() and int(text) <= 0xFFFF:
        return int(text)
    if text:
        _log.warning("ignoring OTEL_EXPORTER_PROMETHEUS_PORT=%r: expected a whole number from 0 to 65535", text)
    return _DEFAULT_PORT


def _publisher_names(args: argparse.Namespace) -> list[str]:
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


def _publisher(name: str, args: argparse.Namespace, interval: float) -> AbstractContextManager[Publisher]:
    if name == "otlp":
        return to_otlp.publisher()
    if name == "prometheus":
        from instrument._watch import to_prometheus  # It loads the SDK, which the others do without.

        hostname = args.publish_hostname or variable("OTEL_EXPORTER_PROMETHEUS_HOST") or "127.0.0.1"
        return to_prometheus.publisher(hostname, _port() if args.publish_port is None else args.publish_port, interval)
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
    return nullcontext(from_host.read_gpus)
