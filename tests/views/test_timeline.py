"""`instrument timeline`, checked by Perfetto's own importer."""

import gzip
import json
import random
from array import array
from collections import Counter
from types import SimpleNamespace

import pytest

from instrument._cli._output import written
from instrument._views.layout import lanes
from tests.jobs import Job, named
from tests.views.terminal import in_terminal


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """Threads, overlapping coroutines, a pool, and a kill."""
    with Job(tmp_path_factory.mktemp("timeline")) as job:
        job.run(
            """
            import asyncio, multiprocessing
            from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

            @profile("work")
            def work(n): burn(0.002)

            @profile("fetch")
            async def fetch(n):
                with profile("wait"): await asyncio.sleep(0.002 * (n % 3 + 1))

            async def main(): await asyncio.gather(*map(fetch, range(9)))

            with instrument.ResourceMonitor(0.02), monitored("job", interval=0.02):
                with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
                    list(pool.map(instrument.bind(work), range(4)))
                with ThreadPoolExecutor(3, "loader") as pool:
                    list(pool.map(instrument.bind(work), range(6)))
                asyncio.run(main())
                mark("here", {"rate": float("nan")})
                with profile("task", {"name": 'quo"te\\n', "cname": "good", "x": float("inf"), "raw": b"\\xff"}): pass
                for _ in range(200):
                    with profile("short"): pass
                with profile("doomed"), profile("inner"):
                    wait_for(lambda: len(instrument.load().samples()) > 3 and instrument.load().readings)
                    os.kill(os.getpid(), signal.SIGKILL)
            """,
            status=-9,
        )
        job.wait_until_quiet()
        job.cli("timeline", "-o", "trace.json")
        yield job


def events_of(job, name="trace.json"):
    return json.loads((job.folder / name).read_text(), parse_constant=pytest.fail)["traceEvents"]


@pytest.mark.component
def test_perfetto_imports_every_span_without_an_error(busy):
    from tests.components.browser import perfetto_query

    recording = busy.load()
    errors, slices, flows, counters, threads = perfetto_query(
        busy.folder / "trace.json",
        [
            "select name, value from stats where value > 0 and (severity != 'info' or name like '%overlap%' "
            "or name like 'flow%' or name like 'json%')",
            "select s.name, s.dur, s.category, p.name as parent from slice s left join slice p on s.parent_id = p.id",
            "select a.name as source, b.name as target from flow join slice a on a.id = slice_out "
            "join slice b on b.id = slice_in",
            "select distinct name from counter_track",
            "select name from thread",
        ],
    )
    assert errors == []
    spans = [row for row in slices if row["category"] != "mark"]
    assert Counter(row["name"] for row in spans) == Counter(span.name for span in recording.spans)
    assert len(slices) - len(spans) == len(recording.marks) == 1
    assert {row["parent"] for row in spans if row["name"] == "wait"} == {"fetch"}
    assert [row["parent"] for row in spans if row["name"] == "inner"] == ["doomed"]
    short = sorted(span.end_time - span.start_time for span in recording.spans if span.name == "short")
    assert sorted(row["dur"] for row in spans if row["name"] == "short") == pytest.approx(short, abs=1)
    assert flows == [{"source": "job", "target": "work"}] * 4
    assert {"CPU (cores) value", "memory (bytes) value", "read (bytes/s) value"} <= {row["name"] for row in counters}
    assert {"MainThread", "MainThread · lane 2", "loader_0"} <= {row["name"] for row in threads}


