"""`shared`, `per-task` and `off`, and how many processes each costs."""

import json

import pytest

from tests.components.deadline import wait_until
from tests.jobs import MiB
from tests.sampler.programs import program


@pytest.mark.slow
def test_a_thousand_concurrent_tasks_share_one_sampler(job):
    code = """
        import asyncio

        async def main():
            done = asyncio.Event()
            tasks = [asyncio.create_task(monitored("wait")(done.wait)()) for _ in range(1000)]
            await asyncio.sleep(0)
            # Gone before any task ends, so only the sampler can have told them of these.
            children = [subprocess.Popen(["sleep", "600"]) for _ in range(3)]
            wait_for_samples()
            assert len(samplers()) == 1
            for child in children:
                child.kill()
                child.wait()
            done.set()
            await asyncio.gather(*tasks)

        asyncio.run(main())
    """
    assert [task.usage.max_children for task in job.record(program(code)).tasks] == [3] * 1000


def test_per_task_gets_exactly_one_more_process_at_its_own_interval(job):
    code = """
        with monitored("first"):
            wait_for_samples(1)
        (sampler,) = wait_for(samplers)
        with monitored("own", sampler="per-task", interval="2ms"):
            wait_for_samples(30)
            # For a moment it has another child, which notes the run's context.
            (child,) = wait_for(lambda: len(found := sampler.children()) == 1 and found)
            wait_for(lambda: samplers() == [sampler, child])
            with monitored("inner", sampler="per-task"):
                wait_for(lambda: len(samplers()) == 3)
            wait_for(lambda: sampler.children() == [child])
        wait_for(lambda: not sampler.children())
        assert not child.is_running() and samplers() == [sampler]
    """
    recording = job.record(program(code), {"INSTRUMENT_STACKS": "off"})
    own = recording.task("own")
    assert sum(sample.interval == 0.002 for sample in recording.samples(own)) >= 29
    assert own.usage.max_children == 0


@pytest.mark.slow
def test_a_per_task_sampler_tells_its_task_what_it_saw(job):
    code = """
        with monitored("task", sampler="per-task", interval="10ms"):
            code = "import sys; held = b'x' * (100 << 20); print(flush=True); sys.stdin.read()"
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            children = [subprocess.Popen([sys.executable, "-S", "-c", code], **pipes) for _ in range(2)]
            for child in children:
                child.stdout.readline()
            wait_for_samples()
            for child in children:
                child.communicate()
    """
    usage = job.record(program(code)).task("task").usage
    assert usage.max_children == 2
    assert 200 * MiB < usage.memory_growth < 250 * MiB


def test_off_starts_no_process_and_keeps_the_edges(job):
    code = """
        with monitored("task"):
            burn(0.1)
            hold(50)
            assert not samplers()
    """
    recording = job.record(program(code), {"INSTRUMENT_SAMPLER": "off"})
    task = recording.task("task")
    assert recording.samples() == [] and len(recording.samples(task)) == 2
    assert task.usage.cpu_time >= 0.1 and task.usage.memory_growth > 45 * MiB


@pytest.mark.slow
def test_a_task_can_opt_out_while_the_sampler_serves_another_process(job):
    code = """
        with monitored("sampled"):
            wait_for_samples(1)
        with monitored("off", sampler="off"):
            if not os.fork():
                with monitored("clock"):
                    wait_for_samples(2)
                    mark("settled")
                    wait_for_samples(13)  # Longer than a process with no task goes unsampled.
                os._exit(0)
            assert os.wait()[1] == 0
    """
    recording = job.record(program(code))
    off, (settled,) = recording.task("off"), recording.marks
    assert [sample for sample in recording.samples(off)[1:-1] if sample.time > settled.time] == []


def test_samples_go_on_while_native_code_holds_the_gil(job):
    code = """
        import ctypes
        with monitored("task"):
            held = hold(80)
            print(time.time_ns(), flush=True)
            ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # A PyDLL call keeps the GIL.
    """
    process = job.start(code)
    since = int(process.stdout.readline())
    wait_until(lambda: sum(s.time > since and s.memory > 80 * MiB for s in job.load().samples()) >= 3, "samples")
    assert process.communicate("!") == ("", "") and process.returncode == 0


def test_many_processes_that_start_at_once_elect_one_sampler(job):
    code = """
        go, ready, done = os.pipe(), os.pipe(), os.pipe()
        for _ in range(12):
            if not os.fork():
                os.read(go[0], 1)
                with monitored("worker"):
                    os.write(ready[1], b"!")
                    os.read(done[0], 1)
                os._exit(0)
        os.write(go[1], b"!" * 12)
        for _ in range(12):
            os.read(ready[0], 1)
        folder = os.path.join(".instrument", "together")
        wait_for(lambda: len({sample.process_id for sample in instrument.load(folder).samples()}) == 12)
        wait_for(lambda: len(samplers()) == 1)
        os.write(done[1], b"!" * 12)
        print([os.wait()[1] for _ in range(12)])
    """
    done = job.run(program(code), {"INSTRUMENT_RUN_ID": "together", "INSTRUMENT_STACKS": "off"})
    assert (json.loads(done.stdout), done.stderr) == ([0] * 12, "")
    assert len({path.name.split(".")[0] for path in job.dir.glob("together/s-*")}) == 1


def test_more_processes_than_the_soft_limit_on_open_files_are_all_sampled(job):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        mark("start")
        done = os.pipe()
        for _ in range(25):
            if not os.fork():
                with monitored("worker"):
                    os.read(done[0], 1)
                os._exit(0)
        try:
            wait_for(lambda: len({sample.process_id for sample in instrument.load().samples()}) == 26)
        finally:
            os.write(done[1], b"!" * 25)
        assert [os.wait()[1] for _ in range(25)] == [0] * 25
    """
    job.record(program(code))


@pytest.mark.slow
def test_of_samplers_started_at_once_only_one_stays(job):
    code = """
        with monitored("task"):
            wait_for_samples(1)
            (first,) = samplers()
            # It has another title while it forks the child that notes the run's context.
            command = wait_for(lambda: "instrument._sampler" in (found := first.cmdline()) and found)
            environ = first.environ()
            first.kill()
            rivals = [subprocess.Popen(command, env=environ) for _ in range(4)]
            wait_for(lambda: [rival.poll() for rival in rivals].count(0) == 3)
            wait_for_samples()
            wait_for(lambda: len(samplers()) == 1)  # That child, as an orphan, passes for one until it is done.
    """
    job.record(program(code))
