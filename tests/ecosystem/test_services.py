"""Task metrics that one can alert on, from plain programs and from a real Celery worker."""

import itertools
import re
import sys

import pytest

from tests.components.deadline import wait_until
from tests.jobs import ROOT, MiB
from tests.missing import need_module


def latest(receiver, metric, name):
    """The last point of each series of a task's metric, by process and type of error."""
    found = receiver.points(f"instrument.task.{metric}", instrument_task_name=name)
    return {(point.resource["process.pid"], point.attributes.get("error.type")): point for point in found}


def counts(receiver, metric, name):
    return {error: point.count for (_, error), point in latest(receiver, metric, name).items()}


@pytest.mark.parametrize("temporality", ["cumulative", "delta"])
def test_failures_and_kills_are_told_from_successes(job, receiver, temporality):
    code = """
    import contextlib
    for error in (None, None, KeyError, KeyError, KeyError, OSError):
        with contextlib.suppress(Exception), monitored("work"):
            if error:
                raise error
    instrument.flush()
    with monitored("work"):
        os.kill(os.getpid(), signal.SIGKILL)
    """
    env = receiver.environ() | {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": temporality}
    job.run(code, env, status=-9)
    job.wait_until_quiet()
    job.cli("export", env=env)
    assert counts(receiver, "duration", "work") == {None: 2, "KeyError": 3, "OSError": 1, "killed": 1}
    kills = [point.value for point in receiver.points("instrument.task.killed")]
    assert (kills[0], kills[-1], sum(kills)) == (0, 1, 1)


@pytest.mark.slow
def test_the_peak_histogram_holds_only_a_tasks_own_peak_and_is_fine_enough_to_size_from(job, receiver):
    code = """
    import threading
    both = threading.Barrier(2)
    @monitored("work")
    def work(wait):
        wait()
        hold(200)
        wait()
    work(lambda: None)
    threads = [threading.Thread(target=work, args=(both.wait,)) for _ in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    """
    alone = job.record(code, receiver.environ()).tasks[0].usage.peak_memory
    assert (counts(receiver, "duration", "work"), counts(receiver, "peak_memory", "work")) == ({None: 3}, {None: 1})
    (peaks,) = latest(receiver, "peak_memory", "work").values()
    assert alone <= peaks.explicit_bounds[list(peaks.bucket_counts).index(1)] <= 1.25 * alone
    assert all(above <= 1.25 * below for below, above in itertools.pairwise(peaks.explicit_bounds))


def test_types_of_error_are_bounded(job, receiver):
    code = """
    import contextlib
    for index in range(50):
        with contextlib.suppress(Exception), monitored("work"):
            raise type(f"Error{index}", (Exception,), {})
    """
    job.record(code, receiver.environ())
    found = counts(receiver, "duration", "work")
    assert (len(found), sum(found.values()), found["_OTHER"]) == (21, 50, 30)


CELERY = """
from celery import Celery
os.makedirs("queue", exist_ok=True)
app = Celery("tasks", broker="filesystem://")
folders = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), "queue")
app.conf.broker_transport_options = folders | {"polling_interval": 0.05}

def work(size):
    held = hold(abs(size))
    if size < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return 1 / size
"""


@pytest.mark.component
def test_a_celery_worker_runs_tasks_and_loses_one(job, receiver):
    need_module("celery")
    page = (ROOT / "docs/opentelemetry.md").read_text("utf-8")
    job.script(CELERY + re.search(r"```python\n(@app.task\n.*?)```", page, re.DOTALL)[1], "tasks.py")
    # This broker shuffles the messages of one millisecond. In the same worker, the first peak would hide the second.
    job.run("import tasks\nfor size in (80, 0, -10, 80): tasks.resize.delay(size); time.sleep(0.002)")
    options = ["--concurrency=1", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    env = receiver.environ() | {"OTEL_METRIC_EXPORT_INTERVAL": 200, "C_FORCE_ROOT": 1}
    worker = job.spawn([sys.executable, "-m", "celery", "-A", "tasks", "worker", *options], env)

    def outcomes():
        found = latest(receiver, "duration", "resize").items()
        return sorted(str(error) for (_, error), point in found for _ in range(point.count))

    try:
        wait_until(lambda: outcomes() == ["None", "None", "ZeroDivisionError", "killed"], "four tasks", timeout=120)
    finally:
        worker.terminate()
        output = "".join(worker.communicate(timeout=60))
    assert "SIGKILL" in output and "instrument:" not in output
    assert sum(point.value for point in latest(receiver, "killed", "resize").values()) == 1
    assert len(job.runs()) == 1
    tasks = job.load().tasks
    assert sorted(task.killed for task in tasks) == [False, False, False, True]
    assert sum(task.usage.memory_growth > 70 * MiB for task in tasks) == 2
    assert [span.attributes.get("error.type") for span in receiver.spans].count("killed") == 1
