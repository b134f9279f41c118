"""A disk that is full, read-only, deleted or unsafe to map: one warning, and the program's result is unchanged."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import instrument
from instrument import _guard
from instrument._control.rendezvous import Control, Member
from instrument._kernel import cgroup
from instrument._sampler import election
from tests.jobs import MiB, named
from tests.journal import segments
from tests.journal.mounts import on_disk
from tests.missing import missing

ON_DISK = {"INSTRUMENT_DIR": "disk/runs"}
STEPS = """
        def steps(name, count):
            for _ in range(count):
                with profile(name):
                    pass

        def fill():
            with open("disk/filler", "wb", buffering=0) as file:
                for size in (1 << 16, 512):
                    try:
                        while file.write(bytes(size)):
                            pass
                    except OSError:
                        os.system("sync -f disk")

        def count(name):
            return sum(span.name == name and span.ended for span in instrument.load().spans)
"""


def warning(done):
    (line,) = done.stderr.splitlines()
    assert line.startswith("instrument: ")
    return line


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tmpfs", pytest.param("ext4", marks=pytest.mark.component)])
def test_on_a_full_disk_spans_are_counted_and_recording_resumes_with_space(job, kind):
    program = """
        with monitored("job"):
            steps("before", 1000)
            fill()
            steps("during", 20_000)
            assert count("during") + instrument.load().dropped == 20_000 > count("during")
            with profile("begun while full"):
                os.unlink("disk/filler")
                tries = 0
                while not count("after"):
                    steps("after", 1)
                    tries += 1
                    time.sleep(0.05)
        recording = instrument.load()
        assert len(recording.spans) + recording.dropped == 21_002 + tries
        assert (count("before"), count("job"), count("begun while full"), recording.problems) == (1000, 1, 1, [])
        print("result")
        """
    done = job.run(STEPS + program, ON_DISK, prefix=on_disk(job, kind))
    assert done.stdout == "result\n"
    assert "full" in warning(done)


@pytest.mark.slow
def test_the_recording_leaves_the_program_room_on_a_small_disk(job):
    program = """
        steps("step", 60_000)
        with open("disk/result", "wb") as file:
            file.write(bytes(400_000))
        """
    assert "dropped and counted" in warning(job.run(STEPS + program, ON_DISK, prefix=on_disk(job)))


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 60], ids=["empty", "half full"])
def test_the_recording_keeps_to_a_small_share_of_the_free_space(job, first):
    program = f"""
        steps("early", 1000)
        with open("disk/input", "wb") as file:
            file.write(bytes({first} * MiB))
        for _ in range(6000):
            with profile("step", {{"text": "x" * 20_000}}):
                pass
        with open("disk/checkpoint", "wb") as file:
            file.write(bytes(int({120 - first} * MiB * 0.87)))
        print(count("step"))
        """
    done = job.run(STEPS + program, ON_DISK, prefix=on_disk(job, size="120M"))
    assert int(done.stdout) > 100 and not done.stderr


@pytest.mark.slow
def test_a_disk_that_others_fill_for_a_while_does_not_cost_the_earlier_runs(job):
    job.script('for _ in range(100):\n    with profile("step", {"text": "x" * 10_000}): pass', "earlier.py")
    program = """
        import glob
        for _ in range(10):
            subprocess.run([sys.executable, "earlier.py"], check=True)
        with open("disk/filler", "wb") as file:
            file.write(bytes(200 * MiB))
        mark("on a disk that is nearly full")
        print(len(glob.glob("disk/runs/*/run.json")))
        """
    done = job.run(program, ON_DISK | {"INSTRUMENT_SAMPLER": "off"}, prefix=on_disk(job, size="240M"))
    assert int(done.stdout) >= 8


UNUSABLE = {
    "full": "(cat /dev/zero >disk/filler 2>/dev/null; true)",
    "read-only": "mount -o remount,ro disk",
    "a file": "touch disk/runs",
    "a loop": "ln -s runs disk/runs",
    "out of inodes": "mount -o remount,nr_inodes=4 disk",
}


@pytest.mark.parametrize("fault", UNUSABLE)
def test_with_an_unusable_folder_it_records_elsewhere_and_says_where(job, fault):
    program = """
        with monitored("job"):
            print("result")
        """
    done = job.run(program, ON_DISK | {"TMPDIR": job.folder}, prefix=on_disk(job, then=UNUSABLE[fault]))
    (elsewhere,) = job.folder.glob("instrument-*/runs/*/run.json")
    assert done.stdout == "result\n"
    assert str(elsewhere.parent) in warning(done)
    assert instrument.load(elsewhere.parent).task("job").ended


def test_a_run_that_is_deleted_starts_again_and_counts_what_went(job):
    program = """
        with monitored("job"):
            steps("before", 1000)
            os.rename(".instrument", "deleted")
            steps("after", 5000)
        """
    assert "was deleted" in warning(job.run(STEPS + program))
    recording = job.load()
    assert len(recording.spans) + recording.dropped == 6001
    assert recording.task("job").ended and recording.dropped >= 1000


def test_a_deleted_working_directory_is_not_made_again(job):
    program = """
        steps("before", 10)
        os.chdir("..")
        os.rename("work", "deleted")
        steps("after", 5000)
        os.mkdir("work")
        """
    (job.folder / "work").mkdir()
    assert "was deleted" in warning(job.run(STEPS + program, prefix=["env", "--chdir=work"]))


IN_A_TEMPORARY_FOLDER = """
import multiprocessing, os, tempfile

