"""The types that a user's checker sees."""

import sys

import pytest

from tests.jobs import ROOT
from tests.missing import need_module

PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing_extensions import assert_type
from opentelemetry.trace import Span
from instrument import Usage, bind, configure, iterate, library, monitored, profile

@profile("x")
def add(a: int, b: str = "") -> float: return a

@monitored
async def fetch(url: str) -> bytes: return b""

@monitored("x", interval="10ms", on_finish=print)
def numbers() -> Iterator[int]: yield 1

class Model:
    @library("mine")("x")
    async def stream(self, n: int) -> AsyncIterator[str]: yield ""

async def main() -> int:
    assert_type(add(1), float)
    assert_type(await fetch(""), bytes)
    assert_type(next(iterate("x", numbers())), int)
    assert_type(await anext(Model().stream(1)), str)
    assert_type(bind(add)(1, b=""), float)
    add("no")  # type: ignore[arg-type]
    profile(1)  # type: ignore[arg-type]
    configure(intervall=1)  # type: ignore[call-arg]
    with profile("x") as span, monitored("y") as task:
        assert_type(span, Span)
        assert_type(task.usage, Usage)
        return 1
"""


@pytest.mark.component
def test_decorators_keep_exact_types(job):
    need_module("mypy")
    options = ["--strict", "--follow-imports=silent", "--cache-dir", job.folder / "cache"]
    job.command([sys.executable, "-m", "mypy", *options, job.script(PROGRAM, prelude=False)], {"MYPYPATH": ROOT})
