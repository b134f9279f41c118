"""`instrument export`"""

from __future__ import annotations

import argparse
import sys

from instrument import _settings
from instrument._cli import _arguments
from instrument._errors import InstrumentError
from instrument._export import manual
from instrument._views.screen import progress_bar
from instrument._views.units import plural, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_run(parser)
    parser.add_argument(
        "--all",
        action="store_true",
        help="send every span, also those already accepted and those left to the program's own TracerProvider",
    )


def main(args: argparse.Namespace) -> int:
    folder = _arguments.run_folder(args.run)
    if not _settings.exporters("TRACES"):
        raise InstrumentError("no backend is named. Set OTEL_EXPORTER_OTLP_ENDPOINT, such as http://localhost:4318")
    with progress_bar("Exporting", after=0) as bar:
        result = manual.export(
            folder,
            everything=args.all,
            console=lambda text: sys.stdout.write(text) >= 0,
            progress=lambda done, total, spans: bar(done, total, f"{spans:,} spans"),
        )
    for problem in result.problems:
        print(f"instrument: not read: {printable(problem)}", file=sys.stderr)
    if result.unsent:
        print(
            f"instrument: sent {plural(result.accepted, 'span')}; {result.unsent:,} still unsent: {result.reason}",
            file=sys.stderr,
        )
        return 1
    print(
        f"Sent {plural(result.accepted, 'span')}." if result.accepted else "Nothing left to send.",
        file=sys.stderr,
    )
    return 0
