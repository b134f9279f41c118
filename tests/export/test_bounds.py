"""The exporter's memory is bounded, however many workers and names a run has and however large its spans are."""

import shutil
from pathlib import Path

import pytest

from tests.components.deadline import wait_until
from tests.jobs import MiB

pytestmark = pytest.mark.soak

SERVING = """
while True:
    print(instrument.flush(170), flush=True)
    if not input():
        break
"""


def flush(program):
    print("again", file=program.stdin, flush=True)
    assert program.stdout.readline() == "True\n"


def peak_of_exporter(job):
    (exporter,) = job.our_processes("_export")
    return int(Path(f"/proc/{exporter.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def test_workers_that_piled_up_are_all_sent_a_few_at_a_time(job, receiver):
    workers = 1200
    worker = """
import multiprocessing
mark("started")
worker = multiprocessing.get_context("fork").Process(target=monitored("work")(lambda: None))
worker.start()
worker.join()
"""
    program = job.start(worker + SERVING, receiver.environ())
    assert program.stdout.readline() == "True\n"
    (run,), before = job.runs(), peak_of_exporter(job)
    # Copies of the one worker's journal stand for the others, which would take a minute to fork.
    for segment in run.glob(f"{job.load().task('work').process.id}.*.seg"):
        for number in range(1, workers):
            shutil.copy(segment, run / "copy")
            (run / "copy").rename(run / f"p-{number:016x}{segment.name[18:]}")
    flush(program)
    assert receiver.names.count("work") == workers

    def measured():
        return len({point.resource["service.instance.id"] for point in receiver.points("instrument.task.duration")})

    wait_until(lambda: len(list(run.glob("p-*.metrics"))) >= workers, "the workers' metrics", timeout=120)
    assert measured() == workers
    assert peak_of_exporter(job) - before < 40 * MiB
    program.communicate("\n")


def test_large_spans_are_not_all_read_for_one_batch(job, receiver):
    spans = """
print(instrument.flush(60), flush=True)
input()
attributes = {f"text {number}": "x" * 60_000 for number in range(10)}
for _ in range(250):
    with profile("step", attributes):
        pass
"""
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "1h", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "10"}
    program = job.start('mark("started")' + spans + SERVING, receiver.environ() | variables)
    assert program.stdout.readline() == "True\n"
    before = peak_of_exporter(job)
    flush(program)
    assert receiver.names.count("step") == 250
    assert peak_of_exporter(job) - before < 40 * MiB
    program.communicate("\n")


def test_the_names_of_many_live_workers_share_a_bound_and_every_task_is_counted(job, receiver):
    workers, names = 60, 200
    pool = f"""
mark("started")
done, waiting = os.pipe(), os.pipe()
for _ in range({workers}):
    if not os.fork():
        os.close(waiting[1])
        for number in range({names}):
            with monitored(f"task {{number}}"):
                pass
        os.write(done[1], b".")
        os.read(waiting[0], 1)
        os._exit(0)
    os.read(done[0], 1)
"""
    variables = {
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{receiver.endpoint}/v1/metrics",
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta",
        "OTEL_METRIC_EXPORT_INTERVAL": "inf",
        "INSTRUMENT_STACKS": "off",
    }
    program = job.start(pool + SERVING, variables)
    assert program.stdout.readline() == "True\n"
    points = receiver.points("instrument.task.duration")
    assert sum(point.count for point in points) == workers * names
    assert any("otel.metric.overflow" in point.attributes for point in points)
    assert peak_of_exporter(job) < 150 * MiB
    program.communicate("\n")
