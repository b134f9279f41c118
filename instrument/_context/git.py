"""The commit that is checked out, read from the repository's files.

`git` itself is not run: a container may lack it, and it would run whatever the repository's configuration names.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from instrument._context.files import has_changed, text_of

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_LARGEST_LIST_OF_BRANCHES = 16 << 20


def commit_of(path: str, since: int) -> str | None:
    """Of the repository that holds `path`. None if it has none, or has moved to another commit since that moment."""
    folder = _git_folder(path)
    if folder is None or has_changed(os.path.join(folder, "HEAD"), since):
        return None
    head = text_of(os.path.join(folder, "HEAD")).strip()
    if head.startswith("ref: "):
        # A worktree has its own HEAD, and shares the branches.
        shared = os.path.join(folder, text_of(os.path.join(folder, "commondir")).strip())
        head = _tip_of(head.removeprefix("ref: "), shared, since)
    return head if _COMMIT.fullmatch(head) else None


def _git_folder(path: str) -> str | None:
    for folder in (Path(path), *Path(path).parents):
        entry = os.path.join(folder, ".git")
        if os.path.isdir(entry):
            return entry
        # In a worktree or a submodule it is a file that names the folder.
        link = text_of(entry).strip()
        if link.startswith("gitdir: "):
            return os.path.join(folder, link.removeprefix("gitdir: "))
    return None


def _tip_of(branch: str, folder: str, since: int) -> str:
    loose, packed = os.path.join(folder, branch), os.path.join(folder, "packed-refs")
    if os.path.exists(loose):
        return "" if has_changed(loose, since) else text_of(loose).strip()
    if has_changed(packed, since):
        return ""
    found = re.search(rf"^(\w+) {re.escape(branch)}$", text_of(packed, _LARGEST_LIST_OF_BRANCHES), re.MULTILINE)
    return found[1] if found else ""
