"""Why a line took its time, in words."""

from __future__ import annotations

from collections.abc import Sequence

from instrument._analysis.gpu_waits import MAY_BE_A_WAIT, GpuLoad
from instrument._findings.cells import LONGEST_NAME, shorten
from instrument._recording.stacks.profile import Cause
from instrument._remote.states import STOPPED, State
from instrument._units import percent, printable

# Of a line's time: a cause that has this much is named alone, and a lack of CPU is mentioned.
_MAIN_CAUSE, _MUCH_WITHOUT_A_CPU = 0.65, 0.3
_COMPUTING = State.CPU, State.GC, State.NATIVE, State.GIL

# For each state: the words without anything that it waits on, and those before its name.
_WORDS = {
    State.CPU: ("computing", ""),
    State.GC: ("in the garbage collector", ""),
    State.NATIVE: ("computing in native threads", ""),
    State.RUNNABLE: ("waiting for a CPU", ""),
    State.GIL: ("waiting for the GIL", ""),
    State.LOCK: ("waiting for a lock", "waiting for a lock on"),
    State.CHILD: ("waiting for a child process", "waiting for"),
    State.PIPE: ("waiting on a pipe", "waiting on a pipe with"),
    State.SOCKET: ("waiting on a socket", "waiting for"),
    State.DISK: ("waiting for the disk", "waiting for the disk at"),
    State.SLEEP: ("sleeping", "waiting for"),
    State.AWAIT: ("awaiting", "awaiting"),
    State.OTHER: ("waiting for something not known", "blocked:"),
}


def main(causes: Sequence[Cause]) -> Sequence[Cause]:
    """Any work is slower without a CPU, so that says least about a line that computes."""
    others = [cause for cause in causes if cause.state is not State.RUNNABLE]
    return others if others and (others[0].state in _COMPUTING or others[0] is causes[0]) else causes


def in_words(causes: Sequence[Cause], gpu: GpuLoad | None = None) -> str:
    """Such as "waiting for 127.0.0.1:5432", or "" in a recording without states.

    `gpu` is for a line that may have been waiting for one.
    """
    if not causes:
        return ""
    first, *others = main(causes)
    if gpu is not None and first.state in MAY_BE_A_WAIT:
        return _perhaps_for_a_gpu(gpu, first.state)
    without_cpu = sum(cause.share for cause in causes if cause.state is State.RUNNABLE)
    words = _one(first)
    if first.state is State.RUNNABLE:
        return f"{words} after {_one(others[0])}" if others else words
    if others and first.share < _MAIN_CAUSE * (1 - without_cpu):
        words += f" and {_one(others[0])}"
    if without_cpu >= _MUCH_WITHOUT_A_CPU:
        words += f" ({percent(without_cpu)} of it waiting for a CPU)"
    return words


def _perhaps_for_a_gpu(gpu: GpuLoad, state: State) -> str:
    name = printable(gpu.names[0]) if len(gpu.names) == 1 else f"{len(gpu.names)} GPUs"
    load = "" if gpu.utilization is None else f" ({percent(gpu.utilization)} busy)"
    otherwise = {State.LOCK: "for a lock", State.OTHER: "for something else"}.get(state, "computing")
    return f"waiting for {name}{load} or {otherwise}"


def _one(cause: Cause) -> str:
    return of_state(cause.state, cause.waits_on)


def of_state(state: State, waits_on: str | None) -> str:
    if waits_on == STOPPED and state is State.OTHER:
        return "suspended"
    alone, before_a_name = _WORDS[state]
    if waits_on and before_a_name:
        return f"{before_a_name} {shorten(printable(waits_on), LONGEST_NAME)}"
    return alone
