"""The sampler stays out of the program's dealings with its children, even where the program adopts it."""

import pytest

from tests.jobs import tree
from tests.processes.system import as_pid_1

SUBREAPER = "import ctypes; assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0"
FORKING = """
    import posix
    {setup}
    def sampled_since(moment):
        return any(sample.time > moment for sample in instrument.load().samples())

    with monitored("job"):
        wait_for(lambda: sampled_since(0))
        workers, reaped = set(), set()
        for _ in range(2):
            if not (pid := os.fork()):
                with monitored("worker"):
                    time.sleep(0.1)
                os._exit(0)
            workers.add(pid)
        try:
            while True:
                reaped.add({wait} or time.sleep(0.01))
        except ChildProcessError:
            print(len(reaped - workers - {{None}}), workers <= reaped)
        {then}
"""
STILL_SAMPLED = "now = time.time_ns(); wait_for(lambda: sampled_since(now))"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "wait"),
    [
        ("", "os.wait()[0]"),
        ("", "os.waitpid(-1, os.WNOHANG)[0]"),
        (SUBREAPER, "os.waitid(os.P_ALL, 0, os.WEXITED).si_pid"),
    ],
    ids=["pid 1", "pid 1 that polls", "subreaper"],
)
def test_a_job_that_waits_for_all_its_children_finds_only_its_own_and_stays_sampled(job, setup, wait):
    code = FORKING.format(setup=setup, wait=wait, then=STILL_SAMPLED)
    done = job.run(code, prefix=() if setup else as_pid_1(), timeout=60)
    assert (done.stdout, done.stderr) == ("0 True\n", "")
    assert tree(job.load()) == {"job": {"worker": {}}}


@pytest.mark.slow
def test_a_first_process_that_records_nothing_is_not_handed_its_workers_sampler(job):
    code = """
        import psutil
        for _ in range(2):
            if not (pid := os.fork()):
                with monitored("worker"):
                    wait_for(lambda: instrument.load().samples())
                os._exit(0)
            assert os.wait()[0] == pid
            wait_for(lambda: {child.status() for child in psutil.Process().children()} <= {"zombie"})
        try:
            print(os.wait())
        except ChildProcessError:
            pass
    """
    done = job.run(code, prefix=as_pid_1(), timeout=60)
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.soak
def test_the_sampler_leaves_when_native_code_waits_for_it_alone_and_export_goes_on(job, receiver):
    code = FORKING.format(setup="", wait="posix.wait()[0]", then="")
    done = job.run(code, receiver.environ(), prefix=as_pid_1(), timeout=60)
    assert (done.stdout, done.stderr) == ("1 True\n", "")
    assert set(receiver.names) == {"job", "worker"}


@pytest.mark.slow
def test_starting_the_sampler_is_not_in_the_usage_of_the_programs_children(job):
    job.record("""
        import resource
        held = hold(50)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        with monitored("task"):
            wait_for(lambda: instrument.load().samples())
        assert resource.getrusage(resource.RUSAGE_CHILDREN) == before
        assert subprocess.run(["sh", "-c", "exit 3"]).returncode == 3
        """)


def test_a_handler_for_sigchld_is_called_for_the_programs_children_only(job):
    job.record("""
        reaped = []
        signal.signal(signal.SIGCHLD, lambda *_: reaped.append(os.wait()[0]))
        with monitored("task"):
            wait_for(lambda: instrument.load().samples())
            assert not reaped
            child = os.fork() or os._exit(0)
            assert wait_for(lambda: reaped) == [child]
        """)
