"""The asyncio tasks of another process: which there are, where each is suspended, and what it waits for."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from instrument._remote.coroutines import Coroutines, Link
from instrument._remote.objects import WORD, Objects
from instrument._remote.runtime import Interpreter

MOST_TASKS = 16_384
"""How many are listed or told apart at one time."""

# A task that is written in Python takes a hundred times as long to place.
_MOST_IN_PYTHON = 128
_TASK = "_asyncio.Task"
_ANYIO = "anyio/_backends/_asyncio.py"
# The frames that start a loop have its task among their first variables, and are this near the end of an idle stack.
_STARTERS = ("run_until_complete", "run")
_STARTER_VARIABLES, _STARTER_DEPTH = 5, 8
_LARGEST_TASK = 512
# asyncio's structures are in no header. A future has always begun with these fields, in this order.
_LOOP, _FIRST_CALLBACK = range(2)


class Wait(Enum):
    """What has to happen for a task to go on."""

    TASKS = auto()
    """Known tasks or futures must finish, as in `gather`."""
    HAND_OVER = auto()
    """Other code must wake it, through a lock, a queue or an event."""
    SERVING = auto()
    """Nothing: it only keeps a server open."""
    TIMER = auto()
    OUTSIDE = auto()
    """A peer, a child or a thread must answer."""


class Suspended(NamedTuple):
    chain: list[Link]
    wait: Wait
    futures: Sequence[int] = ()
    """For TASKS, those that it waits for. Some may have finished."""
    through: int = 0
    """For HAND_OVER, the lock, queue or event. For OUTSIDE, the future, unless it is tied to a thread's."""


