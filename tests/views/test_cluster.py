"""The analysis of ranks, hosts and an engine's tasks, on runs whose times are given."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.clocks import skewed
from tests.missing import missing
from tests.views.test_report import TIMED

GRAPH = f"""{TIMED}
import contextvars
from opentelemetry.trace import StatusCode
from instrument._journal import engine

class Task(engines.TaskWithSpan):
    def _make_span(self, name):
        span = super()._make_span(name)
        spans.details_of(span).start_time = self.start
        return span

def task(name, key, start, end, worker, needs=(), attempt=0, size=None, mebibytes=0, fails=False):
    facts = {{engine.NAME: "test", engine.TASK_ID: key, engine.TRY: attempt, engine.DEPENDENCIES: needs}}
    one = Task(name, facts | {{engine.WORKER: worker}} | ({{engine.RESULT_SIZE: size}} if size else {{}}))
    one.start = at(start)
    with one:
        hold(mebibytes)
        span = one._span
        if fails:
            span.set_status(StatusCode.ERROR)
        one._close(span.recorder, span, one._totals)
        one._totals = None
        span.end(at(end))

for n in range(6):
    task("read", f'read "{{n}}"', 100 * n, 100 * n + (1000 if n == 5 else 100), "w10" if n == 5 else "w2", size=2048)
task("fit", "fit", 1500, 1700, "w2", ['read "0"', 'read "5"'], mebibytes=30, fails=True)
task("fit", "fit", 1700, 2000, "w2", ['read "0"', 'read "5"'], attempt=1)
with monitored("rival"):
    contextvars.Context().run(task, "plot", "plot", 1500, 1600, "w10", ['read "1"'], mebibytes=90)
"""


def test_functions_workers_outliers_and_the_critical_path(job):
    job.record(GRAPH)
    found = json.loads(job.cli("report", "--json").stdout)["cluster"]
    read, fit, plot = found["functions"]
    assert (read["calls"], read["total_time"], read["median_time"], read["result_size"]) == (6, 1.5, 0.1, 6 * 2048)
    assert (fit["retries"], plot["peak_memory"]) == (1, None)
    workers = [(group["name"], group["count"], group["busy"], group["idle"]) for group in found["workers"]["groups"]]
    assert workers == [("w2", 7, 1.0, 1.0), ("w10", 2, 1.1, pytest.approx(0.9))]
    assert [task["task_id"] for task in found["stragglers"]] == [found["slowest"][0]["task_id"]] == ['read "5"']
    assert found["largest"][0]["task_id"] == "fit"
    assert "plot" not in [task["name"] for task in found["largest"]]
    assert [(t["task_id"], t["try"]) for t in found["critical_path"]] == [('read "5"', 0), ("fit", 0), ("fit", 1)]
    assert "One call of read took 1.00 s, where most take 100 ms." in job.cli("report").stdout
    text = job.cli("report", "--full").stdout
    assert "Critical path: 1.50 s of 2.00 s, through 3 tasks" in text
    assert all(len(line) <= 80 for line in text.splitlines())


@pytest.mark.component
def test_graphviz_reads_the_graph(job):
    if not shutil.which("dot"):
        missing("Graphviz is not installed")
    job.record(GRAPH)
    job.cli("report", "--graph", "tasks.dot")
    drawn = json.loads(subprocess.check_output(["dot", "-Tjson0", job.folder / "tasks.dot"]))
    assert (len(drawn["objects"]), len(drawn["edges"])) == (9, 6)
    assert sum("color" in edge for edge in drawn["edges"]) == 2
    assert any('read "5"' in node["label"] and "1.00 s, result 2.00 KiB" in node["label"] for node in drawn["objects"])


@pytest.mark.parametrize(("work", "straggler"), [([100, 100, 300], "2"), ([300, 100], "0"), ([100, 104, 98], None)])
def test_by_rank_finds_the_rank_that_the_others_wait_for(job, work, straggler):
    for rank, took in enumerate(work):
        code = f"""{TIMED}
T0 = int(os.environ["T0"])
with timed("step", 0, 310):
    engines.record("compute", at(0), at({took}))
    engines.record("exchange", at({took}), at(310))
"""
        job.run(code, {"RANK": rank, "INSTRUMENT_RUN_ID": "one", "INSTRUMENT_SAMPLER": "off", "T0": 2 * 10**18})
    found = json.loads(job.cli("report", "--json", "--by", "rank").stdout)["by"]
    assert [(group["name"], group["busy"]) for group in found["groups"]] == [(str(n), 0.31) for n in range(len(work))]
    assert (found["straggler"] and found["straggler"]["group"]) == straggler
    text = job.cli("report", "--by", "rank").stdout
    assert (f"Straggler: rank {straggler} spent 300 ms in step/compute" if straggler else "No rank stands out") in text


@pytest.mark.slow
@pytest.mark.parametrize("skew", [-3600, 0, 3600])
def test_a_host_whose_clock_is_off_is_put_in_order(job, skew):
    """The other host has the same name, and may have the same pids."""
    namespace = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if sys.platform != "linux" or subprocess.run([*namespace, "true"]).returncode:
        missing("pid namespaces are not available")
    worker = job.script("""
        with monitored("task", attributes={"instrument.engine.name": "test"}): burn(0.01)
    """)
    job.record(
        f"""
        with profile("job"):
            variables = os.environ | instrument.environ() | {skewed(job.folder, skew)}
            subprocess.check_call([*{namespace}, sys.executable, "{worker}"], env=variables)
        """,
        {"INSTRUMENT_SAMPLER": "off"},
    )
    report = json.loads(job.cli("report", "--json", "--by", "host").stdout)
    whole, task = report["spans"]
    assert report["run"]["duration"] == whole["total_time"]
    assert whole["self_time"] == pytest.approx(whole["total_time"] - task["total_time"])
    assert [group["name"][-2:] for group in report["by"]["groups"]] == ["#2"]
    assert ("clock" in job.cli("report", "--full").stdout) == bool(skew)
    recording = job.load()
    outer, inner = recording.spans
    assert outer.start_time <= inner.start_time < inner.end_time <= outer.end_time and inner.name == "task"
    assert [row["start_time"] for row in recording.rows()] == [outer.start_time, inner.start_time]
    assert all(outer.start_time <= edge.time <= outer.end_time for edge in recording.samples(inner))


def test_a_checkpoint_that_one_rank_writes_is_not_blamed_on_those_that_wait(job):
    for rank in 0, 1:
        code = f"""{TIMED}
