"""The journal of stacks, and the files that `instrument stacks` writes for other tools."""

import collections
import json
import random
import re
import sys
import time
import zlib

import pytest

from instrument._journal import format, layout
from instrument._recording.stacks import reader as stack_reader
from instrument._recording.stacks.lookup import StackLookup
from instrument._remote.states import Cause, Gil, State
from instrument._stacks.log import Process, StackLog, Thread
from tests.components.location import need
from tests.stacks.programs import by_name, line_of, need_reader, report, unedited

TICK = format.STACK_TICK


def new_log(folder):
    layout.make_run(run := str(folder / "runs" / "run"))
    return run, StackLog(run, 1 << 30, {}, "/work")


def test_every_threads_time_at_every_stack_comes_back_across_segments(tmp_path):
    chance, (run, log) = random.Random(15), new_log(tmp_path)
    names = ["f", "größe", "\udc80", "𠀀" * 30]
    frames = [(chance.choice(names), f"/work/{chance.random()}.py", chance.randrange(99), 40) for _ in range(900)]
    threads = [Thread(Process(log, {"pid": ident}), ident, ident, main=True) for ident in range(1, 6)]
    now, written = time.monotonic_ns() // TICK * TICK, collections.Counter()
    for step in range(3000):
        thread = chance.choice(threads)
        thread.see(now, tuple(chance.choices(frames, k=chance.randrange(6))), chance.choice((0, 50, 100)))
        now += (length := chance.randrange(1, 900) * TICK)
        for each in filter(lambda each: each.stack, threads):
            written[each.ids[0], tuple((frame[1].removeprefix("/work/"), frame[2]) for frame in each.stack)] += length
        if step % 10 == 9:
            log.flush(now)
    (journal,) = stack_reader.stack_journals(run)
    read = collections.Counter()
    for sample in stack_reader.samples(journal):
        read[sample.thread, tuple(frame[1:3] for frame in sample.stack[-2::-1])] += round(sample.wall * 1e9)
    assert len(journal.segments) > 1 and read == written
    journal.segments = journal.segments[-1:]
    assert {sample.thread for sample in stack_reader.samples(journal)} == {1, 2, 3, 4, 5}


def test_states_come_back_across_segments_and_a_short_share_of_a_cpu_is_runnable(tmp_path):
    chance, (run, log) = random.Random(26), new_log(tmp_path)
    threads = [Thread(Process(log, {"pid": pid}), pid, pid, main=True) for pid in range(1, 4)]
    now, written, cpu = time.monotonic_ns() // TICK * TICK, collections.Counter(), 0
    for step in range(4000):
        state = chance.choice(list(State))
        cause = Cause(state) if state in ("cpu", "gc") else Cause(state, f"größe{chance.random()}", (step, 7))
        share = chance.choice((0, 25, 100)) if state in ("cpu", "gc") else 0
        gil = {"gc": Gil.CONTENDED, "cpu": Gil.RELEASED}.get(state.value, Gil.NOT_KNOWN)
        chance.choice(threads).see(
            now, (("f", "a.py", 2, 1),), share, cause, cpu=32 * share, native_wait=share, gil=gil
        )
        now += (length := chance.randrange(1, 900) * TICK)
        for each in filter(lambda each: each.stack, threads):
            without_cpu = length * (100 - each.share) / 100 if each.cause.state in ("cpu", "gc") else 0
            written[each.ids[0], each.cause] += length - without_cpu
            written[each.ids[0], Cause(State.RUNNABLE)] += without_cpu
            cpu += length * 32 * each.share / 100
        if step % 10 == 9:
            log.flush(now)
    (journal,) = stack_reader.stack_journals(run)
    samples, read = list(stack_reader.samples(journal)), collections.Counter()
    for sample in samples:
        read[sample.pid, Cause(sample.state, sample.waits_on, sample.waits_for)] += sample.wall * 1e9
    assert len(journal.segments) > 1 and read == pytest.approx(+written)
    assert sum(sample.cpu for sample in samples) == pytest.approx(cpu / 1e9)
    assert sum(sample.native_wait for sample in samples) == pytest.approx(cpu / 32e9)
    assert {sample.state for sample in samples if sample.holds_gil} == {State.GC, State.RUNNABLE}
    assert {sample.state for sample in samples if sample.cpu_without_gil} == {State.CPU}
    assert {each.ident: each.cause for each in StackLookup(run).now().threads} == {
        each.ids[0]: each.cause for each in threads
    }


