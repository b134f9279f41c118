"""Fuzzes the scanner and the fold: `python -m tests.fuzz.scanner --seconds 600`.

Every case is read by the compiled modules and by the same files as plain Python, and the two must agree. The cases
take turns: the fixture damaged; a made-up run, which must also give the totals that its spans add up to, with or
without folds or room for all its paths; that run damaged; and its checkpoint damaged. `--seed N --cases 1` repeats one.
"""

import argparse
import importlib
import importlib.util
import itertools
import json
import shutil
import sys
import tempfile
import time
import traceback
import zlib
from collections import defaultdict
from pathlib import Path
from random import Random
from types import SimpleNamespace

import instrument
from instrument._errors import InstrumentError
from instrument._journal import attributes, format, layout
from instrument._journal.retention import Retention
from instrument._recording.table import RowOptions
from tests.fuzz import mutate
from tests.journal import segments

PACKAGES = ("instrument._recording", "instrument._analysis")
MODULES = {
    "summary": "_analysis.summary",
    "run": "_recording.run",
    "fold": "_recording.fold",
    "walk": "_recording.scan.walk",
    "bounds": "_recording.scan.bounds",
}


def readers(plain):
    """A fresh copy of the reading modules."""
    before = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(PACKAGES)}
    for name in ("totals", "open_spans", "scanner") if plain else ():
        path = Path(instrument.__file__).parent / "_recording" / "scan" / f"{name}.py"
        spec = importlib.util.spec_from_file_location(f"instrument._recording.scan.{name}", path)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    found = {key: importlib.import_module(f"instrument.{name}") for key, name in MODULES.items()}
    sys.modules.update(before)
    return SimpleNamespace(**found)


def make_spans(random):
    """Trees across processes. A child mostly lies within its parent, but may outlive it or begin after its end."""
    spans, processes, length = [], random.randint(1, 4), random.choice([300, 100_000])
    wide = random.random() < 0.1
    for number in range(1, random.choice([5, 40, 900 if wide else 120])):
        parent = random.choice([None, *spans[:2], *([] if wide else spans[-3:])]) if number > 1 else None
        start = random.randint(parent.start + 1, parent.end + 20) if parent else random.randrange(1, length)
        most = length if number < 3 else length // (2000 if wide else random.choice([3, 30, 300]))
        process = parent.process if parent and random.random() < 0.7 else random.randrange(processes)
        name = random.choice("abcdefghijk"[: random.choice([2, 11])])
        span = SimpleNamespace(id=number, parent=parent, start=start, end=start + random.randint(1, most + 1))
        span.process, span.path = process, (*(parent.path if parent else ()), name)
        span.failed, span.cpu = random.random() < 0.1, random.choice([None, None, random.randrange(8) / 4])
        spans.append(span)
    return spans


def journal_of(spans, random):
    """The records of each segment, with the moment at which the next began."""
    events = sorted([*((span.start, 0, span.id, span) for span in spans), *((s.end, 1, s.id, s) for s in spans)])
    found, still_open, ended = [SimpleNamespace(parts=[], before=0)], {}, 0
    for when, ends, number, span in events:
        if not found[-1].parts or random.random() < 0.05:
            found += [SimpleNamespace(parts=[], before=ended)] if found[-1].parts else []
            found[-1].parts += [format.facts(format.PROCESS, when, 0, {}), *still_open.values()]
        parts = found[-1].parts
        if not ends:
            parent, values = span.parent.id if span.parent else 0, attributes.encode({"n": number})
            parts.append(still_open.setdefault(number, segments.begin(number, span.path[-1], parent, when, values)))
            continue
        if span.failed:
            parts.append(format.note(format.STATUS, when, number, f"error {number % 3}", flags=2))
        if span.cpu is not None:
            parts.append(format.numbers(format.USAGE, when, number, [1, 0, 0, span.cpu, 5, number]))
        parts.append(segments.end(number, when))
        del still_open[number]
        ended += 1
    return found


def write(folder, spans, random, damage=False):
    layout.make_run(str(folder))
    for process in sorted({span.process for span in spans}):
        end = 0
        for number, part in enumerate(journal_of([span for span in spans if span.process == process], random), 1):
            for _ in range(random.choice([0, 0, 1, 5]) * damage):
                mutate.change_records(random, part.parts)
            data = segments.segment(part.parts, spans_before=part.before, previous_end=end)
            end = format.end_of_records(data)
            if damage and random.random() < 0.2:
                data = mutate.change_bytes(random, data)
            if not damage or random.random() > 0.1:
                Path(layout.segment_path(str(folder), f"p-{process:016x}", number)).write_bytes(data)


def added_up(spans):
    """By path: count, errors, total and self nanoseconds, CPU time and the longest call."""
    children, totals = defaultdict(list), defaultdict(lambda: [0] * 6)
    for span in sorted(spans, key=lambda span: span.start):
        children[span.parent and span.parent.id].append(span)
    for span in spans:
        covered, reached, took = 0, span.start, span.end - span.start
        for child in children[span.id]:
            covered += max(0, min(child.end, span.end) - max(reached, child.start))
            reached = max(reached, child.end)
        *sums, longest = totals[span.path]
        added = (1, span.failed, took, took - covered, span.cpu or 0)
        totals[span.path] = [*map(sum, zip(sums, added, strict=True)), max(longest, took)]
    return dict(totals)


def totals_of(reader, folder):
    summary = reader.summary.summarize(reader.run.Run(str(folder)))
    assert not (summary.lost or summary.problems or summary.uncounted), (summary.lost, summary.problems)
    return figures_of(summary)


