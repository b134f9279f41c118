"""The running process that `instrument attach` and `instrument top --pid` are pointed at."""

from __future__ import annotations

import os
import sys

from instrument._control import rendezvous
from instrument._control.rendezvous import Control, Member
from instrument._errors import InstrumentError
from instrument._kernel import process, tree
from instrument._kernel.files import field, read
from instrument._kernel.process import Stat
from instrument._remote import access

_FIND_IT = "Find the job's with: pgrep -af python"


def parse_pid(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 1 << 31:
        raise ValueError("expected a process id, which is a whole number above 0")
    return int(text)


def find(pid: int) -> Stat:
    """A thread's id stands for its process, and that of `instrument run` for its command."""
    if sys.platform != "linux":
        raise InstrumentError("looking into a running process needs Linux. Start the job with: instrument run")
    if not process.proc_is_ours():
        raise InstrumentError("/proc belongs to another pid namespace. Mount this one's, as unshare --mount-proc does")
    leader = field(read(f"/proc/{pid}/status"), b"Tgid:") or pid
    state = process.stat(leader)
    if state is None:
        raise InstrumentError(f"there is no process {pid} on this host, or in this container. {_FIND_IT}")
    if state.status == "zombie":
        raise InstrumentError(f"process {pid} has ended, and its parent has yet to collect it. {_FIND_IT}")
    if not state.virtual and state.threads == 1:
        raise InstrumentError(f"process {pid} is a thread of the kernel, or is ending. {_FIND_IT}")
    if leader == os.getpid() or tree.is_ours(leader):
        raise InstrumentError(f"process {pid} is one of instrument's own. {_FIND_IT}")
    if leader != pid:
        print(f"instrument: {pid} is a thread of process {leader}, so that is taken", file=sys.stderr)
    member = members().get((state.pid, state.start))
    if member is not None and member.facts.get("wrapper"):
        children = filter(None, (process.stat(child) for child in tree.children_of(state) if not tree.is_ours(child)))
        return min(children, key=lambda child: child.start, default=state)
    return state


def members() -> dict[tuple[int, int], Member]:
    """This user's processes that are recording, by pid and start."""
    base = rendezvous.control_base()
    found = (member for control in (Control.all_under(base) if base else ()) for member in control.members())
    return {(member.pid, member.start): member for member in found if not member.left}


def own_helpers() -> list[int]:
    """The children of this process that are instrument's own."""
    state = process.stat(os.getpid())
    return list(filter(tree.is_ours, tree.children_of(state))) if state else []


def refusal(pids: list[int]) -> str | None:
    """Why none of the Pythons among these processes can be read. None if one can, or there is none."""
    if reason := access.why_no_reader():
        return reason
    from instrument._remote import runtime

    for pid in pids:
        try:
            runtime.Interpreter(pid)
        except runtime.Unreadable as error:
            reason = reason or str(error)
        except runtime.NoInterpreter:
            continue
        else:
            return None
    return reason