def work():
    import instrument
    with instrument.profile("work"):
        pass

if __name__ == "__main__":
    {before}
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        scratch = os.path.abspath(scratch)
        os.chdir(scratch)
        if method := {method!r}:
            worker = multiprocessing.get_context(method).Process(target=work)
            worker.start()
            worker.join()
        work()
        os.chdir(os.path.dirname(scratch))
"""


@pytest.mark.parametrize(
    ("before", "method", "script", "folder"),
    [
        ("import instrument", None, "absolute", ".instrument"),
        ("import instrument", "fork", "absolute", "runs"),
        ("import instrument", "spawn", "absolute", ".instrument"),
        ("", None, "./job.py", "runs"),
    ],
)
def test_the_recording_is_where_the_program_started_whatever_it_does_before_its_first_span(
    job, before, method, script, folder
):
    path = job.script(IN_A_TEMPORARY_FOLDER.format(before=before, method=method), prelude=False)
    variables = {"INSTRUMENT_DIR": "runs"} if folder == "runs" else {}
    assert job.command([sys.executable, path if script == "absolute" else script], variables).stderr == ""
    assert len(instrument.load(job.folder / folder).spans) == (2 if method else 1)


def test_a_deletion_after_the_last_span_is_reported_at_exit(job):
    assert "was deleted" in warning(job.run(STEPS + '        steps("a", 1); os.rename(".instrument", "deleted")'))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["shared", "off"])
def test_a_run_that_is_deleted_under_a_quiet_job_is_there_at_the_end(job, sampler):
    program = """
        import shutil
        with monitored("job"):
            shutil.rmtree(".instrument", ignore_errors=True)
        """
    assert "was deleted" in warning(job.run(program, {"INSTRUMENT_SAMPLER": sampler}))
    assert job.load().task("job").usage.cpu_time > 0


@pytest.mark.slow
@pytest.mark.parametrize("then", ["os.kill(os.getpid(), signal.SIGKILL)", 'steps("later", 5000)'])
def test_the_sampler_starts_a_deleted_run_again_while_the_job_stays_quiet(job, then):
    program = f"""
        import glob
        with monitored("job"):
            with profile("wait"):
                wait_for(lambda: instrument.load().samples())
                os.rename(".instrument", "deleted")
                wait_for(lambda: glob.glob(".instrument/*/p-*.seg") and instrument.load().samples())
            {then}
        """
    job.run(STEPS + program, status=None)
    job.wait_until_quiet()
    recording = job.load()
    ended = [span.name for span in recording.spans if span.ended]
    assert (ended.count("wait"), recording.dropped, recording.problems) == (1, 0, [])
    assert (recording.task("job").killed, len(ended)) == ((True, 1) if "kill" in then else (False, 5002))


def test_a_temporary_folder_that_the_program_removed_does_not_come_back(job):
    program = """
        import tempfile
        with tempfile.TemporaryDirectory(dir=".", prefix="scratch", ignore_cleanup_errors=True) as folder:
            instrument.configure(dir=folder, sampler="off")
            mark("inside")
        """
    job.run(program)
    assert not list(job.folder.glob("scratch*"))


def test_a_limit_on_file_size_does_not_end_the_program(job):
    program = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        steps("step", 5000)
        """
    job.run(STEPS + program)
    assert len(job.load().spans) == 5000


