"""Makes a wrapper with the very parameters of the function that it wraps.

`functools.wraps` is not enough: `inspect.getfullargspec`, and whatever reads `__code__`, `__defaults__` or
`__globals__`, sees through it to `*args, **kwargs`. And `torch.compile` limits how often one code object is compiled,
so each wrapper needs its own.
"""

from __future__ import annotations

import functools
import inspect
from types import CellType, CodeType, FunctionType
from typing import Any

from instrument._guard import WRAPPER_FILE

# Near the recursion limit `hide` may fail, and its error must not replace the program's.
_TEMPLATE = """
def outer(function, make, hide, StepScope, Steps, first_step, compiling):
    {define} wrapper({parameters}):
        try:{body}
        except BaseException as error:
            try:
                hide(error)
            except RecursionError:
                pass
            raise
    return wrapper
"""
FUNCTION = """
            with make():
                return {call}"""
COROUTINE = """
            with make():
                return await {call}"""
STEPPED_COROUTINE = """
            with StepScope(make(), awaits=True) as scope:
                return await Steps({call}.__await__(), scope)"""
GENERATOR = """
            if compiling():
                return (yield from {call})
            with StepScope(make(), awaits=False) as scope:
                return (yield from Steps({call}, scope))"""
# The item is in a list, so that the frame does not keep it alive while it is suspended.
ASYNC_GENERATOR = """
            with StepScope(make(), awaits=True) as scope:
                inner = {call}
                step = first_step(inner)
                while True:
                    try:
                        item = [await Steps(step, scope)]
                    except StopAsyncIteration:
                        return
                    try:
                        step = inner.asend((yield item.pop()))
                    except GeneratorExit:
                        await Steps(inner.aclose(), scope)
                        raise
                    except BaseException as thrown:
                        step = inner.athrow(thrown)"""

_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_PREFIX = "_instrument_"


def _any_call(*args: Any, **kwargs: Any) -> None:
    """Its parameters are for a callable that is no Python function."""


def build(body: str, like: Any, **names: Any) -> Any:
    """A function with this body and the parameters of `like`. `names` are those that the template uses."""
    model: Any = like if type(like) is FunctionType else _any_call
    own = model.__code__
    count = own.co_argcount + own.co_kwonlyargcount + (own.co_flags & _VARIADIC).bit_count()
    code = _compile(body, own.co_varnames[:count], own.co_posonlyargcount, own.co_argcount, own.co_flags & _VARIADIC)
    cells = tuple(CellType(names[name.removeprefix(_PREFIX)]) for name in code.co_freevars)
    wrapper = FunctionType(code.replace(), model.__globals__, None, model.__defaults__, cells)
    wrapper.__kwdefaults__ = model.__kwdefaults__
    return wrapper


@functools.lru_cache(maxsize=512)
def _compile(body: str, names: tuple[str, ...], only_positional: int, positional: int, flags: int) -> CodeType:
    """Compiled with numbered parameters and then renamed, so that none of them can hide a name of the template."""
    named = len(names) - flags.bit_count()
    parameters = [f"p{number}" for number in range(positional)]
    passed = parameters.copy()
    if only_positional:
        parameters.insert(only_positional, "/")
    if flags & inspect.CO_VARARGS:
        parameters.append("*args")
        passed.append("*args")
    elif named > positional:
        parameters.append("*")
    parameters += [f"p{number}" for number in range(positional, named)]
    passed += [f"{names[number]}=p{number}" for number in range(positional, named)]
    if flags & inspect.CO_VARKEYWORDS:
        parameters.append("**kwargs")
        passed.append("**kwargs")
    source = _TEMPLATE.format(
        define="def" if body in (FUNCTION, GENERATOR) else "async def",
        parameters=", ".join(parameters),
        body=body.format(call=f"function({', '.join(passed)})"),
    )
    code = _defined_in(_defined_in(compile(source, WRAPPER_FILE, "exec")))
    return code.replace(
        co_varnames=names + tuple(_PREFIX + name for name in code.co_varnames[len(names) :]),
        co_freevars=tuple(_PREFIX + name for name in code.co_freevars),
    )


def _defined_in(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))
