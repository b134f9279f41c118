"""Our ranges, as real Nsight Systems records them."""

import sys

import pytest

from instrument._capture.core import nvtx
from tests.components import nsight


@pytest.mark.component
def test_nsight_records_nested_ranges_overlapping_coroutines_and_marks(job):
    script = job.script("""
        import asyncio

        async def fetch(name, started):
            with profile(name):
                started.append(name)
                while len(started) < 2:
                    await asyncio.sleep(0.001)
                await asyncio.sleep(0.001)

        @monitored
        async def main():
            started = []
            await asyncio.gather(fetch("a", started), fetch("b", started))

        @profile("numbers")
        def numbers():
            yield 1

        with monitored("job"):
            with profile("task", {"name": "shown", "cname": "good"}):
                mark("here")
            try:
                with profile("fails"):
                    raise KeyError
            except KeyError:
                pass
            with profile("after"):
                next(suspended := numbers())
            list(suspended)
            if os.fork() == 0:
                sys.exit()
            os.wait()
            with profile("last"):
                pass
        asyncio.run(main())
        instrument.configure(enabled=False)
        with profile("off"):
            mark("off")
    """)
    events = nsight.record([sys.executable, script], job.folder, job.environ({"INSTRUMENT_DIR": job.dir}))
    assert {event.domain for event in events} == {"instrument"}
    assert " ".join(sorted(e.name for e in events)) == "a after b fails here job last main numbers shown"
    by = {event.name: event for event in events}
    assert {name for name, event in by.items() if event.kind == "start-end"} == {"numbers", "main", "a", "b"}
    assert by["here"].kind == "mark"
    order = [by["job"].start]
    for name in ("shown", "fails", "after", "last"):
        order += [by[name].start, by[name].end]
    assert [*order, by["job"].end] == sorted([*order, by["job"].end])
    assert by["numbers"].start < by["after"].end < by["numbers"].end
    assert max(by["a"].start, by["b"].start) < min(by["a"].end, by["b"].end)
    assert (by["shown"].color, by["job"].color) == (0xFF007D00, nvtx.color("job"))


def test_without_the_package_spans_are_recorded_and_a_profilers_user_is_told_what_to_install(job):
    code = """
        sys.modules["nvtx"] = None
        with profile("fit"):
            pass
    """
    done = job.run(code, {"NVTX_INJECTION64_PATH": "profiler.so"})
    assert "pip install nvtx" in done.stderr
    assert list(job.report()) == ["fit"]


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="nvtx has no wheel for this Python")
def test_a_million_distinct_names_keep_memory_bounded(job):
    job.run("""
        import psutil
        from instrument._capture.core import nvtx
        domain, process = nvtx.domain(), psutil.Process()
        def ranges(names):
            for name in names:
                domain.mark(f"name {name}")
        ranges(range(10_000))
        before = process.memory_info().rss
        ranges(range(10_000, 1_000_000))
        assert process.memory_info().rss - before < 8 * MiB
    """)


def test_colours_are_the_same_in_every_process(job):
    code = "from instrument._capture.core.nvtx import color; print([color(name) for name in ('load', 'fit', 'save')])"
    assert job.run(code, {"PYTHONHASHSEED": "7"}).stdout.strip() == str(
        [nvtx.color(n) for n in ("load", "fit", "save")]
    )
    assert nvtx.color("x", "#102030") == 0xFF102030
