"""`instrument report`: in a terminal, as JSON and as CSV."""

import csv
import io
import json
import random
import re
import sys

import pytest

from instrument import Usage
from instrument import _units as units
from instrument._analysis import summary
from instrument._analysis.totals import combine
from instrument._recording.run import Run
from tests.jobs import Job, MiB, named
from tests.journal import segments
from tests.views.terminal import in_terminal

# Spans with given times, so that sums can be exact.
TIMED = """
from instrument._capture import engines
from instrument._capture import spans
T0 = time.time_ns()
at = lambda ms: T0 + ms * 1_000_000

class timed:
    def __init__(self, name, start, end):
        self.span, self.end = profile(name), at(end)
        spans.details_of(self.span).start_time = at(start)
    def __enter__(self):
        return self.span.__enter__()
    def __exit__(self, *error):
        self.span.end(self.end)
        self.span.__exit__(*error)
"""


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("report")) as job:
        job.record("""
            @monitored
            def fit(size):
                data = hold(size)
                open("out", "wb").write(b"x" * 1000)
                with profile("step"): burn(0.02)
            with profile("job"):
                fit(40), fit(10)
                for name in ["=1+1", "a;@b", "\\x1b[2Jred\\n[bold]", "宽" * 60]:
                    with profile(name): pass
                try:
                    with profile("fails"): 1 / 0
                except ZeroDivisionError: pass
                with profile("many"):
                    for n in range(50):
                        with profile(f"item {n}"): pass
        """)
        yield job


@pytest.mark.slow
def test_json_sums_times_and_bytes_and_takes_the_largest_peak(varied):
    rows, calls = varied.report(), [span.usage for span in varied.load().tasks]
    fit = rows["job/fit"]
    assert (fit["count"], fit["errors"], fit["killed"]) == (2, 0, 0)
    assert fit["usage"]["cpu_time"] == pytest.approx(sum(usage.cpu_time for usage in calls))
    assert fit["usage"]["peak_memory"] == calls[0].peak_memory > calls[1].peak_memory + 25 * MiB
    assert fit["usage"]["write_bytes"] == 2000
    assert fit["self_time"] == pytest.approx(fit["total_time"] - rows["job/fit/step"]["total_time"])
    assert (rows["job"]["usage"], rows["job/fails"]["errors"]) == (None, 1)
    assert rows["job"]["total_time"] == named(varied.load(), "job").duration


@pytest.mark.slow
def test_piped_it_is_plain_and_fits_80_columns(varied):
    from rich.cells import cell_len

    short, text = varied.cli("report").stdout, varied.cli("report", "--under", "job").stdout
    assert all(line.isprintable() and cell_len(line) <= 80 for line in (short + text).splitlines())
    assert "\\x1b[2Jred\\n[bold]" in text
    assert "fails (failed)" in text
    assert units.size(varied.report()["job/fit"]["usage"]["peak_memory"]) in short
    assert "GPU" not in short + text
    assert text.count("item ") == 20
    assert "… 30 more" in text
    assert varied.cli("report", "--full").stdout.count("item ") == 50
    assert varied.cli("report", env={"PYTHONIOENCODING": "ascii"}).stdout.isascii()


@pytest.mark.slow
def test_a_terminal_gets_colour_unless_no_color_is_set(varied):
    coloured = in_terminal(varied, "report")
    assert "\x1b[1m" in coloured
    assert "\x1b[2J" not in coloured
    assert "\x1b" not in in_terminal(varied, "report", env={"NO_COLOR": "1"})


@pytest.mark.slow
def test_csv_agrees_with_json_and_holds_no_formula(varied):
    text = varied.cli("report", "--csv").stdout
    rows = {row["path"]: row for row in csv.DictReader(io.StringIO(text))}
    assert len(rows) == len(varied.report())
    assert int(rows["job > fit"]["peak_memory"]) == varied.report()["job/fit"]["usage"]["peak_memory"]
    assert rows["job"]["peak_memory"] == ""
    assert rows["job > =1+1"]["name"] == "'=1+1"
    for separator in ",;":
        cells = [cell for line in csv.reader(io.StringIO(text), delimiter=separator) for cell in line]
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@\t"))]


def test_self_time_counts_overlapping_children_once_and_only_within_the_parent(job):
    job.record(f"""{TIMED}
with timed("parent", 0, 100):
    for start, end in [(10, 40), (20, 50), (30, 35), (90, 300)]:
        engines.record("child", at(start), at(end))
""")
    rows = job.report()
    assert (rows["parent"]["total_time"], rows["parent"]["self_time"]) == (0.1, 0.05)
    assert rows["parent/child"]["total_time"] == 0.275
    assert rows["parent/child"]["spread"]["time"] | {"stdev": 0} == dict(
        min=0.005, median=0.03, p95=0.21, p99=0.21, max=0.21, stdev=0
    )


