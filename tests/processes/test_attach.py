"""`instrument attach`, on jobs that were started without us."""

import json
import signal
import sys

import psutil
import pytest

from tests.components.deadline import wait_until
from tests.jobs import MiB
from tests.stacks.programs import by_name, need_reader, report, unedited

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="attach needs Linux")]

# Each job says when it is ready, and takes its next step when it is sent a line.
STEPS = """
    def say(*words): print(*words, flush=True)
    def step(): sys.stdin.readline()
    def burn(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end: pass
"""


def start(job, code, prefix=(), env=None):
    need_reader()
    target = job.spawn([*prefix, sys.executable, unedited(job, STEPS + code)], env)
    return target, target.stdout.readline().split()


def attach(job, pid):
    """Returns once it is recording, with what it has said."""
    attacher = job.spawn([sys.executable, "-m", "instrument", "attach", pid])
    said = attacher.stderr.readline()
    while "recording" not in said:
        said += attacher.stderr.readline() or pytest.fail(said)
    return attacher, said


def step(target):
    target.stdin.write("\n")
    target.stdin.flush()


def ending(attacher):
    printed, warnings = attacher.communicate(timeout=90)
    assert (attacher.returncode, warnings) == (0, "")
    return " ".join(printed.split())


def test_leaving_is_no_death_and_only_what_was_used_meanwhile_counts(job):
    code = """
    import subprocess
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGCHLD})
    held = b"x" * (200 << 20); del held
    open("before", "wb").write(bytes(5 << 20))
    burn(0.5)
    say(); step()
    began = sum(os.times()[:4])
    def working(): until_seen(); burn(0.2)
    working()
    subprocess.run(["dd", "if=/dev/zero", "of=meanwhile", "bs=1M", "count=2", "status=none"])
    say(sum(os.times()[:4]) - began); step()
    say(len(signal.sigpending()))
    """
    target, _ = start(job, code)
    attacher, _ = attach(job, target.pid)
    step(target)
    used = float(target.stdout.readline())
    attacher.send_signal(signal.SIGINT)
    printed = ending(attacher)
    assert "covers only part of the job" in printed and "left it running" in printed and "Next time" not in printed
    step(target)
    assert target.stdout.readline() == "0\n"
    target.kill()
    target.wait()

    found = report(job)
    assert (found["run"]["status"], found["run"]["partial"], found["deaths"]) == ("finished", True, [])
    assert "request" not in [advice["kind"] for advice in found["advice"]]
    assert by_name(found["functions"])["until_seen"]["file"] == "job.py"
    (span,) = found["spans"]
    assert span["path"] == ["job.py"] and span["usage"]["cpu_time"] == pytest.approx(used, abs=0.06)
    assert span["usage"]["write_bytes"] == pytest.approx(2 * MiB, rel=0.01)
    (listed,) = json.loads(job.cli("runs", "--json").stdout)["runs"]
    assert listed["attached"] and listed["cpu_time"] == pytest.approx(used, abs=0.06)
    assert max(span["usage"]["peak_memory"], listed["peak_memory"]) < 100 * MiB
    (run,) = job.runs()
    assert "only part" in job.cli("diff", run, run, "--fail-over", "10%", status=2).stderr


@pytest.mark.parametrize(("last_line", "status"), [("sys.exit(3)", "failed"), ("os.abort()", "killed")])
def test_a_target_that_ends_meanwhile_ends_as_the_kernel_tells(job, last_line, status):
    target, _ = start(job, f"    say(); step()\n    def last(): until_seen(); {last_line}\n    last()")
    attacher, _ = attach(job, target.pid)
    step(target)
    printed = ending(attacher)
    assert ("exit status 3" if status == "failed" else "Killed by SIGABRT in job.py") in printed
    assert "left it running" not in printed and report(job)["run"]["status"] == status


def test_a_shells_orphan_is_followed_until_it_ends_and_its_cpu_counts(job):
    code = """
    import select
    parent = os.getppid()
    say(); step()
    began = time.process_time()
    os.kill(parent, signal.SIGUSR1)
    while os.getppid() == parent: time.sleep(0.01)
    def orphaned(): until_seen(); burn(0.3)
    orphaned()
    say(time.process_time() - began)
    while not select.select([sys.stdin], [], [], 0.05)[0]: pass  # Only a process that has run is read again.
    """
    shell = ["sh", "-c", 'trap "exit 0" USR1; exec 3<&0; "$@" <&3 & wait', "sh"]
    target, _ = start(job, code, shell)
    attacher, _ = attach(job, target.pid)
    step(target)
    used = float(target.stdout.readline())
    assert attacher.poll() is None
    # The kernel keeps nothing of a process that another has reaped, so its last reading must stand.
    wait_until(lambda: max((each.cpu_user + each.cpu_system for each in job.load().samples()), default=0) > 0.3, "CPU")
    # The task's figure is from `attach` itself, which reads files only as it looks at the job.
    counters = psutil.Process(attacher.pid).io_counters
    reads = counters().read_count
    wait_until(lambda: counters().read_count > reads, "attach to look again")
    step(target)
    ending(attacher)
    found = report(job)
    assert (found["run"]["status"], found["deaths"]) == ("finished", [])
    assert found["spans"][0]["usage"]["cpu_time"] == pytest.approx(used, abs=0.15)


def test_a_job_may_attach_to_itself_by_a_threads_id_and_its_own_run_stays_whole(job):
    code = """
    import subprocess, threading
    def attach():
        command = [sys.executable, "-m", "instrument", "attach", str(threading.get_native_id()), "--for", "0.3"]
        subprocess.run(command, check=True)
    (thread := threading.Thread(target=attach)).start()
    thread.join()
    """
    need_reader()
    said = job.cli("run", "-q", unedited(job, code)).stderr
    assert "is a thread of process" in said and "it is also being recorded" in said
    whole, attached = (report(job, run) for run in job.runs())
    assert (whole["run"]["status"], whole["run"]["partial"]) == ("finished", False)
    assert (attached["run"]["status"], attached["run"]["partial"]) == ("finished", True)
    assert attached["spans"][0]["usage"]["max_children"] == 0


def test_a_job_that_never_moves_has_its_line_for_the_whole_time(job):
    target, _ = start(job, "    say(); step()", env={"INSTRUMENT_ENABLED": 0})  # That was for the job's own recording.
    job.cli("attach", target.pid, "--for", "0.9s", "-q")
    line = report(job)["lines"][0]
    assert (line["function"], list(line["states"])) == ("step", ["pipe"]) and line["share"] > 0.5


def test_killing_attach_is_not_the_death_of_the_job(job):
    target, _ = start(job, "    say(); step()")
    attacher, _ = attach(job, target.pid)
    attacher.kill()
    attacher.wait()
    job.wait_until_quiet()
    target.kill()
    target.wait()
    found = report(job)
    assert (found["run"]["status"], found["deaths"]) == ("finished", [])


def test_a_pid_that_is_no_live_process_is_refused_and_leaves_no_run(job):
    ended = job.spawn(["true"])
    wait_until(lambda: psutil.Process(ended.pid).status() == "zombie", "its end")
    for pid, message in (("job.py", "expected a process id"), (2**22 + 1, "no process"), (ended.pid, "has ended")):
        assert message in job.cli("attach", pid, status=2).stderr
    assert not job.dir.exists()
