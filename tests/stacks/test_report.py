"""What a user sees of stacks, through the command line."""

import json
import re
import signal
import sys
import time

import pytest

from instrument._recording.stacks.profile import Line
from tests.components.deadline import wait_until
from tests.jobs import MiB
from tests.stacks.programs import UNEDITED, by_name, line_of, need_reader, report, unedited

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _reader():
    need_reader()


def test_an_unedited_scripts_report_has_its_slow_line_its_library_call_and_its_memory(job):
    script = unedited(
        job,
        """
        import json, queue, threading
        def heartbeat():
            while True:
                time.sleep(600)
        def encode():
            end = time.monotonic() + 1.5
            while time.monotonic() < end:
                json.dumps([{"a": 1}] * 2000, indent=1, cls=json.JSONEncoder)  # slow
        def load():
            return [b"x" * (1 << 20) for _ in range(300)]  # large
        def buffer():
            for _ in range(5):
                made = b"x" * (100 << 20); time.sleep(0.05); del made; time.sleep(0.05)
        for target in [heartbeat] * 4 + [queue.Queue().get] * 4:
            threading.Thread(target=target, daemon=True).start()
        until_seen()
        encode()
        buffer()
        kept = load()
        time.sleep(0.2)
        """,
    )
    job.cli("run", "-q", script)
    found, printed = report(job), job.cli("report", "--full").stdout
    functions = by_name(found["functions"])
    assert (functions["encode"]["file"], functions["encode"]["line"]) == ("job.py", line_of(script, "# slow"))
    assert functions["encode"]["call"] == "json.dumps"
    assert functions["<module>"]["total_time"] > functions["encode"]["total_time"] >= functions["encode"]["self_time"]
    assert [each["self_time"] for each in found["functions"]] == sorted(
        (each["self_time"] for each in found["functions"]), reverse=True
    )
    assert functions.get("heartbeat", {"self_time": 0})["self_time"] < 0.5
    assert functions["load"]["memory_growth"] == pytest.approx(300 * MiB, rel=0.25)
    assert functions["buffer"]["memory_growth"] == pytest.approx(100 * MiB, rel=0.3)
    assert "encode" in by_name(found["spans"][0]["functions"])
    assert f"encode (job.py:{line_of(script, '# slow')}) → json.dumps" in printed
    assert f"at load (job.py:{line_of(script, '# large')})" in " ".join(printed.split())
    # On a crowded machine, a second may pass before the first sample.
    slow_start = re.compile("while Python was starting|before the sampler had started")
    assert [note for note in found["stack_notes"] if not slow_start.search(note)] == []


def test_memory_that_native_threads_fill_is_charged_to_the_line_that_waits_for_them(job):
    script = unedited(
        job,
        """
        import ctypes
        libc = ctypes.CDLL(None)
        text, thread = ctypes.create_string_buffer(b"x" * (128 << 20)), ctypes.c_ulong()
        def copy():
            libc.pthread_create(ctypes.byref(thread), None, libc.strdup, text)
            libc.pthread_join(thread, None)
        until_seen()
        for _ in range(4):
            copy()
        time.sleep(0.5)
        """,
    )
    job.cli("run", "-q", script)
    assert by_name(report(job)["functions"])["copy"]["memory_growth"] == pytest.approx(512 * MiB, rel=0.3)


def test_samples_go_to_the_span_of_their_thread_and_never_show_our_frames(job):
    code = """
        import asyncio, threading
        def left(): time.sleep(0.6)
        def right(): time.sleep(0.6)
        @profile("decorated")
        def tiny(): pass
        def many():
            end = time.monotonic() + 0.5
            while time.monotonic() < end:
                with monitored("task"): tiny()
        def blocks(): time.sleep(0.4)
        async def overlapping(name):
            with profile(name):
                await asyncio.sleep(0.01)
                if name == "first": blocks()
                await asyncio.sleep(0.01)
        async def gather():
            with profile("both"):
                await asyncio.gather(overlapping("first"), overlapping("second"))
        with profile("start"):
            until_seen()
        thread = threading.Thread(target=profile("b")(right))
        with profile("a"):
            thread.start()
            left()
        thread.join()
        many()
        asyncio.run(gather())
    """
    job.command([sys.executable, unedited(job, "        from instrument import monitored, profile" + code)])
    found = report(job)
    spans = {"/".join(row["path"]): by_name(row["functions"]) for row in found["spans"]}
    took = {"/".join(row["path"]): row["self_time"] for row in found["spans"]}
    assert "right" not in spans["a"] and 0.4 < spans["a"]["left"]["self_time"] < took["a"] + 0.2
    assert "left" not in spans["b"] and 0.4 < spans["b"]["right"]["self_time"] < took["b"] + 0.2
    assert spans["both"]["blocks"]["self_time"] > 0.25
    assert "many" in by_name(found["functions"])
    assert {each["name"] for each in report(job, "--under", "b")["functions"] if each["self_time"] > 0.2} == {"right"}
    assert "In a: " in job.cli("report", "--full").stdout
    files = {frame.get("file", "") for frame in json.loads(job.cli("stacks", "-o", "-").stdout)["shared"]["frames"]}
    assert not [file for file in files if "/instrument/_" in file]


