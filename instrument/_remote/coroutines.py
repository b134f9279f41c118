"""Where a suspended coroutine of another process is: the chain of what it awaits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from instrument._remote.objects import WORD, Objects

Frame = tuple[str, str, int, int]

_LONGEST_CHAIN = 256
_MOST_VARIABLES = 64
_WITH_A_FRAME = {"coroutine", "generator", "async_generator"}
# These have no frame, and pass each step on to a coroutine or generator that they hold. The last two are Cython's.
_RELAYS = ("coroutine_wrapper", "generator_asend", "generator_athrow", "anext_awaitable", ".coroutine", ".generator")
_FUTURE_ITERATOR = "_asyncio.FutureIter"
# From Python 3.14 the low bits of a reference in a frame are flags. With both set, it is a small integer.
_TAG = 3


class Link(NamedTuple):
    """One coroutine of a chain."""

    frame: Frame
    address: int
    """Of its frame."""


class Coroutines:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._layout = objects.layout
        self._frames_are_objects = objects.interpreter.version < (3, 11)

    def chain(self, awaitable: int) -> list[Link]:
        """Outermost first."""
        links: list[Link] = []
        for _ in range(_LONGEST_CHAIN):
            kind = self._objects.type_of(awaitable).name
            if not kind or kind == _FUTURE_ITERATOR:
                break
            if kind not in _WITH_A_FRAME:
                awaitable = self._wrapped_by(awaitable)
                continue
            address = self._frame_of(awaitable)
            frame = self._objects.interpreter.frame(address)
            if frame is None or _is_a_futures_own(frame):
                break
            links.append(Link(frame, address))
            awaitable = self._awaited_by(address)
        return links

    def positions(self, coroutines: list[int]) -> list[int]:
        """A number for each, equal for those that are suspended at the same await. This is cheap for many."""
        words = self._objects.interpreter.words
        if not self._frames_are_objects:
            return words(coroutines, self._layout["generator_frame"] + self._layout["frame_instruction"])
        frames = words(coroutines, self._layout["generator_frame"])
        codes, instructions = (words(frames, self._layout[name]) for name in ("frame_code", "frame_instruction"))
        return [code + instruction % (1 << 32) for code, instruction in zip(codes, instructions, strict=True)]

    def inner_frames(self, thread: int, most: int) -> Iterator[int]:
        """The addresses of a blocked thread's frames, innermost first. `thread` is the address of its state."""
        if "cframe_frame" in self._layout:
            frame = self._objects.field(self._objects.field(thread, "thread_cframe"), "cframe_frame")
        else:
            frame = self._objects.field(thread, "thread_frame")
        for _ in range(most):
            if not frame:
                return
            yield frame
            frame = self._objects.field(frame, "frame_previous")

    def arguments(self, frame: int, count: int = 1) -> list[int]:
        """The first variables of any frame, which begin with its function's arguments."""
        slots = self._objects.array(frame + self._layout["frame_variables"], count)
        return [self._objects.unwrap_cell(each) for each in _references(slots)]

    def refers_to(self, frame: int, target: int) -> bool:
        """Whether a suspended frame has the object as a variable, an attribute of one, or a global that it uses."""
        objects = self._objects
        count = (self._end_of_values(frame) - frame - self._layout["frame_variables"]) // WORD
        variables = self.arguments(frame, min(count, _MOST_VARIABLES))
        if target in variables or any(target in objects.references(each) for each in variables):
            return True
        code = objects.field(frame, "frame_code") & ~_TAG
        module = objects.entries(objects.field(frame, "frame_globals"))
        return any(module.get(name) == target for name in objects.members(objects.field(code, "code_names")))

    def _frame_of(self, coroutine: int) -> int:
        address = coroutine + self._layout["generator_frame"]
        return self._objects.number(address) if self._frames_are_objects else address

    def _end_of_values(self, frame: int) -> int:
        """A frame's variables are followed by its stack of values."""
        objects, layout = self._objects, self._layout
        if "frame_values_end" in layout:
            return objects.field(frame, "frame_values_end")
        if self._frames_are_objects:
            return objects.field(frame, "frame_values") + WORD * objects.number(frame + layout["frame_value_count"], 4)
        return frame + layout["frame_variables"] + WORD * objects.number(frame + layout["frame_stack_top"], 4)

    def _awaited_by(self, frame: int) -> int:
        """It is the top value. Python 3.15 keeps one more above it, which is no object."""
        depth = 2 if self._objects.interpreter.version >= (3, 15) else 1
        return self._objects.number(self._end_of_values(frame) - depth * WORD) & ~_TAG

    def _wrapped_by(self, wrapper: int) -> int:
        """The coroutine that an awaitable without a frame drives, be it built in or a class with `__await__`."""
        for reference in self._objects.references(wrapper):
            kind = self._objects.type_of(reference).name
            if kind in _WITH_A_FRAME or kind.endswith(_RELAYS):
                return reference
        return 0


def _references(slots: Sequence[int]) -> list[int]:
    return [0 if slot & _TAG == _TAG else slot & ~_TAG for slot in slots]


def _is_a_futures_own(frame: Frame) -> bool:
    """A future that is written in Python is awaited through a generator, where the usual one has an iterator."""
    return frame[0].endswith("__await__") and frame[1].endswith("asyncio/futures.py")
