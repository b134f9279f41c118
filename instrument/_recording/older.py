"""All the code that only the data of earlier releases needs. Readers pass what they load through here first.

When a stored structure gains a field, say here what data without that field means.
"""

from __future__ import annotations

import os
import re
from typing import Any

from instrument._journal import layout
from instrument._stacks import origin

_ENTRY_POINT = re.compile(r"(?:.*/)?bin/([^/.]+)")


def complete_checkpoint(values: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `totals.fold`, with what the first release did not write."""
    if "retired" not in values:
        values["retired"] = {}
        spans = values["spans"]
        spans["processes"] = {}
        spans["stack_frames"] = [[name, stack_file(file), *lines] for name, file, *lines in spans["stack_frames"]]
        for node in spans["nodes"]:
            node.update(open=0, rare=False)
    return values


def stack_file(file: str) -> str:
    """The first release recorded an entry point by its path, and knew one only by its lying in `bin/`."""
    found = _ENTRY_POINT.fullmatch(file)
    return origin.entry_point(found[1]) if found else file


def folding_was_given_up(folder: str) -> bool:
    """The first release stopped folding a run that had too many different span names."""
    return bool(layout.read_json(os.path.join(folder, layout.FOLDED)).get("outgrown"))
