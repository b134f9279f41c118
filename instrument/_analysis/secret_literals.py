"""Finds the literals of a Python file that hold secrets, from the names under which the code uses them.

`_secrets` sees one line of text at a time. The syntax tree also shows the name on the line before, a value inside a
tuple or a call, and the parameter that a positional argument is for.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence

from instrument import _secrets

_LOOK_UPS = "get", "getenv", "pop"
_SHORTEST_REPEATED = 4


def find(tree: ast.Module) -> list[ast.expr]:
    nodes = list(ast.walk(tree))
    functions = (node for node in nodes if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)))
    parameters = {function.name: _parameters(function.args) for function in functions}
    found: list[ast.expr] = []
    for node in nodes:
        for name, value in _named_values(node, parameters):
            if _secrets.is_secret_name(name):
                found += [value] if _is_a_number(value) else _strings_in(value)
    # A secret is one wherever else the file spells it out.
    known = {text for text in map(_text_of, found) if len(text) >= _SHORTEST_REPEATED}
    for node in nodes:
        if isinstance(node, (ast.Constant, ast.JoinedStr)) and (_text_of(node) in known or _spreads_a_secret(node)):
            found.append(node)
    return found


def _parameters(arguments: ast.arguments) -> list[str]:
    return [each.arg for each in [*arguments.posonlyargs, *arguments.args] if each.arg not in ("self", "cls")]


def _named_values(node: ast.AST, parameters: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, ast.expr]]:
    """Each value to which this node gives a name."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from _assigned(target, node.value)
    elif isinstance(node, (ast.AnnAssign, ast.AugAssign, ast.NamedExpr)) and node.value is not None:
        yield _name_of(node.target), node.value
    elif isinstance(node, ast.keyword):
        yield node.arg or "", node.value
    elif isinstance(node, ast.Dict):
        yield from ((_name_of(key), value) for key, value in zip(node.keys, node.values, strict=True) if key)
    elif isinstance(node, (ast.List, ast.Tuple)):
        # The words of a command.
        pairs = ((_text_of(word), value) for word, value in itertools.pairwise(node.elts))
        yield from ((flag, value) for flag, value in pairs if flag.startswith("--") and "=" not in flag)
    elif isinstance(node, ast.Call):
        yield from _arguments(node, parameters)


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if not isinstance(target, (ast.Tuple, ast.List)):
        yield _name_of(target), value
    elif isinstance(value, (ast.Tuple, ast.List)) and len(value.elts) == len(target.elts):
        yield from zip(map(_name_of, target.elts), value.elts, strict=True)
    else:
        yield from ((_name_of(each), value) for each in target.elts)


def _arguments(call: ast.Call, parameters: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, ast.expr]]:
    function = _name_of(call.func)
    yield from zip(parameters.get(function, ()), call.args, strict=False)
    # As in `set_password("x")` and `HTTPBasicAuth("me", "x")`.
    name = "password" if function in ("login", "authenticate") else function
    yield from ((name, argument) for argument in call.args if not _is_a_number(argument))
    # As in `os.getenv("DB_PASSWORD", "x")`.
    if len(call.args) > 1 and " " not in _text_of(call.args[0]):
        yield _text_of(call.args[0]), call.args[1]


def _name_of(node: ast.expr) -> str:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return _text_of(node.slice if isinstance(node, ast.Subscript) else node)


def _text_of(node: ast.expr) -> str:
    """Of a string, with `{}` for each field of an f-string. "" for anything else."""
    if isinstance(node, ast.JoinedStr):
        return "".join(_text_of(part) or "{}" for part in node.values)
    value = node.value if isinstance(node, ast.Constant) else None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""


def _is_a_number(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int and node.value > 1


def _strings_in(node: ast.AST) -> Iterator[ast.expr]:
    """Without those that only say where to look the secret up, as in `os.environ["TOKEN"]`."""
    if isinstance(node, (ast.Constant, ast.JoinedStr)):
        if _text_of(node):
            yield node
        return
    key = None
    if isinstance(node, ast.Subscript):
        key = node.slice
    elif isinstance(node, ast.Call) and node.args and _name_of(node.func) in _LOOK_UPS:
        key = node.args[0]
    for child in ast.iter_child_nodes(node):
        if child is not key:
            yield from _strings_in(child)


def _spreads_a_secret(node: ast.expr) -> bool:
    """Whether a string of several lines holds a secret, which one of those lines alone might not give away."""
    text = _text_of(node)
    return node.lineno != node.end_lineno and _secrets.mask(text) != text
