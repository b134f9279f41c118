"""`instrument spans`, and `load().table()`."""

import json
import re

import pytest

from tests.jobs import ROOT, Job
from tests.missing import need_module

PROGRAM = """
    with profile("job"):
        for step in range(150):
            with profile("step", {"step": step} if step % 2 else None):
                time.sleep(0.2 if step == 71 else 0)
        with monitored("fit"):
            held = hold(int(os.environ["MIB"]))
            try:
                with profile("parse", {"file": "a\\x1b[31m.csv"}):
                    raise KeyError("row")
            except KeyError:
                pass
"""


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("spans")) as job:
        for size in (20, 90):
            job.run(PROGRAM, {"MIB": size, "INSTRUMENT_NAME": "nightly", "INSTRUMENT_TAGS": f"size={size}"})
        job.wait_until_quiet()
        yield job


def spans(job, *arguments):
    return json.loads(job.cli("spans", "--json", *arguments).stdout)["spans"]


def slowest_steps(job, *runs):
    """Step 71 is the slowest unless the machine held another up for longer."""
    steps = [row for row in spans(job, *runs) if row["name"] == "step"]
    return sorted(steps, key=lambda row: -row["duration"])


@pytest.mark.slow
def test_json_has_the_rows_of_the_latest_run(nights):
    assert spans(nights) == sorted(nights.load().rows(), key=lambda row: (row["start_time"], -row["end_time"]))


@pytest.mark.slow
def test_single_calls_are_picked_by_path_time_and_failure(nights):
    first, second = spans(nights, "--under", "job/step", "--slowest", "2")
    steps = slowest_steps(nights)
    assert first == steps[0] and (second["name"], second["duration"]) == ("step", steps[1]["duration"])
    assert {"step": 71} in [json.loads(row["attributes"]) for row in steps if row["duration"] >= 0.2]
    assert [(row["path"], row["error_type"]) for row in spans(nights, "--failed")] == [("job/fit/parse", "KeyError")]
    assert len({row["run_id"] for row in spans(nights, *nights.runs(), "--failed")}) == 2
    assert spans(nights, "--until", "2001-01-01") == []


def test_the_terminal_shows_a_screenful_with_attributes_as_text(nights):
    assert "… 133 more" in nights.cli("spans").stdout
    assert "KeyError · file=a\\x1b[31m.csv" in nights.cli("spans", "--failed").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["-o", "x.csv"], ".parquet"), (["--slowest", "0"], "above 0"), (["--json", "--under", "nope"], "nope")],
)
def test_a_mistake_names_its_cause_and_prints_nothing_else(nights, arguments, cause):
    done = nights.cli("spans", *arguments, status=2)
    assert cause in done.stderr and done.stdout == ""


@pytest.mark.component
def test_the_table_has_every_type_and_the_order_of_time(nights):
    need_module("pyarrow")
    need_module("polars")
    import polars

    table = nights.load().table()
    assert table.to_pylist() == spans(nights)
    assert [str(table.schema.field(name).type) for name in ("rank", "gpu_energy", "worker")] == [
        "int64",
        "double",
        "string",
    ]
    assert polars.from_arrow(table).height == 153


@pytest.mark.component
def test_the_manuals_queries_answer_from_parquet(nights, monkeypatch):
    need_module("duckdb")
    import duckdb

    nights.cli("spans", *nights.runs(), "-o", "spans.parquet")
    monkeypatch.chdir(nights.folder)
    manual = (ROOT / "docs/history.md").read_text("utf-8")
    by_size, by_run, slowest = (duckdb.sql(sql).fetchall() for sql in re.findall(r"```sql\n(.*?)```", manual, re.S))
    assert [size for size, _ in by_size] == ["20", "90"] and 60 < by_size[1][1] - by_size[0][1] < 80
    assert [row[1] for row in by_run] == [150, 150]
    assert slowest[0][1] == slowest_steps(nights, *nights.runs())[0]["duration"]
    assert "71" in [step for step, _ in slowest]


@pytest.mark.slow
def test_the_slowest_and_the_failed_call_outlive_the_cap(job):
    job.run(
        """
        with profile("job"):
            with profile("step", {"step": "slow"}):
                time.sleep(1)
            try:
                with profile("step"):
                    raise KeyError
            except KeyError:
                pass
            for _ in range(300):
                for _ in range(100):
                    with profile("step"):
                        pass
                time.sleep(0.01)
        """,
        {"INSTRUMENT_MAX_SIZE": "1M"},
    )
    job.wait_until_quiet()
    assert '{"step": "slow"}' not in [row["attributes"] for row in job.load().rows()]
    done = job.cli("spans", "--json", "--under", "job/step", "--slowest", "1")
    assert json.loads(done.stdout)["spans"][0]["attributes"] == '{"step": "slow"}' and "lacks some calls" in done.stderr
    assert [row["error_type"] for row in spans(job, "--failed")] == ["KeyError"]


@pytest.mark.slow
def test_a_failed_command_is_not_described_by_a_bare_number(job):
    job.cli("run", "-q", "--", "sh", "-c", "exit 3", status=3)
    assert "\n  error · process.exit.code=3" in job.cli("spans", "--failed").stdout