T0 = int(os.environ["T0"])
with timed("train", 0, 400):
    if {rank} == 0:
        engines.record("checkpoint", at(0), at(200))
    engines.record("backward", at(200 - 200 * {rank}), at(400))
"""
        job.run(code, {"RANK": rank, "INSTRUMENT_RUN_ID": "one", "INSTRUMENT_SAMPLER": "off", "T0": 2 * 10**18})
    assert "Straggler: rank 0 spent 200 ms in train/checkpoint" in job.cli("report", "--by", "rank").stdout


def test_computing_again_is_no_retry_and_a_path_counts_no_moment_twice(job):
    job.record(
        GRAPH.partition("for n in range")[0]
        + """
engines.name_worker("unused")
task("load", "load", 0, 100, "w")
task("load", "load", 200, 700, "w", attempt=1)
task("stream", "stream", 300, 800, "w", ["load"])
"""
    )
    found = json.loads(job.cli("report", "--json").stdout)["cluster"]
    assert [step["name"] for step in found["critical_path"]] == ["load", "stream"]
    assert [function["retries"] for function in found["functions"]] == [0, 0]
    assert [worker["name"] for worker in found["workers"]["groups"]] == ["w", "unused"]
    assert "Critical path: 600 ms of 800 ms" in job.cli("report", "--full").stdout


ORDINARY = 'for n in range(8): task("load", f"load {n}", 600 * n, 600 * n + 500, "w")\n'


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ('for n in range(8): task("tidy", f"tidy {n}", 5000 + n, 5001 + n + 456 * (n == 7), "w")', []),
        ('for n in range(8): task("tidy", f"tidy {n}", 5000 + n, 5001 + n + 3000 * (n == 7), "w")', ["tidy 7"]),
        ('for n in range(8): task("jit", f"jit {n}", 5000 + 3002 * (n > 1), 8001 + 2 * (n > 1), "w")', []),
        ('for n in range(8): task("jit", f"jit {n}", 5000 + 3002 * (n > 0), 8001 + 2 * (n > 0), "w")', ["jit 0"]),
        (
            "for n in range(8):\n"
            "    hold = lambda _: n or open('/dev/zero', 'rb').read(MiB)\n"
            '    task("lazy", f"lazy {n}", 5000 + 3002 * (n > 0), 8001 + 2 * (n > 0), "w")',
            [],
        ),
    ],
    ids=["a pause", "a real one", "every first call", "one first call", "an import"],
)
def test_a_task_straggles_only_if_it_holds_the_run_up_and_is_no_warm_up(job, tasks, expected):
    job.record(GRAPH.partition("for n in range")[0] + ORDINARY + tasks, {"INSTRUMENT_SAMPLER": "off"})
    found = json.loads(job.cli("report", "--json").stdout)["cluster"]
    assert [task["task_id"] for task in found["stragglers"]] == expected


@pytest.mark.parametrize(("slow_calls", "expected"), [(1, None), (4, "b")])
def test_a_worker_straggles_only_if_its_usual_call_is_slow(job, slow_calls, expected):
    tasks = f"""
for n in range(4):
    task("load", f"a{{n}}", 900 * n, 900 * n + 100, "a")
    task("load", f"b{{n}}", 900 * n, 900 * n + (900 if n < {slow_calls} else 100), "b")
"""
    job.record(GRAPH.partition("for n in range")[0] + tasks, {"INSTRUMENT_SAMPLER": "off"})
    straggler = json.loads(job.cli("report", "--json").stdout)["cluster"]["workers"]["straggler"]
    assert (straggler and straggler["group"]) == expected


@pytest.mark.parametrize(("late", "expected"), [(90, None), (600, "1")])
def test_equal_ranks_have_no_straggler_over_a_moments_delay(job, late, expected):
    for rank in 0, 1:
        code = f"""{TIMED}
T0 = int(os.environ["T0"])
with timed("train", 0, 1400):
    engines.record("setup", at(0), at({100 + late * rank}))
    engines.record("steps", at({100 + late * rank}), at(1400))
"""
        job.run(code, {"RANK": rank, "INSTRUMENT_RUN_ID": "one", "INSTRUMENT_SAMPLER": "off", "T0": 2 * 10**18})
    straggler = json.loads(job.cli("report", "--json", "--by", "rank").stdout)["by"]["straggler"]
    assert (straggler and straggler["group"]) == expected
