"""What the private modules promise to each other."""

import ast
import threading
from pathlib import Path

import pytest
from opentelemetry import context, trace

import instrument
from instrument._capture.session.current import current_recorder
from instrument._journal import usage
from instrument.testing import capture
from tests.jobs import tree
from tests.missing import need_module


@pytest.mark.component
def test_no_modules_import_each_other_in_a_circle():
    need_module("grimp")
    import grimp  # It comes with import-linter, whose own check would also forbid circles between folders.

    graph = grimp.build_graph("instrument", exclude_type_checking_imports=True, cache_dir=None)
    imports = [(one, other) for one in graph.modules for other in graph.find_modules_directly_imported_by(one)]
    assert imports and not [(one, other) for one, other in imports if graph.chain_exists(other, one)]


@pytest.mark.parametrize("name", ["ascii", "for the slow path: é"])
def test_a_span_can_be_recorded_without_being_current_and_end_on_another_thread(name):
    with capture() as captured, instrument.profile("outer"):
        before, span, child = context.get_current(), instrument.profile(name), instrument.profile("child")
        span._begin(current_recorder(), before)
        child._begin(current_recorder(), trace.set_span_in_context(span))
        assert context.get_current() is before and span.is_recording()
        for each in (child, span, span):
            thread = threading.Thread(target=each.end)
            thread.start()
            thread.join()
        assert not span.is_recording()
    assert tree(captured) == {"outer": {name: {"child": {}}}} and len(captured.spans) == 3


def test_the_usage_record_is_written_in_the_order_of_its_fields():
    source = ast.parse((Path(instrument.__file__).parent / "_capture/usage/totals.py").read_text())
    (method,) = (node for node in ast.walk(source) if getattr(node, "name", "") == "usage_record")
    numbers = method.body[-1].value.args[3:]
    assert tuple(ast.unparse(number).removeprefix("self.") for number in numbers) == usage.FIELDS


@pytest.mark.parametrize("way", ["bind", "spawn", "fork"])
def test_a_worker_of_a_captured_block_exports_nothing(job, receiver, way):
    job.run(
        f"""
        import multiprocessing
        from instrument.testing import capture
        def work():
            mark("worker")
            assert instrument.flush(60)
        if __name__ == "__main__":
            if {way == "bind"}:
                pool = multiprocessing.get_context("spawn").Pool(1)
            with capture() as captured:
                if {way == "bind"}:
                    # With a folder of its own, so that only the carrier can tell it.
                    pool.apply(exec, ("import os; os.environ['INSTRUMENT_DIR'] = 'worker'",))
                    pool.apply(instrument.bind(work))
                    assert instrument.load("worker/capture").marks
                else:
                    worker = multiprocessing.get_context("{way}").Process(target=work)
                    worker.start(), worker.join()
                    assert worker.exitcode == 0 and [each.name for each in captured.marks] == ["worker"]
        """,
        receiver.environ(),
    )
    assert not receiver.requests
