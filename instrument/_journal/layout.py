"""The names of things in the folder of runs."""

from __future__ import annotations

import json
import re
from typing import Any

from instrument._errors import InstrumentError
from instrument._guard import pass_on_if_the_programs, suppress
from instrument._journal.format import VERSION
from instrument._kernel.refusals import tolerated
from instrument._real import open_file, os, time

PROGRAM, SAMPLER = "p", "s"
BLOCK = 4096
MARKER = "run.json"
DROPPED = "dropped.json"
FOLD, FOLDED, FOLD_LOCK = "totals.fold", "folded.json", "fold.lock"
SUMMARY = "summary.json"
IGNORE = ".gitignore"
SEGMENT = re.compile(r"([ps]-[0-9a-f]{16})\.([0-9]{6}|[1-9][0-9]{6,11})\.seg")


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
    count = read_json(path).get(key)
    return count if type(count) is int and 0 < count < 1 << 63 else 0


def make_run(folder: str) -> None:
    """Make a run's folder, and the folder of runs around it."""
    root = os.path.dirname(folder)
    os.makedirs(root, 0o700, exist_ok=True)
    if not os.path.exists(os.path.join(root, IGNORE)):
        _hide_from_git(root)
    os.makedirs(folder, 0o700, exist_ok=True)
    if not os.path.exists(marker := os.path.join(folder, MARKER)):
        if not hidden_from_git(root):
            _hide_from_git(folder)
        write_json(marker, {"instrument": VERSION, "id": os.path.basename(folder), "started": time.time_ns()})


def remake_run(folder: str) -> None:
    """After a deletion. The folders further up are the program's, which may have removed them on purpose."""
    with suppress(FileExistsError):
        os.mkdir(os.path.dirname(folder), 0o700)
    make_run(folder)


def _hide_from_git(folder: str) -> None:
    # A folder with other things in it is the user's own, and git must go on seeing those.
    if not os.listdir(folder):
        write_file(os.path.join(folder, IGNORE), b"*\n")


def hidden_from_git(folder: str) -> bool:
    """Whether the folder has a `.gitignore` like ours."""
    with tolerated():
        return read_file(os.path.join(folder, IGNORE), 3) == b"*\n"
    return False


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
