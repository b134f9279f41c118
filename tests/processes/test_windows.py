"""Spans, tasks, `run`, `report` and export on Windows Python. It runs under Wine, which is not Windows itself."""

import json

import pytest

from tests.accuracy.measuring import mebibytes
from tests.components.wine import Wine
from tests.jobs import named, tree
from tests.receiver import ClosedPort

pytestmark = pytest.mark.component


@pytest.fixture(scope="module")
def wine():
    return Wine()


def test_spans_and_tasks_are_recorded_with_none_for_what_is_unknown(job, wine):
    done = wine.run(
        job,
        """
        import asyncio, concurrent.futures, multiprocessing

        @monitored("in a pool")
        def work(number):
            return number

        @monitored("coroutine")
        async def nap():
            await asyncio.sleep(0.01)

        async def naps():
            await asyncio.gather(nap(), nap())

        if __name__ == "__main__":
            assert sys.platform == "win32"
            with monitored("compute"):
                held = hold(60)
                burn(0.3)
                for index in range(5000):
                    with profile("étape", {"index": index}):
                        pass
            with monitored("spawn"), concurrent.futures.ProcessPoolExecutor(1) as pool:
                assert pool.submit(instrument.bind(work), 1).result() == 1
            asyncio.run(naps())
            print(len(instrument.load().spans))
        """,
    )
    assert (done.stdout.split(), done.stderr) == (["5005"], "")
    recording = job.load()
    assert tree(recording) == {"compute": {"étape": {}}, "spawn": {"in a pool": {}}, "coroutine": {}}
    assert all(span.duration > 0 for span in recording.spans)
    compute, spawn = recording.task("compute").usage, recording.task("spawn").usage
    assert 0.28 < compute.cpu_time <= compute.wall_time + 0.05
    assert compute.memory_growth == pytest.approx(mebibytes(60).expected, rel=0.15)
    assert (compute.read_bytes, compute.write_bytes, compute.peak_exact, compute.max_children) == (None, None, False, 0)
    # Windows keeps no account of a child that has ended.
    assert (spawn.cpu_time, spawn.max_children) == (None, 1)


def test_run_report_and_export(job, wine, receiver):
    job.script("""
        with monitored("load"):
            print(sys.argv[1:])
        with profile("cut short"):
            sys.stdout.flush()
            os._exit(3)
        """)
    done = wine.cli(job, "run", "job.py", "a b", env=receiver.environ(), status=3)
    assert done.stdout.split("\n")[0] == "['a b']" and "load" in done.stderr and "instrument:" not in done.stderr
    assert receiver.names == ["cut short", "job.py", "load"]
    assert receiver.points("instrument.task.duration", instrument_task_name="load")
    wrapper = named(job.load(), "job.py")
    assert (wrapper.attributes["process.exit.code"], wrapper.usage.cpu_time) == (3, None)

    commands = "from instrument._cli import main\n"
    for arguments in (["report", "--json"], ["runs"], ["timeline", "-o", "trace.json"], ["export"]):
        commands += f"assert main({arguments}) == 0\n"
    done = wine.run(job, commands, env=receiver.environ())
    report, _ = json.JSONDecoder().raw_decode(done.stdout)
    assert {"/".join(row["path"]): row["errors"] for row in report["spans"]} == {
        "job.py": 1,
        "job.py/load": 0,
        "job.py/cut short": 1,
    }
    assert "instrument:" not in done.stderr and len(receiver.spans) == 3


def test_a_backend_that_is_down_gets_the_spans_later_and_the_cap_holds(job, wine, receiver):
    program = """
        for _ in range(20_000):
            with profile("step"):
                pass
        """
    with ClosedPort() as down:
        done = wine.run(job, program, env=down.environ() | {"INSTRUMENT_MAX_SIZE": "512K"})
    (warning,) = done.stderr.splitlines()
    assert "not everything was exported" in warning and "cannot reach" in warning
    assert sum(path.stat().st_size for path in job.dir.rglob("*.seg")) <= 512 << 10
    wine.cli(job, "export", env=receiver.environ())
    assert len(receiver.spans) == len(job.load().spans) > 1000


def test_a_limit_is_said_to_be_unenforced(job, wine):
    done = wine.run(job, 'with monitored("fit", max_time=0.01): time.sleep(0.1)')
    assert "max_time of 'fit' cannot be enforced: that needs Linux" in done.stderr