def figures_of(summary):
    return {
        node.path: [
            *(node.count, node.errors, node.total_ns, node.self_ns if node.self_whole else None),
            *(node.usage.cpu_time if node.usage else 0, round(node.slowest[0].duration * 1e9)),
        ]
        for node in summary.root.walk()
    }


def by_level(totals):
    """The sums of the paths of each length."""
    levels = defaultdict(list)
    for path, row in totals.items():
        levels[len(path)].append(row[:5])
    return {length: [*map(sum, zip(*rows, strict=True))] for length, rows in levels.items()}


def check_bounded(reader, folder, spans, most):
    """With room for few paths, each level still adds up, each path that stays is whole, and each row has its own."""
    truth, run = added_up(spans), reader.run.Run(str(folder), reader.bounds.Bounds(paths=most))
    reader.walk._CHECK_EVERY = 0
    summary = reader.summary.summarize(run, rows=RowOptions())
    found = figures_of(summary)
    assert len(found) <= max(most, *map(len, truth))
    assert by_level(found) == by_level(truth), "a level is wrong"
    assert all(truth[path] == row for path, row in found.items() if "(other)" not in path), "a path is not whole"
    for tables in ([summary.table], summary.batches()):
        paths = {table.ids[row]: table.path(row) for table in tables for row in range(len(table))}
        assert paths == {span.id: span.path for span in spans}, "a row has the wrong path"


def described(span):
    return span.name, span.span_id, span.start_time, span.end_time, span.status, span.attributes


def everything(reader, folder):
    """All that a reading finds, as text, since NaN is unequal to itself."""
    try:
        summary = reader.summary.summarize(run := reader.run.Run(str(folder)))
    except InstrumentError as error:
        return str(error)
    found = [
        summary.count,
        summary.dropped,
        summary.lost,
        summary.problems,
        summary.ends,
        summary.peaks,
        summary.shifts,
    ]
    found += [*map(described, summary.unended), *run.samples()]
    for node in summary.root.walk():
        found += [node.path, node.count, node.errors, node.killed, node.open, node.total_ns, node.self_ns, node.usage]
        found += [
            node.self_whole,
            *map(node.spread, ("time", "cpu_time", "peak_memory")),
            *map(described, node.slowest),
        ]
        found += [(kind, each.count, each.own, described(each.span)) for kind, each in node.failures.items()]
    for batch in summary.batches():
        found += [*batch.numbers, [(batch.path(row), described(batch.span(row))) for row in range(len(batch))]]
    return repr(found)


def fold_and_drop(reader, folder, moments):
    """Fold up to each moment, and remove all that the cap could then take."""
    for moment in moments:
        reader.fold.time = SimpleNamespace(time_ns=lambda: segments.ANCHOR + moment)  # noqa: B023
        assert reader.fold.fold(str(folder), Retention(str(folder.parent), 1 << 30), lag=0)
        for name, first in layout.read_json(str(folder / layout.FOLDED)).items():
            for number in layout.journals(str(folder))[name][:-1]:
                if number < first:
                    layout.remove(layout.segment_path(str(folder), name, number))


def damage_checkpoint(path, random):
    values = json.loads(zlib.decompress((data := path.read_bytes())[8:]))
    for _ in range(random.randint(1, 3)):
        holder, key = values, random.choice(["spans", "spans", "spans", "journals", *values])
        while isinstance(inner := holder[key], dict | list) and inner and random.random() < 0.95:
            holder, key = inner, random.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        holder[key] = random.choice([mutate.json_value(random), random.choice(mutate.INTEGERS), random.randrange(3)])
    path.write_bytes(data[:8] + zlib.compress(json.dumps(values).encode()))


def read_case(number, files, reader, folder):
    random, kind = Random(number), number % 4
    shutil.rmtree(folder, ignore_errors=True)
    if kind == 0:
        folder.mkdir()
        for name, data in mutate.mutate(random, files).items():
            (folder / name).write_bytes(data)
        return everything(reader, folder)
    write(folder, spans := make_spans(random), random, damage=kind == 2)
    moments = sorted(random.choices([span.end for span in spans], k=random.randint(1, 3)))
    before = everything(reader, folder)
    if kind == 1:
        assert totals_of(reader, folder) == added_up(spans), "the totals are wrong"
        check_bounded(reader, folder, spans, random.choice([2, 8, 30]))
    reader.fold._BOUNDS = reader.bounds.Bounds(paths=(most_paths := random.choice([8, 30, 10_000, 10_000])))
    fold_and_drop(reader, folder, moments)
    if kind == 1:
        view = dict if most_paths == 10_000 else by_level
        assert view(totals_of(reader, folder)) == view(added_up(spans)), "the totals are wrong after a fold"
    if kind == 3:
        damage_checkpoint(folder / layout.FOLD, random)
    return before + everything(reader, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--cases", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    twins, files = (readers(plain=False), readers(plain=True)), mutate.seed()
    failures, done, deadline = set(), 0, time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as scratch:
        for number in itertools.islice(itertools.count(args.seed), args.cases):
            try:
                compiled, plain = (read_case(number, files, reader, Path(scratch, "run")) for reader in twins)
                at = next((at for at, pair in enumerate(zip(compiled, plain, strict=False)) if len(set(pair)) > 1), 0)
                assert compiled == plain, f"{compiled[max(0, at - 80) : at + 80]}\n{plain[max(0, at - 80) : at + 80]}"
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                if (place := (type(error), frame.filename, frame.lineno)) not in failures:
                    failures.add(place)
                    print(f"--seed {number}\n{traceback.format_exc(-4)}", flush=True)
            done += 1
            if time.monotonic() > deadline:
                break
    print(f"{done} cases, {len(failures)} distinct failures, {time.process_time():.0f} s of CPU")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
