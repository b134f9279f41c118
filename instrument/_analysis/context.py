"""What surrounded a run's code, and how that differs between two runs."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from instrument._analysis import functions
from instrument._analysis.summary import Summary
from instrument._context import git, log, python, sources
from instrument._context.log import Note
from instrument._guard import suppress
from instrument._journal.model import Process, facts_of
from instrument._kernel import process as kernel
from instrument._kernel.refusals import tolerated
from instrument._recording import labels
from instrument._stacks import origin

_MOST_HOSTS = 4
_MODULE = re.compile(r"\w+")


class Context(NamedTuple):
    """None stands for not known."""

    git_commit: str | None = None
    script: str | None = None
    """Its path from the working directory, if it is inside that."""
    python: str | None = None
    cpu_model: str | None = None
    cores: float | None = None
    packages: dict[str, str] = {}  # noqa: RUF012
    """The versions of those that were seen in a stack."""
    installed: dict[str, str] = {}  # noqa: RUF012
    """Of all. A package that has become slow may have been too quick to be seen in the run before."""
    tags: dict[str, str] = {}  # noqa: RUF012


class Difference(NamedTuple):
    kind: str
    """A field of `Context`, "package" or "tag"."""
    name: str | None
    """Of the package or the tag."""
    before: str | float | None
    after: str | float | None


class Notes:
    """What the helper processes noted of a run.

    They may be late, or turned off. On the run's own host, what they have not noted is looked up now, as far as it is
    unchanged since the run began.
    """

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._processes = sorted(summary.processes, key=lambda process: process.start_time or 1 << 63)
        self._first = self._processes[0] if self._processes else Process("")
        self._script = labels.script_of(self._processes)
        self._since = log.started(summary.folder)
        self._is_here = self._script is not None and facts_of(self._first).pid_space == kernel.pid_space()
        spaces = dict.fromkeys(filter(None, (facts_of(process).pid_space for process in self._processes)))
        paths = [log.path_of(summary.folder, space) for space in list(spaces)[:_MOST_HOSTS] if _MODULE.fullmatch(space)]
        self._notes = [note for path in paths for note in log.read(path)]

    def context(self) -> Context:
        notes = [*self._notes, *self._look_up()]
        folders = _folders(notes)
        limits = filter(None, (self._first.cpu_affinity or self._first.cpu_count, self._first.cpu_quota))
        return Context(
            git_commit=_first_text(notes, "git_commit"),
            script=self._script_path(),
            python=self._python(notes),
            cpu_model=_first_text(notes, "cpu_model"),
            cores=min(limits, default=None),
            packages=dict(sorted(self._packages_that_ran(folders))),
            installed=_installed(folders),
            tags=labels.of(self._processes).tags,
        )

    def fingerprints(self, files: Iterable[str], room: int = 1 << 17) -> dict[str, str]:
        """Of those of these files that are the user's, the first ones first, in at most `room` characters."""
        found = {}
        for file in dict.fromkeys(files):
            fingerprint = self._fingerprints.get(file)
            if fingerprint is None and self._is_here and origin.library(file) is None:
                fingerprint = sources.fingerprint(self._whole_path(file), self._since)
            if isinstance(fingerprint, str) and len(fingerprint) <= room:
                found[file] = fingerprint
                room -= len(fingerprint)
        return found

    def unchanged_text(self, file: str) -> str:
        """The text of a file in the run's stacks. Empty unless there is evidence that it is the one that ran.

        The evidence is its fingerprint, which nobody can make without the file. Libraries have none, and neither has
        a run without a sampler. Then the run must be this user's, on this machine, and the file untouched since.
        """
        noted = self._fingerprints.get(file)
        if noted is None:
            path = self._whole_path(file)
            may_have_none = origin.library(file) is not None or not self._fingerprints
            is_vouched_for = may_have_none and self._is_here and self._is_ours_and_newer_than(path)
            return sources.unedited_text(path, self._since) if is_vouched_for else ""
        texts = (sources.unedited_text(path, self._since) for path in self._places_of(file))
        return next((text for text in texts if text and sources.fingerprint_of(text) == noted), "")

    @functools.cached_property
    def _fingerprints(self) -> dict[str, object]:
        of_files = (note for note in self._notes if isinstance(note.get("file"), str))
        return {origin.as_shown(note["file"]): note.get("fingerprint") for note in of_files}

    def _is_ours_and_newer_than(self, path: str) -> bool:
        """A copy can keep a file's time of modification, but not the time of its change."""
        with tolerated(), suppress(ValueError):
            is_ours = not hasattr(os, "getuid") or os.stat(self._summary.folder).st_uid == os.getuid()
            return is_ours and os.stat(path).st_ctime_ns <= self._since
        return False

    def _places_of(self, file: str) -> list[str]:
        """Where it was, and where it is if the project has been moved together with its recordings."""
        path = self._whole_path(file)
        if self._script is None or len(self._script.paths) < 2:
            return [path]
        script_then, from_the_runs = self._script.paths[:2]
        script_now = os.path.join(os.path.realpath(os.path.dirname(self._summary.folder)), from_the_runs)
        with suppress(ValueError):
            from_the_script = os.path.relpath(path, os.path.dirname(script_then))
            return [path, os.path.normpath(os.path.join(os.path.dirname(script_now), from_the_script))]
        return [path]

    def _look_up(self) -> Iterator[Note]:
        if not self._is_here or self._script is None or self._summary.tree.attached:
            return
        if not any("git_commit" in note for note in self._notes):
            yield log.of_the_machine(next(iter(self._script.paths), self._first.working_directory), self._since)
        facts = facts_of(self._first)
        executable = facts.interpreter if facts.wrapper else self._first.executable
        if executable and not any("python" in note for note in self._notes):
            yield from log.of_an_interpreter(python.Interpreter(executable), None, self._since)

    def _script_path(self) -> str | None:
        directory = os.path.join(self._first.working_directory or "", "")
        path = next(iter(self._script.paths), "") if self._script else ""
        return path.removeprefix(directory) if directory and path.startswith(directory) else None

    def _python(self, notes: list[Note]) -> str | None:
        """A launcher may run on another Python than the script that it starts."""
        own = (facts_of(process).python for process in self._processes if not facts_of(process).wrapper)
        of_the_script = [note for note in notes if self._script and note.get("program") == self._script.name]
        return next(filter(None, own), None) or _first_text([*of_the_script, *notes], "python")

    def _packages_that_ran(self, folders: list[_Folder]) -> Iterator[tuple[str, str]]:
        files = {frame[1] for sample in functions.of(self._summary).samples for frame in sample.place.frames}
        for path in sorted(map(self._whole_path, filter(None, files))):
            folder = next((each for each in folders if path.startswith(os.path.join(each.path, ""))), None)
            if folder is not None and (module := _MODULE.match(path, len(folder.path) + 1)):
                yield from folder.packages_of(module[0])
            elif "-packages" in path:
                # It was reached through a link, or was compiled where it no longer is.
                candidates = (each.packages_of(origin.library(path) or "") for each in folders)
                yield from next(filter(None, candidates), [])

    def _whole_path(self, file: str) -> str:
        return os.path.normpath(os.path.join(self._first.working_directory or "", file))


