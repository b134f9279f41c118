"""Makes a wrapper with the very parameters of the function that it wraps.

`functools.wraps` is not enough: `inspect.getfullargspec`, and whatever reads `__code__`, `__defaults__` or
`__globals__`, sees through it to `*args, **kwargs`. And `torch.compile` limits how often one code object is compiled,
so each wrapper needs its own.

A wrapper also lets go of its arguments as it calls. From Python 3.11 a call hands its arguments over to the function,
so `table = table + 1` frees the caller's temporary, and a wrapper that kept it would raise the program's peak memory.
"""

from __future__ import annotations

import functools
import inspect
import keyword
import sys
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from instrument._guard import WRAPPER_FILE

# Near the recursion limit `hide` may fail, and its error must not replace the program's.
_TEMPLATE = """
def outer(function, make, hide, StepScope, Steps, first_step, compiling, callers):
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

# Python 3.11 keeps the tuple and the dictionary of `function(*args, **kwargs)` until the call returns. So what came
# through `*args` or `**kwargs` is passed on by one of the `callers`, a function in which the call is spelled out.
_VARIADIC_FUNCTION = """
            with make():
                if not ({variadic}):
                    return {named_call}
                if compiling():
                    return {call}
                return callers[({count}, {keywords})](function, {values})"""
_KEEPS_SPREAD_ARGUMENTS = sys.version_info[:2] == (3, 11)
# The compiler turns a longer call into one that spreads a tuple.
_MOST_SPELLED_OUT = 15
_MOST_SHAPES = 32
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_PREFIX = "_instrument_"


class _Parameters(NamedTuple):
    names: tuple[str, ...]
    """In the order of a code object's variables: positional, keyword-only, `*args`, `**kwargs`."""
    only_positional: int
    positional: int
    flags: int

    @property
    def numbered(self) -> list[str]:
        """What the template calls the positional ones."""
        return [f"p{number}" for number in range(self.positional)]

    @property
    def keywords(self) -> dict[str, str]:
        """What the template calls each keyword-only one."""
        named = len(self.names) - self.flags.bit_count()
        return {self.names[number]: f"p{number}" for number in range(self.positional, named)}

    @property
    def args(self) -> list[str]:
        return ["args"] if self.flags & inspect.CO_VARARGS else []

    @property
    def kwargs(self) -> list[str]:
        return ["kwargs"] if self.flags & inspect.CO_VARKEYWORDS else []


def _any_call(*args: Any, **kwargs: Any) -> None:
    """Its parameters are for a callable that is no Python function."""


def build(body: str, like: Any, **names: Any) -> Any:
    """A function with this body and the parameters of `like`. `names` are those that the template uses."""
    model, bound = _model(like)
    own = model.__code__
    count = own.co_argcount + own.co_kwonlyargcount + (own.co_flags & _VARIADIC).bit_count()
    parameters = _Parameters(
        own.co_varnames[bound:count],
        max(0, own.co_posonlyargcount - bound),
        own.co_argcount - bound,
        own.co_flags & _VARIADIC,
    )
    # A function of only `*args, **kwargs` is another wrapper, or a callable object, and keeps them itself.
    only_passes_on = parameters.flags == _VARIADIC and len(parameters.names) == 2
    if _KEEPS_SPREAD_ARGUMENTS and body == FUNCTION and parameters.flags and not only_passes_on:
        body = _VARIADIC_FUNCTION
    code = _compile(body, parameters)
    names["callers"] = _Callers(model.__globals__)
    cells = tuple(CellType(names[name.removeprefix(_PREFIX)]) for name in code.co_freevars)
    wrapper = FunctionType(code.replace(), model.__globals__, None, model.__defaults__, cells)
    wrapper.__kwdefaults__ = model.__kwdefaults__
    return wrapper


def _model(like: Any) -> tuple[Any, int]:
    """The function whose parameters the wrapper takes, and how many of the first are bound already."""
    if type(like) is FunctionType:
        return like, 0
    if type(like) is MethodType and type(function := like.__func__) is FunctionType:
        required = function.__code__.co_argcount - len(function.__defaults__ or ())
        if required > 0:
            return function, 1
    return _any_call, 0


