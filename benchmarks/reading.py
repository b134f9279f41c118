"""Reading large recordings and many runs, as whole commands. The peer is DuckDB, on the same spans as Parquet.

`python benchmarks/reading.py 0.1` runs it at a tenth of the size.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import clean_environment, print_table
from views import JOB

TASKS = """
import sys
from instrument import monitored

with monitored("job"):
    for _ in range(int(sys.argv[1])):
        with monitored("task"): pass
"""
DUCKDB = """
import duckdb, json
print(json.dumps(duckdb.sql('''
    select path, count(*), sum(duration), min(duration), quantile_disc(duration, [0.5, 0.95, 0.99]), max(duration),
        stddev(duration)
    from 'spans.parquet' group by path
''').fetchall()))
"""
# Another process, since a child's peak memory starts from its parent's.
PERCENTILES = """
import json, math, numpy
from instrument._analysis.summary import summarize
from instrument._journal import layout
from instrument._recording.run import Run

times = {}
for batch in summarize(Run(layout.find_run("runs", None))).batches():
    durations = numpy.array(batch.ends) - numpy.array(batch.starts)
    nodes = numpy.array(list(map(id, batch.nodes)))
    for node in set(batch.nodes):
        times.setdefault("/".join(node.path), []).append(durations[nodes == id(node)])
exact = lambda parts: numpy.quantile(numpy.concatenate(parts), [0.5, 0.95, 0.99], method="inverted_cdf") / 1e9
print(json.dumps({path: list(exact(parts)) for path, parts in times.items()}))
"""
COUNT_OPENS = """
import sys
from instrument._cli import main

opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
assert main(sys.argv[2:]) == 0
print(sum(path.endswith(".seg") and sys.argv[1] not in path for path in opened))
"""
REPORT = ["-m", "instrument", "report"]
MiB = 1 << 20


def run(folder, *arguments, python=sys.executable):
    """CPU seconds, peak bytes and the output of one Python command."""
    environment = clean_environment(folder, INSTRUMENT_MAX_SIZE="100G")
    with tempfile.TemporaryFile() as output:
        command = subprocess.Popen([python, *map(str, arguments)], cwd=folder, env=environment, stdout=output)
        _, status, used = os.wait4(command.pid, 0)
        assert status == 0, arguments
        output.seek(0)
        return used.ru_utime + used.ru_stime, used.ru_maxrss * 1024, output.read()


def best(folder, *arguments, tries=3):
    return min(run(folder, *arguments) for _ in range(tries))


def worst_percentile(folder):
    """The largest relative error of a median, p95 or p99."""
    exact = json.loads(run(folder, "-c", PERCENTILES)[2])
    rows = json.loads(run(folder, *REPORT, "--json")[2])["spans"]
    return max(
        abs(row["spread"]["time"][name] / true - 1)
        for row in rows
        for name, true in zip(("median", "p95", "p99"), exact["/".join(row["path"])], strict=True)
    )


def against_duckdb(folder, count, earlier):
    """`earlier` is the Python of an environment with another release, or None."""
    commands = {
        "`report --json`": [*REPORT, "--json"],
        "`report --html`": [*REPORT, "--html", "report.html"],
        "`spans -o FILE.parquet`": ["-m", "instrument", "spans", "-o", "spans.parquet"],
    }
    # They take turns, since a virtual machine's speed changes from one second to the next.
    tries = defaultdict(list)
    for _ in range(7):
        for name, command in commands.items():
            tries["ours", name].append(run(folder, *command))
            if earlier:
                tries["earlier", name].append(run(folder, *command, python=earlier))
        tries["duckdb"].append(run(folder, "-c", DUCKDB))
    ours = {name: min(tries["ours", name]) for name in commands}
    duckdb, _, groups = min(tries["duckdb"])
    counts = {"/".join(row["path"]): row["count"] for row in json.loads(ours["`report --json`"][2])["spans"]}
    assert counts == {path: calls for path, calls, *_ in json.loads(groups)}
    rows = []
    for name, (seconds, peak, _) in ours.items():
        rows.append([name, f"{seconds:.2f} s", f"{peak / MiB:.0f} MiB", f"{seconds / duckdb:.1f}"])
        if earlier:
            before = min(tries["earlier", name])[0]
            rows[-1] += [f"{before:.2f} s", f"{seconds / before:.2f}"]
    headings = [f"{count:,} spans", "CPU", "peak memory", f"against DuckDB's {duckdb:.2f} s"]
    print_table(headings + (["the other release", "against that"] if earlier else []), rows)


def many_runs(folder, count):
    """Copies of one real run. Reading them must not open a journal."""
    run(folder, "-m", "instrument", "run", "-q", "--", sys.executable, "-c", JOB, 10_000)
    (first,) = Path(folder, "runs").glob("*/")
    run(folder, "-m", "instrument", "runs")
    for number in range(count - 1):
        shutil.copytree(first, copy := first.with_name(f"earlier-{number}"), copy_function=os.link)
        for name, field, earlier in (("run.json", "started", 10**9), ("summary.json", "start_time", 1)):
            values = json.loads((copy / name).read_text())
            (copy / name).unlink()
            (copy / name).write_text(json.dumps(values | {field: values[field] - (number + 1) * earlier}))
    rows = []
    for command in ("runs", "report"):
        seconds, _, output = best(folder, "-c", COUNT_OPENS, first.name, command)
        rows.append([f"`{command}`", f"{seconds:.2f} s", output.split()[-1].decode()])
    print_table([f"among {count:,} runs", "CPU", "files of other runs' journals opened"], rows)


def main(scale, against, peer_only):
    rows = []
    for kind, job, counts in (("spans", JOB, (1e6, 1e7)), ("tasks", TASKS, (1e5, 1e6))):
        for count in (math.ceil(count * scale) for count in counts):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                run(folder, "-c", job, count)
                if not rows:
                    against_duckdb(folder, count, against)
                if peer_only:
                    return
                seconds, peak, _ = best(folder, *REPORT, tries=2)
                figures = f"{seconds:.2f} s", f"{seconds / count * 1e6:.2f} µs", f"{peak / MiB:.0f} MiB"
                rows.append([f"{count:,} {kind}", *figures, f"{worst_percentile(folder):.2%}"])
                print(*rows[-1], sep=", ", flush=True)
                if len(rows) == 2:
                    seconds, peak, _ = run(folder, "-m", "instrument", "spans", "-o", "spans.parquet")
                    print(f"`spans -o` of them: {seconds:.1f} s, {peak / MiB:.0f} MiB (target: under 500)", flush=True)
    print()
    print_table(["`report` on", "CPU", "for each", "peak memory (< 250 MiB)", "percentiles off by (< 1%)"], rows)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        many_runs(folder, math.ceil(1000 * scale))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scale", nargs="?", type=float, default=1.0)
    parser.add_argument("--against", metavar="PYTHON", help="also time the release that this Python has installed")
    parser.add_argument("--peer-only", action="store_true", help="stop after the table against DuckDB")
    main(**vars(parser.parse_args()))
