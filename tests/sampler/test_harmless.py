"""The sampler in trouble, and the program none the worse."""

import signal

import pytest

from tests.components.deadline import wait_until
from tests.jobs import tree
from tests.sampler.programs import program


@pytest.mark.slow
def test_tasks_return_while_the_sampler_is_stopped(job):
    code = """
        with monitored("before"):
            wait_for_samples(1)
        (sampler,) = samplers()
        sampler.suspend()
        try:
            with instrument.ResourceMonitor():
                for mode in ("shared", "per-task"):
                    with monitored(mode, sampler=mode):
                        burn(0.02)
            # In time the pipe that wakes it fills up.
            from instrument._capture.session.current import current_recorder
            pipe = os.open(current_recorder().control.wake_path, os.O_WRONLY | os.O_NONBLOCK)
            os.write(pipe, bytes(1 << 20))
            with monitored("full", interval="1ms"):
                pass
            assert instrument.flush() and samplers() == [sampler]
        finally:
            sampler.resume()
        with monitored("after"):
            wait_for_samples(1)
    """
    recording = job.record(program(code))
    assert all(recording.task(mode).usage.cpu_time >= 0.02 for mode in ("shared", "per-task"))


@pytest.mark.slow
def test_a_killed_sampler_is_replaced_and_export_resumes(job, receiver):
    code = """
        def replaced():
            with profile("poke"):
                return set(samplers()) - set(before)

        with monitored("shared"), monitored("own", sampler="per-task"):
            children = [subprocess.Popen(["sleep", "600"]) for _ in range(3)]
            wait_for_samples(6)
            for child in children:
                child.kill()
                child.wait()
            before = wait_for(lambda: len(found := samplers()) == 2 and found)
            before[0].kill()
            wait_for(lambda: len(replaced()) == 2 and len(samplers()) == 2)
            wait_for_samples(4)
        assert instrument.flush(60)
    """
    recording = job.record(program(code), receiver.environ())
    assert [task.usage.max_children for task in recording.tasks] == [3, 3]
    assert [name for name in receiver.names if name != "poke"] == ["own", "shared"]


def test_the_sampler_takes_over_from_a_per_task_child_that_died(job):
    code = """
        with monitored("task", sampler="per-task"):
            sampler, child = wait_for(lambda: len(found := samplers()) == 2 and found)
            child.kill()
            wait_for(lambda: not sampler.children())
            wait_for_samples()
    """
    job.record(program(code), {"INSTRUMENT_STACKS": "off"})


@pytest.mark.slow
def test_the_sampler_rests_while_the_program_sleeps(job):
    """Counted in wake-ups, which a busy machine does not add to."""
    code = """
        with monitored("sleep"):
            wait_for_samples(1)
            (sampler,) = samplers()
            before, start = sampler.num_ctx_switches().voluntary, time.monotonic()
            cpu = sum(sampler.cpu_times()[:2])
            time.sleep(3)
            seconds = time.monotonic() - start
            assert sampler.num_ctx_switches().voluntary - before < 25 * seconds
            assert sum(sampler.cpu_times()[:2]) - cpu < 0.05 * seconds  # A spin would not switch at all.
        for refuse in (monitored, instrument.ResourceMonitor, instrument.configure):
            try:
                refuse(interval=0)
            except ValueError as error:
                print(error)
    """
    assert job.run(program(code)).stdout == "interval=0: expected a duration above 0\n" * 3


@pytest.mark.slow
def test_sampling_goes_on_while_subprocesses_come_and_go(job):
    code = """
        with monitored("churn", interval="5ms"):
            loop = "while :; do sh -c 'true & true & wait' ; done"
            shell = subprocess.Popen(["sh", "-c", loop], start_new_session=True)
            try:
                wait_for_samples(1)
                before = samplers()
                wait_for_samples(150)
            finally:
                os.killpg(shell.pid, signal.SIGKILL)
                shell.wait()
        assert samplers() == before
    """
    recording = job.record(program(code))
    assert max(sample.children for sample in recording.samples()) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_task_in_a_daemonic_worker_is_sampled(job, method):
    code = f"""
        import multiprocessing

        def work():
            for mode in ("shared", "per-task"):
                with monitored(mode, sampler=mode):
                    wait_for_samples()

        if __name__ == "__main__":
            worker = multiprocessing.get_context({method!r}).Process(target=work, daemon=True)
            worker.start()
            worker.join()
            sys.exit(worker.exitcode)
    """
    recording = job.record(program(code))
    assert [len(recording.samples(task)) >= 4 for task in recording.tasks] == [True, True]


@pytest.mark.parametrize(
    ("ending", "status"),
    [("raise KeyError('mine')", 1), ("os._exit(3)", 3), ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL)],
)
def test_nothing_outlives_the_job(job, ending, status):
    code = f"""
        instrument.ResourceMonitor().start()
        with monitored("task", sampler="per-task"):
            wait_for(lambda: len(samplers()) == 2)
            print(samplers()[0].cmdline()[-1], flush=True)
            {ending}
    """
    done = job.run(program(code), status=status)
    wait_until(lambda: not job.our_processes(), "our children to leave")
    assert not (job.folder / done.stdout.strip()).exists()
    assert done.stderr.endswith("KeyError: 'mine'\n") if status == 1 else done.stderr == ""


def test_the_sampler_outlives_a_signal_to_the_whole_job(job):
    code = """
        with monitored("task", sampler="per-task"):
            for process in wait_for(lambda: len(found := samplers()) == 2 and found):
                process.terminate()
            wait_for_samples()
            assert len(samplers()) == 2
            os.kill(os.getpid(), signal.SIGTERM)
    """
    job.run(program(code), status=-signal.SIGTERM)
    job.wait_until_quiet()
    assert tree(job.load()) == {"task (killed)": {}}


def test_a_failure_with_one_process_does_not_stop_the_samples_of_another(job):
    code = """
        from instrument._capture.session.current import current_recorder
        from instrument._control import board

        with monitored("healthy"):
            wait_for_samples(1)
            before, damaged = samplers(), os.pipe()
            if not (child := os.fork()):
                current_recorder().board.set_number(board.SLOTS, float("nan"))  # As a wild store of native code might.
                current_recorder().control.wake()
                os.write(damaged[1], b"!")
                time.sleep(600)
            os.read(damaged[0], 1)
            wait_for_samples(3)
            os.kill(child, signal.SIGKILL)
            os.wait()
            assert samplers() == before
    """
    # Recording its death may fail too, if the sampler gets to that before the program exits.
    assert job.run(program(code)).stderr.count("instrument: sampling a process failed (ValueError") == 1


@pytest.mark.slow
def test_over_its_budget_the_sampler_slows_and_says_so(job):
    """The shared pages of a forked tree that keeps changing are dear to count."""
    code = """
        import mmap
        held = hold(300)
        with monitored("cheap", interval=1):
            wait_for_samples(1)
        assert not any(sample.slowed for sample in samples())
        children = []
        for _ in range(8):
            if not (pid := os.fork()):
                while True:
                    mmap.mmap(-1, MiB).write(bytes(MiB))
                    time.sleep(0.1)
            children.append(pid)
        try:
            with monitored("dear"):
                wait_for(lambda: any(sample.slowed for sample in samples()))
        finally:
            for pid in children:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    """
    samples = job.record(program(code)).samples()
    at = [sample.slowed for sample in samples].index(True)
    assert samples[at].interval == 0.1 and samples[at].time - samples[at - 1].time > 0.105e9