@functools.lru_cache(maxsize=512)
def _compile(body: str, parameters: _Parameters) -> CodeType:
    """Compiled with numbered parameters and then renamed, so that none of them can hide a name of the template."""
    source = _TEMPLATE.format(
        define="def" if body in (FUNCTION, _VARIADIC_FUNCTION, GENERATOR) else "async def",
        parameters=_declaration(parameters),
        body=body.format(**_calls(parameters)),
    )
    code = _defined_in(_defined_in(compile(source, WRAPPER_FILE, "exec")))
    names = parameters.names
    return code.replace(
        co_varnames=names + tuple(_PREFIX + name for name in code.co_varnames[len(names) :]),
        co_freevars=tuple(_PREFIX + name for name in code.co_freevars),
    )


def _declaration(parameters: _Parameters) -> str:
    parts = parameters.numbered
    if parameters.only_positional:
        parts.insert(parameters.only_positional, "/")
    if parameters.args:
        parts.append("*args")
    elif parameters.keywords:
        parts.append("*")
    parts += parameters.keywords.values()
    if parameters.kwargs:
        parts.append("**kwargs")
    return ", ".join(parts)


def _calls(parameters: _Parameters) -> dict[str, str]:
    """The source for each field of a body. An argument is a pair: what is written before a variable, and that."""
    positional = [("", variable) for variable in parameters.numbered]
    keywords = [(f"{name}=", variable) for name, variable in parameters.keywords.items()]
    args = [("*", variable) for variable in parameters.args]
    kwargs = [("**", variable) for variable in parameters.kwargs]
    values = [*positional, *args, *(("", variable) for _, variable in keywords)]
    values += [("*", variable) for variable in parameters.kwargs]
    return {
        "call": f"function({_handed_over([*positional, *args, *keywords, *kwargs])})",
        "named_call": f"function({_handed_over([*positional, *keywords])})",
        "variadic": " or ".join(parameters.args + parameters.kwargs),
        # The wrapper has the program's globals, where `len` may be anything.
        "count": f"{parameters.positional} + args.__len__()" if args else str(parameters.positional),
        "keywords": ", ".join([*map(repr, parameters.keywords), *(f"*{variable}" for variable in parameters.kwargs)]),
        "values": f"[{_handed_over(values)}{'.values()' if kwargs else ''}]",
    }


def _handed_over(arguments: list[tuple[str, str]]) -> str:
    """Such as `a, (b, a := None, b := None)[0]`: once the last is evaluated, only the call holds any of them."""
    if not arguments:
        return ""
    *earlier, (prefix, last) = arguments
    cleared = ", ".join(f"{variable} := None" for _, variable in arguments)
    return ", ".join([*map("".join, earlier), f"{prefix}({last}, {cleared})[0]"])


class _Callers(dict[tuple[Any, ...], FunctionType]):
    """A `call(function, values)` for each count of positional arguments and list of keywords. It empties `values`."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        """The function's own globals, by which a warning is filtered."""

    def __missing__(self, shape: tuple[Any, ...]) -> FunctionType:
        if len(self) >= _MOST_SHAPES:
            self.clear()
        caller = self[shape] = FunctionType(_spelled_out(shape[0], shape[1:]), self._namespace)
        return caller

    def __reduce__(self) -> Any:
        # cloudpickle copies a wrapper with its closure, which must not drag a whole module along.
        return _Callers, ({"__name__": self._namespace.get("__name__")},)


@functools.lru_cache(maxsize=512)
def _spelled_out(positional: int, keywords: tuple[str, ...]) -> CodeType:
    if positional + len(keywords) <= _MOST_SPELLED_OUT and all(map(_can_be_written, keywords)):
        arguments = ["values.pop(0)"] * positional + [f"{name}=values.pop(0)" for name in keywords]
    else:
        named = ", ".join(f"{str.__repr__(name)}: values[{at}]" for at, name in enumerate(keywords, positional))
        arguments = [f"*values[:{positional}]", f"**{{{named}}}"]
    source = f"def wrapper(function, values): return function({', '.join(arguments)})"
    return _defined_in(compile(source, WRAPPER_FILE, "exec"))


def _can_be_written(name: str) -> bool:
    is_plain = type(name) is str and name.isascii() and name.isidentifier()
    return is_plain and not keyword.iskeyword(name) and name != "__debug__"


def _defined_in(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))
