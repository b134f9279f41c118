"""Publish host and GPU readings to OTLP, Prometheus or the terminal."""

import argparse
import logging

from instrument._cli._arguments import checked
from instrument._settings import parse_duration

_LEVELS = ("critical", "error", "warning", "info", "debug")
# A DCGM field group holds 127, and a GPU's name and UUID take two.
_MAX_FIELDS = 125


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i", "--interval", type=checked(_interval), metavar="SECONDS", help="time between readings (default: 10)"
    )
    parser.add_argument("--count", type=_count, metavar="N", help="stop after N readings")

    to = parser.add_argument_group("where readings go")
    to.add_argument(
        "--to",
        action="append",
        choices=("otlp", "prometheus", "terminal"),
        help="may be repeated (default: what the OTEL_* variables, -p and -t ask for, else the terminal)",
    )
    to.add_argument(
        "-p", "--publish-port", type=_port, metavar="PORT", help="serve Prometheus on this port (default: 8000)"
    )
    to.add_argument(
        "-t",
        "--publish-hostname",
        type=_address,
        metavar="HOST",
        help="serve Prometheus on this address (default: 127.0.0.1; 0.0.0.0 is every interface)",
    )

    source = parser.add_argument_group("where GPU readings come from")
    source.add_argument(
        "--source", choices=("nvml", "dcgm"), help="default: dcgm with -n, -e, -f or DCGM_HOSTNAME, else nvml"
    )
    engine = source.add_mutually_exclusive_group()
    engine.add_argument(
        "-n",
        "--hostname",
        type=_address,
        metavar="HOST[:PORT]",
        help="DCGM's host engine (default: DCGM_HOSTNAME, else localhost)",
    )
    engine.add_argument("-e", "--embedded", action="store_true", help="run DCGM inside this process")
    source.add_argument(
        "-f", "--field-ids", type=_field_ids, metavar="ID,ID", help="DCGM fields to publish, such as 150,155"
    )

    log = parser.add_argument_group("logging")
    log.add_argument("--log-file", metavar="FILE", help="append the log here instead of to stderr")
    log.add_argument(
        "--log-level",
        type=_log_level,
        default=logging.INFO,
        metavar="LEVEL",
        help=f"{', '.join(_LEVELS)}, or 0 to 4 in that order (default: info)",
    )


def main(args: argparse.Namespace) -> int:
    from instrument._watch import plan  # Only now: every command loads this module for its flags.

    plan.run(args)
    return 0


def _whole(text: str, low: int, high: int, expected: str) -> int:
    if not (text.strip().isdecimal() and low <= int(text) <= high):
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
    return int(text)


def _count(text: str) -> int:
    return _whole(text, 1, 2**63, "a whole number above 0")


def _port(text: str) -> int:
    return _whole(text, 0, 0xFFFF, "a port from 1 to 65535, or 0 for any free one")


def _field_ids(text: str) -> list[int]:
    ids = list(dict.fromkeys(_whole(each, 1, 0xFFFF, "field ids such as 150,155") for each in text.split(",")))
    if len(ids) > _MAX_FIELDS:
        raise argparse.ArgumentTypeError(f"expected at most {_MAX_FIELDS} field ids, not {len(ids)}")
    return ids


def _address(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a host name or an address")
    return text.strip()


def _interval(text: str) -> float:
    if not 0.001 <= (seconds := parse_duration(text)) <= 86400:
        raise ValueError("expected from 1 ms to a day")
    return seconds


def _log_level(text: str) -> int:
    for number, name in enumerate(_LEVELS):
        if text.strip().lower() in (name, str(number)):
            return logging.CRITICAL - 10 * number
    raise argparse.ArgumentTypeError(f"expected {', '.join(_LEVELS)} or 0 to 4, not {text!r}")
