"""`INSTRUMENT_STACKS=thread`, which needs no compiled reader."""

import sys

import pytest

from instrument._recording.stacks import reader
from tests.stacks.programs import by_name, report, unedited

WORKERS = """
    import multiprocessing
    def in_parent(): time.sleep(0.5)
    # A sample lasts until the next, so each worker stays for a second one.
    def in_fork(): until_seen(); after_fork()
    def after_fork(): until_seen()
    def in_spawn(): until_seen(); after_spawn()
    def after_spawn(): until_seen()
    def main():
        began = time.monotonic()
        in_parent()
        print(time.monotonic() - began, flush=True)
        for method, target in (("fork", in_fork), ("spawn", in_spawn)):
            (worker := multiprocessing.get_context(method).Process(target=target)).start()
            worker.join()
"""


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", [True, False])
def test_a_thread_samples_a_script_and_its_workers_and_the_report_says_so(job, wrapped):
    annotate = "" if wrapped else "    from instrument import monitored; main = monitored(main)\n"
    script = unedited(job, f"{WORKERS}{annotate}    if __name__ == '__main__': main()")
    command = [sys.executable, *["-m", "instrument", "run", "-q"] * wrapped, script]
    took = float(job.command(command, {"INSTRUMENT_STACKS": "thread"}).stdout)
    found = report(job)
    assert {"in_fork", "in_spawn"} <= by_name(found["functions"]).keys()
    assert 0.3 < by_name(found["spans"][0]["functions"])["in_parent"]["self_time"] < took + 0.2
    assert "blind while native code holds the GIL" in found["stack_notes"][0]
    samples = [sample for journal in reader.stack_journals(str(job.runs()[0])) for sample in reader.samples(journal)]
    asleep = sum(sample.wall for sample in samples if (sample.stack[0][0], sample.state) == ("in_parent", "sleep"))
    assert 0.3 < asleep < took + 0.2
