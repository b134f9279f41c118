"""Which await an idle loop is waiting for, read from outside on every Python."""

import contextlib
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.components import pythons
from tests.missing import need_module
from tests.stacks import awaiting
from tests.stacks.programs import need_reader

SOURCE = Path(awaiting.__file__).read_text().splitlines()
IN_PYTHON = """
import asyncio
asyncio.Task = asyncio.tasks.Task = asyncio.tasks._PyTask
asyncio.Future = asyncio.futures.Future = asyncio.futures._PyFuture
import sys
if sys.version_info >= (3, 14):
    asyncio.current_task = asyncio.tasks.current_task = asyncio.tasks._py_current_task
"""
UVLOOP = "import asyncio, uvloop; asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())"


@contextlib.contextmanager
def playing(python, scenes, prelude=""):
    need_reader()
    code = f"{prelude}\nimport runpy; runpy.run_path({awaiting.__file__!r}, run_name='__main__')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-W", "ignore", "-c", code, *scenes], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def tasks_of(process):
    from instrument._remote.runtime import Interpreter
    from instrument._remote.tasks import Tasks

    interpreter = Interpreter(process.pid)
    main_thread, _ = interpreter.threads()[-1]
    return Tasks(interpreter), main_thread


def awaited_lines(tasks, thread):
    """For each await that gets time, the innermost line of the program."""
    from instrument._stacks.awaited import awaited

    stacks = [each.stack for each in awaited(tasks, thread) or ()]
    return {[SOURCE[line - 1] for _, file, line, _ in stack if file == awaiting.__file__][-1] for stack in stacks}


def check_scenes(python, scenes, prelude=""):
    with playing(python, scenes, prelude) as process:
        reader = None
        for scene in scenes:
            assert process.stdout.readline() == f"{scene}\n"
            reader = reader or tasks_of(process)
            marked = {line for line in SOURCE if line.endswith(f"  # {scene}")}
            expected = marked or {line for line in SOURCE if line.endswith("  # FETCH")}
            deadline = time.monotonic() + 20
            # The loop needs a few passes to start its tasks.
            while (found := awaited_lines(*reader)) != expected:
                assert time.monotonic() < deadline, f"in {scene} the time went to {found}"
                time.sleep(0.005)
            print(file=process.stdin, flush=True)


@pytest.mark.parametrize(
    "name", [name if name == "default" else pytest.param(name, marks=pytest.mark.component) for name in pythons.NAMES]
)
def test_the_time_goes_to_the_await_that_holds_the_main_task_up(name):
    check_scenes(pythons.need(name), list(awaiting.SCENES))


@pytest.mark.component
def test_so_it_does_under_uvloop():
    need_module("uvloop")
    if sys.version_info < (3, 11):
        pytest.skip("uvloop's main task is known from `asyncio.Runner`")
    check_scenes(sys.executable, list(awaiting.SCENES), UVLOOP)


@pytest.mark.component
def test_so_it_does_in_anyios_task_groups_and_sockets():
    need_module("anyio")
    check_scenes(sys.executable, ["through_anyio"])


def test_so_it_does_with_tasks_that_are_written_in_python():
    """nest_asyncio asks for those. Among thousands of them, only a random choice is read."""
    check_scenes(
        sys.executable, [name for name in awaiting.SCENES if name not in ("semaphore", "straggler")], IN_PYTHON
    )


@pytest.mark.slow
def test_memory_that_changes_while_it_is_read_raises_nothing(monkeypatch):
    need_reader()
    from instrument._stacks.awaited import awaited

    chance = random.Random(0)
    scenes = ["gathered", "shield", "async_generator", "queue_workers", "global_event", "server"]
    with playing(sys.executable, scenes) as process:
        for _ in scenes:
            process.stdout.readline()
            tasks, thread = tasks_of(process)
            interpreter, earlier = tasks._interpreter, [bytes(8)]

            def torn(address, size, copy=interpreter.copy, earlier=earlier):
                data = copy(address, size)
                if data and chance.random() < 0.02:
                    return (chance.choice([chance.randbytes(8), chance.choice(earlier)]) * size)[:size]
                earlier.extend([data[:8]] if data and size >= 8 else [])
                return data

            monkeypatch.setattr(interpreter, "copy", torn, raising=False)
            for _ in range(25):
                shares = awaited(type(tasks)(interpreter), thread)
                assert not shares or sum(shares.values()) == pytest.approx(1)
            print(file=process.stdin, flush=True)
