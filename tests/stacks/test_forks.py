"""Memory that a process's anonymous size does not show: pages that a fork copies, and shared mappings."""

import pytest

from tests.stacks.programs import line_of, need_reader, report, unedited

MIB = 1 << 20

FORKS = """
    import array, gc, multiprocessing

    def private():
        with open("/proc/self/smaps_rollup") as file:
            return int(file.read().partition("Private_Dirty:")[2].split()[0]) << 10

    def worker(number):
        globals()[f"started_{{number}}"]()
        before = private()
        for start in range(0, len(data), 50_000):
            {touch}  # touch
        for _ in range(10):
            bytearray(40 << 20)  # Each page of a buffer that comes and goes is a fault too, and no copy.
        os.write(1, b"%d " % (private() - before))
        time.sleep(0.3)

    def started_0(): until_seen()
    def started_1(): until_seen()

    gc.disable()
    data = {data}
    workers = [multiprocessing.get_context("fork").Process(target=worker, args=[each]) for each in range(2)]
    for each in workers:
        each.start()
    for each in workers:
        each.join()
"""
READ = "sum(1 for _ in data[start : start + 50_000])"


def copied_pages(found):
    return [each for each in found["advice"] if each["kind"] == "copied_pages"]


def growth_at(found, script, mark):
    return sum(each["memory_growth"] for each in found["lines"] if each["line"] == line_of(script, mark))


@pytest.mark.slow
def test_workers_that_copy_a_list_by_reading_it_are_named_and_an_array_ends_that(job):
    need_reader()
    script = unedited(job, FORKS.format(data="[str(each).zfill(30) for each in range(1_000_000)]", touch=READ))
    truth = sum(map(int, job.cli("run", "-q", script).stdout.split()))
    found = report(job)
    (advice,) = copied_pages(found)
    assert advice["workers"] == 2
    assert advice["copied_bytes"] == pytest.approx(truth, rel=0.2)
    assert advice["function"]["line"] == line_of(script, "# touch")
    assert growth_at(found, script, "# touch") == pytest.approx(truth, rel=0.35)

    script = unedited(job, FORKS.format(data="array.array('q', bytes(80_000_000))", touch="data[start]"))
    assert sum(map(int, job.cli("run", "-q", script).stdout.split())) < truth / 5
    assert not copied_pages(report(job))


@pytest.mark.slow
def test_a_collection_that_copies_the_parents_objects_is_told_to_freeze_them(job):
    need_reader()
    script = unedited(job, FORKS.format(data="[[] for _ in range(1_200_000)]", touch="start or gc.collect()"))
    job.cli("run", "-q", script)
    (advice,) = copied_pages(report(job))
    assert "gc.freeze()" in advice["text"]


@pytest.mark.slow
def test_an_anonymous_mmap_is_charged_to_the_line_that_fills_it_and_not_to_a_reader(job):
    need_reader()
    script = unedited(
        job,
        """
        import mmap

        def reader():
            until_seen()
            sum(shared[at] for at in range(0, len(shared), 256))  # read
            time.sleep(0.3)

        until_seen("until_seen")
        shared, block = mmap.mmap(-1, 200 << 20), bytes(1 << 12)
        for _ in range(200 << 8): shared.write(block)  # fill
        time.sleep(0.3)
        if not os.fork():
            reader()
            os._exit(0)
        os.wait()
        """,
    )
    job.cli("run", "-q", script)
    found = report(job)
    assert growth_at(found, script, "# fill") == pytest.approx(200 * MIB, rel=0.25)
    assert growth_at(found, script, "# read") < 30 * MIB