KILLED = """
    import threading
    kept = []
    def leak():
        kept.append(b"x" * (200 << 20))  # large
    def other():
        threading.Event().wait()
    def stuck():
        time.sleep(600)  # here
    threading.Thread(target=other).start()
    until_seen("other")
    leak()
    time.sleep(0.2)
    if not os.fork():
        until_seen("stuck")
        os.kill(os.getppid(), signal.SIGKILL)
        os._exit(0)
    stuck()
"""


def test_a_killed_script_has_its_last_stack_and_the_line_that_held_its_memory(job, receiver):
    script = unedited(job, KILLED)
    job.cli("run", "-q", script, status=-signal.SIGKILL, env=receiver.environ())
    job.wait_until_quiet()
    (death,) = report(job)["deaths"]
    assert [frame["name"] for frame in death["stack"]] == ["stuck", "<module>"]
    assert death["stack"][0] == {"name": "stuck", "file": "job.py", "line": line_of(script, "# here")}
    assert len(death["threads"]) == 1 and 0 <= death["stack_age"] < 2 and not death["stack_exact"]
    assert death["memory_held"][0]["line"] == line_of(script, "# large")
    # It wakes now and then, and on a crowded machine may be caught queueing for a CPU.
    assert re.search(r"it was (waiting|running) in stuck \(job.py:", " ".join(job.cli("report").stdout.split()))
    (sent,) = receiver.spans
    assert sent.attributes["code.stacktrace"].endswith(f"line {line_of(script, '# here')}, in stuck\n")
    assert any("(job.py:" in line for line in sent.attributes["instrument.functions"])


def test_faulthandler_gives_a_crashs_exact_line_and_the_users_sitecustomize_still_runs(job):
    (job.folder / "site").mkdir()
    (job.folder / "site/sitecustomize.py").write_text("MINE = True")
    script = unedited(
        job,
        """
        import ctypes, sitecustomize
        print(sitecustomize.MINE, flush=True)
        def größe():
            ctypes.string_at(0)  # here
        größe()
        """,
    )
    variables = {"INSTRUMENT_FAULTHANDLER": "1", "PYTHONPATH": job.folder / "site"}
    assert job.cli("run", "-q", script, status=-signal.SIGSEGV, env=variables).stdout == "True\n"
    job.wait_until_quiet()
    (death,) = report(job)["deaths"]
    assert death["stack_exact"]
    assert death["stack"][1] == {"name": "größe", "file": "job.py", "line": line_of(script, "# here")}


def test_top_shows_the_one_rank_that_is_elsewhere(job):
    rank = unedited(
        job,
        """
        def read_shard(): sys.stdin.read()  # elsewhere
        def all_reduce(): sys.stdin.read()
        (read_shard if os.environ["RANK"] == "2" else all_reduce)()
        """,
    )
    launch = f"exec 3<&0; for rank in 0 1 2 3; do RANK=$rank {sys.executable} {rank} <&3 & done; wait"
    program = job.spawn([sys.executable, "-m", "instrument", "run", "-q", "--", "sh", "-c", launch])

    def rows():
        lines = job.cli("top", "--once", status=None).stdout.splitlines()
        found = [line.split()[:3] for line in lines if "(job.py:" in line]
        return [row[::2] for row in found] == [["read_shard", "2"], ["all_reduce", "0-1,3"]] and found

    assert wait_until(rows, "top to show the ranks")[0][1] == f"(job.py:{line_of(rank, '# elsewhere')})"
    _, odd, rest = (block.splitlines() for block in job.cli("top", "--stacks").stdout.split("\n\n"))
    assert odd[0].startswith("rank 2 · pid") and [line.split()[0] for line in odd[1:]] == ["read_shard", "<module>"]
    assert rest[0].startswith("ranks 0-1,3 · pid") and "3 threads" in " ".join(rest)
    program.communicate()


def test_diff_names_the_function_that_explains_a_regression(job):
    code = """
        def steady(): time.sleep(0.3)
        def changed(): time.sleep(float(sys.argv[1]))
        until_seen()
        steady()
        began = time.monotonic()
        changed()
        print(time.monotonic() - began)
    """
    before, after = (
        float(job.cli("run", "-q", unedited(job, code), seconds, env={"INSTRUMENT_RUN_ID": name}).stdout)
        for name, seconds in (("a", 0.2), ("b", 1.2))
    )
    grown = json.loads(job.cli("diff", "a", "b", "--json").stdout)["functions"][0]
    assert (grown["name"], grown["after"] - grown["before"]) == ("changed", pytest.approx(after - before, abs=0.4))
    assert "changed (job.py:" in job.cli("diff", "a", "b").stdout


