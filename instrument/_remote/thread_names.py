"""The names that another process has given its threads, as `threading.current_thread().name` has them."""

from __future__ import annotations

from instrument._remote.objects import WORD, Objects
from instrument._remote.runtime import Interpreter

# An `int` is its length and then its digits, the lowest first. Two digits hold any thread's ident.
_DIGIT_BYTES, _DIGIT_BITS = 4, 30


def thread_names(interpreter: Interpreter) -> dict[int, str]:
    """By `threading.get_ident()`. A thread that the `threading` module does not know has none."""
    objects = Objects(interpreter)
    names = {}
    for state in interpreter.interpreters()[:1]:
        module = objects.lookup(objects.field(state, "interpreter_modules"), "threading")
        for ident, thread in objects.entries(objects.attribute(module, "_active")).items():
            name = objects.attribute(thread, "_name")
            if objects.type_of(name).name == "str":
                names[_ident_at(objects, ident)] = interpreter.text(name) or ""
    return names


def _ident_at(objects: Objects, address: int) -> int:
    digits = address + objects.layout["object_length"] + WORD
    low, high = objects.number(digits, _DIGIT_BYTES), objects.number(digits + _DIGIT_BYTES, _DIGIT_BYTES)
    return high << _DIGIT_BITS | low
