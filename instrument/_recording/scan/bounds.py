"""Keeps a walk's totals to a bounded size, whatever the number of span names and stacks.

Past the bound, the rarest paths are added up in a sibling called "(other)", and the rarest stacks are cut down to the
line that they are charged to. No call and no second is lost, so every sum over a whole level stays the same.
"""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from instrument._recording.scan import kept
from instrument._recording.scan.scanner import Scanner
from instrument._recording.scan.totals import OTHER, Node
from instrument._recording.stacks import reader as stack_reader
from instrument._recording.stacks.places import (
    MANY_OTHERS,
    OTHER_STACKS,
    Activity,
    Figures,
    Stack,
    outline,
    stands_for_a_process,
)
from instrument._recording.window import Window


class Bounds(NamedTuple):
    """Whatever passes its bound is cut to half of it."""

    paths: int = 10_000
    path_bytes: int = 96 << 20
    stacks: int = 20_000
    stack_bytes: int = 48 << 20
    processes: int | None = None
    """Of those that have ended: see `retired.py`."""
    missed_parents: int | None = None
    """Nothing can be added up in place of these, so past this bound the walk raises `TooManyMissed`."""


class TooManyMissed(Exception):
    """Each parent that was not open when its child began takes memory until the walk's end."""

    def __init__(self, reached: int) -> None:
        self.reached = reached
        """The moment that the walk had got to."""


FOR_READERS = Bounds()
FOR_HELPERS = Bounds(path_bytes=20 << 20, stack_bytes=12 << 20, processes=2000, missed_parents=200_000)
"""For the sampler and its forks, whose memory is charged to the job."""

Skeleton = list[tuple[int, str, bool]]
"""A tree of paths without their totals. For each node: the index of its parent, its name, and whether it is rare."""

_FEW_IDS, _FEW_PROCESSES, _FEW_RECORD_BYTES = 16, 16, 2048
# Weighing every node takes far longer than counting them.
_CHECKS_PER_WEIGHING = 4
_LEAST_SHARE_OF_NEW = 0.01
_STACK_BYTES, _FRAME_BYTES = 544, 40
_MOST_WAITED_ON = 100
_ROOM_FOR_OUTLINES = 1.5


