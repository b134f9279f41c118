"""Which awaits an idle event loop is waiting for.

The loop runs until its main task ends, so we start there, and follow each wait for other tasks to those that wait for a
timer or for the outside. They share the time equally. A background task that nobody waits for gets none.

The trail can end at a lock, a queue or an event, which does not record who will release it. The time then goes to the
tasks that are likeliest to, and stays at that await if there are none.
"""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from instrument._remote.tasks import MOST_TASKS, Suspended, Tasks, Wait
from instrument._stacks import origin
from instrument._stacks.origin import Stack

# Of more tasks than this, a random choice stands for all.
_SAMPLED = 24
# The tasks whose coroutines are walked in one search, and how many tasks may wait for each other in a row.
_MOST_WALKED, _DEEPEST = 256, 32
# If none of the chosen is at work, ever more are grouped by their outermost await, and a few of each are walked.
_BREADTHS = (0, 2048, MOST_TASKS)
_FROM_EACH_GROUP = 4
_random = random.Random(0)


class Await(NamedTuple):
    stack: Stack
    """A task's coroutines, below those of the tasks that wait for it."""
    on_a_descriptor: bool
    """It waits for the loop to hear from a peer, a pipe or a child, and not for a timer or a thread."""
    is_handed_over: bool = False
    """It waits at a queue, a lock or the like."""


class _End(NamedTuple):
    """A task at which the trail ends."""

    stack: Stack
    task: Suspended
    wait: Wait
    weight: float
    """How many tasks it stands for."""
    root: int
    """The task at which the trail began."""

    @property
    def is_at_work(self) -> bool:
        return self.wait in (Wait.TIMER, Wait.OUTSIDE)

    @property
    def is_the_users(self) -> bool:
        return origin.own_frame(self.stack) is not None


def awaited(tasks: Tasks, thread: int) -> dict[Await, float] | None:
    """The shares add up to 1. Empty if the thread's loop has no suspended task, and None if it has woken.

    `thread` is the address of its state.
    """
    main = tasks.main_future(thread)
    ends = _search(tasks, [main], set()) if main else []
    if not ends and tasks.is_task(main):
        return None
    at_work = [end for end in ends if end.is_at_work]
    if any(end.is_the_users for end in at_work):
        return _shares(at_work)
    others = _search(tasks, tasks.all_tasks(thread), {main})
    has_a_goal = any(end.is_the_users and end.wait is not Wait.SERVING for end in ends)
    if not has_a_goal and (served := _served(tasks, others)):
        return _shares(served)
    if not ends:
        return _shares([end for end in others if end.is_at_work] or others)
    return _shares(at_work or _wakers(tasks, ends, others) or ends)


def handed_over(tasks: Tasks, thread: int) -> list[Await]:
    """The user's awaits that the main task waits for, and that only another task or a thread can end."""
    main = tasks.main_future(thread)
    ends = _search(tasks, [main], set()) if main else []
    return list(_shares([end for end in ends if end.wait is Wait.HAND_OVER and end.is_the_users]))


def _wakers(tasks: Tasks, waiting: list[_End], others: list[_End]) -> list[_End]:
    """Of the `others`, those that are likeliest to wake the tasks that are `waiting`."""
    primitives = list({end.task.through for end in waiting if end.task.through})[:_FROM_EACH_GROUP]

    def is_linked(end: _End) -> bool:
        return tasks.is_awaited(end.root) or any(tasks.can_wake(end.task, each) for each in primitives)

    at_work = [end for end in others if end.is_at_work]
    # A task that only sleeps, and has no link to them, is a heartbeat or the like.
    found = _first_of(at_work, is_linked, lambda end: end.wait is Wait.OUTSIDE)
    # A task that runs only a library's code is shown under the line that waits for it.
    caller = max(waiting, key=lambda end: end.weight).stack
    return [end if end.is_the_users else end._replace(stack=caller + end.stack) for end in found]


def _served(tasks: Tasks, others: list[_End]) -> list[_End]:
    """In a loop that runs for its other tasks' sake, as a server's does, the user's tasks that have work under way."""
    at_work = [end for end in others if end.is_at_work and end.is_the_users]
    return _first_of(at_work, lambda end: tasks.is_awaited(end.root)) or at_work


def _first_of(ends: list[_End], *tests: Callable[[_End], bool]) -> list[_End]:
    """Those that pass the first test that any passes."""
    for test in tests:
        if passed := list(filter(test, ends)):
            return passed
    return []


