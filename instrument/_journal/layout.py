"""The names of things in the folder of runs."""

from __future__ import annotations

import json
import re
import sys
from typing import Any

from instrument._errors import InstrumentError
from instrument._guard import pass_on_if_the_programs, suppress
from instrument._journal.format import VERSION
from instrument._kernel.refusals import exists, tolerated
from instrument._real import open_file, os, time

PROGRAM, SAMPLER = "p", "s"
BLOCK = 4096
MARKER = "run.json"
DROPPED = "dropped.json"
FOLD, FOLDED, FOLD_LOCK = "totals.fold", "folded.json", "fold.lock"
SUMMARY = "summary.json"
STALLED = "stalled.json"
IGNORE = ".gitignore"
SPOOLS = "spool"
SEGMENT = re.compile(r"([ps]-[0-9a-f]{16})\.([0-9]{6}|[1-9][0-9]{6,11})\.seg")
# In the folder of runs. Each user has their own: see `own_file`.
TALLY, RETENTION, KEPT_SUMMARIES, SALT = ".tally", ".retention.json", ".summaries.jsonl", ".salt"

# A run's folder may hold the user's files too. The size cap deletes, and git ignores, only these. A new kind of file
# goes in one of the two patterns, and in the list for git.
FILE_OF_A_JOURNAL = re.compile(
    r"([ps]-[0-9a-f]{16})\.([0-9]+\.seg|end|stop|status|to|(sent|metrics)(-elsewhere)?|copy|lock)"
    r"(\.[0-9a-f]{8})?(\.tmp)?"
)
FILE_OF_A_RUN = re.compile(
    r"(console-\w+\.txt|dropped\.json)(\.\w+)*|gather\.[0-9a-f]+\.tmp"
    r"|exit\.\w+\.json(\.status)?|clock\.\w+\.json|metrics-[0-9a-f]+\.lock|fold\.lock"
    r"|(movement\.\w+\.[0-9a-f]{8}\.jsonl|snapshot\.[0-9a-f]{8}\.[0-9]+\.json)(\.[0-9a-f]+\.tmp)?"
    r"|(run\.json|totals\.fold|folded\.json|(summary|stalled)\.json|(processes|context)\.\w+\.jsonl)(\.[0-9a-f]+\.tmp)?"
)
_IGNORED_IN_A_RUN = (
    f"[ps]-{'?' * 16}.*",
    *(MARKER, SUMMARY, STALLED, FOLD, FOLDED, FOLD_LOCK, f"{DROPPED}*"),
    *("exit.????????.json*", "clock.*.json", "processes.*.jsonl", "context.*.jsonl"),
    *("movement.*.????????.jsonl", "snapshot.????????.*.json"),
    *("console-*_*.txt*", "metrics-*.lock"),
    f"*.{'[0-9a-f]' * 8}.tmp",
)
_IGNORED_IN_THE_ROOT = tuple(f"{name}*" for name in (TALLY, RETENTION, KEPT_SUMMARIES))
_IGNORE_HEADING = b"# The files of instrument's recordings\n"
_IGNORE_ALL = b"*\n"
# Nobody else keeps files in a folder of this name.
_DEFAULT_ROOT = ".instrument"


def whole_blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def new_journal(role: str) -> str:
    return f"{role}-{os.urandom(8).hex()}"


def journal_number(journal: str) -> int:
    return int(journal[2:], 16)


def segment_path(folder: str, journal: str, number: int) -> str:
    return os.path.join(folder, f"{journal}.{number:06d}.seg")


def death_path(folder: str, journal: str) -> str:
    return os.path.join(folder, f"{journal}.end")


def cursor_path(folder: str, journal: str) -> str:
    return os.path.join(folder, f"{journal}.sent")


def clock_path(folder: str, pid_space: str) -> str:
    return os.path.join(folder, f"clock.{pid_space}.json")


def is_spool(folder: str) -> bool:
    """Whether a run's folder is only where its journals wait on this host to be copied to the real one."""
    private, name = os.path.split(os.path.dirname(folder))
    return name == SPOOLS and os.path.basename(private).startswith("instrument-")


def refuges(folder: str, journal: str) -> list[str]:
    """Where a journal goes on if its process changes its user, best first. Others cannot guess a journal's name."""
    return [f"{parent}/instrument-{journal}/{os.path.basename(folder)}" for parent in ("/tmp", "/var/tmp", "/dev/shm")]


def names_in(folder: str) -> list[str]:
    with tolerated(), suppress(ValueError):
        return os.listdir(folder)
    return []


def journals(folder: str) -> dict[str, list[int]]:
    """Each journal in a run's folder, with the numbers of its segments in order."""
    found: dict[str, list[int]] = {}
    for name in names_in(folder):
        if match := SEGMENT.fullmatch(name):
            found.setdefault(match[1], []).append(int(match[2]))
    return {journal: sorted(numbers) for journal, numbers in sorted(found.items())}


def write_file(path: str, data: bytes, size: int = 0) -> None:
    """Replace `path` at one stroke, readable by its owner only, and padded with zeros to `size`."""
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open_file(temporary, "xb") as file:
            file.write(data)
            if size > len(data):
                file.truncate(size)
        os.replace(temporary, path)
    except BaseException:
        remove(temporary)
        raise