class PathBound:
    def __init__(self, scanner: Scanner, bounds: Bounds, window: Window) -> None:
        """Make it once the scanner has been restored. The paths that `window` asks for are not rare."""
        self.has_lumped = False
        self.needs_another_walk = False
        """A path was added to "(other)" before the end. If it came again, its node has only the later calls."""
        self._scanner, self._root, self._bounds, self._window = scanner, scanner.root, bounds, window
        self._checks = 0
        self._restored: set[Node] | None = None
        if any(node.is_rare for node in self._root.walk()):
            self._restored = {self._root, *self._root.walk()}

    def enforce(self) -> None:
        self._limit_count()
        self._checks += 1
        if self._checks % _CHECKS_PER_WEIGHING == 0:
            self._limit_size()

    def _limit_count(self) -> None:
        if len(list(self._root.walk())) > self._bounds.paths:
            self.needs_another_walk = True
            self.keep(self._bounds.paths // 2)

    def _limit_size(self) -> None:
        nodes, room = list(self._root.walk()), self._bounds.path_bytes
        if _size(nodes) <= room:
            return
        # Detail goes before any path does.
        for shed in (_shed_exact_values, _shed_calls):
            for node in nodes:
                shed(node)
            if _size(nodes) <= 0.75 * room:
                return
        self.needs_another_walk = True
        self.keep(len(nodes) * room // (2 * _size(nodes)))

    def finish(self) -> None:
        """At the end of a walk."""
        if self._restored is not None:
            self._lump_new_arrivals(self._restored)
        self._limit_count()
        self._limit_size()
        if self.needs_another_walk:
            self.keep(self._bounds.paths // 2)

    def keep(self, most: int) -> None:
        """Add up rare paths until at most this many are left, or nothing but "(other)"."""
        chosen = most
        while len(nodes := list(self._root.walk())) > most:
            # The ancestors of those that are chosen stay too, and each level gains an "(other)".
            chosen = chosen * 4 // 5
            self._lump_all_but(self._choose(nodes, chosen), keeps_shared_names=chosen > 0)
            if not chosen:
                return

    def skeleton(self) -> Skeleton:
        index = {self._root: 0}
        found = []
        for node in self._root.walk():
            index[node] = len(index)
            found.append((index[node.parent or self._root], node.name, node.is_rare))
        return found

    def keep_only(self, skeleton: Skeleton) -> None:
        """Start from the paths that an earlier walk was left with, so that each of them gets all of its calls."""
        nodes = [self._root]
        for parent, name, is_rare in skeleton:
            nodes.append(nodes[parent].other() if is_rare and name == OTHER else nodes[parent].child(name))
        self._lump_all_but(set(nodes))
        for node in nodes:
            node.takes_new_names = OTHER not in node.children
        self._restored = None

    def _in_use(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes that the user asked for, and those of open spans, whose time is yet to be counted."""
        window, asked = self._window, []
        if window.under is not None:
            under = window.under.rstrip("/")
            candidates = (node for node in nodes if under.endswith(node.name.rstrip("/")))
            asked = [node for node in candidates if window.names(node.path, from_top=False)]
        return asked + [span.node for cursor in self._scanner.busy for span in cursor.open.in_order()]

    def _choose(self, nodes: list[Node], count: int) -> set[Node]:
        """The paths that matter most. A path may matter for its errors, its memory, its calls or its time."""
        rankings: list[tuple[Callable[[Node], float], int]] = [
            (attrgetter("errors"), count // 8),
            (lambda node: 0 if node.used is None else node.used.peaks.high, count // 8),
            (lambda node: node.count if node.count > 1 else 0, count // 4),
        ]
        chosen = set(self._in_use(nodes)[: count // 4])
        for weight, share in rankings:
            chosen.update(heapq.nlargest(share, filter(weight, nodes), key=weight))
        by_time = sorted((node for node in nodes if node not in chosen), key=attrgetter("total_ns"), reverse=True)
        chosen.update(by_time[: count - len(chosen)])
        return _with_ancestors(chosen)

    def _lump_new_arrivals(self, restored: set[Node]) -> None:
        """A new name beside a folded "(other)" may have had calls in it. It stays apart only if it stands out."""
        nodes = list(self._root.walk())
        needed = _with_ancestors(self._in_use(nodes))
        rare: set[Node] = set()
        for parent in restored:
            if parent.children.get(OTHER) in restored:
                new = [child for child in parent.children.values() if child not in restored]
                calls = _LEAST_SHARE_OF_NEW * sum(child.count for child in new)
                time = _LEAST_SHARE_OF_NEW * sum(child.total_ns for child in new)
                rare.update(child for child in new if child.count < calls and child.total_ns < time)
        if rare := {node for node in rare - needed if not node.errors}:
            self._lump_all_but(set(nodes) - rare)

    def _lump_all_but(self, wanted: set[Node], *, keeps_shared_names: bool = True) -> None:
        """The children of a rare path move below "(other)", where a name that several of them share can stay."""
        moved: dict[Node, Node] = {}
        parents = [self._root]
        while parents:
            parent = parents.pop()
            for child in [child for child in parent.children.values() if child not in wanted and child.name != OTHER]:
                parent.remove(child)
                shared = _merge_tree(child, parent.other(), moved)
                if keeps_shared_names:
                    wanted.update(shared)
            parents += (child for child in parent.children.values() if child.children)
        if moved:
            self.has_lumped = True
            self._repoint(moved)

    def _repoint(self, moved: dict[Node, Node]) -> None:
        """Whatever the scanner holds must refer to nodes that are still in the tree."""
        scanner = self._scanner

        def current(node: Node) -> Node:
            while node in moved:
                node = moved[node]
            return node

        for span in (*scanner.ended_parents.values(), *(s for each in scanner.busy for s in each.open.unordered())):
            for each in filter(None, (span, span.parent)):
                if each.node in moved:
                    each.rare_path = each.rare_path or (each.node.path if scanner.rows is not None else None)
                    each.node = current(each.node)
        scanner.folded_parents = {span_id: current(node) for span_id, node in scanner.folded_parents.items()}
        scanner.killed = [(current(node), call) for node, call in scanner.killed]


def _size(nodes: Iterable[Node]) -> int:
    return sum(map(Node.size, nodes))


def _with_ancestors(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        while node.parent is not None and node not in found:
            found.add(node)
            node = node.parent
    return found


def _merge_tree(top: Node, into: Node, moved: dict[Node, Node]) -> list[Node]:
    """Add a node and all below it to another tree, name by name. Returns the nodes there that already had the name."""
    shared = []
    pairs = [(top, into)]
    while pairs:
        node, target = pairs.pop()
        target.merge(node)
        moved[node] = target
        for name, child in node.children.items():
            if name in target.children:
                shared.append(target.children[name])
            pairs.append((child, target.other() if name == OTHER else target.child(name)))
        node.discard()
    return shared


def _shed_exact_values(node: Node) -> None:
    node.times.shrink()
    if node.recent_ids is not None and len(node.recent_ids) > _FEW_IDS:
        node.recent_ids = deque(node.recent_ids, maxlen=_FEW_IDS)
    if node.used is not None:
        node.used.cpu.shrink()
        node.used.peaks.shrink()
        # Growth from call to call shows in the processes that made the most calls.
        busiest = heapq.nlargest(_FEW_PROCESSES, node.used.levels.items(), key=lambda item: item[1].calls)
        node.used.levels = dict(busiest)


def _shed_calls(node: Node) -> None:
    def short(call: kept.Kept) -> kept.Kept:
        return kept.shortened(call, _FEW_RECORD_BYTES) if isinstance(call, kept.Call) else call

    if node.longest:
        duration, call = node.longest[0]
        node.longest, node.slow_above = [(duration, short(call))], duration
    node.failures = {error: each._replace(latest=short(each.latest)) for error, each in node.failures.items()}


# Stacks


def stack_size(activity: Activity) -> int:
    return _STACK_BYTES + _FRAME_BYTES * len(activity.stack) + len(activity.waits_on or "")


def enforce_on_stacks(root: Node, bounds: Bounds) -> None:
    nodes = [node for node in (root, *root.walk()) if node.stacks]
    count = sum(len(node.stacks) for node in nodes)
    size = sum(sum(map(stack_size, node.stacks)) for node in nodes)
    if count > bounds.stacks or size > bounds.stack_bytes:
        room = min(bounds.stacks, count * bounds.stack_bytes // size)
        shorten_stacks(nodes, room // 3)
        lump_stacks(nodes, bounds.stacks // 2)


def shorten_stacks(nodes: list[Node], keep: int) -> None:
    """All but the heaviest keep only their state and outline, or if those are too many, the line they are charged to.

    They keep what they waited on only if that took much time over all, so a line with a million peers stays one line.
    """
    worth_naming = {None, *_most_waited_on(nodes, min(_MOST_WAITED_ON, keep))}

    def shortened(shorten: Callable[[Stack], Stack], activity: Activity) -> Activity:
        waits_on = activity.waits_on if activity.waits_on in worth_naming else MANY_OTHERS
        return activity._replace(stack=shorten(activity.stack), waits_on=waits_on)

    _replace_stacks(nodes, keep, functools.partial(shortened, outline))
    if sum(len(node.stacks) for node in nodes) > _ROOM_FOR_OUTLINES * keep:
        _replace_stacks(nodes, keep, functools.partial(shortened, stack_reader.essence))


def _most_waited_on(nodes: list[Node], count: int) -> set[str]:
    seconds: dict[str, float] = defaultdict(float)
    for node in nodes:
        for activity, figures in node.stacks.items():
            if activity.waits_on is not None:
                seconds[activity.waits_on] += figures[0]
    return set(heapq.nlargest(count, seconds, key=seconds.__getitem__))


def lump_stacks(nodes: list[Node], keep: int) -> None:
    """All but the heaviest become "other stacks". The state stays, and the frame that names the kind of thread."""

    def lumped(activity: Activity) -> Activity:
        stack = activity.stack
        return Activity(stack[:1] if stands_for_a_process(stack) else (OTHER_STACKS, *stack[-1:]), activity.state)

    _replace_stacks(nodes, keep, lumped)


def _replace_stacks(nodes: list[Node], keep: int, replacement: Callable[[Activity], Activity]) -> None:
    weights = sorted((_weight(figures) for node in nodes for figures in node.stacks.values()), reverse=True)
    if len(weights) <= keep:
        return
    for node in nodes:
        before, node.stacks = node.stacks, {}
        for activity, figures in before.items():
            node.add_stack(activity if _weight(figures) > weights[keep] else replacement(activity), figures)


def _weight(figures: list[float]) -> float:
    """A MiB of growth counts as a second."""
    known = Figures(*figures)
    return max(known.wall, known.clock) + known.memory / (1 << 20)
