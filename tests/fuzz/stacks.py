"""Fuzzes the stack reader with wrong bytes and wrong layouts: `python -m tests.fuzz.stacks --seconds 600`.

It starts each installed Python with threads that are parked at known stacks, and stops it. A case then does one of
three things, and fails if the reader crashes, takes 10 s of CPU, or raises anything but a one-line refusal:

- It overwrites some of the bytes that the reader depends on, reads the process, and puts them back.
- It gives the reader a wrong layout without the checks, which is what a check that missed it would do.
- It offers a wrong layout to the checks. Here a case also fails if they accept it and then give a wrong stack.

`--seed N --cases 1` repeats one. For AddressSanitizer, build with `CFLAGS=-fsanitize=address`, and run it with
`LD_PRELOAD=$(cc -print-file-name=libasan.so) PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0`.
"""

import argparse
import collections
import contextlib
import faulthandler
import itertools
import os
import resource
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from random import Random

from instrument._remote import layout, layouts, runtime, symbols
from instrument._remote.process import RemoteProcess
from tests.components import pythons
from tests.stacks.looking import look

PARKED = """
    import _thread, sys
    locks = []
    def park():
        lock = _thread.allocate_lock()
        lock.acquire()
        locks.append(lock); lock.acquire()
    class Größe:
        def 𠀀(self, depth):
            return list(map(self.𠀀, [depth - 1])) if depth else direct(3)
    def direct(depth):
        return direct(depth - 1) if depth else list(generator())
    def generator():
        cell = 1
        yield (lambda: cell and park())()
    _thread.start_new_thread(Größe().𠀀, (3,))
    _thread.start_new_thread(direct, (2,))
    while len(locks) < 2:
        pass
    print(flush=True); sys.stdin.read()
"""
TYPES = "PyType_Type", "PyCode_Type", "PyUnicode_Type", "PyBytes_Type"

# A process neither publishes these nor shows whether they are right. Only the test against the headers guards them.
UNCHECKABLE = "code_first_traceable", "owner_frame_object", "owner_generator", "state_executing"
UNCHECKABLE_IN_3_10 = "frame_instruction", "thread_frame"


class Misread(Exception):
    pass


class Target:
    """A stopped Python, whose memory a case may damage."""

    def __init__(self, python, cleanup):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [python, "-I", "-S", "-c", textwrap.dedent(PARKED)]
        child = cleanup.enter_context(subprocess.Popen(command, env={"LC_ALL": "C.UTF-8"}, **pipes))
        cleanup.callback(child.kill)
        child.stdout.readline()
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        self.python, self.pid = python, child.pid
        self.memory = cleanup.enter_context(open(f"/proc/{child.pid}/mem", "r+b", buffering=0)).fileno()  # noqa: SIM115
        self.reader = runtime.Interpreter(child.pid)
        self.layout = self.reader.layout
        self.symbols = [self.reader.symbol(name) for name in ("_PyRuntime", *TYPES)]
        self.truth = stacks(self.reader)
        self.frames = [frame for thread, _ in self.reader.threads() for frame in self._frames_of(thread)]
        self.regions = [self._what_is_walked(), self._what_is_checked()]

    def word(self, address, field=None):
        return int.from_bytes(self.reader.copy(address + self.layout.get(field, 0), 8) or b"", "little")

    def _frames_of(self, thread):
        if "cframe_frame" in self.layout:
            frame = self.word(self.word(thread, "thread_cframe"), "cframe_frame")
        else:
            frame = self.word(thread, "thread_frame")
        while frame:
            yield frame
            frame = self.word(frame, "frame_previous")

    def _what_is_walked(self):
        """Addresses and sizes."""
        (interpreter,) = self.reader.interpreters()
        regions = [(self.symbols[0] + self.layout["runtime_interpreters"], 8)]
        regions += [(interpreter + at, 8) for name, at in self.layout.items() if name.startswith("interpreter_")]
        regions += [(thread, 320) for thread, _ in self.reader.threads()] * 5
        for frame in self.frames:
            regions.append((frame, self.layout["frame_size"]))
            if self.reader.frame(frame):
                code = self.word(frame, "frame_code") & ~3
                regions.append((code, self.layout["code_size"]))
                regions += [(self.word(code, name), 96) for name in ("code_name", "code_file", "code_lines")]
        return regions

    def _what_is_checked(self):
        runtime_address, _, code_type, _, bytes_type = self.symbols
        regions = [(runtime_address, 800), (code_type, 264), (bytes_type, 64)]
        regions += [(self.word(code_type, "type_members"), 600), (self.reader.symbol("Py_Version") or code_type, 8)]
        with open(f"/proc/{self.pid}/maps") as maps:
            starts = [int(line.partition("-")[0], 16) for line in maps if " 00000000 " in line and "python" in line]
        # A file begins with its headers, and then come its tables of hashes and symbols.
        return regions + [(start, size) for start in starts for size in (64, 1024, 60_000)]

    @contextlib.contextmanager
    def damaged(self, chance):
        regions, before = chance.choice(self.regions), []
        for _ in range(chance.choice((1, 3, 10, 40))):
            start, size = chance.choice(regions)
            at, length = start + chance.randrange(size), chance.choice((1, 4, 8, 8))
            at -= at % length
            values = [chance.getrandbits(64), chance.getrandbits(8), chance.choice(regions)[0], at, 0, -1, 1 << 63]
            value = chance.choice([*values, self.word(at) + chance.randrange(-16, 17)]) % (1 << 64)
            if data := self.reader.copy(at, length):
                before.append((at, data))
                os.pwrite(self.memory, value.to_bytes(8, "little")[:length], at)
        try:
            yield
        finally:
            for at, data in reversed(before):
                os.pwrite(self.memory, data, at)

    def wrong_layout(self, chance):
        if chance.random() < 0.2:
            other = layout.committed(chance.choice(layouts.BUILDS))
            return self.layout | {name: at for name, at in other.items() if name != "minor" or chance.random() < 0.5}
        wrong = dict(self.layout)
        for name in chance.sample(sorted(wrong), chance.choice((1, 1, 1, 2, 5, 30))):
            near = wrong[name] + chance.choice((-16, -8, -4, -1, 1, 4, 8, 16))
            wrong[name] = chance.choice((near, near, 0, 512, chance.randrange(513), chance.getrandbits(64)))
        return wrong


