"""What a wait on one descriptor is a wait for: a file, a child, or whoever is at the other end of a pipe or socket."""

from __future__ import annotations

import stat
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple

from instrument import _secrets
from instrument._kernel import programs, sockets, tree
from instrument._kernel.allowance import SearchAllowance
from instrument._kernel.files import field, read
from instrument._kernel.refusals import tolerated
from instrument._kernel.sockets import InternetSocket
from instrument._real import os, time
from instrument._remote.costs import Answers
from instrument._remote.holders import Holders, link_of
from instrument._remote.states import LISTENING, Cause, State

MOST_PIDS = 256
_LONGEST_NAME = 200
_TERMINALS = "/dev/pts/", "/dev/tty", "/dev/ptmx", "/dev/console"
_READ_AND_WRITE = stat.S_IRUSR | stat.S_IWUSR
_OTHER_FAMILY = {"TCP": "TCPv6", "TCPv6": "TCP", "UDP": "UDPv6", "UDPv6": "UDP"}
_A_CONNECTION_TO, _A_DATAGRAM_TO = LISTENING
_TABLE_LIFE, _MOST_TABLES = 5.0, 4


class Relevance(IntEnum):
    """A thread that polls several descriptors is taken to wait for those that come first here."""

    PEER = 0
    CHILD = 1
    PIPE = 2
    LISTENER = 3
    DEVICE = 4
    OWN_PROCESS = 5
    """An event loop or a pool keeps such a descriptor only to be woken by its own threads."""


class Target(NamedTuple):
    cause: Cause
    relevance: Relevance


class _Table(NamedTuple):
    """The sockets of one protocol in one network namespace."""

    by_inode: dict[int, InternetSocket]
    by_ends: dict[tuple[sockets.Address, sockets.Address], int]
    """The inode, by local and remote address."""
    unconnected: dict[int, int]
    """The inode of a listener or of a socket for datagrams, by port."""
    read_at: float


def listed(names: Sequence[str]) -> str | None:
    """One or two names, or else the commonest and how many others there are."""
    counts = Counter(names)
    ranked = sorted(counts, key=lambda name: (-counts[name], name))
    if len(ranked) > 2:
        return f"{ranked[0]} and {len(ranked) - 1} more"
    return " and ".join(ranked) or None


def is_device(link: str) -> bool:
    return link.startswith("/dev/") and not link.startswith("/dev/shm/")


