"""`INSTRUMENT_MAX_SIZE` holds, deletes only what we wrote, and counts what it drops."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time

import pytest

import instrument
from instrument._journal import format, layout, retention
from instrument._journal.retention import Retention
from instrument._journal.sweep import Sweep
from instrument._recording.scan.walk import dropped_with_journals
from tests.jobs import MiB
from tests.journal import segments
from tests.missing import missing
from tests.processes.system import as_pid_1
from tests.receiver import ClosedPort


def size_of(root):
    total = 0
    for folder, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(folder, name)).st_size
    return total


def largest_size(job, program):
    largest = 0
    while program.poll() is None:
        # A walk may see both what is about to be deleted and what replaces it, but hardly twice in a row.
        largest = max(largest, min(size_of(job.dir), size_of(job.dir)))
        time.sleep(0.01)
    assert (program.returncode, program.stderr.read()) == (0, "")
    job.wait_until_quiet()
    return max(largest, size_of(job.dir))


@pytest.mark.slow
def test_a_service_keeps_its_newest_spans_and_shows_how_many_went(job):
    program = job.start(
        """
        with monitored("service", interval="1ms"):
            for number in range(60_000):
                with profile("request", {"n": number}):
                    pass
        """,
        {"INSTRUMENT_MAX_SIZE": "1M"},
    )
    assert MiB // 2 < largest_size(job, program) <= MiB
    recording = job.load()
    kept = [span.attributes["n"] for span in recording.spans if span.name == "request"]
    assert kept == list(range(recording.dropped, 60_000)) and recording.task("service").ended
    run = json.loads(job.cli("report", "--json").stdout)["run"]
    text = " ".join(job.cli("report", "--full").stdout.split())
    assert run["dropped"] == recording.dropped > 0
    # Whether the program outruns the folding depends on the machine.
    if run["uncounted"]:
        assert f"partial: {recording.dropped:,} spans dropped" in text
    else:
        assert f"removed {recording.dropped:,} earlier ones" in text or "The samples are partial" in text


@pytest.mark.slow
def test_it_holds_with_many_processes_at_once_and_recycled_workers(job):
    program = job.start(
        """
        def work(count):
            if pid := os.fork():
                return pid
            for _ in range(count):
                with profile("request", {"text": "x" * 200}):
                    pass
            os._exit(0)

        with profile("service"):
            for pid in [work(400) for _ in range(40)]:
                os.waitpid(pid, 0)
            for _ in range(60):
                os.waitpid(work(5), 0)
        """,
        {"INSTRUMENT_MAX_SIZE": "2M"},
    )
    # Writers that find the cleaning too slow go ahead, each by one small segment.
    assert largest_size(job, program) <= 2 * MiB + 40 * (16 << 10)
    assert size_of(job.dir) <= 2 * MiB
    recording = job.load()
    assert len(recording.spans) + recording.dropped == 16_301
    assert len(recording.processes) < 100 and not recording.problems


@pytest.mark.slow
def test_it_holds_for_samples_alone(job):
    program = job.start(
        """
        import glob
        with monitored("idle", interval="1ms"):
            wait_for(lambda: any(path[-10:-4] > "000009" for path in glob.glob(".instrument/*/s-*.seg")), 120)
        """,
        {"INSTRUMENT_MAX_SIZE": "128K"},
    )
    assert largest_size(job, program) <= 128 << 10
    assert job.load().task("idle").ended and job.load().samples()


def make_run(root, name, *, exported=False, elsewhere=False):
    """A finished run of 100 KiB, a moment younger than the last one."""
    layout.make_run(folder := str(root / name))
    parts = [format.facts(format.PROCESS, 0, 0, {"pid": 1, "start": 1, "pid_space": "elsewhere"})]
    layout.write_file(layout.segment_path(folder, segments.JOURNAL, 1), segments.segment(parts), 100 << 10)
    if not elsewhere:
        layout.write_json(layout.death_path(folder, segments.JOURNAL), {"cause": "killed"})
    if exported:
        layout.write_json(layout.cursor_path(folder, segments.JOURNAL), {"segment": 1, "complete": True})
    os.utime(root / name / "run.json", (0, len(os.listdir(root))))
    return root / name


def left_under(root, kibibytes):
    (root / ".tally").unlink(missing_ok=True)
    Retention(str(root), kibibytes << 10).claim(str(root / "own"), 4096)
    return [os.path.basename(folder) for folder in layout.runs(str(root))]


def test_exported_runs_go_first_then_the_oldest_and_last_those_that_may_be_alive(tmp_path):
    make_run(tmp_path, "container", elsewhere=True)
    for name in ("old", "exported", "new"):
        make_run(tmp_path, name, exported=name == "exported")
    assert left_under(tmp_path, 1000) == ["container", "old", "exported", "new"]
    assert left_under(tmp_path, 460) == ["container", "old", "new"]
    assert left_under(tmp_path, 320) == ["container", "new"]
    assert left_under(tmp_path, 200) == ["container"]
    assert left_under(tmp_path, 100) == []
    assert retention.dropped_runs(str(tmp_path)) == 4


def chatter(count, size=1000):
    return f'for _ in range({count}):\n    with profile("step", {{"text": "x" * {size}}}): pass\n'


def spans_by_run(root):
    return {os.path.basename(folder): len(instrument.load(folder).spans) for folder in layout.runs(str(root))}


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["shared", "off"])
def test_a_chatty_job_loses_its_own_old_detail_and_not_the_small_runs_before_it(job, sampler):
    variables = {"INSTRUMENT_MAX_SIZE": "4M", "INSTRUMENT_SAMPLER": sampler}
    job.run('with monitored("job"): os.kill(os.getpid(), 9)', variables | {"INSTRUMENT_RUN_ID": "killed"}, status=-9)
    job.run('with monitored("job"): pass', variables | {"INSTRUMENT_RUN_ID": "finished"})
    job.run(chatter(20_000), variables | {"INSTRUMENT_RUN_ID": "chatty"})
    job.wait_until_quiet()
    found = spans_by_run(job.dir)
    assert (found["killed"], found["finished"]) == (1, 1) and 1000 < found["chatty"] < 4000
    assert size_of(job.dir) <= 4 * MiB


@pytest.mark.slow
def test_killed_failed_and_unsent_runs_outlast_younger_ones_that_finished(job):
    def run(name, code, variables=None):
        settings = {"INSTRUMENT_MAX_SIZE": "1M", "INSTRUMENT_SAMPLER": "off", "INSTRUMENT_RUN_ID": name}
        job.run(code, settings | (variables or {}), status=None)
        job.wait_until_quiet()

    run("killed", 'with profile("job"): os.kill(os.getpid(), 9)')
    run("failed", 'mark("job"); 1 / 0')
    with ClosedPort() as down:
        run("unsent", 'mark("job")', down.environ())
    for number in range(6):
        run(f"finished-{number}", chatter(150))
    left = spans_by_run(job.dir)
    assert {"killed", "failed", "unsent"} < left.keys() and "finished-0" not in left and left["finished-5"] == 150


def test_failed_runs_do_not_leave_a_new_one_without_room(job):
    variables = {"INSTRUMENT_MAX_SIZE": "2M", "INSTRUMENT_SAMPLER": "off"}
    for number in range(20):
        make_run(job.dir, f"killed-{number}")
    assert job.record(chatter(300), variables).dropped == 0


@pytest.mark.slow
def test_a_job_with_a_small_cap_spares_what_a_larger_one_is_writing_or_has_not_sent(job, receiver):
    with ClosedPort() as down:
        job.run(chatter(3000), down.environ() | {"INSTRUMENT_RUN_ID": "unsent"})
    live = job.start(chatter(3000) + "print(flush=True); input()", {"INSTRUMENT_RUN_ID": "live"})
    live.stdout.readline()
    job.run(chatter(3000), {"INSTRUMENT_RUN_ID": "small", "INSTRUMENT_MAX_SIZE": "1M"})
    live.communicate("\n")
    found = spans_by_run(job.dir)
    assert (found["unsent"], found["live"]) == (3000, 3000) and found["small"] > 100
    assert size_of(job.dir / "small") <= MiB
    job.cli("export", "unsent", env=receiver.environ())
    assert len(receiver.spans) == 3000


@pytest.mark.slow
def test_it_also_spares_a_larger_run_in_another_container(job):
    live = job.start(chatter(3000) + "print(flush=True); input()", {"INSTRUMENT_RUN_ID": "live"}, prefix=as_pid_1())
    live.stdout.readline()
    job.run(chatter(1000), {"INSTRUMENT_MAX_SIZE": "1M"})
    live.communicate("\n")
    assert spans_by_run(job.dir)["live"] == 3000


@pytest.mark.slow
def test_in_a_folder_of_two_users_each_has_a_cap_and_keeps_to_their_own_runs(job):
    if os.geteuid():
        missing("only root can change its user")
    # The other user may not read this interpreter's modules, so the job imports them first.
    other = "import instrument._capture.session.recorder, instrument._journal.sweep; mark('first')\n"
    other += "os.setuid(65534); instrument.configure(dir=sys.argv[1], run_id='other')\n"
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        os.chmod(shared, 0o1777)
        variables = {"INSTRUMENT_MAX_SIZE": "1M", "INSTRUMENT_SAMPLER": "off"}
        job.run(chatter(200), variables | {"INSTRUMENT_DIR": shared, "INSTRUMENT_RUN_ID": "first"})
        job.command([sys.executable, job.script(other + chatter(5000)), shared], variables)
        before = spans_by_run(shared)
        assert before["first"] == 200 and MiB // 2 < size_of(f"{shared}/other") <= MiB
        job.run(chatter(5000), variables | {"INSTRUMENT_DIR": shared, "INSTRUMENT_RUN_ID": "second"})
        assert spans_by_run(shared)["other"] == before["other"]
        assert MiB // 2 < size_of(shared) - size_of(f"{shared}/other") <= MiB


def test_only_our_own_files_are_deleted(tmp_path):
    root = tmp_path / "root"
    run = make_run(root, "run")
    shutil.copytree(run, root / "unmarked")
    (root / "unmarked" / "run.json").write_text('{"epochs": 3}')
    (root / "linked").symlink_to(make_run(tmp_path / "archive", "kept"))
    (make_run(root, "newer") / "run.json").write_text('{"instrument": 2}')
    for path in (root / "data.bin", run / "notes.txt", run / ".gitignore", run / f"{segments.JOURNAL}.000001.seg.bak"):
        path.write_bytes(bytes(200_000))
    ours = {run / "run.json", *run.glob("*.seg"), *run.glob("*.end")}
    before = set(tmp_path.rglob("*"))
    left_under(root, 64)
    assert before - set(tmp_path.rglob("*")) == ours


def test_a_new_process_does_not_look_at_other_runs_while_there_is_room(job):
    program = """
        opened = []
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
        with profile("step"):
            print(sum("earlier" in path for path in opened))
        """
    make_run(job.dir, "earlier")
    assert int(job.run(program, {"INSTRUMENT_SAMPLER": "off"}).stdout) > 0
    assert int(job.run(program, {"INSTRUMENT_SAMPLER": "off"}).stdout) == 0


def test_a_cap_set_in_code_after_the_first_span_holds(job):
    program = """
        mark("first")
        instrument.configure(max_size="256K")
        for _ in range(10_000):
            with profile("step"):
                pass
        """
    assert job.record(program, {"INSTRUMENT_SAMPLER": "off"}).dropped
    assert size_of(job.dir) <= 256 << 10


def test_sweeps_that_overlap_or_saw_too_little_count_each_span_once(job):
    job.record("for _ in range(1000):\n    with profile('step'): pass", {"INSTRUMENT_SAMPLER": "off"})
    (folder,) = job.runs()
    newest = max(folder.glob("p-*.seg"))
    hidden = newest.rename(job.folder / "hidden")
    early = Sweep(str(job.dir), str(folder))
    hidden.rename(newest)
    sweeps = [early, *(Sweep(str(job.dir), str(folder)) for _ in range(2))]
    for sweep in sweeps:
        sweep.free(high=0, low=0)
    assert dropped_with_journals(str(folder)) == 1000