def remove(path: str) -> None:
    with tolerated():
        os.unlink(path)


def write_json(path: str, values: dict[str, Any]) -> None:
    write_file(path, json.dumps(values).encode())


def read_file(path: str, limit: int, at: int = 0) -> bytes:
    """Up to `limit` bytes of a plain file. A pipe or a device in a foreign folder must not hang a reader."""
    with open_file(path, "rb", getattr(os, "O_NONBLOCK", 0)) as file:
        size = min(limit, os.fstat(file.fileno()).st_size - at)
        if size <= 0:
            return b""
        file.seek(at)
        return file.read(size)


def parse_json(data: bytes) -> dict[str, Any]:
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        pass_on_if_the_programs(error)
        return {}
    return values if isinstance(values, dict) else {}


def read_json(path: str) -> dict[str, Any]:
    """The object in a small file, or an empty one if it is missing or damaged."""
    with tolerated(), suppress(ValueError):
        return parse_json(read_file(path, 1 << 20))
    return {}


def read_count(path: str, key: str) -> int:
    return count_in(read_json(path), key)


def count_in(values: dict[str, Any], key: str) -> int:
    count = values.get(key)
    return count if type(count) is int and 0 < count < 1 << 63 else 0


def own_file(root: str, name: str) -> str:
    """The path of this user's file of that name. The first user of a shared folder has the plain name."""
    plain = os.path.join(root, name)
    if sys.platform == "win32":
        return plain
    numbered = f"{plain}-{os.geteuid()}"
    if exists(numbered):
        return numbered
    with tolerated():
        if os.lstat(plain).st_uid != os.geteuid():
            return numbered
    return plain


def make_run(folder: str) -> None:
    """Make a run's folder, and the folder of runs around it."""
    root = os.path.dirname(folder)
    os.makedirs(root, 0o700, exist_ok=True)
    all_ours = os.path.basename(root) == _DEFAULT_ROOT
    # A folder with other things in it is the user's own, and so is the say over its `.gitignore`.
    if not exists(os.path.join(root, IGNORE)) and not os.listdir(root):
        hide_from_git(root, None if all_ours else _IGNORED_IN_THE_ROOT)
    os.makedirs(folder, 0o700, exist_ok=True)
    if not exists(marker := os.path.join(folder, MARKER)):
        if _ignore_file(root) != _IGNORE_ALL and not exists(os.path.join(folder, IGNORE)):
            hide_from_git(folder, _IGNORED_IN_A_RUN)
        write_json(marker, {"instrument": VERSION, "id": os.path.basename(folder), "started": time.time_ns()})


def remake_run(folder: str) -> None:
    """After a deletion. The folders further up are the program's, which may have removed them on purpose."""
    with suppress(FileExistsError):
        os.mkdir(os.path.dirname(folder), 0o700)
    make_run(folder)


def hide_from_git(folder: str, patterns: tuple[str, ...] | None = None) -> None:
    """Everything in the folder, unless `patterns` are given. `git clean -X` deletes whatever is ignored."""
    if patterns is None:
        text = _IGNORE_ALL
    else:
        text = _IGNORE_HEADING + "".join(f"/{pattern}\n" for pattern in (IGNORE, *patterns)).encode()
    write_file(os.path.join(folder, IGNORE), text)


def show_to_git(folder: str) -> None:
    """Remove the folder's `.gitignore`, if we wrote it."""
    text = _ignore_file(folder)
    if text == _IGNORE_ALL or text.startswith(_IGNORE_HEADING):
        remove(os.path.join(folder, IGNORE))


def _ignore_file(folder: str) -> bytes:
    with tolerated():
        return read_file(os.path.join(folder, IGNORE), BLOCK)
    return b""


def version_of(folder: str) -> int | None:
    """The format version that a run's marker gives. None if the folder is not a run."""
    version = read_json(os.path.join(folder, MARKER)).get("instrument")
    return version if type(version) is int else None


def is_run(folder: str) -> bool:
    return version_of(folder) is not None


def _started(folder: str) -> int:
    # A copy has new file times.
    if started := read_count(os.path.join(folder, MARKER), "started"):
        return started
    try:
        return os.stat(os.path.join(folder, MARKER)).st_mtime_ns
    except OSError as error:
        pass_on_if_the_programs(error)
        return 0


def runs(root: str) -> list[str]:
    """The folders of the runs under `root`, oldest first."""
    folders = (os.path.join(root, name) for name in sorted(names_in(root)))
    return sorted((folder for folder in folders if is_run(folder)), key=_started)


def find_run(root: str, run: str | None) -> str:
    """The folder that `run` means: an id under `root`, a run's folder, or a folder of runs (its latest)."""
    if run == "":
        raise InstrumentError("the run's name is empty. Leave it out to mean the latest")
    for place in [root] if run is None else [os.path.join(root, run), os.path.expanduser(run)]:
        if is_run(place) or journals(place):
            return os.path.abspath(place)
        if found := runs(place):
            return os.path.abspath(found[-1])
    shown = os.path.join(".", os.path.basename(root)) if os.path.dirname(root) == os.getcwd() else root
    if run is None:
        raise InstrumentError(f"no recording in {shown}. Make one with: instrument run your_script.py")
    raise InstrumentError(
        f"{run!r} is not a run in {shown} or a recording's folder. List the runs with: instrument runs"
    )