def test_a_foreign_record_of_stacks_is_damage_and_never_an_error(tmp_path):
    whole = {
        "revision": 2,
        "functions": [["f", "a.py", 1]],
        "nodes": [1, 0, 2, 1, 0, 3],
        "processes": [[0, {"pid": 1, "held": [[1, 9]]}]],
        "threads": [[0, 7, 7, 1]],
        "causes": [["cpu", None, []], ["pipe", "sort", [8]]],
        "samples": [0, -900, 2, 100, 300, 0, 1, 1, 0, 400, 1, 0, 0, 0, 0, 2],
        "growth": [0, -5, 2, 64],
    }
    chance, damaged = random.Random(15), 0
    values = ["-1", "1e99", "0.5", "null", '"x"', "[]", "{}", "9" * 30, "2", "NaN", "-" + "9" * 18, "true"]
    for case in range(300):
        run, log = new_log(tmp_path / str(case))
        text = json.dumps(whole)
        found = chance.choice(list(re.finditer(r"-?\d+|\[[^][]*\]", text)))
        text = text[: found.start()] + chance.choice(values) + text[found.end() :] if case else text
        stream = zlib.compressobj(wbits=-15)
        payload = stream.compress(text.encode()) + stream.flush(zlib.Z_SYNC_FLUSH)
        log._writer.append(format.record(format.STACKS, time.monotonic_ns(), 0, payload, format.AFRESH))
        (journal,) = stack_reader.stack_journals(run)
        samples = list(stack_reader.samples(journal))
        StackLookup(run).now()
        assert all(min(sample.cpu, sample.wall, sample.memory) >= 0 for sample in samples)
        assert case or (len(samples), journal.problems) == (3, [])
        damaged += bool(journal.problems)
    assert damaged > 100


@pytest.fixture
def recorded(job):
    need_reader()
    code = """
        from instrument import profile
        def größe():
            time.sleep(0.6)  # slow
        with profile("start"):
            until_seen()
        with profile("fit"):
            größe()
    """
    job.command([sys.executable, script := unedited(job, code)])
    job.wait_until_quiet()
    return line_of(script, "# slow"), by_name(report(job)["functions"])["größe"]["self_time"]


@pytest.mark.component
def test_speedscopes_published_schema_accepts_our_file(job, recorded):
    import jsonschema

    schema = json.loads(need("speedscope/file-format-schema.json").read_text())
    job.cli("stacks", "--under", "fit", "-o", "fit.speedscope.json")
    written = json.loads((job.folder / "fit.speedscope.json").read_text())
    jsonschema.validate(written, schema)
    wall, frames = written["profiles"][0], written["shared"]["frames"]
    seconds, heaviest = max(zip(wall["weights"], wall["samples"], strict=True))
    assert [frames[at]["name"] for at in heaviest] == ["[fit]", "<module>", "größe"]
    assert (frames[heaviest[-1]]["line"], seconds) == pytest.approx(recorded, abs=0.05)


@pytest.mark.component
def test_pprof_reads_our_file(job, recorded):
    job.cli("stacks", "-o", "run.pb.gz")
    table = job.command([need("pprof/pprof"), "-symbolize=none", "-top", "-lines", "-unit=ms", "run.pb.gz"]).stdout
    found = re.search(r"([\d.]+)ms .* größe job.py:(\d+)", table)
    assert "Type: wall" in table and "<module> job.py" in table and "[fit]" in table
    assert (int(found[2]), float(found[1]) / 1000) == pytest.approx(recorded, abs=0.01)


def test_an_unknown_ending_names_the_two_formats(job):
    assert ".speedscope.json, or .pb.gz" in job.cli("stacks", "-o", "flame.svg", status=2).stderr
