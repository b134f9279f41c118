"""Gathering with no engine: the workers are real processes with folders of their own, asked through pipes."""

from collections import Counter

import pytest

import instrument

PROGRAM = """
import itertools, multiprocessing
from concurrent.futures import ProcessPoolExecutor
from instrument._capture import engines
from instrument.integrations import _gather

def settle(folder):
    _gather.CHUNK = 5000
    if folder:
        os.environ["INSTRUMENT_DIR"] = os.path.abspath(folder)

def work(carrier, name, count):
    with engines.Under(carrier):
        for n in range(count):
            with profile(name, {"n": n}):
                pass

def host(folder):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), settle, (folder,))

replies = []

def asker(*hosts):
    turns = itertools.cycle(hosts)
    def ask(request):
        replies.append(next(turns).submit(_gather.serve, request).result())
        return replies[-1]
    return ask

def copied():
    sizes = [sum(len(data or b"") for _, data in reply.pieces) for reply in replies]
    replies.clear()
    assert max(sizes) <= 5000
    return sum(sizes)

if __name__ == "__main__":
    carrier = engines.carrier()
"""
QUIET = {"INSTRUMENT_SAMPLER": "off"}


def counts(recording):
    assert (recording.dropped, recording.problems) == (0, [])
    return Counter(span.name for span in recording.spans if span.ended)


@pytest.mark.slow
def test_only_what_is_new_is_copied_and_nothing_from_a_shared_folder(job):
    body = """
    with host("a") as a, host(None) as shared:
        a.submit(work, carrier, "a", 1000).result()
        shared.submit(work, carrier, "shared", 10).result()
        assert _gather.gather({"shared": asker(shared)}, carrier) and copied() == 0
        assert _gather.gather({"a": asker(a), "the same host": asker(a)}, carrier) and 50_000 < copied() < 150_000
        assert _gather.gather({"a": asker(a)}, carrier) and copied() == 0
        a.submit(work, carrier, "a", 1).result()
        shared.submit(work, carrier, "shared", 10).result()
        assert _gather.gather({"a": asker(a)}, carrier) and copied() > 0
    """
    assert counts(job.record(PROGRAM + body, QUIET)) == {"a": 1001, "shared": 20}
    assert not list(job.dir.rglob("*.tmp"))


@pytest.mark.slow
def test_an_engine_that_cannot_choose_the_worker(job):
    body = """
    with host("a") as a, host("b") as b:
        a.submit(work, carrier, "a", 300).result()
        b.submit(work, carrier, "b", 500).result()
        assert _gather.gather({"any": asker(a, a, b)}, carrier, patience=3)
    """
    assert counts(job.record(PROGRAM + body, QUIET)) == {"a": 300, "b": 500}


def test_a_worker_that_fails_or_lists_a_foreign_name_spoils_nothing(job):
    body = """
    def gone(request):
        raise ConnectionError("it left")

    def confused(request):
        listing = _gather.Listing([_gather.Segment("../notes", 1, 5, 5)], {}, {}, 0, {}, "0", {})
        pieces = [(segment, b"hello") for segment, _ in request.wanted]
        return _gather.Reply("confused", None if request.listed else listing, pieces)

    with host("a") as a:
        a.submit(work, carrier, "a", 3).result()
        assert not _gather.gather({"gone": gone, "a": asker(a)}, carrier)
        assert not _gather.gather({"confused": confused}, carrier)
    """
    done = job.run(PROGRAM + body, QUIET)
    assert done.stderr == "instrument: gathering from gone failed (ConnectionError: it left). Call gather() again.\n"
    assert counts(job.load()) == {"a": 3}
    assert not list(job.folder.rglob("notes*"))


def test_a_span_whose_end_the_size_cap_took_does_not_stay_open(job):
    body = """
    with host("a") as a:
        a.submit(open_a_span, carrier).result()
        assert _gather.gather({"a": asker(a)}, carrier)
        a.submit(close_the_span).result()
        a.submit(work, carrier, "a", 300).result()
        (first,) = glob.glob("a/*/p-*.000001.seg")
        os.remove(first)
        assert _gather.gather({"a": asker(a)}, carrier)
    """
    helpers = """
import glob
span = profile("early")

def open_a_span(carrier):
    engines.Under(carrier).__enter__()
    span.__enter__()

def close_the_span():
    span.__exit__(None, None, None)
"""
    job.run(helpers + PROGRAM + body, QUIET)
    recording = instrument.load(job.dir)
    assert {span.name for span in recording.spans} == {"a"}
    assert len(recording.spans) + recording.dropped == 301
