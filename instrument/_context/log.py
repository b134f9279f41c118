"""The file in which one host notes a run's context, a line of JSON at a time. Helper processes write it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from instrument._context import git, python, sources
from instrument._context.python import Installation, Interpreter
from instrument._journal import layout
from instrument._kernel import process
from instrument._kernel.refusals import tolerated
from instrument._real import open_file
from instrument._stacks import origin

Note = dict[str, Any]

_FILE = re.compile(r"context\.\w+\.jsonl")
_LARGEST_READ = 8 << 20
# The fingerprints of sources get this share of the size cap, and at most so many bytes.
_SHARE_OF_CAP, _MOST_BYTES = 1 / 64, 1 << 18
_CPU_MODEL = re.compile(r"^(?:model name|cpu|CPU implementer|CPU part)\s*: (.+)", re.MULTILINE)


def path_of(folder: str, pid_space: str) -> str:
    return os.path.join(folder, f"context.{pid_space}.jsonl")


def paths_in(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(layout.names_in(folder)) if _FILE.fullmatch(name)]


def started(folder: str) -> int:
    """When the run began. What has changed since then is no evidence of its context."""
    return layout.read_count(os.path.join(folder, layout.MARKER), "started")


def read(path: str) -> list[Note]:
    with tolerated():
        return list(filter(None, map(layout.parse_json, layout.read_file(path, _LARGEST_READ).splitlines())))
    return []


def append(path: str, notes: Iterable[Note]) -> int:
    """Returns their size. They go in one write, since the sampler's children share the file."""
    data = "".join(json.dumps(note, separators=(",", ":")) + "\n" for note in notes).encode()
    with tolerated(), open_file(path, "ab") as file:
        file.write(data)
    return len(data)


def of_the_machine(script: str | None, since: int) -> Note:
    """`script` is its path, or else the working directory."""
    return {"git_commit": script and git.commit_of(os.path.realpath(script), since), "cpu_model": _cpu_model()}


def _cpu_model() -> str | None:
    # Only the first CPU's entry: on a large machine the kernel takes long to write them all.
    with tolerated(), open("/proc/cpuinfo", "rb", buffering=0) as file:
        first = file.read(2048).decode(errors="replace").partition("\n\n")[0]
        return " ".join(_CPU_MODEL.findall(first)) or None
    return None


def of_an_interpreter(interpreter: Interpreter, program: str | None, since: int) -> Iterator[Note]:
    installation = Installation(interpreter)
    for folder in installation.package_folders():
        if (packages := python.packages_in(folder, since))["versions"]:
            yield packages
    yield {"python": installation.version(since), "program": program}


class SourceNotes:
    """Notes the fingerprint of each of the user's files as it first appears in a stack, before it can be edited."""

    def __init__(self, folder: str, directory: str | None, max_size: int) -> None:
        self._path = path_of(folder, process.pid_space())
        self._directory = directory or ""
        self._since = started(folder)
        self._room = min(_MOST_BYTES, max_size * _SHARE_OF_CAP)
        self._noted: set[str] = set()

    def note(self, files: Iterable[str]) -> None:
        """`files` are named as in the journal of stacks."""
        for file in files:
            if self._room <= 0 or file in self._noted or file.startswith("<") or origin.library(file) is not None:
                continue
            self._noted.add(file)
            found = sources.fingerprint(os.path.join(self._directory, file), self._since)
            if found is not None and len(found) < self._room:
                self._room -= append(self._path, [{"file": file, "fingerprint": found}])