class _Folder(NamedTuple):
    """The packages that are installed in one."""

    path: str
    versions: dict[str, str]
    modules: dict[str, Any]

    @classmethod
    def of(cls, note: Note) -> _Folder:
        modules = note.get("modules")
        return cls(note["folder"], texts_in(note.get("versions")), modules if isinstance(modules, dict) else {})

    def packages_of(self, module: str) -> list[tuple[str, str]]:
        owners = self.modules.get(module)
        names = [python.package_name(module), *map(str, owners if isinstance(owners, list) else ())]
        return [(name, self.versions[name]) for name in names if name in self.versions]


def _folders(notes: Iterable[Note]) -> list[_Folder]:
    return [_Folder.of(note) for note in notes if isinstance(note.get("folder"), str)]


def _installed(folders: list[_Folder]) -> dict[str, str]:
    """An earlier folder's package hides a later one's."""
    return {name: version for folder in reversed(folders) for name, version in folder.versions.items()}


def commit_now(summary: Summary) -> str | None:
    """The one that is checked out where the run's script is now, as seen from the folder of runs."""
    script = labels.script_of(summary.processes)
    if script is None or len(script.paths) < 2:
        return None
    path = os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(summary.folder)), script.paths[1]))
    return git.commit_of(path, time.time_ns()) if os.path.isdir(os.path.dirname(path)) else None


def installed_in(folder: str) -> dict[str, str]:
    """Of the run in that folder, whose summary has only the packages that ran."""
    return _installed(_folders(note for path in log.paths_in(folder)[:_MOST_HOSTS] for note in log.read(path)))


def _first_text(notes: Iterable[Note], key: str) -> str | None:
    return next((note[key] for note in notes if isinstance(note.get(key), str)), None)


def texts_in(stored: object) -> dict[str, str]:
    """The part of a stored object that is of the right type: a recording or a saved report may come from anywhere."""
    return {key: value for key, value in stored.items() if isinstance(value, str)} if isinstance(stored, dict) else {}


def as_json(context: Context) -> dict[str, Any]:
    """The fields of `run` in `report --json`, and of a summary's `context`."""
    return {name: value for name, value in context._asdict().items() if name not in ("installed", "tags")}


def from_json(run: dict[str, Any], installed: object = None) -> Context:
    """`installed` is as `installed_as_text` gives it."""
    texts, cores = texts_in(run), run.get("cores")
    pairs = (word.partition("==") for word in (installed.split() if isinstance(installed, str) else ()))
    return Context(
        git_commit=texts.get("git_commit"),
        script=texts.get("script"),
        python=texts.get("python"),
        cpu_model=texts.get("cpu_model"),
        cores=cores if type(cores) in (int, float) and 0 < run["cores"] < 1e9 else None,
        packages=texts_in(run.get("packages")),
        installed={name: version for name, _, version in pairs},
        tags=texts_in(run.get("tags")),
    )


def installed_as_text(context: Context) -> str:
    return " ".join(f"{name}=={version}" for name, version in sorted(context.installed.items()))


def differences(before: Context, after: Context) -> list[Difference]:
    """What is not known of either run is no difference."""
    found = []
    for kind in ("git_commit", "python", "cpu_model", "cores"):
        old, new = getattr(before, kind), getattr(after, kind)
        if None not in (old, new) and old != new:
            found.append(Difference(kind, None, old, new))
    # One script that is started from two folders has a path that ends the same.
    if before.script and after.script:
        shorter, longer = sorted((os.sep + before.script, os.sep + after.script), key=len)
        if not longer.endswith(shorter):
            found.append(Difference("script", None, before.script, after.script))
    for name in sorted(before.packages | after.packages):
        old, new = ((side.installed | side.packages).get(name) for side in (before, after))
        is_known = (old or before.installed) and (new or after.installed)
        if is_known and old != new:
            found.append(Difference("package", name, old, new))
    for name in before.tags | after.tags:
        if before.tags.get(name) != after.tags.get(name):
            found.append(Difference("tag", name, before.tags.get(name), after.tags.get(name)))
    return found