def _shares(ends: list[_End]) -> dict[Await, float]:
    total = sum(end.weight for end in ends)
    shares: dict[Await, float] = defaultdict(float)
    for end in ends:
        # A future that a thread will finish has a callback for that thread, and so no `through`.
        on_a_descriptor = end.wait is Wait.OUTSIDE and bool(end.task.through)
        shares[Await(end.stack, on_a_descriptor, end.wait is Wait.HAND_OVER)] += end.weight / total
    return shares


def _search(tasks: Tasks, futures: Sequence[int], skipped: set[int]) -> list[_End]:
    """A random choice misses the few tasks at work among thousands that have finished, or queue for a semaphore."""
    for breadth in _BREADTHS:
        search = _Search(tasks, skipped, breadth)
        ends = search.from_roots(futures)
        if not search.left_some_out or any(end.is_at_work for end in ends):
            break
    return ends


class _Trail(NamedTuple):
    """How a search came to a task."""

    stack: Stack = ()
    waiter: Suspended | None = None
    weight: float = 1.0
    room: int = _SAMPLED
    """How many tasks may be chosen from here on."""
    depth: int = 0
    root: int = 0


class _Search:
    def __init__(self, tasks: Tasks, skipped: set[int], breadth: int) -> None:
        """`breadth` is how many tasks to group where there are many, or 0 for a random choice."""
        self.left_some_out = False
        self._tasks = tasks
        self._breadth = breadth
        self._seen = set(skipped)
        self._ends: dict[int, _End] = {}

    def from_roots(self, futures: Sequence[int]) -> list[_End]:
        self._follow_all(futures, _Trail())
        return list(self._ends.values())

    def _follow_all(self, futures: Sequence[int], trail: _Trail) -> None:
        chosen = self._choose(futures, trail.room)
        room = max(2, trail.room // max(1, len(chosen)))
        for future, count in chosen:
            root = trail.root or future
            self._follow(future, _Trail(trail.stack, trail.waiter, trail.weight * count, room, trail.depth + 1, root))

    def _choose(self, futures: Sequence[int], room: int) -> list[tuple[int, float]]:
        """Futures, each with the number of them that it stands for."""
        if len(futures) <= room:
            return [(future, 1.0) for future in futures]
        self.left_some_out |= len(futures) > self._breadth
        if not self._breadth:
            return [(futures[at], len(futures) / room) for at in _random.sample(range(len(futures)), room)]
        step = math.ceil(len(futures) / self._breadth)
        chosen = []
        for group in self._tasks.by_position(futures[_random.randrange(step) :: step])[
            : _MOST_WALKED // _FROM_EACH_GROUP
        ]:
            # These include the oldest, which is the one at work if they queue further down.
            spread = group[:: math.ceil(len(group) / _FROM_EACH_GROUP)]
            chosen += [(future, step * len(group) / len(spread)) for future in spread]
        return chosen

    def _follow(self, future: int, trail: _Trail) -> None:
        if future in self._seen or len(self._seen) > _MOST_WALKED or trail.depth > _DEEPEST:
            self._adopt(future, trail)
            return
        self._seen.add(future)
        if self._tasks.is_task(future):
            self._follow_task(future, trail)
        elif gathered := self._tasks.gathered(future):
            self._follow_all(gathered, trail)
        elif trail.waiter is not None and self._tasks.is_pending(future):
            self._ends[future] = _End(trail.stack, trail.waiter, Wait.OUTSIDE, trail.weight, trail.root)

    def _follow_task(self, address: int, trail: _Trail) -> None:
        task = self._tasks.suspended(address)
        if task is None:
            return
        stack = trail.stack + tuple(link.frame for link in task.chain)
        found = len(self._ends)
        self._follow_all(task.futures, trail._replace(stack=stack, waiter=task))
        if len(self._ends) == found:
            self._ends[address] = _End(stack, task, _wait_of(task), trail.weight, trail.root)

    def _adopt(self, future: int, trail: _Trail) -> None:
        """Among all of a loop's tasks, one can come up before the task that waits for it."""
        end = self._ends.get(future)
        if end is not None and end.root == future:
            self._ends[future] = end._replace(stack=trail.stack + end.stack, root=trail.root)


def _wait_of(task: Suspended) -> Wait:
    """A library's bare future is for its connection. The user's is one more way to hand over, or to wait for ever."""
    is_own_future = task.wait is Wait.OUTSIDE and task.through and origin.library(task.chain[-1].frame[1]) is None
    return Wait.HAND_OVER if is_own_future else task.wait
