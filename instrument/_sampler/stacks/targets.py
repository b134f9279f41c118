"""Finds the processes to read: the run's members on this host, and their descendants. Never any other."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from instrument._capture.session import facts
from instrument._control.rendezvous import Control, Member
from instrument._kernel import interpreter
from instrument._kernel.process import Stat
from instrument._kernel.refusals import tolerated
from instrument._kernel.tree import Tree
from instrument._sampler.watched import state_of
from instrument._stacks.log import StackLog


def wants_stacks(member: Member) -> bool:
    settings = member.settings
    return settings.get("stacks") == "on" and settings["enabled"] and settings["sampler"] != "off" and not member.left


def new_log(member: Member) -> StackLog:
    return StackLog(member.local, member.settings["max_size"], facts.identity(), member.facts.get("working_directory"))


class Found(NamedTuple):
    state: Stat
    member: Member
    """The process itself, or the nearest member above it."""
    wrapper: Member | None
    """The `instrument run` above it."""

    def is_still_the_wrapper(self) -> bool:
        """Until its `exec`, the command has the stack of `instrument run`. An adopted orphan has other arguments."""
        if self.wrapper is None or self.wrapper.pid != self.state.parent or not self.state.forked:
            return False
        return interpreter.arguments(self.state.pid) == interpreter.arguments(self.wrapper.pid)


class _Known(NamedTuple):
    inode: int
    member: Member
    tree: Tree


class Finder:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._known: dict[str, _Known] = {}

    def members_changed(self) -> bool:
        known, self._known, changed = self._known, {}, False
        with tolerated(), os.scandir(self._control.path) as entries:
            for entry in entries:
                name = entry.name.removesuffix(".member")
                # A member that changes its settings replaces its file.
                if name in known and known[name].inode == entry.inode():
                    self._known[name] = known[name]
                elif name != entry.name and (member := self._control.member(name)):
                    self._known[name], changed = _Known(entry.inode(), member, Tree()), True
        return changed or len(known) != len(self._known)

    def processes(self) -> Iterator[Found]:
        # After an `exec` the newer of a process's two members counts.
        ordered = sorted(self._known.values(), key=lambda known: known.member.facts.get("image", 0))
        members = {known.member.pid: known for known in ordered}
        found: dict[int, Found] = {}
        for top in sorted(members.values(), key=lambda known: len(known.member.facts.get("ancestors", ()))):
            if top.member.pid in found or (root := state_of(top.member)) is None:
                continue
            for state in (root, *top.tree.descendants(root).alive):
                above = found.get(state.parent) or Found(state, top.member, None)
                member, wrapper = above.member, above.wrapper
                if (own := members.get(state.pid)) and own.member.start == state.start:
                    member = own.member
                    wrapper = member if member.facts.get("wrapper") else wrapper
                found[state.pid] = Found(state, member, wrapper)
        return (each for each in found.values() if not (each.wrapper and each.wrapper.pid == each.state.pid))
