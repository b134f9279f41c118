"""`load()` as data-frame rows."""

import functools
import json
import sys

import pytest

from instrument import Usage
from tests.jobs import Job
from tests.missing import need_module
from tests.stacks.programs import need_reader, unedited

# The first task, the first failure and the first engine task all come after Polars has chosen its types.
PROGRAM = """
    with profile("job", {"size": 1, "raw": b"\\xff", "odd": "\\ud800"}):
        for _ in range(300):
            with profile("step", {"size": "large"}):
                pass
        with monitored("fit", interval=0.01):
            wait_for(lambda: len(instrument.load().samples()) > 2)
        engine = {"name": "dask", "task_id": "inc-1", "try": 2, "worker": "w0"}
        try:
            with monitored("inc", attributes={f"instrument.engine.{k}": v for k, v in engine.items()}):
                raise KeyError
        except KeyError:
            pass
        with profile("last"):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("rows")) as job:
        job.run(PROGRAM, {"RANK": 3, "PARSL_WORKER_BLOCK_ID": "b1"}, status=-9)
        job.wait_until_quiet()
        return job.load(), job.report()


@pytest.mark.slow
def test_a_row_says_what_its_span_says(recorded):
    recording, _ = recorded
    rows, fit = {row["name"]: row for row in recording.rows()}, recording.task("fit")
    assert rows["fit"] == vars(fit.usage) | {
        "run_id": recording.id,
        "name": "fit",
        "path": "job/fit",
        "trace_id": f"{fit.trace_id:032x}",
        "span_id": f"{fit.span_id:016x}",
        "parent_id": rows["job"]["span_id"],
        "task_id": f"{fit.span_id:016x}",
        "try": 0,
        "host": fit.process.host,
        "pid": fit.process.pid,
        "rank": 3,
        "worker": None,
        "block_id": "b1",
        "thread": "MainThread",
        "start_time": fit.start_time,
        "end_time": fit.end_time,
        "duration": fit.duration,
        "status": "ok",
        "error_type": None,
        "attributes": "{}",
    }
    inc = [rows["inc"][key] for key in ("task_id", "try", "worker", "status", "error_type")]
    assert inc == ["inc-1", 2, "w0", "error", "KeyError"]
    assert (rows["last"]["status"], rows["job"]["parent_id"], rows["step"]["task_id"]) == ("killed", None, None)
    assert {rows["step"][field] for field in vars(Usage())} == {None}
    assert json.loads(rows["step"]["attributes"]) == {"size": "large"}


def test_rows_are_in_order_of_time(recorded):
    recording, _ = recorded
    assert [row["span_id"] for row in recording.rows()] == [f"{span.span_id:016x}" for span in recording.spans]
    for times in ([row["start_time"] for row in recording.rows()], [row["time"] for row in recording.sample_rows()]):
        assert times == sorted(times)


@pytest.mark.slow
def test_a_recording_stays_as_it_was_loaded_while_the_program_goes_on(job):
    need_module("plotly")
    code = """
        import re
        with monitored("job", interval=0.01):
            with profile("early"):
                mark("early mark")
                wait_for(lambda: instrument.load().samples())
            recording, loaded = instrument.load(), time.time_ns()
            for _ in range(777):
                with profile("later"):
                    mark("later mark")
            wait_for(lambda: instrument.load().samples()[-1].time > loaded)
        page = re.sub(r"<script>.*?</script>", "", recording._repr_html_(), flags=re.DOTALL)
        assert "early mark" in page and "2 spans" in page and "later mark" not in page and ">later<" not in page
        assert [(row["name"], row["status"]) for row in recording.rows()] == [("job", "open"), ("early", "ok")]
        assert recording.samples()[-1].time <= loaded
    """
    job.run(code)


@pytest.mark.slow
def test_the_page_of_a_loaded_recording_has_no_later_stacks(job):
    need_module("plotly")
    need_reader()
    code = """
        import instrument
        def sampled_early(): until_seen()
        def sampled_later(): until_seen()
        with instrument.monitored("job"):
            sampled_early()
            recording = instrument.load()
            sampled_later()
        page = recording._repr_html_()
        assert ("sampled_early" in page, "sampled_later" in page) == (True, False)
    """
    job.command([sys.executable, unedited(job, code)])


def test_rows_agree_with_the_report(recorded):
    recording, report = recorded
    rows = recording.rows()
    assert sorted(row["span_id"] for row in rows) == sorted(f"{span.span_id:016x}" for span in recording.spans)
    assert {row["path"] for row in rows} == set(report)
    for path, expected in report.items():
        assert sum(row["duration"] for row in rows if row["path"] == path) == pytest.approx(expected["total_time"])


def test_the_sample_rows_of_a_task_run_from_its_first_record_to_its_last(recorded):
    recording, _ = recorded
    fit = recording.task("fit")
    rows = recording.sample_rows(fit)
    assert [(row["time"], row["memory"]) for row in rows] == [(s.time, s.memory) for s in recording.samples(fit)]
    assert len(rows) > 2 and {(row["pid"], row["rank"]) for row in rows} == {(fit.process.pid, 3)}


def test_a_run_with_no_spans_has_no_rows(job):
    recording = job.record("mark('only this')", {"INSTRUMENT_SAMPLER": "off"})
    assert (recording.rows(), recording.sample_rows()) == ([], [])


@pytest.mark.component
def test_pandas_and_polars_take_the_rows_directly(recorded):
    need_module("pandas")
    need_module("polars")
    import pandas
    import polars

    recording, _ = recorded
    peak = max(task.usage.peak_memory for task in recording.tasks)
    polars_frame = functools.partial(polars.DataFrame, infer_schema_length=None)
    for frame in (pandas.DataFrame, polars_frame):
        spans, samples = frame(recording.rows()), frame(recording.sample_rows())
        assert (len(spans), spans["peak_memory"].max()) == (len(recording.spans), peak)
        assert spans["start_time"].min() == recording.spans[0].start_time
        assert samples["memory"].max() == max(sample.memory for sample in recording.samples())
    schema = polars_frame(recording.rows()).schema
    kinds = [schema[name] for name in ("peak_memory", "cpu_time", "overlapped", "error_type")]
    assert kinds == [polars.Int64, polars.Float64, polars.Boolean, polars.String]
