"""Stacks for a user who is not root, under a real Yama."""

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


def as_a_user(guest, job, scope, *argv):
    need_reader()
    return guest.command(job, ["sh", "-c", AS_A_USER, scope, Path(sys.executable), *argv], timeout=800)


@pytest.mark.parametrize("wrapped", [True, False])
def test_under_scope_1_a_script_and_its_workers_are_read_by_our_sampler_alone(guest, job, wrapped):
    annotate = "" if wrapped else "    from instrument import monitored; main = monitored(main)\n"
    script = unedited(job, f"{WORKERS}{annotate}    if __name__ == '__main__': main()")
    done = as_a_user(guest, job, 1, *["-m", "instrument", "run", "-q"] * wrapped, script)
    assert (done.stdout, done.stderr) == ("1000 Permission denied\n", "")
    assert {"in_parent", "in_fork", "in_spawn"} <= by_name(report(job)["functions"]).keys()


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
