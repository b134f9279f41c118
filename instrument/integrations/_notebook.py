"""`%%monitored [name]`: a cell is a task, and what it used is shown beneath it."""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import io
import linecache
import tokenize
from types import CodeType
from typing import Any, NamedTuple

from instrument import _display, _units
from instrument._capture import decorators, engines
from instrument._capture.core.hot import LiveSpan
from instrument._guard import guarded
from instrument._journal import layout
from instrument._journal.model import Span
from instrument._real import os, time
from instrument._recording.journal import Journal
from instrument._recording.stacks.lookup import StackLookup
from instrument._secrets import mask
from instrument._stacks import sources

_MAGIC_CALL = "get_ipython().run_cell_magic('monitored', "
"""What IPython turns the cell into."""
_MAX_NAME = 60
_LINES, _LEAST_SHARE = 5, 0.02
# A shorter cell has too few samples. The sampler writes down its latest ones within the second figure.
_SHORTEST, _LAG = 0.2, 0.12


class _Cell(NamedTuple):
    statements: list[CodeType]
    value: CodeType | None
    """The last expression, which the notebook shows."""
    file: str

    @property
    def awaits(self) -> bool:
        return any(code is not None and _awaits(code) for code in (*self.statements, self.value))


def register(shell: Any) -> None:
    def monitored(line: str, cell: str) -> Any:
        """Record this cell as a task, and show what it used. The rest of the line names the task."""
        __tracebackhide__ = "__ipython_bottom__"
        try:
            compiled, name = _compile(shell, cell), line.strip() or _first_line(mask(cell))
            if compiled.awaits:
                return _run_async(shell, compiled, name)
            with _Measured(name, compiled.file):
                for code in compiled.statements:
                    exec(code, shell.user_global_ns, shell.user_ns)
                return compiled.value and eval(compiled.value, shell.user_global_ns, shell.user_ns)
        except BaseException as error:
            decorators.hide_our_frames(error)
            raise

    shell.register_magic_function(monitored, "cell")
    shell.input_transformers_post.append(functools.partial(_await_the_magic, shell))
    engines.carrier()  # Starts the sampler now, so that it sees all of the first cell.


def _await_the_magic(shell: Any, lines: list[str]) -> list[str]:
    """IPython runs a cell on its event loop only if it sees an `await`, and a magic's body is a string to it."""
    if len(lines) != 1 or not lines[0].startswith(_MAGIC_CALL):
        return lines
    *_, body = ast.literal_eval(lines[0][lines[0].index("('") :])
    if shell.should_run_async(body, transformed_cell=shell.transform_cell(body)):
        return ["await " + lines[0]]
    return lines


async def _run_async(shell: Any, cell: _Cell, name: str) -> Any:
    __tracebackhide__ = "__ipython_bottom__"
    try:
        with _Measured(name, cell.file):
            for code in filter(None, (*cell.statements, cell.value)):
                result = eval(code, shell.user_global_ns, shell.user_ns)
                if _awaits(code):
                    result = await result
            return result
    except BaseException as error:
        decorators.hide_our_frames(error)
        raise


def _awaits(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_COROUTINE)


class _Measured:
    """A cell's task, which shows its usage as it ends."""

    def __init__(self, name: str, file: str) -> None:
        self._task = engines.TaskWithSpan(name)
        self._file = file

    def __enter__(self) -> None:
        self._task.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        span = self._task.span
        self._task.__exit__(kind, error, traceback)
        with guarded("showing a cell's usage"):
            tables = [_display.of_usage(self._task.usage)]
            if span is not None and (self._task.usage.wall_time or 0) > _SHORTEST:
                tables.append(_hottest(span, self._file))
            _show([table for table in tables if table])


def _first_line(cell: str) -> str:
    line = cell.strip().partition("\n")[0]
    return line if len(line) <= _MAX_NAME else line[: _MAX_NAME - 1] + "…"


def _compile(shell: Any, cell: str) -> _Cell:
    """As IPython would, but with the last expression apart, so that its value comes below the usage."""
    # IPython strips the leading blank lines. With them and the magic's own, line numbers are those on the screen.
    above = "\n" * (1 + cell[: len(cell) - len(cell.lstrip())].count("\n"))
    source = above + shell.transform_cell(cell)
    file = shell.compile.cache(source, shell.execution_count, raw_code=above + cell.lstrip("\n"))
    nodes = shell.transform_ast(shell.compile.ast_parse(source, filename=file)).body
    shown = "none" if _ends_with_a_semicolon(source) else shell.ast_node_interactivity
    last = None if shown == "none" else _take_value(nodes, of_assignment=shown == "last_expr_or_assign")
    statements = []
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if shell.autoawait else 0):
        for node in nodes:
            # Compiled as "single", a statement displays the values of its expressions.
            if shown == "all" or (shown == "last" and last is None and node is nodes[-1]):
                statements.append(shell.compile(ast.Interactive([node]), file, "single"))
            else:
                statements.append(shell.compile(ast.Module([node], []), file, "exec"))
        value = None if last is None else shell.compile(ast.Expression(last), file, "eval")
    return _Cell(statements, value, file)


def _take_value(nodes: list[ast.stmt], *, of_assignment: bool) -> ast.expr | None:
    """The expression whose value ends the cell. If that is a statement of its own, it is taken out of `nodes`."""
    match nodes[-1] if nodes else None:
        case ast.Expr(value=value):
            nodes.pop()
            return value
        case (
            ast.Assign(targets=[ast.Name() as target])
            | ast.AnnAssign(target=ast.Name() as target)
            | ast.AugAssign(target=ast.Name() as target)
        ) if of_assignment:
            return ast.copy_location(ast.Name(target.id, ast.Load()), target)
    return None


def _ends_with_a_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    words = [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    return words[-1:] == [";"]


def _hottest(live: LiveSpan, cell_file: str) -> _display.Table:
    time.sleep(_LAG)
    folder, name = live.recorder.local_folder, live.recorder.writer.journal
    latest = Journal(folder, name, layout.journals(folder).get(name, [])).read(lambda number: False, alive=True)
    span = next((item for item in latest if type(item) is Span and item.span_id == live.id), None)
    if span is None:
        return []
    lines = StackLookup(folder).profile_of(span).lines[:_LINES]
    files = _files_of_cells()
    rows = [
        [
            _units.duration(line.self_time),
            _units.duration(line.cpu_time),
            _units.size(line.memory_growth) if line.memory_growth >= 1 << 20 else "",
            _where(line.name, files.get(line.file, line.file), line.line, cell_file),
            _first_line(linecache.getline(files.get(line.file, line.file), line.line)),
        ]
        for line in lines
        if line.self_time >= _LEAST_SHARE * span.duration
    ]
    return rows and [["time", "CPU", "growth", "hottest lines", ""], *rows]


def _files_of_cells() -> dict[str, str]:
    """By the names that a recording may have for them, which depend on when the notebook was saved."""
    notebooks, files = sources.Notebooks(), {}
    for file in filter(sources.is_cell, list(linecache.cache)):
        files[sources.unplaced_cell(file)] = files[notebooks.name_of(file, os.curdir)] = file
    return files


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