def test_a_reader_that_crashes_is_replaced_and_usage_samples_go_on(job):
    code = """
        from instrument import monitored
        def before(): until_seen()
        def after(): until_seen()
        with monitored("task"):
            before()
            print(flush=True)
            sys.stdin.readline()
            after()
    """
    program = job.spawn([sys.executable, unedited(job, code)])
    program.stdout.readline()
    (sampler,), (reader,) = job.our_processes("_sampler"), job.our_processes("_stacks")
    reader.send_signal(signal.SIGSTOP)
    count = len(job.load().samples())
    wait_until(lambda: len(job.load().samples()) > count + 2, "usage samples while the reader is stuck")
    reader.kill()
    # While it forks a reader, the sampler itself has a reader's title.
    wait_until(lambda: set(job.our_processes("_stacks")) - {sampler, reader}, "another reader")
    wait_until(lambda: job.our_processes("_sampler") == [sampler], "the same sampler, and no other")
    assert (program.communicate("\n")[1], program.returncode) == ("", 0)


def test_off_reads_nothing_and_a_subprocess_may_opt_out(job):
    code = """
        import subprocess
        def private(): time.sleep(0.5)
        if sys.argv[1:]:
            private()
        elif os.environ.get("INSTRUMENT_STACKS") != "off":
            until_seen()
            subprocess.run([sys.executable, __file__, "child"], env=os.environ | {"INSTRUMENT_STACKS": " Off "})
    """
    job.cli("run", "-q", script := unedited(job, code))
    assert "private" not in by_name(found := report(job)["functions"]) and found
    job.cli("run", "-q", script, "child", env={"INSTRUMENT_STACKS": "off"})
    assert report(job)["functions"] == []
    refusal = job.cli("stacks", "-o", "a.speedscope.json", status=2).stderr
    assert "has no stacks" in refusal and refusal.lower().count("no stacks") == 1


def test_functions_outlive_the_size_cap(job):
    code = """
        from instrument import profile
        def early(): time.sleep(0.5)
        def flood():
            for count in range(10**9):
                with profile("step", {"text": "x" * 200}):
                    exec(compile("spin(0.002)", os.urandom(200).hex(), "exec"))
                if count > 500 and count % 100 == 0 and not seen("early"):
                    return
        with profile("start"):
            until_seen()
        with profile("first"):
            early()
        flood()
    """
    variables = {"INSTRUMENT_MAX_SIZE": "1M", "INSTRUMENT_STACK_INTERVAL": "1ms"}
    job.command([sys.executable, unedited(job, code)], variables)
    first = next(row for row in report(job)["spans"] if row["path"] == ["first"])
    assert 0.3 < by_name(first["functions"])["early"]["self_time"] < first["self_time"] + 0.2


@pytest.mark.parametrize(("in_library", "named"), [(0.55, ""), (0.9, "json.dumps")])
def test_a_library_call_is_not_blamed_for_the_rest_of_its_line(in_library, named):
    calls = {"json.dumps": in_library, "": 1 - in_library}
    assert Line(("pack", "job.py", 3, 1), True, self_time=1.0, calls=calls).call == named


def test_a_command_that_is_slow_to_start_does_not_die_with_the_wrappers_stack(job):
    code = """
        import runpy
        sys.addaudithook(lambda event, arguments: event == "os.exec" and "sh" in arguments[1] and time.sleep(3))
        sys.argv[1:] = "run", "-q", "--", "sh", "-c", "kill -9 $$"
        runpy.run_module("instrument", run_name="__main__")
    """
    job.run(code, status=-9)
    assert report(job)["deaths"][0]["stack"] == []


def test_an_earlier_step_of_a_shell_job_is_not_its_end(job):
    script = unedited(job, "def prepare(): until_seen(), spin(0.5)\nprepare()")
    shell = f"{sys.executable} {script}; sleep 3; kill -9 $$"
    job.cli("run", "-q", "--", "sh", "-c", shell, status=-9)
    assert report(job)["deaths"][0]["stack"] == []


@pytest.mark.soak
def test_time_before_a_scripts_first_line_is_start_up(job):
    """Python is there but runs no frame, as while it compiles a script. Here it waits to be given one."""
    program = job.spawn([sys.executable, "-m", "instrument", "run", "--", sys.executable, "-"])
    wait_until(lambda: job.our_processes("_stacks"), "the stacks to be read")
    time.sleep(3)
    printed = " ".join(program.communicate(UNEDITED + "def work(): until_seen(), spin(0.3)\nwork()")[1].split())
    assert "while Python was starting, or compiling its script" in printed and report(job)["programs"] == []


def test_the_line_that_waits_for_a_librarys_workers_is_shown(job):
    script = unedited(
        job,
        """
        import hashlib
        from concurrent.futures import ProcessPoolExecutor
        until_seen()
        with ProcessPoolExecutor(1, __import__("multiprocessing").get_context("fork")) as pool:
            done = pool.submit(hashlib.pbkdf2_hmac, "sha512", b"a", b"b", 3_000_000).result()  # waits
        """,
    )
    job.cli("run", "-q", script)
    printed = " ".join(job.cli("report", "--full").stdout.split())
    assert re.search(rf"job.py:{line_of(script, '# waits')} → (Future|concurrent).result spent \d+% of its ", printed)
