"""What the programs of these tests share."""

import textwrap

_HELPERS = '''
import psutil

def wait_for(condition, poll=wait_for):
    """These conditions are dear to check."""
    return poll(lambda: condition() or time.sleep(0.04))

def samplers():
    """This job's sampler and its forks, the oldest first, but not the brief one that notes the run's context."""
    found = []
    for process in psutil.process_iter():
        try:
            # While it forks that one, the sampler itself has its title.
            if titles := {"instrument._sampler", "instrument._context"}.intersection(process.cmdline()[1:4]):
                if process.environ().get("INSTRUMENT_TEST_JOB") == os.environ["INSTRUMENT_TEST_JOB"]:
                    found.append((process.ppid(), process, "instrument._context" in titles))
        except psutil.Error:
            pass
    pids = {process.pid for _, process, _ in found}
    found.sort(key=lambda each: each[0] in pids)
    return [process for parent, process, is_for_context in found if not (is_for_context and parent in pids)]

def samples(since=0):
    """The samples of this process after this time."""
    recording = instrument.load()
    ids = [process.id for process in recording.processes if process.pid == os.getpid()]
    return [sample for sample in recording.samples() if sample.process_id in ids and sample.time > since]

def wait_for_samples(count=2):
    """By the second sample, the tasks have been told of the first."""
    now = time.time_ns()
    return wait_for(lambda: len(found := samples(now)) >= count and found)

def readings(kind="host", since=0):
    return [each for each in instrument.load().readings if each.kind == kind and each.time > since]

'''


def program(code):
    return _HELPERS + textwrap.dedent(code)
