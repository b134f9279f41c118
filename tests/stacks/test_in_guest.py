"""Stacks for a user who is not root, under a real Yama."""

import json
import sys
from pathlib import Path

import pytest

from tests.stacks.programs import by_name, need_reader, report, unedited

pytestmark = [pytest.mark.component, pytest.mark.timeout(900)]

# The interpreter or the checkout may be in root's home, so the user keeps the right to read files, and no other.
AS_A_USER = """
echo $0 >/proc/sys/kernel/yama/ptrace_scope
setpriv --reuid 1000 --regid 1000 --clear-groups --securebits +no_setuid_fixup \\
    --inh-caps +dac_read_search --ambient-caps +dac_read_search "$@"
status=$?
for _ in $(seq 300); do grep -qs 'instrument[.]_' /proc/[0-9]*/cmdline || break; sleep 0.1; done
echo 0 >/proc/sys/kernel/yama/ptrace_scope
exit $status
"""

WORKERS = """
    import multiprocessing, subprocess
    def in_parent(): until_seen(timeout=90)
    def in_fork(): until_seen(timeout=90)
    def in_spawn(): until_seen(timeout=90)
    def main():
        in_parent()
        for method, target in (("fork", in_fork), ("spawn", in_spawn)):
            (worker := multiprocessing.get_context(method).Process(target=target)).start()
            worker.join()
        # A process that is neither an ancestor nor the sampler is still refused.
        stranger = subprocess.run(["cat", f"/proc/{os.getpid()}/mem"], capture_output=True, text=True)
        print(os.getuid(), stranger.stderr.rpartition(": ")[2].strip())
"""

# Each state in a function of its own, timed by the program.
TIMED = """
    import json, socket, threading
    def in_cpu(): spin(2)
    def in_sleep(): time.sleep(2)
    def in_lock(): held.acquire(timeout=2)
    def in_socket():
        try: client.recv(1)
        except TimeoutError: pass
    def in_child(): os.system("exec sleep 2")
    def in_pipe(): writer.stdout.read()
    # The reader's first look at a socket can take seconds here, as the kernel may search for a module.
    def on_a_first_socket():
        while not seen("on_a_first_socket"):
            try: client.recv(1)
            except TimeoutError: pass
    if __name__ == "__main__":
        main()
        server = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(server.getsockname(), timeout=2)
        (held := threading.Lock()).acquire()
        on_a_first_socket()
        took = {}
        for phase in (in_cpu, in_sleep, in_lock, in_socket, in_child, in_pipe):
            if phase is in_pipe:
                writer = subprocess.Popen(["sleep", "2"], stdout=subprocess.PIPE)
            began = time.monotonic()
            phase()
            took[phase.__name__] = time.monotonic() - began
        print(json.dumps([server.getsockname()[1], took]))
"""


def as_a_user(guest, job, scope, *argv, env=None):
    need_reader()
    return guest.command(job, ["sh", "-c", AS_A_USER, scope, Path(sys.executable), *argv], env, timeout=800)


def test_under_scope_1_run_reads_a_script_and_its_workers_with_their_states(guest, job):
    # Emulation makes a sample so dear that the default budget allows about one a second. This raises the budget.
    often = {"INSTRUMENT_STACK_INTERVAL": "500us"}
    done = as_a_user(guest, job, 1, "-m", "instrument", "run", "-q", unedited(job, WORKERS + TIMED), env=often)
    stranger, timed = done.stdout.splitlines()
    assert (stranger, done.stderr) == ("1000 Permission denied", "")
    found = report(job)
    assert {"in_parent", "in_fork", "in_spawn"} <= by_name(found["functions"]).keys()
    assert not any("No stacks" in note for note in found["stack_notes"])

    port, took = json.loads(timed)
    for phase, seconds in took.items():
        states = ["cpu", "runnable"] if phase == "in_cpu" else [phase.removeprefix("in_")]
        lines = [line for line in found["lines"] if line["function"] == ("spin" if phase == "in_cpu" else phase)]
        sampled = sum(line["states"].get(state, 0) for line in lines for state in states)
        print(f"{phase}: {sampled:.2f} s sampled, {seconds:.2f} s timed")
        assert sampled == pytest.approx(seconds, abs=0.1 * sum(took.values())), lines
    assert f"127.0.0.1:{port}" in [line["waits_on"] for line in found["lines"]]


def test_under_scope_1_a_script_that_records_lets_in_our_sampler_alone(guest, job):
    annotate = "    from instrument import monitored; main = monitored(main)\n"
    done = as_a_user(guest, job, 1, unedited(job, f"{WORKERS}{annotate}    if __name__ == '__main__': main()"))
    assert (done.stdout, done.stderr) == ("1000 Permission denied\n", "")
    assert {"in_parent", "in_fork", "in_spawn"} <= by_name(report(job)["functions"]).keys()


def test_under_scope_1_attach_says_why_it_is_refused(guest, job):
    code = """
        import subprocess, sys
        wait = [sys.executable, "-S", "-c", "print(flush=True); input()"]
        with subprocess.Popen(wait, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sibling:
            sibling.stdout.readline()
            print(subprocess.run([sys.executable, "-m", "instrument", "attach", str(sibling.pid)]).returncode)
            sibling.stdin.write(b"\\n")
    """
    done = as_a_user(guest, job, 1, job.script(code, prelude=False))
    assert done.stdout == "2\n" and not job.dir.exists()
    assert "ptrace_scope is 1" in done.stderr and "instrument run" in done.stderr and "sudo" in done.stderr


def test_scope_2_is_respected_and_all_else_goes_on(guest, job):
    code = """
        import instrument
        with instrument.monitored("task"):
            wait_for(lambda: instrument.load().samples(), 200)
    """
    as_a_user(guest, job, 2, job.script(code))
    found = report(job)
    (note,) = found["stack_notes"]
    assert "ptrace_scope is 2" in note and "INSTRUMENT_STACKS=thread" in note
    assert found["functions"] == [] and found["spans"][0]["usage"]["cpu_time"] > 0
