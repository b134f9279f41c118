"""`instrument export`"""

from __future__ import annotations

import argparse
import sys

from instrument import _settings
from instrument._cli import _arguments
from instrument._errors import InstrumentError
from instrument._export import manual
from instrument._units import plural, printable
from instrument._views.progress import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_run(parser)
    parser.add_argument(
        "--all",
        action="store_true",
        help="send every span, also those already accepted and those left to the program's own TracerProvider",
    )


def main(args: argparse.Namespace) -> int:
    folder = _arguments.run_folder(args.run)
    if not _settings.exporting():
        raise InstrumentError("no backend is named. Set OTEL_EXPORTER_OTLP_ENDPOINT, such as http://localhost:4318")
    with progress_bar("Exporting", after=0) as bar:
        result = manual.export(
            folder,
            everything=args.all,
            console=lambda text: sys.stdout.write(text) >= 0,
            progress=lambda done, total, spans: bar(done, total, plural(spans, "span")),
        )
    notes = [f"not read: {problem}" for problem in result.problems]
    if result.dropped:
        notes.append(f"the recording no longer holds {plural(result.dropped, 'span')} that had not been sent")
    if result.unnoted:
        notes.append("cannot write to the recording, so another export of it will send the same again")
    if result.withheld:
        whose = "1 process" if result.withheld == 1 else f"{result.withheld:,} processes"
        notes.append(f"the spans of {whose} wait for another destination. Export again with its variables")
    sent = plural(result.accepted, "span")
    if result.points:
        sent += f" and {plural(result.points, 'metric point')}"
    if result.unsent:
        notes.append(f"sent {sent}; {plural(result.unsent, 'span')} still unsent: {result.reason}")
    elif result.metrics_problem:
        notes.append(f"sent {sent}; some metrics are still unsent: {result.metrics_problem}")
    for note in notes:
        print(f"instrument: {printable(note)}", file=sys.stderr)
    if result.unsent or result.metrics_problem:
        return 1
    print(f"Sent {sent}." if result.accepted or result.points else "Nothing left to send.", file=sys.stderr)
    return 0
