"""`%%monitored [name]`: a cell is a task, and what it used is shown beneath it."""

from __future__ import annotations

import ast
import importlib
from types import CodeType
from typing import Any

from instrument import _display
from instrument._capture import decorators, engines
from instrument._guard import guarded

_MAX_NAME = 60


def register(shell: Any) -> None:
    def monitored(line: str, cell: str) -> Any:
        """Record this cell as a task, and show what it used. The rest of the line names the task."""
        __tracebackhide__ = "__ipython_bottom__"
        statements, value = _compile(shell, cell)
        task = engines.TaskWithSpan(line.strip() or _first_line(cell))
        try:
            with task:
                exec(statements, shell.user_global_ns, shell.user_ns)
                return value and eval(value, shell.user_global_ns, shell.user_ns)
        except BaseException as error:
            decorators.hide_our_frames(error)
            raise
        finally:
            with guarded("showing a cell's usage"):
                _show([_display.of_usage(task.usage)])

    shell.register_magic_function(monitored, "cell")


def _first_line(cell: str) -> str:
    line = cell.strip().partition("\n")[0]
    return line if len(line) <= _MAX_NAME else line[: _MAX_NAME - 1] + "…"


def _compile(shell: Any, cell: str) -> tuple[CodeType, CodeType | None]:
    """The cell's statements, and apart from them the last expression, whose value a notebook shows."""
    # IPython strips the leading blank lines. With them and the magic's own, line numbers are those on the screen.
    above = "\n" * (1 + cell[: len(cell) - len(cell.lstrip())].count("\n"))
    source = above + shell.transform_cell(cell)
    file = shell.compile.cache(source, shell.execution_count, raw_code=above + cell.lstrip("\n"))
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
    value = None
    if (
        tree.body
        and isinstance(tree.body[-1], ast.Expr)
        and not shell.displayhook.semicolon_at_end_of_expression(source)
    ):
        value = shell.compile(ast.Expression(tree.body.pop().value), file, "eval")
    return shell.compile(tree, file, "exec"), value


def _show(tables: list[_display.Table]) -> None:
    shown = {
        "text/plain": "\n\n".join(map(_display.as_text, tables)),
        "text/html": "".join(map(_display.as_html, tables)),
    }
    importlib.import_module("IPython.display").display(shown, raw=True)
