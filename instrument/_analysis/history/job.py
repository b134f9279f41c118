"""Which runs are of one job: those that the user gave the same name, or else those of the same script."""

from __future__ import annotations

import os
from collections.abc import Iterable

from instrument._analysis.summary import Summary
from instrument._journal.model import facts_of
from instrument._recording import labels
from instrument._recording.processes import ProcessTree, Role

_SCRIPT = "script:"

Keys = list[str] | None
"""Runs with a key in common are of one job. With no keys a run has no history. The first release recorded none."""


def keys_of(summary: Summary) -> Keys:
    script = labels.script_of(summary.processes)
    if summary.tree.attached is not None:
        return []
    if script is None:
        return None
    name = labels.of(summary.processes).name
    is_named = any(facts_of(process).run_name for process in summary.processes)
    # `pytest --instrument` names its run after the tool, which says that it is one job but not which project's.
    if is_named and not (script.installed and name == script.name == "pytest"):
        return [f"name:{name}"]
    if script.installed and not is_named and _runs_other_programs(summary.tree):
        return []
    return keys_of_a_script(script)


def keys_of_a_script(script: labels.Script | None) -> Keys:
    return None if script is None else [_SCRIPT + path for path in script.paths]


def _runs_other_programs(tree: ProcessTree) -> bool:
    """An installed command that does is a tool like `make`, whose arguments say what the job is."""
    programs = [node for node in tree.nodes if node.role not in (Role.WRAPPER, Role.WORKER, Role.HELPER)]
    is_distributed = any(node.role is Role.RANK for node in programs)
    return len({node.program for node in programs}) > 1 and not is_distributed


def is_the_same(keys: Keys, earlier: Keys) -> bool:
    """Of two runs with one name. The first release's runs have only that to go by."""
    if [] in (keys, earlier):
        return False
    return keys is None or earlier is None or not set(keys).isdisjoint(earlier)


def is_a_script(keys: Keys) -> bool:
    return bool(keys and keys[0].startswith(_SCRIPT))


def script_of(keys: Keys) -> str | None:
    """Its whole path. None for a run that the user named, or that is of no script."""
    return keys[0].removeprefix(_SCRIPT) if keys and is_a_script(keys) else None


def has_run_a_namesake(keys: Keys, files: Iterable[str]) -> bool:
    """Whether the `files` in the stacks of a run of the first release show another script with this one's name.

    They are relative to a working directory that its summary lacks, so only the end of the path can be compared.
    """
    if (script := script_of(keys)) is None:
        return False
    namesakes = [
        file for file in files if os.path.basename(file) == os.path.basename(script) and not os.path.isabs(file)
    ]
    return bool(namesakes) and not any(script.endswith(os.sep + file) for file in namesakes)
