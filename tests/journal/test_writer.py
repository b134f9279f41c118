"""The journal's rules, in real programs."""

import shutil
import time
from collections import Counter

import pytest

import instrument
from instrument._journal import layout
from instrument._journal.model import Span
from instrument._journal.reader import Reader
from tests.clocks import skewed
from tests.components.deadline import wait_until
from tests.jobs import MiB, named

UNSAMPLED = {"INSTRUMENT_SAMPLER": "off"}
SMALL_SEGMENTS = "import instrument._journal.writer as writer; writer.LARGEST_SEGMENT = 16 << 10\nif True:"


def counts(recording):
    assert (recording.dropped, recording.problems) == (0, [])
    assert len({span.span_id for span in recording.spans}) == len(recording.spans)
    return Counter(span.name for span in recording.spans if span.ended)


@pytest.mark.slow
def test_segments_start_small_are_unmapped_when_full_and_each_stands_alone(job):
    job.run(
        """
        with monitored("job", attributes={"first": 1}) as task, profile("old") as span:
            span.set_attribute("later", 2)
            span.update_name("phase")
            for number in range(25_000):
                with profile("step", {"n": number}):
                    pass
            assert open("/proc/self/maps").read().count(".seg") == 1
            os.kill(os.getpid(), signal.SIGKILL)
        """,
        UNSAMPLED,
        status=-9,
    )
    paths = sorted(job.runs()[0].glob("p-*.seg"))
    assert [path.stat().st_size for path in paths] == [16 << 10, 64 << 10, 256 << 10, MiB, MiB, MiB]
    assert all(path.stat().st_blocks * 512 >= path.stat().st_size for path in paths)
    for path in paths:
        (alone := job.folder / path.name).mkdir()
        shutil.copy(path, alone)
        recording = instrument.load(alone)
        assert recording.task("job").attributes["first"] == 1
        assert recording.task("job").usage.start_memory > MiB
        assert named(recording, "phase").attributes == {"later": 2, "error.type": "killed"}
        (process,) = recording.processes
        assert (process.name, list(process.threads.values())) == ("job.py", ["MainThread"])
        steps = [span for span in recording.spans if span.name == "step"]
        assert {span.parent_id for span in steps} == {named(recording, "phase").span_id}
        assert recording.dropped == steps[0].attributes["n"]


def test_threads_signal_handlers_and_finalizers_neither_deadlock_nor_tear(job):
    done = job.run(
        SMALL_SEGMENTS
        + """
        import gc, itertools, threading
        sys.setswitchinterval(1e-5)
        gc.set_threshold(20)
        handled, finalized, busy = itertools.count(), itertools.count(), []

        def handler(*_):
            if not busy:
                busy.append(1)
                with profile("handler", {"x": "y" * 200}), profile("nested"):
                    next(handled)
                busy.clear()

        class Garbage:
            def __init__(self):
                self.cycle = self
            def __del__(self):
                with profile("finalizer"):
                    next(finalized)

        def work():
            for _ in range(4000):
                Garbage()
                with profile("work"):
                    pass

        with profile("start"):
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4)
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        work()
        for thread in threads:
            thread.join()
        signal.setitimer(signal.ITIMER_REAL, 0)
        gc.collect()
        print(next(handled), next(finalized))
        """,
        UNSAMPLED,
    )
    handled, finalized = map(int, done.stdout.split())
    assert handled and not done.stderr
    expected = {"start": 1, "work": 16_000, "finalizer": finalized, "handler": handled, "nested": handled}
    assert counts(recording := job.load()) == expected
    assert all(span.ended for span in recording.spans)


# Calls `intrude` at the nth moment at which a signal handler can run while the writer is at work.
AT_EVERY_MOMENT = """
        def at_every_moment(intrude):
            for moment in range(10**6):
                left = [moment]
                def profiler(frame, event, argument):
                    if event in ("call", "c_return") and frame.f_code.co_filename == writer.__file__:
                        left[0] -= 1
                        if left[0] == -1:
                            sys.setprofile(None)
                            intrude()
                with profile("fills a segment") as span:
                    try:
                        sys.setprofile(profiler)
                        span.add_event("big", {"text": "x" * 20_000})
                    except KeyboardInterrupt:
                        pass
                    sys.setprofile(None)
                if left[0] >= 0:
                    return print(moment)
"""