def test_recordings_are_the_owners_alone_and_hidden_from_git(job):
    job.command(["git", "init", "-q"])
    (job.folder / "mine").mkdir()
    (job.folder / "mine" / "notes").touch()
    program = "os.umask(0)\nwith monitored('job'): wait_for(lambda: instrument.load().samples())"
    job.record(program)
    job.run(program, {"INSTRUMENT_DIR": "mine"})
    job.wait_until_quiet()
    paths = [job.dir, *job.dir.rglob("*")]
    assert len(paths) > 5
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    seen = job.command(["git", "ls-files", "--others", "--exclude-standard"]).stdout.split()
    assert [name for name in seen if name != "mine/.tally"] == ["job.py", "job2.py", "mine/notes"]


@pytest.mark.parametrize("exists", [True, False], ids=["empty", "new"])
def test_git_ignores_what_is_ours_and_nothing_else_in_a_folder_of_the_users(job, receiver, exists):
    job.command(["git", "init", "-q"])
    if exists:
        (job.folder / "out").mkdir()
    program = """
        with monitored("job"):
            steps("step", 3000)
            for name in ("out/model.pt", "out/.env", "out/first/metrics.json", "out/first/clock.png"):
                open(name, "w").close()
            wait_for(lambda: os.path.exists("out/first/totals.fold"))
        sys.exit(3)
        """
    variables = {"INSTRUMENT_DIR": "out", "INSTRUMENT_RUN_ID": "first", "INSTRUMENT_MAX_SIZE": "1M"}
    job.run(STEPS + program, receiver.environ() | variables, status=3)
    job.wait_until_quiet()
    seen = job.command(["git", "ls-files", "--others", "--exclude-standard", "out"]).stdout.split()
    assert seen == ["out/.env", "out/first/clock.png", "out/first/metrics.json", "out/model.pt"]


@pytest.mark.component
def test_a_network_like_mount_is_never_mapped_and_gets_copies(job):
    program = """
        import glob
        with monitored("job"):
            steps("step", 5000)
            assert "/disk/" not in open("/proc/self/maps").read()
            wait_for(lambda: len(glob.glob("disk/runs/*/p-*.seg")) == 4)
            wait_for(lambda: instrument.load().samples())
            os.kill(os.getpid(), signal.SIGKILL)
        """
    done = job.run(STEPS + program, ON_DISK | {"TMPDIR": job.folder}, status=137, prefix=[*hold_mount(job)])
    assert "instrument:" not in done.stderr
    recording = instrument.load(job.folder / "behind" / "runs")
    assert (len(recording.spans), recording.dropped, recording.problems) == (5001, 0, [])
    assert named(recording, "job").killed and recording.samples()
    assert not list(job.folder.glob("instrument-*/spool/*/*"))


