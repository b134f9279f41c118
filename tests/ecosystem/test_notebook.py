"""A real kernel runs a notebook."""

import json
import re
import sys

import pytest

from instrument import Usage
from tests.components.browser import open_page
from tests.jobs import Job
from tests.missing import need_module
from tests.stacks.programs import need_reader, report

CELLS = {
    "load": "%load_ext instrument\nimport instrument, time",
    "work": """%%monitored build <b>rows</b>

rows = b"x" * (150 << 20)
end = time.thread_time() + 1.5
while time.thread_time() < end: sum(range(20_000))
len(rows) >> 20""",
    "silent": "%%monitored\nkept = len(rows);\nkept;",
    "fails": "%%monitored\nx = 1\n{}['missing']",
    "awaits": "%%monitored waiting\nimport asyncio\nawait asyncio.sleep(0.01)\nawait asyncio.sleep(0, 7)",
    "usage": "with instrument.monitored('block') as task: pass\ntask.usage",
    "first": "instrument.load()",
    "second": "display(instrument.load())",
    "first-again": "instrument.load()",
}
RUN = """
import json, nbclient, nbformat
cells = [nbformat.v4.new_code_cell(source, id=name) for name, source in json.load(open("cells.json")).items()]
notebook = nbformat.v4.new_notebook(cells=cells)
nbformat.write(notebook, "done.ipynb")
nbclient.execute(notebook, allow_errors=True, kernel_name="python3", startup_timeout=150)
nbformat.write(notebook, "done.ipynb")
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    for name in ("nbclient", "ipykernel", "plotly"):
        need_module(name)
    with Job(tmp_path_factory.mktemp("notebook")) as job:
        (job.folder / "cells.json").write_text(json.dumps(CELLS))
        private = {"IPYTHONDIR": job.folder / "ipython", "JUPYTER_DATA_DIR": job.folder / "jupyter"}
        job.command([sys.executable, job.script(RUN, prelude=False)], private)
        job.outputs = {cell["id"]: cell["outputs"] for cell in json.load((job.folder / "done.ipynb").open())["cells"]}
        yield job


def shown(output, kind):
    return "".join(output["data"][f"text/{kind}"])


@pytest.mark.component
def test_a_line_is_named_by_its_notebook_and_cell(notebook):
    need_reader()
    assert ("done.ipynb[cell 2]", 5) in [(line["file"], line["line"]) for line in report(notebook)["lines"]]


@pytest.mark.component
def test_a_monitored_cell_is_a_task_and_behaves_as_a_cell(notebook):
    table, value = notebook.outputs["work"]
    assert shown(value, "plain") == "150"
    task = notebook.load().task("build <b>rows</b>")
    assert task.usage.memory_growth > 140 << 20 and task.usage.cpu_time > 1.4
    assert f"{task.usage.memory_growth / (1 << 20):.0f} MiB" in shown(table, "html")
    hottest = shown(table, "plain").partition("hottest lines")[2].splitlines()[1]
    assert "line 5  " in hottest and "while time.thread_time() < end" in hottest, shown(table, "plain")
    assert "&lt; end" in shown(table, "html")
    assert [output["output_type"] for output in notebook.outputs["silent"]] == ["display_data"]


@pytest.mark.component
def test_a_cell_that_fails_shows_its_usage_and_then_its_own_line(notebook):
    table, error = notebook.outputs["fails"]
    assert "peak memory" in shown(table, "plain") and error["ename"] == "KeyError"
    stack = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error["traceback"]))
    assert "--> 3 {}['missing']" in stack and "_notebook.py" not in stack
    assert notebook.load().task("x = 1").error_type == "KeyError"


@pytest.mark.component
def test_usage_is_shown_in_units(notebook):
    (value,) = notebook.outputs["usage"]
    assert all(re.search(r"peak memory.*\d MiB", shown(value, kind), re.DOTALL) for kind in ("plain", "html"))


@pytest.mark.component
def test_a_cell_can_await_on_the_kernels_own_loop(notebook):
    table, value = notebook.outputs["awaits"]
    assert "peak memory" in shown(table, "plain") and shown(value, "plain") == "7"
    assert notebook.load().task("waiting").usage.cpu_time is not None


COMPARISON = """
import contextlib, io, json
from IPython.core.interactiveshell import InteractiveShell

CELLS = [
    "1 + 1", "1 + 1;", "1 + 1;  # quiet", "x = 1", "0", "# only a comment", "1\\n2", "for n in range(2): n",
    "1 +", "1 / 0",
    "import asyncio\\nawait asyncio.sleep(0, 3)", "y = await asyncio.sleep(0, 4)", "await asyncio.sleep(0, 5);",
    "async with contextlib.AsyncExitStack():\\n    print(y)", "await asyncio.sleep(0)\\n{}[0]", "asyncio.sleep",
    "%who_ls int", "%%capture\\nprint('hidden')", "from __future__ import annotations\\ndef f(a: missing): pass",
]
shell = InteractiveShell.instance(user_ns={"contextlib": contextlib})
shell.run_cell("%load_ext instrument")
shell.display_pub.publish = lambda *arguments, **more: None
shell.showtraceback = shell.showsyntaxerror = lambda *arguments, **more: None
shell.displayhook.write_output_prompt = lambda: None

def outcome(cell):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        result = shell.run_cell(cell, store_history=True)
    return output.getvalue(), type(result.error_before_exec or result.error_in_exec)

for shell.ast_node_interactivity in ("last_expr", "all", "last", "none", "last_expr_or_assign"):
    for cell in CELLS:
        monitored, plain = outcome("%%monitored\\n" + cell), outcome(cell)
        assert monitored == plain, (shell.ast_node_interactivity, cell, monitored, plain)
print(5 * (len(CELLS) - 1))
"""


@pytest.mark.component
def test_a_monitored_cell_shows_and_raises_what_a_plain_one_does(job):
    need_module("IPython")
    cells_that_compile = int(job.run(COMPARISON, {"IPYTHONDIR": job.folder / "ipython"}).stdout)
    assert len(job.load().tasks) == cells_that_compile


def test_usage_that_is_unknown_says_why():
    assert "has not ended" in Usage()._repr_html_()


@pytest.mark.component
def test_a_second_display_is_small_and_draws_with_the_firsts_script(notebook):
    first, second = (shown(notebook.outputs[cell][0], "html") for cell in ("first", "second"))
    assert len(first) < 2_500_000 and len(second) < 500_000
    # Running a cell again clears its output, so the new one must hold the script.
    assert len(shown(notebook.outputs["first-again"][0], "html")) > 1_000_000
    path = notebook.folder / "page.html"
    path.write_text(f'<!doctype html><meta charset="utf-8">{second}{first}', "utf-8")
    with open_page(path) as visit:
        for at in (0, 1):
            visit.page.frame_locator("iframe").nth(at).locator("#plot .scatterlayer path").first.wait_for(
                state="attached"
            )
        assert (visit.errors, visit.requests) == ([], [])
    path.write_text(f'<!doctype html><meta charset="utf-8">{second}', "utf-8")
    with open_page(path) as visit:
        visit.page.frame_locator("iframe").get_by_text("Run that cell again").wait_for()
