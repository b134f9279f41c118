"""One recording process, as the sampler sees it."""

from __future__ import annotations

import time

from instrument._control import board
from instrument._control.board import Board, Request, Seen
from instrument._control.rendezvous import Member
from instrument._journal import format, layout, model
from instrument._journal.model import Sample
from instrument._kernel import cgroup, process
from instrument._kernel.process import Stat
from instrument._kernel.tree import Tree
from instrument._sampler.log import Log


class Watched:
    def __init__(self, member: Member, shared: Board) -> None:
        self.member = member
        self.board = shared
        self.sampled_at = 0.0
        self.alive_at = 0
        self._tree = Tree()
        self._seen: dict[int, Seen] = {}
        self._oom_kills = self._outlived = member.facts.get("oom_kills")

    def state(self) -> Stat | None:
        """None once the process has died."""
        now, state = time.monotonic_ns(), process.stat(self.member.pid)
        if state is None or state.start != self.member.start or state.status == "zombie":
            return None
        self.alive_at = now
        return state

    def sample(self, requests: list[Request], log: Log, interval: float, slowed: bool) -> None:
        """Record the process and its descendants, and tell the tasks in `requests`, which were read before."""
        now, pid = time.monotonic_ns(), self.member.pid
        if (root := self.state()) is None:
            return
        (user, system), io, status = process.cpu(root), process.io(pid), process.status(pid)
        tree = self._tree.descendants(root)
        if root.resident == 0:
            return  # It is dying, and has already given its memory back.
        journal = int(self.board.number(board.MAPPED))
        peak = status.peak - journal if status.peak and self.board.flag(board.RESETS) else None
        resident, children, threads = root.resident - journal, len(tree.alive), root.threads
        if self.board.flag(board.WRAPPER):
            if not tree.alive:
                return
            memory, peak, children, threads = (
                self._tree.memory(tree.alive),
                None,
                children - 1,
                tree.alive[0].threads,
            )
        else:
            memory = self._tree.memory((root, *tree.alive)) - journal
        facts = self.member.facts
        total = min(filter(None, (facts.get("memory_limit"), facts.get("memory_total"))), default=None)
        sample = Sample(
            "",
            now,
            user + tree.user,
            system + tree.system,
            memory,
            *([mine + theirs for mine, theirs in zip(io, tree.io, strict=True)] if io else [None] * 4),
        )._replace(
            children=children,
            threads=threads,
            resident_memory=resident,
            voluntary_switches=status.voluntary_switches,
            involuntary_switches=status.involuntary_switches,
            virtual_memory=root.virtual,
            peak_memory=peak,
            memory_percent=100 * memory / total if total else None,
            status=root.status,
            nice=root.nice,
            current_cpu=root.current_cpu,
            throttled_time=cgroup.throttled_time(facts.get("cpu_cgroup")),
            interval=interval,
            slowed=slowed,
        )
        number = layout.journal_number(self.member.journal)
        log.write(format.numbers(format.SAMPLE, now, number, model.sample_numbers(sample)))
        self._answer(requests, Seen(max(memory, peak or 0), children, threads))

    def _answer(self, requests: list[Request], now: Seen) -> None:
        known, self._seen = self._seen, {}
        for request in requests:
            before = known.get(request.task)
            # After a restart, go on from what the previous sampler had seen.
            before = before or self.board.answered(request.slot, request.task) or Seen()
            seen = Seen(*(max(old or 0, new or 0) for old, new in zip(before[:3], now[:3], strict=True)))
            self._seen[request.task] = seen
            if seen != before:
                self.board.answer(request, seen)

    def note_oom_kills(self) -> None:
        """Kills that it outlives are not its own. It must outlive one for two looks: a victim takes a while to go."""
        count = cgroup.oom_kills(self.member.facts.get("memory_cgroup"))
        if count != self._oom_kills and self._outlived == count and self.state() is not None:
            self._oom_kills = count
        self._outlived = count

    def record_death(self, wall_offset: int) -> None:
        if self.board.flag(board.EXITED) or self.board.flag(board.CLOSED):
            return
        count = cgroup.oom_kills(self.member.facts.get("memory_cgroup"))
        oom = count is not None and self._oom_kills is not None and count > self._oom_kills
        death = {
            "time": self.alive_at and self.alive_at + wall_offset,
            "cause": "oom_killed" if oom else "killed",
        }
        layout.write_json(layout.death_path(self.member.folder, self.member.journal), death)
