"""Fuzzes everything that reads a recording: `python -m tests.fuzz.recordings --seconds 600`.

A case fails if it raises anything but a one-line refusal, lets a control character through to the terminal, gives
JSON or OTLP that does not parse, uses 10 s of CPU, or takes the process past 1 GiB. `--seed N --cases 1` repeats one.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from random import Random

import psutil
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import instrument
from instrument import _cli
from instrument._errors import InstrumentError
from instrument._export import manual
from instrument._export.otlp import resource as otlp_resource
from instrument._export.spans import protobuf as otlp
from instrument._export.spans.shape import Limits
from tests.fuzz import mutate
from tests.journal.test_format_1 import FIXTURE

CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\ud800-\udfff]")


class Hang(BaseException):
    pass


def command(*arguments):
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        status = _cli.main(list(map(str, arguments)))
    assert status == 0 or (status == 2 and errors.getvalue().count("\n") == 1), errors.getvalue()
    assert not CONTROL.search(out.getvalue() + errors.getvalue()), "a control character was printed"
    return out.getvalue() if status == 0 else None


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def load(folder):
    with contextlib.suppress(InstrumentError):
        recording = instrument.load(folder)
        for span in recording.spans:
            repr((span, span.attributes, span.events, span.links, span.usage and recording.samples(span)))
        repr((recording.marks, recording.processes, recording.readings))
        for process in recording.processes:
            spans = [span for span in recording.spans if span.process is process]
            request = otlp.encode(otlp_resource.attributes(process, recording.id), spans, Limits.from_environment())
            groups = ExportTraceServiceRequest.FromString(request).resource_spans
            assert sum(len(scope.spans) for group in groups for scope in group.scope_spans) == len(spans)


def report(folder):
    command("report", folder, "--full")


def report_json(folder):
    if text := command("report", folder, "--json"):
        strict_json(text)


def timeline(folder):
    if command("timeline", folder, "-o", output := folder.parent / "timeline.json") is not None:
        strict_json(output.read_text())


def top(folder):
    command("top", folder, "--once")
    command("top", folder, "--stacks")


def diff(folder):
    command("diff", FIXTURE / "recording", folder)


def html(folder):
    command("report", folder, "--html", folder.parent / "report.html")


def export(folder):
    with contextlib.suppress(InstrumentError):
        result = manual.export(str(folder), everything=True, console=lambda text: True, progress=lambda *_: None)
        assert not result.unsent, result.reason


ALWAYS = (load, report, report_json)
IN_TURN = (timeline, top, diff, html, export)


def run_case(number, files, folder):
    """The failures of one case, by where they happened."""
    for path in folder.iterdir():
        path.unlink()
    for name, data in mutate.mutate(Random(number), files).items():
        (folder / name).write_bytes(data)
    for target in (*ALWAYS, IN_TURN[number % len(IN_TURN)]):
        try:
            signal.setitimer(signal.ITIMER_PROF, 10)
            target(folder)
        except (Exception, Hang) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            yield (type(error), place.filename, place.lineno), f"--seed {number}\n{traceback.format_exc(-5)}"
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--cases", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    def hang(*_):
        raise Hang

    os.environ.update(OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="console")
    signal.signal(signal.SIGPROF, hang)
    cap = psutil.Process().memory_info().data + (1 << 30)  # Free-threaded Python starts with 1 GiB reserved.
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    files, failures, done, deadline = mutate.seed(), set(), 0, time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "run").mkdir()
        for number in itertools.islice(itertools.count(args.seed), args.cases):
            for place, text in run_case(number, files, folder):
                if place not in failures:
                    failures.add(place)
                    print(text, flush=True)
            done += 1
            if time.monotonic() > deadline:
                break
    print(f"{done} cases, {len(failures)} distinct failures, {time.process_time():.0f} s of CPU")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
