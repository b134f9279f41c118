"""Importing starts nothing, and off means off."""

import pytest

from tests.jobs import tree


def test_the_users_process_stays_light(job):
    job.run("""
        import threading
        assert not os.path.exists(".instrument")
        with monitored("job"), profile("step"):
            mark("here")
        heavy = ("opentelemetry.sdk", "opentelemetry.exporter", "google.protobuf", "rich", "requests", "nvtx", "numpy")
        assert not [name for name in sys.modules if name.startswith(heavy)]
        assert threading.active_count() == 1
        from opentelemetry import trace
        assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    """)
    assert tree(job.load()) == {"job": {"step": {}}}


@pytest.mark.parametrize("env", [{"INSTRUMENT_ENABLED": " Off "}, {"OTEL_SDK_DISABLED": "true"}])
def test_off_is_a_null_span_with_no_checks_no_file_and_no_child(job, receiver, env):
    done = job.run(
        """
        import resource
        with profile("x", {"a": 1}) as span, monitored("y", on_finish=print) as task:
            assert not span.is_recording() and not span.get_span_context().is_valid
            span.set_attribute("a", 1)
            mark("m")
        with profile(1, 2), monitored(3, attributes=4, interval=0):
            mark(5, 6)
        assert profile(len)("abc") == 3
        assert task.usage.peak_memory is None
        assert instrument.bind(len)("ab") == 2 and instrument.flush()
        assert list(instrument.iterate("x", "ab")) == ["a", "b"]
        assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt == 0
        """,
        env | receiver.environ(),
    )
    assert (done.stdout, done.stderr) == ("", "")
    assert not job.dir.exists()
    assert not receiver.requests


def test_a_function_decorated_while_off_records_once_turned_on(job):
    recording = job.record(
        """
        @monitored
        @profile("step")
        def train(): pass
        train()
        assert not os.path.exists(".instrument")
        instrument.configure(enabled=True)
        train()
        instrument.configure(enabled=False)
        train()
        """,
        {"INSTRUMENT_ENABLED": "0"},
    )
    assert [span.name for span in recording.spans] == ["train", "step"]


def test_capture_records_apart_even_when_off_and_exports_nothing(job, receiver):
    job.run(
        """
        from instrument.testing import capture
        with capture() as outer:
            with profile("first"): pass
            with capture() as inner, monitored("second"): pass
            with profile("third"): pass
        with profile("after"): pass
        assert [span.name for span in outer.spans] == ["first", "third"]
        assert inner.task("second").usage.wall_time > 0
        """,
        {"INSTRUMENT_ENABLED": "0"} | receiver.environ(),
    )
    assert not job.dir.exists()
    assert not receiver.spans


def test_capture_leaves_the_programs_own_recording_whole(job):
    recording = job.record("""
        from instrument.testing import capture
        with profile("job"):
            with capture() as captured, profile("captured"): pass
            with profile("after"): pass
        assert [span.name for span in captured.spans] == ["captured"]
    """)
    assert tree(recording) == {"job": {"after": {}}}


@pytest.mark.parametrize(
    ("env", "setup"),
    [
        ({"INSTRUMENT_ENABLED": "0"}, ""),
        ({"OTEL_SDK_DISABLED": "true"}, ""),
        ({}, "instrument.configure(enabled=False)"),
    ],
)
def test_while_off_a_fork_patches_nothing(job, env, setup):
    job.run(
        f"""
        import multiprocessing.popen_fork, multiprocessing.process
        {setup}
        owners = multiprocessing.process.BaseProcess, multiprocessing.popen_fork.Popen
        def functions():
            return [(owner.terminate, owner.kill) for owner in owners], sys.exit, os._exit, os.execv, os.execve
        before = functions()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(abs, (-1,)) == 1
        if not os.fork():
            os._exit(functions() != before)
        assert os.wait()[1] == 0 and functions() == before
        """,
        env,
    )
    assert not job.dir.exists()


def test_a_fork_does_not_fix_the_settings_before_their_first_use(job):
    job.run("""
        if not os.fork():
            os._exit(0)
        os.wait()
        os.environ["INSTRUMENT_ENABLED"] = "0"
        with profile("late"): pass
    """)
    assert not job.dir.exists()
