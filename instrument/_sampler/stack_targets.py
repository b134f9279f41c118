"""Which processes stacks are read from: the run's members on this host, and their descendants. Never any other."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass

from instrument._capture.session import ranks
from instrument._control import ptrace
from instrument._control.rendezvous import Control, Member
from instrument._journal import layout
from instrument._kernel import process, programs
from instrument._kernel.lineage import Followed, Lineage
from instrument._kernel.refusals import tolerated

# A file's time is that of the kernel's last tick, so a folder that changed this lately may change again unseen.
_FILE_CLOCK_LAG_NS = 20_000_000


@dataclass(eq=False)
class Target:
    followed: Followed
    member: Member
    """The process itself, or the nearest member above it. An orphan keeps the one that it had."""
    wrapper: Member | None = None
    """The `instrument run` above it, or itself if it is that."""
    is_command: bool = False
    """It is the target of `instrument attach`, or the first child of `instrument run`. Later ones are orphans."""
    has_command: bool = False

    @property
    def pid(self) -> int:
        return self.followed.state.pid

    @property
    def is_member(self) -> bool:
        return self.member.pid == self.pid

    @property
    def is_wrapper(self) -> bool:
        return self.wrapper is not None and self.wrapper.pid == self.pid

    def is_still_the_wrapper(self) -> bool:
        """Until its `exec`, the command has the stack of `instrument run`. An adopted orphan has other arguments."""
        if self.wrapper is None or self.wrapper.pid != self.followed.state.parent or not self.followed.state.forked:
            return False
        return programs.arguments(self.pid) == programs.arguments(self.wrapper.pid)


class Targets:
    def __init__(self, control: Control) -> None:
        self.by_pid: dict[int, Target] = {}
        self._control = control
        self.folder = os.open(control.path, os.O_RDONLY)
        """A descriptor of the folder in which members announce themselves."""
        self._lineage = Lineage()
        self._inodes: dict[str, int] = {}
        """Of each member's file. A member that changes its settings replaces it."""
        self._listed_change: int | None = None
        self._wrappers_read = ptrace.is_restricted()
        self._attach_is_waiting = False
        self._own_pid = os.getpid()
        self._is_in_a_wrapper = any(member.pid == self._own_pid for member in control.members())

    def is_to_be_read(self, target: Target) -> bool:
        """By this process. Under Yama each `instrument run` reads what is below it, and the sampler the rest."""
        if target.is_wrapper:
            return False
        if not self._wrappers_read:
            return True
        if self._is_in_a_wrapper:
            return target.wrapper is not None and target.wrapper.pid == self._own_pid
        # A member has named the sampler as its reader, which helps once it has outlived its wrapper.
        return target.wrapper is None or (target.is_member and target.wrapper.pid not in self.by_pid)

    def report_met(self) -> None:
        """The targets so far are being read, which `instrument attach` waits for before it starts its clock."""
        if self._attach_is_waiting:
            self._attach_is_waiting = False
            with tolerated():
                layout.write_file(self._control.found_path, b"")

    def may_have_new_members(self) -> bool:
        return os.fstat(self.folder).st_mtime_ns != self._listed_change

    def admit_members(self) -> bool:
        """Take in the members that have joined or changed. True if there were any."""
        last_change = os.fstat(self.folder).st_mtime_ns
        if last_change == self._listed_change:
            return False
        is_final = abs(time.time_ns() - last_change) > _FILE_CLOCK_LAG_NS
        self._listed_change = last_change if is_final else None
        inodes: dict[str, int] = {}
        with tolerated(), os.scandir(self._control.path) as entries:
            inodes = {entry.name: entry.inode() for entry in entries if entry.name.endswith(".member")}
        changed = [name for name, inode in inodes.items() if self._inodes.get(name) != inode]
        self._inodes = inodes
        members = filter(None, (self._control.member(name.removesuffix(".member")) for name in changed))
        for member in sorted(members, key=lambda member: len(member.facts.get("ancestors", ()))):
            self._admit(member)
        if changed:
            self._hand_down()
        return bool(changed)

    def _admit(self, member: Member) -> None:
        target = self.by_pid.get(member.pid)
        if target is None or target.followed.state.start != member.start:
            state = process.stat(member.pid)
            if state is None or state.start != member.start:
                return
            above = (self.by_pid[pid] for pid in member.facts.get("ancestors", ()) if pid in self.by_pid)
            wrapper = next((each.wrapper for each in above), None)
            target = self._add(Target(self._lineage.follow(state), member, wrapper))
        # After an `exec` or a change of run, the newer of a process's two members counts.
        if not target.is_member or member.facts.get("image", 0) >= target.member.facts.get("image", 0):
            target.member = member
        if member.facts.get("wrapper"):
            target.wrapper = member
        if not target.has_command and (command := member.attached_state()) is not None:
            target.has_command = True
            self._add(Target(self._lineage.follow(command), member, member, is_command=True))
            self.search()
            self._attach_is_waiting = True

    def _add(self, target: Target) -> Target:
        self.by_pid[target.pid] = target
        parent = self.by_pid.get(target.followed.state.parent)
        if parent is not None and parent.is_wrapper and not parent.has_command:
            target.is_command = parent.has_command = True
        return target

    def quiet_pid(self) -> int | None:
        """While this is the system's newest pid, a search would find no new process."""
        return self._lineage.quiet_pid()

    def runs_the_users_script(self, target: Target) -> bool:
        """Whether the user named its script: to `instrument run`, in a shell script under that, or to a launcher.

        A script that another Python process starts may be a library's helper, unless it is a rank of that process.
        """
        if target.is_command or target.wrapper is None:
            return target.is_command
        rank = ranks.rank(programs.environment(target.pid))
        above = self.by_pid.get(target.followed.state.parent)
        for _ in self.by_pid:  # Reused pids could make the parents a circle.
            if above is None or above.is_wrapper:
                break
            if programs.program_of(above.pid).python and ranks.rank(programs.environment(above.pid)) == rank:
                return False
            above = self.by_pid.get(above.followed.state.parent)
        return True

    def search(self) -> None:
        """Find the descendants that are new, and forget those that have ended."""
        for followed in self._lineage.search():
            above = self.by_pid.get(followed.state.parent)
            if above is not None:
                self._add(Target(followed, above.member, above.wrapper))
            else:
                self._lineage.forget(followed)  # It was orphaned just then.
        for target in [each for each in self.by_pid.values() if each.followed.is_gone]:
            self._lineage.forget(target.followed)
            del self.by_pid[target.pid]

    def _hand_down(self) -> None:
        """A process can join after its children were found. A child is never older than its parent."""
        for target in sorted(self.by_pid.values(), key=lambda each: (each.followed.state.start, each.pid)):
            above = self.by_pid.get(target.followed.state.parent)
            if above is None:
                continue
            if not target.is_member:
                target.member = above.member
            if not target.is_wrapper:
                target.wrapper = above.wrapper