def test_a_span_opened_at_any_moment_of_a_roll_is_recorded(job):
    program = """
        def intrude():
            with profile("intruder"):
                pass
        at_every_moment(intrude)
        """
    moments = int(job.run(SMALL_SEGMENTS + AT_EVERY_MOMENT + program, UNSAMPLED).stdout)
    assert moments > 20
    assert counts(job.load()) == {"fills a segment": moments + 1, "intruder": moments}


def test_keyboard_interrupt_at_any_moment_of_a_roll_tears_nothing_and_frees_the_lock(job):
    program = """
        import threading
        def intrude():
            raise KeyboardInterrupt
        at_every_moment(intrude)
        def other():
            with profile("other thread", {"text": "x" * 60_000}):
                pass
        (thread := threading.Thread(target=other)).start()
        thread.join()
        """
    moments = int(job.run(SMALL_SEGMENTS + AT_EVERY_MOMENT + program, UNSAMPLED).stdout)
    assert moments > 20
    assert counts(recording := job.load()) == {"fills a segment": moments + 1, "other thread": 1}
    assert max(len(span.events) for span in recording.spans) == 1
    assert not list(job.runs()[0].glob("*.tmp"))


def test_a_finalizer_in_mid_roll_may_wait_for_a_thread_that_is_opening_a_span(job):
    recording = job.record(
        SMALL_SEGMENTS
        + """
        import threading
        writer._PATIENCE = 0.2
        def other():
            for _ in range(100):
                with profile("other"):
                    pass
        def finalizer(frame, event, argument):
            if frame.f_code.co_name == "populate":
                sys.setprofile(None)
                (thread := threading.Thread(target=other)).start()
                thread.join()
        with profile("main") as span:
            sys.setprofile(finalizer)
            span.set_attribute("text", "x" * 20_000)
        """,
        UNSAMPLED,
    )
    assert counts(recording) == {"main": 1, "other": 100}


def test_a_fork_from_native_code_gets_a_journal_of_its_own(job):
    recording = job.record(
        """
        import ctypes
        with profile("parent"):
            child = ctypes.PyDLL(None).fork()
            for _ in range(2000):
                with profile("in parent" if child else "in child"):
                    pass
        if not child:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        """,
        UNSAMPLED,
    )
    assert counts(recording) == {"parent": 1, "in parent": 2000, "in child": 2000}
    assert len({(span.name, span.process.pid) for span in recording.spans}) == 3
    assert len(recording.processes) == 2


def test_a_live_reader_sees_every_span_once_and_in_order(job):
    program = job.start(
        """
        with profile("root"):
            for number in range(40_000):
                with profile("step", {"n": number, "text": "x" * (number % 200)}):
                    if number % 10_000 == 5000:
                        input()
        """,
        UNSAMPLED,
    )
    folder = str(wait_until(job.runs, "the run")[0])
    (name,) = wait_until(lambda: layout.journals(folder), "the journal")
    journal, seen, released, over = Reader(folder, name), [], 0, False
    while not over:
        over = program.poll() is not None
        seen += [
            s.attributes.get("n") for s in journal.read_segments(layout.journals(folder)[name]) if isinstance(s, Span)
        ]
        if len(seen) == 5000 + 10_000 * released:
            assert [span.name for span in journal.open.values()] in (["root"], ["root", "step"])
            print(file=program.stdin, flush=True)
            released += 1
        time.sleep(0.001)
    assert seen == [*range(40_000), None]
    assert (journal.problems, journal.dropped, journal.open) == ([], 0, {})


@pytest.mark.slow
def test_a_step_of_the_wall_clock_moves_later_spans_and_is_no_duration(job):
    before = time.time_ns()
    recording = job.record(
        """
        with profile("across"):
            os.environ["CLOCK_AHEAD"] = "-3600"
            time.sleep(1.1)
            with profile("after"):
                pass
        """,
        UNSAMPLED | skewed(job.folder, 0),
    )
    across, after = named(recording, "across"), named(recording, "after")
    assert before <= across.start_time and across.end_time <= time.time_ns()
    assert across.duration >= 1.1
    assert before <= after.start_time + 3600 * 10**9 <= time.time_ns()
