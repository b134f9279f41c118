"""The example, through a real collector to a real backend."""

import collections
import sys

import pytest

from tests.components.backend import backend as start_backend
from tests.jobs import ROOT, MiB

pytestmark = pytest.mark.component


@pytest.fixture(scope="module")
def backend():
    with start_backend() as started:
        yield started


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_backend_has_the_examples_tree_and_usage(job, backend, protocol):
    project = protocol[:4]
    command = [sys.executable, "-m", "instrument", "run", ROOT / "examples" / "index_stdlib.py", "--files", "12"]
    variables = backend.environ(project, protocol)
    # Named, so that there is a warning if the collector does not accept our metrics.
    suffix = "" if protocol == "grpc" else "/v1/metrics"
    variables["OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"] = variables["OTEL_EXPORTER_OTLP_ENDPOINT"] + suffix
    done = job.command([*backend.prefix, *command], variables)
    assert "instrument:" not in done.stderr
    recording = job.load()
    spans = {span["context"]["span_id"]: span for span in backend.wait_for_spans(project, count=len(recording.spans))}

    def path(span):
        return f"{path(spans[span['parent_id']])}/{span['name']}" if span["parent_id"] else ""

    once = ("", "/find sources", "/parse", "/index", "/index/invert", "/index/write", "/compress")
    each_file = ("/parse/file", "/parse/file/read", "/parse/file/ast.parse", "/parse/file/walk")
    expected = dict.fromkeys((*once, "/compress/tar", "/compress/gzip"), 1) | dict.fromkeys(each_file, 12)
    assert collections.Counter(map(path, spans.values())) == expected
    assert len({span["context"]["trace_id"] for span in spans.values()}) == 1
    assert [task.name for task in recording.tasks] == ["index_stdlib.py", "parse", "index", "compress"]
    for task in recording.tasks:
        attributes = spans[f"{task.span_id:016x}"]["attributes"]
        known = {name: value for name, value in vars(task.usage).items() if value is not None}
        assert {name: attributes[f"instrument.task.{name}"] for name in known} == known
        assert known["cpu_time"] > 0
        assert known["peak_memory"] > 5 * MiB


def test_the_backend_itself_takes_only_traces_and_that_is_no_failure(job, backend):
    variables = backend.environ("direct") | {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.phoenix_url}
    done = job.run('with monitored("task"): pass\nprint(instrument.flush(60))', variables, prefix=backend.prefix)
    assert (done.stdout, done.stderr) == ("True\n", "")
    assert [span["name"] for span in backend.wait_for_spans("direct")] == ["task"]