def hold_mount(job):
    """FUSE, kept mounted until the sampler has taken its local copy away."""
    wait = "for i in $(seq 600); do ls instrument-*/spool/*/ >/dev/null 2>&1 || break; sleep 0.1; done"
    return [*on_disk(job, "fuse"), "sh", "-c", f'"$@"; status=$?; {wait}; exit $status', "sh"]


@pytest.mark.component
def test_the_report_collects_what_a_killed_sampler_had_not_copied(job):
    program = """
        import psutil
        from instrument._capture.session.current import current_recorder
        with monitored("job"):
            control = current_recorder().control
            wait_for(control.wake)
            for process in psutil.process_iter(["cmdline"]):
                if control.path in (process.info["cmdline"] or ()):
                    process.kill()
            steps("step", 100)
            os.kill(os.getpid(), signal.SIGKILL)
        """
    both = f'"$@"; {sys.executable} -m instrument report --json'
    prefix = [*on_disk(job, "fuse"), "sh", "-c", both, "sh"]
    rows = json.loads(job.run(STEPS + program, ON_DISK | {"TMPDIR": job.folder}, prefix=prefix).stdout)["spans"]
    assert [(row["path"], row["count"], row["killed"]) for row in rows] == [(["job"], 1, 1), (["job", "step"], 100, 0)]


def test_a_run_that_clears_up_after_a_deleted_one_does_not_warn_of_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_guard, "_warned", set())
    local = segments.write_run(tmp_path / "spool", [segments.begin(1, "job"), segments.end(1)])
    samples = f"s-{1:016x}.000001.seg"
    (local / samples).write_bytes(segments.segment([]))
    folder, base = str(tmp_path / "runs" / "deleted"), str(tmp_path / "control")
    (left := Control.of_run(base, folder)).make()
    left.register(Member(os.getpid(), 1, segments.JOURNAL, folder, str(local), {"max_size": MiB}, {}))
    os.utime(left.path, (0, 0))
    election.sweep(Control.of_run(base, "next"))
    assert [span.name for span in instrument.load(folder).spans] == ["job"]
    assert not os.path.exists(left.path) and caplog.messages == []
    assert os.path.exists(f"{folder}/{samples}") and not local.exists()


@pytest.mark.component
def test_a_full_copy_on_write_disk_gives_one_warning_and_loses_nothing(job):
    program = """
        steps("before", 1000)
        instrument.flush()
        fill()
        steps("during", 20_000)
        instrument.flush()
        os.unlink("disk/filler")
        os.system("sync -f disk")
        wait_for(lambda: count("during") == 20_000)
        """
    done = job.run(STEPS + program, ON_DISK | {"TMPDIR": job.folder}, prefix=on_disk(job, "btrfs", "32M"))
    assert "cannot copy" in warning(done)


@pytest.fixture
def memory_group():
    own = cgroup.of_this_process().memory
    if not own or not os.access(own[0], os.W_OK):
        missing("no memory cgroup can be made here")
    (group := Path(own[0]) / f"journal-{os.getpid()}").mkdir()
    try:
        limits = [path for name in ("memory.max", "memory.limit_in_bytes") if (path := group / name).exists()]
        if not limits:
            missing("the memory controller is not delegated")
        limits[0].write_text(str(64 * MiB))
        yield group
    finally:
        subprocess.run(["rmdir", group], check=True)


@pytest.mark.slow
def test_on_tmpfs_it_stays_far_under_the_memory_limit(job, memory_group):
    program = """
        data = {"text": "x" * 50_000}
        for _ in range(2500):
            with profile("step", data):
                pass
        print(subprocess.check_output(["du", "-sb", "disk"], text=True).split()[0])
        """
    prefix = on_disk(job, size="1G", then=f"echo $$ >{memory_group}/cgroup.procs")
    done = job.run(program, ON_DISK | {"INSTRUMENT_SAMPLER": "off"}, prefix=prefix)
    assert 2 * MiB < int(done.stdout) <= 4 * MiB and not done.stderr