class Descriptors:
    """One serves all the processes that are read, so that its memory and its budgets bound the cost of them all."""

    def __init__(self, *, finds_other_ends: bool = True) -> None:
        self.holders = Holders(may_search=finds_other_ends)
        self._targets: Answers[Target] = Answers(shortest=0.03, longest=5.0, most=4096)
        self._programs: Answers[str] = Answers(shortest=0.03, longest=5.0, most=4096)
        self._secrets_known: Answers[bool] = Answers(shortest=5.0, longest=60.0, most=4096)
        self._masked_texts: Answers[str] = Answers(shortest=5.0, longest=5.0, most=256)
        self._tables: dict[tuple[str, str], _Table] = {}
        self._for_tables = SearchAllowance(share=0.005, savings=0.06)
        # Checking on many idle workers must leave most of the other budgets to new waits.
        self._for_checks = SearchAllowance(share=0.002, savings=0.02)
        self._our_variables = programs.environment(os.getpid()).items()

    @property
    def search_time(self) -> float:
        return self._for_tables.spent + self.holders.search_time

    def target(self, pid: int, descriptor: int, link: str) -> Target:
        """Of a descriptor that can be polled, so a path that is no device is a named pipe."""
        if link.startswith("socket:"):
            return self._remembered((pid, link), lambda: self._socket(pid, descriptor, link))
        if link.startswith(("anon_inode:[pidfd]", "pidfd:")):
            child = field(read(f"/proc/{pid}/fdinfo/{descriptor}"), b"Pid:") or 0
            return Target(self.wait_for(State.CHILD, [child] if child > 0 else []), Relevance.CHILD)
        if link.startswith("anon_inode:"):
            return _anonymous(link.removeprefix("anon_inode:").strip("[]"))
        if link.startswith(_TERMINALS):
            return Target(Cause(State.OTHER, "the terminal"), Relevance.DEVICE)
        if is_device(link):
            return Target(Cause(State.OTHER, self.masked(pid, link)), Relevance.DEVICE)
        if link.startswith(("pipe:", "/")):
            return self._remembered((pid, descriptor, link), lambda: self._pipe(pid, descriptor, link))
        return Target(Cause(State.OTHER), Relevance.OWN_PROCESS)

    def file_lock(self, pid: int, descriptor: int) -> Cause:
        """A descriptor's `fdinfo` lists the locks held through it. Reading `/proc/locks` would stall all who lock."""
        link = link_of(pid, descriptor)

        def find() -> Target:
            cause = Cause(State.LOCK, self.masked(pid, link), self.holders.find(pid, link, _holds_a_lock))
            return Target(cause, Relevance.PEER)

        return self._remembered((pid, "lock", link), find).cause if link else Cause(State.LOCK)

    def wait_for(self, state: State, pids: Sequence[int]) -> Cause:
        names = [name for name in map(self.program, pids[:MOST_PIDS]) if name]
        return Cause(state, listed(names), tuple(sorted(pids[:MOST_PIDS])))

    def program(self, pid: int) -> str:
        """Its name. Empty if it has gone, or is a helper of ours or of multiprocessing, for which nobody waits."""

        def find(_: str | None) -> str:
            found = programs.program_of(pid)
            if found.helper or (found.python and tree.is_ours(pid)):
                return ""
            return self._masked_texts.get(found.name, lambda _: _masked(found.name or ""))

        return self._programs.get(pid, find)

    def masked(self, pid: int, path: str) -> str:
        """A path may hold a secret from the environment of the process that opened it."""

        def learn_secrets(_: bool | None) -> bool:
            _secrets.remember(dict(programs.environment(pid).items() - self._our_variables))
            return True

        self._secrets_known.get(pid, learn_secrets)
        return self._masked_texts.get((pid, path), lambda _: _masked(path.removesuffix(" (deleted)")))

    def _remembered(self, key: Hashable, find: Callable[[], Target]) -> Target:
        def renew(known: Target | None) -> Target:
            if known is None or known.cause.waits_on is None:
                return find()
            found = self._for_checks.run(find)
            # A search that ran out of time must not replace what an earlier one found.
            return found if found is not None and found.cause.waits_for else known

        return self._targets.get(key, renew)

    def _pipe(self, pid: int, descriptor: int, link: str) -> Target:
        """Both ends of a pipe have the same inode. They differ in whether they are open to read or to write."""
        own_access = _access(pid, descriptor)

        def is_other_end(holder: int, held: int) -> bool:
            if (holder, held) == (pid, descriptor):
                return False
            return _access(holder, held) != own_access or own_access == _READ_AND_WRITE

        holders = self.holders.find(pid, link, is_other_end)
        path = self.masked(pid, link) if link.startswith("/") else None
        return self._with_other_end(pid, State.PIPE, path, holders, Relevance.PIPE)

    def _with_other_end(
        self, pid: int, state: State, address: str | None, holders: tuple[int, ...], relevance: Relevance
    ) -> Target:
        """Where there is no address, the other end goes by the name of its program."""
        if address is not None:
            return Target(Cause(state, address, holders[:MOST_PIDS]), relevance)
        if holders == (pid,):
            return Target(Cause(state, "its own process", holders), Relevance.OWN_PROCESS)
        name = self.wait_for(state, self.holders.outermost(holders[:MOST_PIDS])).waits_on
        return Target(Cause(state, name, holders[:MOST_PIDS]), relevance)

    def _socket(self, pid: int, descriptor: int, link: str) -> Target:
        inode, protocol = int(link.removeprefix("socket:").strip("[]")), sockets.protocol_of(pid, descriptor)
        if protocol in sockets.PROTOCOLS:
            return self._internet_socket(pid, inode, protocol)
        if protocol.startswith("UNIX"):
            return self._unix_socket(pid, inode)
        return Target(Cause(State.SOCKET), Relevance.DEVICE)

    def _holders_of_socket(self, pid: int, inode: int) -> tuple[int, ...]:
        return self.holders.find(pid, f"socket:[{inode}]", lambda holder, held: True) if inode else ()

    def _unix_socket(self, pid: int, inode: int) -> Target:
        own = self._for_tables.run(lambda: sockets.unix_socket(inode))
        if own is None:
            return Target(Cause(State.SOCKET), Relevance.PIPE)
        if own.is_listening:
            return Target(Cause(State.SOCKET, _A_CONNECTION_TO + self.masked(pid, own.path)), Relevance.LISTENER)
        if not own.peer:
            # It is for datagrams, or its connection has yet to be accepted.
            name = _A_DATAGRAM_TO + self.masked(pid, own.path) if own.path else None
            return Target(Cause(State.SOCKET, name), Relevance.LISTENER)
        peer = self._for_tables.run(lambda: sockets.unix_socket(own.peer))
        path = self.masked(pid, peer.path) if peer and peer.path else None
        return self._with_other_end(pid, State.SOCKET, path, self._holders_of_socket(pid, own.peer), Relevance.PEER)

    def _internet_socket(self, pid: int, inode: int, protocol: str) -> Target:
        table = self._table(pid, protocol, lambda table: inode in table.by_inode)
        own = table.by_inode.get(inode) if table else None
        if table is None or own is None:
            return Target(Cause(State.SOCKET), Relevance.PEER)
        if not own.remote.port:
            arrival = _A_CONNECTION_TO if protocol.startswith("TCP") else _A_DATAGRAM_TO
            return Target(Cause(State.SOCKET, f"{arrival}{own.local}"), Relevance.LISTENER)
        holders = self._holders_of_socket(pid, self._local_peer(pid, own, protocol, table))
        return self._with_other_end(pid, State.SOCKET, str(own.remote), holders, Relevance.PEER)

    def _local_peer(self, pid: int, own: InternetSocket, protocol: str, table: _Table) -> int:
        """The inode of the other end if that is on this host, or else 0."""
        if not (own.remote.is_loopback or own.remote.host == own.local.host):
            return 0
        if peer := _peer_in(table, own):
            return peer
        # An IPv6 socket can serve an IPv4 one.
        other = self._table(pid, _OTHER_FAMILY[protocol], lambda other: _peer_in(other, own) != 0)
        return _peer_in(other, own) if other else 0

    def _table(self, pid: int, protocol: str, will_do: Callable[[_Table], bool]) -> _Table | None:
        """The one that was read last if that will do, and else a new one if the budget permits."""
        key, now = (sockets.network_of(pid), protocol), time.monotonic()
        table = self._tables.get(key)
        if table is not None and now < table.read_at + _TABLE_LIFE and will_do(table):
            return table
        fresh = self._for_tables.run(lambda: _index(sockets.internet_sockets(pid, sockets.PROTOCOLS[protocol]), now))
        if fresh is not None:
            if len(self._tables) >= _MOST_TABLES:
                self._tables.clear()
            self._tables[key] = fresh
        return fresh


