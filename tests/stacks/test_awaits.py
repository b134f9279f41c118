"""An asyncio program's report: the time of an idle loop, and a call that blocks one."""

import json
import sys

import pytest

from tests.stacks.programs import line_of, need_reader, report, unedited

# Each await times itself. Tasks that wait at the same moment share it.
TIMED = """
    import asyncio, collections, json, threading
    truth, waiting, last = collections.Counter(), collections.Counter(), time.monotonic()

    class waits_at(str):
        def __enter__(self, step=1):
            global last
            earlier, last = last, time.monotonic()
            for name, count in waiting.items():
                truth[name] += count and (last - earlier) * count / waiting.total()
            waiting[self] += step
        def __exit__(self, *error):
            self.__enter__(-1)

    async def many():
        with waits_at("many"):
            await asyncio.sleep(1)  # many
    async def few():
        with waits_at("few"):
            await asyncio.sleep(1)  # few
    async def heartbeat():
        while True:
            await asyncio.sleep(0.05)  # heartbeat

    async def main():
        beating = asyncio.create_task(heartbeat())
        await asyncio.gather(many(), many(), many(), few())
        for _ in range(4):
            with waits_at("long"):
                await asyncio.sleep(0.25)  # long
            with waits_at("short"):
                await asyncio.sleep(0.08)  # short

    async def elsewhere():
        await asyncio.sleep(0.6)  # elsewhere

    until_seen("until_seen")
    asyncio.run(main())
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    loop.call_soon_threadsafe(loop.create_task, heartbeat())
    asyncio.run_coroutine_threadsafe(elsewhere(), loop).result()
    print(json.dumps(truth), flush=True)
"""


def seconds_in(state, found, script, mark):
    lines = (each for each in found["lines"] if each["line"] == line_of(script, f"# {mark}"))
    return sum(each["states"].get(state, 0) for each in lines if each["file"] == script.name)


def advice_of(found, kind):
    return [each for each in found["advice"] if each["kind"] == kind]


@pytest.mark.slow
def test_an_idle_loops_time_goes_to_its_awaits_as_they_time_themselves(job):
    need_reader()
    script = unedited(job, TIMED)
    truth = json.loads(job.cli("run", "-q", script).stdout)
    found = report(job)
    seen = {mark: seconds_in("await", found, script, mark) for mark in truth}
    for mark in truth:
        assert seen[mark] / sum(seen.values()) == pytest.approx(truth[mark] / sum(truth.values()), abs=0.05), mark
    assert sum(seen.values()) == pytest.approx(sum(truth.values()), rel=0.25)
    assert seconds_in("await", found, script, "elsewhere") > 0.3
    assert seconds_in("await", found, script, "heartbeat") < 0.2
    assert not advice_of(found, "loop_blocked")


@pytest.mark.slow
def test_a_program_that_imports_us_has_its_await_inside_a_decorated_coroutine_and_the_peer(job):
    need_reader()
    script = unedited(
        job,
        """
        import asyncio, socket, instrument

        @instrument.monitored
        async def query(address):
            reader, writer = await asyncio.open_connection(*address)
            await reader.read()  # query

        async def main():
            with socket.create_server(("127.0.0.1", 0)) as server:
                print(server.getsockname()[1])
                def hang_up():
                    until_seen("query")
                    time.sleep(0.5)
                    server.accept()[0].close()
                asyncio.get_running_loop().run_in_executor(None, hang_up)
                await query(server.getsockname())

        asyncio.run(main())
        """,
    )
    port = job.command([sys.executable, script]).stdout.strip()
    (line,) = (each for each in report(job)["lines"] if each["line"] == line_of(script, "# query"))
    assert line["states"]["await"] > 0.3
    assert line["waits_on"] == f"127.0.0.1:{port}"


BLOCKING = """
    import asyncio

    def download():
        time.sleep(0.25)  # blocks

    async def page():
        {call}

    async def main():
        await asyncio.gather(*(page() for _ in range(5)))

    until_seen("until_seen")
    began = time.monotonic()
    asyncio.run(main())
    print(time.monotonic() - began)
"""


@pytest.mark.slow
def test_a_call_that_blocks_the_loop_is_named_and_its_remedy_makes_the_job_faster(job):
    need_reader()
    script = unedited(job, BLOCKING.format(call="download()"))
    blocked = job.cli("run", script)
    (advice,) = advice_of(report(job), "loop_blocked")
    assert advice["function"] == {"name": "download", "file": "job.py", "line": line_of(script, "# blocks")}
    assert advice["blocked_time"] == pytest.approx(float(blocked.stdout), rel=0.3)
    assert "asyncio.to_thread" in advice["text"]
    assert "blocks its event loop" in blocked.stderr

    cured = job.cli("run", unedited(job, BLOCKING.format(call="await asyncio.to_thread(download)")))
    assert not advice_of(report(job), "loop_blocked")
    # Five sleeps in a row, against five at once.
    assert float(cured.stdout) < float(blocked.stdout)


@pytest.mark.slow
def test_a_function_that_a_library_calls_in_a_loop_of_its_own_gets_no_advice(job):
    need_reader()
    (job.folder / "site-packages").mkdir()
    library = "import asyncio\nasync def call(rule): rule()\ndef run(rule): asyncio.run(call(rule))"
    job.script(library, "site-packages/workflow.py", prelude=False)
    script = unedited(
        job,
        """
        import workflow
        def rule():
            until_seen()
            time.sleep(0.7)  # rule
        workflow.run(rule)
        """,
    )
    job.cli("run", "-q", script, env={"PYTHONPATH": job.folder / "site-packages"})
    found = report(job)
    assert seconds_in("sleep", found, script, "rule") > 0.5
    assert not advice_of(found, "loop_blocked")