def stacks(reader, running=False):
    """By each thread's id. A thread that the process does not have is not followed, so it is left out."""
    by_id = {reader.native_id(ident): reader.stack(at, running) for at, ident in reader.threads() or ()}
    return {native: stack for native, stack in by_id.items() if os.path.exists(f"/proc/{reader.pid}/task/{native}")}


def read_everything(target, reader, chance):
    reader.has_new_threads()
    for address in chance.sample(target.frames, 5):
        reader.frame(address)
        reader.text(address)
        reader.linked(address, 100)
    reader.words(target.frames, chance.randrange(600))
    look(RemoteProcess(reader))
    try:
        found = stacks(reader, running=chance.random() < 0.5)
    except OSError:
        return "refused"
    if found == target.truth:
        return "whole"
    return "refused" if all(stack in (None, target.truth.get(native)) for native, stack in found.items()) else "other"


def wrong_bytes(target, chance):
    reader = runtime.Interpreter(target.pid)
    with target.damaged(chance):
        outcome = read_everything(target, reader, chance)
        symbols.forget_builds()
        try:
            read_everything(target, runtime.Interpreter(target.pid), chance)
        except runtime.NoInterpreter as refusal:
            assert str(refusal).isprintable(), refusal
            return "refused"
        finally:
            symbols.forget_builds()
    return outcome


def unchecked_layout(target, chance):
    reader = runtime.Interpreter(target.pid)
    try:
        reader.set_layout(target.wrong_layout(chance), *target.symbols)
    except ValueError:
        return "refused"
    with target.damaged(chance) if chance.random() < 0.5 else contextlib.nullcontext():
        return read_everything(target, reader, chance)


def checked_layout(target, chance):
    reader, wrong = runtime.Interpreter(target.pid), target.wrong_layout(chance)
    for name in (UNCHECKABLE + UNCHECKABLE_IN_3_10) if reader.version == (3, 10) else UNCHECKABLE:
        if name in target.layout:
            wrong[name] = target.layout[name]
    try:
        reader.use(wrong)
    except (ValueError, runtime.NoInterpreter):
        return "refused"
    outcome = read_everything(target, reader, chance)
    if outcome == "other":
        raise Misread({name: (target.layout.get(name), at) for name, at in wrong.items() - target.layout.items()})
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--cases", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    faulthandler.register(signal.SIGPROF, chain=True)  # Only a signal's default action ends a loop in C.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    outcomes, failures, deadline = collections.Counter(), 0, time.monotonic() + args.seconds
    with contextlib.ExitStack() as cleanup:
        targets = [Target(python, cleanup) for python in pythons.installed()]
        for number in itertools.islice(itertools.count(args.seed), args.cases):
            chance = Random(number)
            target, case = chance.choice(targets), chance.choice((wrong_bytes, unchecked_layout, checked_layout))
            signal.setitimer(signal.ITIMER_PROF, 10)
            try:
                outcome = case(target, chance)
            except Exception:
                outcome, failures = "failed", failures + 1
                print(f"case {number}, {target.python}: {traceback.format_exc()}", flush=True)
            outcomes[f"{case.__name__} {outcome}"] += 1
            if time.monotonic() > deadline:
                break
    print(*(f"{name}: {count}" for name, count in sorted(outcomes.items())), sep="\n")
    print(f"{sum(outcomes.values())} cases, {failures} failures, {time.process_time():.0f} s of CPU")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