class Tasks:
    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._objects = Objects(interpreter)
        self._coroutines = Coroutines(self._objects)
        self._coroutine_offset = 0
        """In a task that is written in C. The future that it waits for is in the word before."""
        self._registry = 0
        """The set of weak references to all tasks."""

    # Finding tasks

    def running_loop(self, thread: int) -> int:
        """`thread` is the address of its state."""
        objects = self._objects
        if "thread_running_loop" in objects.layout:
            loop = objects.field(thread, "thread_running_loop")
        else:
            loop = objects.lookup(objects.field(thread, "thread_dict"), "__asyncio_running_event_loop__")
            if objects.type_of(loop).name == "_RunningLoopHolder":
                loop = self._own_field(loop, 0)
        return loop if "AbstractEventLoop" in objects.type_of(loop).bases else 0

    def is_compiled(self, loop: int) -> bool:
        """Such a loop, as uvloop's is, has no frames of its own."""
        return bool(loop) and "BaseEventLoop" not in self._objects.type_of(loop).bases

    def main_future(self, thread: int) -> int:
        """The task or future until whose end the thread runs its loop. 0 under `run_forever`, or if it is not known."""
        for address in self._coroutines.inner_frames(thread, _STARTER_DEPTH):
            frame = self._interpreter.frame(address)
            if frame is None or frame[0].rpartition(".")[2] not in _STARTERS:
                continue
            for variable in self._coroutines.arguments(address, _STARTER_VARIABLES):
                if self._is_future(variable):
                    return variable
        return 0

    def all_tasks(self, thread: int) -> list[int]:
        """Those of the thread's loop, up to MOST_TASKS. Some may have finished."""
        loop = self.running_loop(thread)
        tasks = self._linked_tasks(thread) or self._registered_tasks()
        if tasks and not self._is_in_c(tasks[-1]):
            return [task for task in tasks[:_MOST_IN_PYTHON] if self._objects.attribute(task, "_loop") == loop]
        loops = self._interpreter.words(tasks, self._objects.layout["object_header"] + _LOOP * WORD)
        return [task for task, its_loop in zip(tasks, loops, strict=True) if its_loop == loop]

    def _linked_tasks(self, thread: int) -> list[int]:
        """From Python 3.14, each thread has a circular list of the tasks that are written in C."""
        if "thread_tasks" not in self._objects.layout:
            return []
        nodes = self._interpreter.linked(thread + self._objects.layout["thread_tasks"], MOST_TASKS)
        if not nodes:
            return []
        offsets = range(0, _LARGEST_TASK, WORD)
        offset = next((each for each in offsets if _TASK in self._objects.type_of(nodes[0] - each).bases), None)
        return [] if offset is None else [node - offset for node in nodes]

    def _registered_tasks(self) -> list[int]:
        objects = self._objects
        if not self._registry:
            modules = objects.field(self._interpreter.interpreters()[0], "interpreter_modules")
            module = objects.lookup(modules, "asyncio.tasks")
            name = "_scheduled_tasks" if self._interpreter.version >= (3, 12) else "_all_tasks"
            self._registry = objects.attribute(objects.attribute(module, name), "data")
        references = list(objects.members(self._registry)[:MOST_TASKS])
        return self._interpreter.words(references, objects.layout["weak_reference_object"])

    # One task

    def is_task(self, future: int) -> bool:
        return not self._objects.type_of(future).bases.isdisjoint((_TASK, "Task"))

    def suspended(self, task: int) -> Suspended | None:
        """None if it is running, is about to, or has finished."""
        coroutine, future = self._parts(task)
        if not self._is_future(future):
            return None
        chain = self._coroutines.chain(coroutine)
        return self._classify(chain, future) if chain else None

    def gathered(self, future: int) -> Sequence[int]:
        """The futures that it stands for, if `gather` or `shield` made it."""
        objects = self._objects
        if objects.type_of(future).name == "_GatheringFuture":
            return objects.members(objects.attribute(future, "_children"))
        callback = self._first_callback(future)
        if objects.type_of(callback).name != "function":
            return ()
        if self._interpreter.text(objects.field(callback, "function_name")) != "_outer_done_callback":
            return ()
        cells = objects.members(objects.field(callback, "function_closure"))
        # From Python 3.14 the closure also has the task that waits. Its variables are sorted, and `inner` is the last.
        return [each for each in map(objects.unwrap_cell, cells) if self._is_future(each)][-1:]

    def is_pending(self, future: int) -> bool:
        """For one that is waited for. A future drops its callbacks as it ends."""
        return self._is_future(future) and bool(self._first_callback(future))

    def is_awaited(self, future: int) -> bool:
        """Something is to be told when it ends. To drop it from a set, as background tasks are, does not count."""
        callback = self._first_callback(future)
        if self._objects.type_of(callback).name == "builtin_function_or_method":
            return "set" not in self._objects.type_of(self._objects.field(callback, "builtin_self")).bases
        return bool(callback)

    def can_wake(self, task: Suspended, through: int) -> bool:
        """Whether one of the task's outer coroutines has the lock, queue or event at hand."""
        return any(self._coroutines.refers_to(link.address, through) for link in task.chain[:3])

    def by_position(self, tasks: Sequence[int]) -> list[list[int]]:
        """Groups them by the await at which their outermost coroutine is suspended, and keeps their order."""
        tasks = list(tasks[:MOST_TASKS])
        if not self._coroutine_offset:
            return [tasks]
        positions = self._coroutines.positions(self._interpreter.words(tasks, self._coroutine_offset))
        groups: dict[int, list[int]] = {position: [] for position in set(positions)}
        for task, position in zip(tasks, positions, strict=True):
            groups[position].append(task)
        return list(groups.values())

    def _classify(self, chain: list[Link], future: int) -> Suspended:
        if self.is_task(future):
            return Suspended(chain, Wait.TASKS, [future])
        (name, file, _, _), frame = chain[-1]
        name = name.rpartition(".")[2]
        if name == "sleep" and file.endswith("asyncio/tasks.py"):
            return Suspended(chain, Wait.TIMER)
        if name == "serve_forever":
            return Suspended(chain, Wait.SERVING)
        if _is_anyios_socket(chain):
            return Suspended(chain, Wait.OUTSIDE, through=future)
        if _is_hand_over(chain[-1]):
            # `Queue.join` waits on an event of its own, but other tasks know only the queue.
            outermost = next(link for link in chain[-2:] if _is_hand_over(link))
            return Suspended(chain, Wait.HAND_OVER, through=self._first_argument(outermost.address))
        if futures := self.gathered(future) or self._joined(name, file, frame):
            return Suspended(chain, Wait.TASKS, futures)
        return Suspended(chain, Wait.OUTSIDE, through=future if self._wakes_only_a_task(future) else 0)

    def _joined(self, name: str, file: str, frame: int) -> Sequence[int]:
        """The futures of `wait`, `wait_for` or a task group, each of which waits on a future of its own."""
        if file.endswith("asyncio/tasks.py") and name in ("wait_for", "_cancel_and_wait"):
            return [self._first_argument(frame)]
        if file.endswith("asyncio/tasks.py") and name == "_wait":
            return self._objects.members(self._first_argument(frame))
        # anyio's task groups are built like asyncio's.
        if file.endswith(("asyncio/taskgroups.py", _ANYIO)) and name in ("__aexit__", "_aexit"):
            return self._objects.members(self._objects.attribute(self._first_argument(frame), "_tasks"))
        return ()

    def _wakes_only_a_task(self, future: int) -> bool:
        return self._objects.type_of(self._first_callback(future)).name in ("builtin_function_or_method", "method")

    def _first_argument(self, frame: int) -> int:
        return next(iter(self._coroutines.arguments(frame)), 0)

    # Fields. Tasks and futures are written in C, unless something such as nest_asyncio has asked for those in Python.

    def _is_future(self, instance: int) -> bool:
        return not self._objects.type_of(instance).bases.isdisjoint(("_asyncio.Future", "Future"))

    def _is_in_c(self, future: int) -> bool:
        return "_asyncio.Future" in self._objects.type_of(future).bases

    def _own_field(self, instance: int, index: int) -> int:
        return self._objects.number(instance + self._objects.layout["object_header"] + index * WORD)

    def _first_callback(self, future: int) -> int:
        if self._is_in_c(future):
            return self._own_field(future, _FIRST_CALLBACK)
        callbacks = self._objects.members(self._objects.attribute(future, "_callbacks"))
        return next(iter(self._objects.members(callbacks[0])), 0) if callbacks else 0

    def _parts(self, task: int) -> tuple[int, int]:
        """Its coroutine, and the future that it waits for."""
        objects = self._objects
        if not self._is_in_c(task):
            return objects.attribute(task, "_coro"), objects.attribute(task, "_fut_waiter")
        self._coroutine_offset = self._coroutine_offset or self._find_coroutine(task)
        words = objects.array(task + self._coroutine_offset - WORD, 2) if self._coroutine_offset else ()
        return (words[1], words[0]) if words else (0, 0)

    def _find_coroutine(self, task: int) -> int:
        """Its offset differs between releases, so it is learned from the first task that is suspended."""
        objects = self._objects
        words = objects.array(task, min(objects.type_of(task).size, _LARGEST_TASK) // WORD)
        for index in range(1, len(words)):
            if objects.type_of(words[index]).name == "coroutine" and self._is_future(words[index - 1]):
                return index * WORD
        return 0


def _is_anyios_socket(chain: list[Link]) -> bool:
    """httpx uses these. They wait on an event that the loop sets, where others have a future."""
    if len(chain) < 2 or not _is_hand_over(chain[-1]):
        return False
    name, file, _, _ = chain[-2].frame
    return file.endswith(_ANYIO) and name.rpartition(".")[2] in ("receive", "send")


def _is_hand_over(link: Link) -> bool:
    return link.frame[1].endswith(("asyncio/locks.py", "asyncio/queues.py"))
