"""With the program's own TracerProvider, our spans are real SDK spans, and are in the journal as well."""

import pytest

from tests.jobs import named, tree

PROVIDER = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, sampling
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        memory = InMemorySpanExporter()
        def install(**options):
            provider = TracerProvider(**options)
            provider.add_span_processor(SimpleSpanProcessor(memory))
            trace.set_tracer_provider(provider)
"""


def test_spans_go_through_the_provider_and_mix_with_other_libraries(job):
    recording = job.record(f"""{PROVIDER}
        install()
        with monitored("job") as task, trace.get_tracer("library").start_as_current_span("theirs"):
            try:
                with profile("step", {{"n": None}}) as span:
                    span.set_attribute("late", 1)
                    mark("here")
                    raise KeyError("k")
            except KeyError:
                pass
        step, theirs, whole = memory.get_finished_spans()
        assert (step.parent.span_id, theirs.parent.span_id) == (theirs.context.span_id, whole.context.span_id)
        assert dict(step.attributes) == {{"n": "None", "late": 1, "error.type": "KeyError"}}
        assert [event.name for event in step.events] == ["here", "exception"] and not step.status.is_ok
        assert whole.attributes["instrument.task.peak_memory"] == task.usage.peak_memory
        assert instrument.load().task("job").span_id == whole.context.span_id
        assert not trace.get_current_span().get_span_context().is_valid
    """)
    assert tree(recording) == {"job": {"step": {}}}
    assert named(recording, "step").error_type == "KeyError"


def test_a_provider_set_in_mid_trace_applies_from_the_next_root(job):
    recording = job.record(f"""{PROVIDER}
        with profile("early"):
            install()
            with profile("inside"): pass
        with profile("late"): pass
        assert [span.name for span in memory.get_finished_spans()] == ["late"]
    """)
    assert tree(recording) == {"early": {"inside": {}}, "late": {}}


def test_what_the_providers_sampler_drops_is_still_recorded(job):
    recording = job.record(f"""{PROVIDER}
        install(sampler=sampling.ALWAYS_OFF)
        with profile("job") as span, profile("step"):
            assert not span.get_span_context().trace_flags.sampled
        assert not memory.get_finished_spans()
    """)
    assert tree(recording) == {"job": {"step": {}}}


@pytest.mark.slow
def test_ids_that_the_sdk_repeats_after_a_seed_lose_no_span(job):
    job.record(f"""{PROVIDER}
        import random
        install()
        with profile("job"):
            for _ in range(3):
                random.seed(0)
                with profile("trial"):
                    random.seed(0)
                    with profile("fit"): pass
    """)
    assert {path: row["count"] for path, row in job.report().items()} == {"job": 1, "job/trial": 3, "job/trial/fit": 3}


def test_a_processor_can_read_its_parent_as_an_sdk_span(job):
    job.record(f"""{PROVIDER}
        install()
        with profile("outer", {{"tenant": "a"}}):
            current = trace.get_current_span()
            assert (current.name, current.attributes["tenant"], current.parent) == ("outer", "a", None)
            assert current.context == current.get_span_context()
    """)


@pytest.mark.slow
def test_under_the_wrapper_the_programs_own_root_does_not_split_the_tree(job):
    script = job.script(f"""{PROVIDER}
        install()
        with trace.get_tracer("app").start_as_current_span("main") as main, monitored("task"):
            pass
        assert memory.get_finished_spans()[0].parent == main.context
    """)
    job.cli("run", script)
    assert list(job.report()) == ["job.py", "job.py/task"]


def test_an_engine_tasks_links_reach_the_provider_and_the_journal_once(job):
    recording = job.record(f"""{PROVIDER}
        from instrument._capture import engines
        install()
        with profile("input") as span:
            link = span._link()
        linked = engines.TaskWithSpan("task", {{"needs": ("input",)}})
        linked._links = [link]
        with linked:
            pass
        first, task = memory.get_finished_spans()
        assert [each.context[:2] for each in task.links] == [first.context[:2]]
        assert task.links[0].context.trace_flags.sampled and task.attributes["needs"] == ("input",)
    """)
    first = named(recording, "input")
    assert named(recording, "task").links == ((first.trace_id, first.span_id, {}),)


def test_a_span_reaches_the_provider_while_another_thread_configures(job):
    job.run(f"""{PROVIDER}
        install()
        import threading
        class Configures:
            def __repr__(self):  # Called in the midst of opening the span.
                other = threading.Thread(target=instrument.configure, kwargs=dict(interval="50ms"))
                other.start(), other.join()
                return "done"
        with profile("step", {{"value": Configures()}}):
            pass
        assert [(span.name, span.attributes["value"]) for span in memory.get_finished_spans()] == [("step", "done")]
    """)