def _masked(text: str) -> str:
    text = _secrets.mask(text)
    return text if len(text) <= _LONGEST_NAME else "…" + text[1 - _LONGEST_NAME :]


def _index(found: list[InternetSocket], now: float) -> _Table:
    by_inode = {each.inode: each for each in found}
    by_ends = {(each.local, each.remote): each.inode for each in found}
    return _Table(by_inode, by_ends, {each.local.port: each.inode for each in found if not each.remote.port}, now)


def _peer_in(table: _Table, own: InternetSocket) -> int:
    """Until a connection is accepted its other end has no inode, and belongs to the listener."""
    return table.by_ends.get((own.remote, own.local)) or table.unconnected.get(own.remote.port, 0)


def _anonymous(kind: str) -> Target:
    if kind == "timerfd":
        return Target(Cause(State.SLEEP), Relevance.OWN_PROCESS)
    if kind in ("eventfd", "signalfd"):
        return Target(Cause(State.OTHER, kind), Relevance.OWN_PROCESS)
    return Target(Cause(State.OTHER, kind), Relevance.DEVICE)


def _access(pid: int, descriptor: int) -> int:
    """The permissions of the link in `/proc` say how the descriptor was opened."""
    with tolerated():
        return os.lstat(f"/proc/{pid}/fd/{descriptor}").st_mode & _READ_AND_WRITE
    return 0


def _holds_a_lock(pid: int, descriptor: int) -> bool:
    return b"\nlock:" in (read(f"/proc/{pid}/fdinfo/{descriptor}") or b"")
