"""`%%monitored [name]`: a cell is a task, and what it used is shown beneath it."""

from __future__ import annotations

import ast
import importlib
import linecache
from types import CodeType
from typing import Any

from instrument import _display, _units
from instrument._capture import decorators, engines
from instrument._capture.core.hot import LiveSpan
from instrument._guard import guarded
from instrument._journal import layout
from instrument._journal.model import Span
from instrument._real import os, time
from instrument._recording.journal import Journal
from instrument._recording.stacks.lookup import StackLookup

_MAX_NAME = 60
_LINES, _LEAST_SHARE = 5, 0.02
# A shorter cell has too few samples. The sampler writes down its latest ones within the second figure.
_SHORTEST, _LAG = 0.2, 0.12


def register(shell: Any) -> None:
    def monitored(line: str, cell: str) -> Any:
        """Record this cell as a task, and show what it used. The rest of the line names the task."""
        __tracebackhide__ = "__ipython_bottom__"
        statements, value = _compile(shell, cell)
        task, span = engines.TaskWithSpan(line.strip() or _first_line(cell)), None
        try:
            with task:
                span = task.span
                exec(statements, shell.user_global_ns, shell.user_ns)
                return value and eval(value, shell.user_global_ns, shell.user_ns)
        except BaseException as error:
            decorators.hide_our_frames(error)
            raise
        finally:
            with guarded("showing a cell's usage"):
                hottest = (
                    _hottest(span, statements.co_filename) if span and (task.usage.wall_time or 0) > _SHORTEST else []
                )
                _show([_display.of_usage(task.usage), *filter(None, [hottest])])

    shell.register_magic_function(monitored, "cell")
    engines.carrier()  # Starts the sampler now, so that it sees all of the first cell.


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


def _hottest(live: LiveSpan, cell_file: str) -> _display.Table:
    time.sleep(_LAG)
    folder, name = live.recorder.local_folder, live.recorder.writer.journal
    latest = Journal(folder, name, layout.journals(folder).get(name, [])).read(lambda number: False, alive=True)
    span = next((item for item in latest if type(item) is Span and item.span_id == live.id), None)
    if span is None:
        return []
    lines = StackLookup(folder).profile_of(span).lines[:_LINES]
    rows = [
        [
            _units.duration(line.self_time),
            _units.duration(line.cpu_time),
            _units.size(line.memory_growth) if line.memory_growth >= 1 << 20 else "",
            _where(line.name, line.file, line.line, cell_file),
            _first_line(linecache.getline(line.file, line.line)),
        ]
        for line in lines
        if line.self_time >= _LEAST_SHARE * span.duration
    ]
    return rows and [["time", "CPU", "growth", "hottest lines", ""], *rows]


def _where(function: str, file: str, line: int, cell_file: str) -> str:
    if file == cell_file:
        return f"line {line}"
    # An earlier cell has a file name that means nothing to the user.
    return f"{function} ({os.path.basename(file)}:{line})" if os.path.exists(file) else f"{function}, line {line}"


def _show(tables: list[_display.Table]) -> None:
    shown = {
        "text/plain": "\n\n".join(map(_display.as_text, tables)),
        "text/html": "".join(map(_display.as_html, tables)),
    }
    importlib.import_module("IPython.display").display(shown, raw=True)