def test_events_have_small_integer_tracks_names_ids_and_attributes(busy):
    events, recording = events_of(busy), busy.load()
    slices = {event["name"]: event for event in events if event["ph"] == "X"}
    assert all(0 < event["pid"] < 100 and 0 < event.get("tid", 1) < 100 for event in events)
    shown = slices['quo"te\n']
    assert (shown["cat"], shown["cname"], shown["args"]["x"]) == ("task", "good", "inf")
    assert shown["args"]["parent_id"] == slices["job"]["args"]["span_id"] == f"{named(recording, 'job').span_id:016x}"
    assert shown["args"]["trace_id"] == f"{named(recording, 'job').trace_id:032x}"
    assert slices["job"]["ts"] == 0
    assert slices["job"]["args"]["instrument.task.peak_memory"] == recording.task("job").usage.peak_memory
    assert {name for name, event in slices.items() if event["args"].get("killed")} == {"job", "doomed", "inner"}
    labels = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert all(any(f"{p.host} · job.py (pid {p.pid})" == label for label in labels) for p in recording.processes)


def test_gz_is_the_same_compressed(busy):
    busy.cli("timeline", "-o", "trace.json.gz")
    assert gzip.decompress((busy.folder / "trace.json.gz").read_bytes()) == (busy.folder / "trace.json").read_bytes()


@pytest.mark.slow
def test_a_short_span_late_in_a_long_run_keeps_its_nanoseconds(job):
    job.record("""
        from instrument._capture import engines
        now = time.time_ns()
        engines.record("first", now, now + 1)
        engines.record("late", now + 30 * 86_400 * 10**9 + 7, now + 30 * 86_400 * 10**9 + 130)
    """)
    job.cli("timeline", "-o", "trace.json")
    assert '"ts":2592000000000.007,"dur":0.123' in (job.folder / "trace.json").read_text()


@pytest.mark.component
def test_spans_that_were_killed_as_they_began_stay_under_their_parents(job):
    from tests.components.browser import perfetto_query

    code = """
        with profile("job"), profile("doomed"), profile("inner"):
            os.kill(os.getpid(), signal.SIGKILL)
        """
    job.run(code, {"INSTRUMENT_SAMPLER": "off"}, status=-9)
    job.cli("timeline", "-o", "trace.json")
    (slices,) = perfetto_query(job.folder / "trace.json", ["select name, depth from slice order by depth"])
    assert [(row["name"], row["depth"]) for row in slices] == [("job", 0), ("doomed", 1), ("inner", 2)]


def test_a_span_keeps_its_length_when_it_follows_a_sibling_at_once_or_outlives_its_parent(job):
    job.record("""
        from instrument._capture import engines
        with profile("parent"):
            now = time.time_ns()
            engines.record("first", now, now + 100)
            engines.record("second", now + 100, now + 300)
            engines.record("later", now + 60 * 10**9, now + 60 * 10**9 + 400)
    """)
    job.cli("timeline", "-o", "trace.json")
    lengths = {event["name"]: event["dur"] for event in events_of(job) if event["ph"] == "X"}
    assert (lengths["first"], lengths["second"], lengths["later"]) == (0.1, 0.2, 0.4)


@pytest.mark.parametrize("seed", range(20))
def test_spans_on_one_lane_never_cross(seed):
    draw, count = random.Random(seed), 80
    starts = [draw.randrange(60) for _ in range(count)]
    ends = [start + draw.choice([0, 1, 3, 10, 50]) for start in starts]
    columns = {"starts": starts, "ends": ends, "ids": range(1, count + 1), "parents": draw.choices(range(12), k=count)}
    table = SimpleNamespace(**{name: array("Q", values) for name, values in columns.items()})
    lane = array("I", [0] * count)
    assert lanes.assign(table, lanes.in_order(table, range(count)), lane) == max(lane) + 1
    pairs = [(a, b) for a in range(count) for b in range(count) if lane[a] == lane[b]]
    assert not [(a, b) for a, b in pairs if starts[a] < starts[b] < ends[a] < ends[b]]


def test_an_interrupted_file_leaves_the_earlier_one(tmp_path):
    (path := tmp_path / "trace.json").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), written(str(path)) as file:
        file.write("half")
        raise KeyboardInterrupt
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.slow
def test_long_work_shows_progress_on_a_terminal(job):
    job.record("for _ in range(300_000):\n    with profile('step'): pass")
    assert "Writing the timeline" in in_terminal(job, "timeline", "-o", "trace.json.gz")
