"""`instrument top --pid`, on a job that was started without us."""

import re
import sys

import pytest

from tests.components.deadline import wait_until
from tests.stacks.programs import line_of, need_reader

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="--pid needs Linux")]

STUCK = """
import fcntl, socket, subprocess, threading
server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname())
def fetch():
    client.recv(1)  # here
def idle():
    threading.Event().wait()
for name, work in {"fetcher": fetch, "spare-1": idle, "spare-2": idle}.items():
    threading.Thread(target=work, name=name, daemon=True).start()
held = open("a.lock", "w")
fcntl.flock(held, fcntl.LOCK_EX)
child = subprocess.Popen(["cat"], pass_fds=[held.fileno()])
held.close()
def lock():
    with open("a.lock") as wanted:
        fcntl.flock(wanted, fcntl.LOCK_EX)
threading.Thread(target=lock, daemon=True).start()
print(server.getsockname()[1], child.pid, flush=True)
child.wait()
"""


def test_each_thread_is_shown_with_what_it_waits_on_and_nothing_is_recorded(job):
    need_reader()
    script = job.script(STUCK, prelude=False)
    target = job.spawn([sys.executable, script])
    port, child = target.stdout.readline().split()

    def settled():
        printed = job.cli("top", "--pid", target.pid, "--stacks", env={"COLUMNS": "120"}).stdout
        return printed if printed.count("waiting") == 4 and "(gil" not in printed and "held" in printed else None

    stacks = wait_until(settled, "every thread to block")
    assert f"waiting (socket: 127.0.0.1:{port})\n  fetch (job.py:{line_of(script, '# here')})" in stacks
    assert "main thread · waiting (child: cat)" in stacks and "thread fetcher · waiting" in stacks
    assert re.search(r"2 threads: spare-., spare-. · waiting \(lock\)", stacks)
    assert f", held by pid {child})" in " ".join(stacks.split())
    assert f"Running no Python code: cat (pid {child})" in stacks

    table = job.cli("top", "--pid", target.pid).stdout
    assert re.search(rf"^job.py +{target.pid} +0.0 +[\d.]+ MiB +5\ncat +{child} ", table, re.MULTILINE)
    assert re.search(r"job.py:\d+ → \S*wait +\d+ +waiting \(child: cat\)", table)

    assert "no Python code is running" in job.cli("top", "--pid", child, "--stacks", status=2).stderr
    assert not job.dir.exists()


def test_an_idle_event_loop_is_shown_at_the_awaits_of_its_tasks(job):
    need_reader()
    code = """
        import asyncio
        async def first(): await asyncio.sleep(1000)
        async def second(): print(flush=True); await asyncio.sleep(1000)
        async def main(): await asyncio.gather(first(), second())
        asyncio.run(main())
    """
    target = job.spawn([sys.executable, job.script(code, prelude=False)])
    target.stdout.readline()
    wait_until(lambda: job.cli("top", "--pid", target.pid).stdout.count("waiting (await)") == 2, "both awaits")


def test_the_pid_of_instrument_run_stands_for_its_command_and_a_run_shows_states_too(job):
    need_reader()
    wrapper = job.spawn([sys.executable, "-m", "instrument", "run", "-q", job.script(STUCK, prelude=False)])
    port, _ = wrapper.stdout.readline().split()
    assert job.cli("top", "--pid", wrapper.pid).stdout.startswith("job.py (pid")
    wait_until(lambda: f"(socket: 127.0.0.1:{port})" in job.cli("top", "--stacks").stdout, "the thread's state")
    wrapper.stdin.close()
    assert wrapper.wait() == 0