@pytest.mark.slow
def test_nesting_past_the_limit_is_folded_and_still_counted(job):
    job.record("""
        import contextlib
        with contextlib.ExitStack() as stack:
            for _ in range(3000): stack.enter_context(profile("r"))
    """)
    rows = json.loads(job.cli("report", "--json").stdout)["spans"]
    assert (len(rows), sum(row["count"] for row in rows)) == (1000, 3000)
    assert all(len(line) <= 80 for line in job.cli("report").stdout.splitlines())
    assert len(job.cli("report").stdout.splitlines()) < 25


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["report"], "no recording in ./.instrument. Make one with: instrument run"),
        (["report", "nope"], "instrument runs"),
        (["report", "--nope"], "instrument report --help"),
        (["nope"], "instrument --help"),
    ],
)
def test_an_error_is_one_line_with_a_remedy(job, arguments, remedy):
    (line,) = job.cli(*arguments, status=2).stderr.splitlines()
    assert remedy in line


@pytest.mark.slow
def test_options_that_do_not_apply_to_the_run_say_why(varied):
    assert "torchrun" in varied.cli("report", "--by", "rank", status=2).stderr
    assert "integration" in varied.cli("report", "--graph", "g.dot", status=2).stderr
    assert "no/such" in varied.cli("timeline", "-o", "no/such/file.json", status=2).stderr


def test_units():
    seconds = [0, 4e-8, 999.6e-6, 0.0123, 1.5, 99.96, 3599.6, 90_000]
    assert list(map(units.duration, seconds)) == [
        *["0 s", "40 ns", "1.00 ms", "12.3 ms", "1.50 s", "1m 40s", "1h 00m", "25h 00m"]
    ]
    assert list(map(units.size, [None, 999, 1000, 1023 * 1024, 3 << 30])) == [
        *["-", "999 B", "0.98 KiB", "1.00 MiB", "3.00 GiB"]
    ]


@pytest.mark.parametrize("seed", range(30))
def test_covered_time_is_the_union_of_the_children_in_any_order(seed, tmp_path):
    draw, count = random.Random(seed), 25
    starts = draw.choices(range(50), k=count)
    ends = [start + draw.randrange(30) for start in starts]
    parents = [draw.randrange(-1, min(4, row)) for row in range(count)]
    records = {
        row: [segments.begin(row + 1, str(row), parents[row] + 1, starts[row]), segments.end(row + 1, end)]
        for row, end in enumerate(ends)
    }
    shuffled = [records[row].pop(0) for row in draw.sample([*records] * 2, 2 * count)]
    found = summary.summarize(Run(str(segments.write_run(tmp_path, shuffled))))
    nodes = {int(node.name): node for node in found.root.walk()}
    moments = [set(range(start, end)) for start, end in zip(starts, ends, strict=True)]
    assert [int(nodes[row].parent.name or -1) for row in range(count)] == parents
    assert [round((nodes[row].total_time - nodes[row].self_time) * 1e9) for row in range(count)] == [
        len(own & set().union(*(moments[child] for child in range(count) if parents[child] == row)))
        for row, own in enumerate(moments)
    ]


@pytest.mark.slow
def test_output_that_is_closed_or_cannot_hold_a_name_is_no_crash(job):
    job.record('with profile("数"): pass')
    assert "\\u6570" in job.cli("report", "--csv", env={"PYTHONIOENCODING": "cp1252"}).stdout
    assert job.command(["sh", "-c", '"$0" -m instrument report >&-', sys.executable]).stderr == ""


def test_the_energy_of_calls_that_shared_a_gpu_is_not_added_up():
    alone, beside = (Usage(gpu_energy=10.0, overlapped=overlapped) for overlapped in (False, True))
    assert (combine([alone, alone]).gpu_energy, combine([beside, beside]).gpu_energy) == (20, None)


@pytest.mark.slow
def test_the_paths_that_it_shows_can_be_typed(job):
    job.record(
        """
        for part in "ab":
            with profile(part), monitored("fit"): assert part == "a"
        """,
        status=1,
    )
    text = job.cli("report", "--full").stdout
    assert text.startswith("Failed in b/fit\n")
    assert "\na/fit " in text
    assert "1 span\n" in job.cli("report", "--under", "a/fit").stdout


def test_a_run_with_many_paths_keeps_its_longest_and_says_how_to_see_the_rest(job):
    job.record("""
        for outer in range(10):
            with profile(f"part {outer}"):
                for inner in range(10):
                    with profile(f"step {inner}"): time.sleep(0.1 * (outer == inner == 9))
    """)
    text = job.cli("report").stdout
    assert len(text.splitlines()) < 25
    assert "step 9" in text and re.search(r"--full adds .*\d+ more spans", text.splitlines()[-1])


def test_one_of_a_kind_is_singular(job):
    assert repr(job.record('with profile("only"): pass')).endswith(": 1 span, 1 process>")
