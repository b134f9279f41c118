"""The version and the installed packages of any Python, from its files. Nothing is run or imported."""

from __future__ import annotations

import glob
import mmap
import os
import re
from typing import Any, NamedTuple

from instrument._context.files import has_changed, text_of
from instrument._journal import layout
from instrument._kernel.refusals import tolerated

_MINOR_VERSION = re.compile(r"python(3\.\d+t?)$")
_METADATA = re.compile(r"([\w.]+)-(\d[\w.+!]*)(?:-py[\d.]+)?\.(?:dist|egg)-info")
_MODULE_OF_A_FILE = re.compile(r"^(\w+)(?:/[^,\n]*)?\.py,", re.MULTILINE)
_MOST_PACKAGES = 2000


class Interpreter(NamedTuple):
    executable: str
    """As it was started. A virtual environment's is a link, whose place decides which packages it sees."""
    search_path: tuple[str, ...] = ()
    """The folders that come before its own."""


class Installation:
    def __init__(self, interpreter: Interpreter) -> None:
        self._search_path = interpreter.search_path
        self._binary = os.path.realpath(interpreter.executable)
        self._prefix = _two_up(interpreter.executable)
        lines = text_of(os.path.join(self._prefix, "pyvenv.cfg")).splitlines()
        self._venv = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}
        home = self._venv.get("home")
        is_a_copy = home is not None and not os.path.islink(interpreter.executable)
        self._base = os.path.dirname(home or "") if is_a_copy else _two_up(self._binary)
        names = [self._binary, *sorted(glob.glob(f"{glob.escape(self._prefix)}/lib/python3.*"))]
        self._minor = next((found[1] for name in names if (found := _MINOR_VERSION.search(name))), "")
        """Such as "3.14t"."""

    def version(self, since: int) -> str | None:
        """The text from which `sys.version` is made, which is in the executable or else in `libpython`."""
        if not self._minor:
            return None
        number = re.escape(self._minor.removesuffix("t")).encode() + rb"\.\d+(?:(?:a|b|rc)\d+)?\+?"
        library = f"libpython{self._minor}.so*"
        places = (f"{glob.escape(self._base)}/{folder}/{library}" for folder in ("lib", "lib64", "lib/*-linux-*"))
        files = [self._binary, *(file for place in places for file in glob.glob(place)[:1])]
        # The linker may have merged it into the end of a longer text, such as the folder that it was built for.
        for pattern in (rb"\0(%b)\0" % number, rb"(%b)\0" % number):
            for file in files:
                if found := _search(file, pattern):
                    return None if has_changed(file, since) else found
        return None

    def package_folders(self) -> list[str]:
        """In the order in which it searches them."""
        prefixes = [self._prefix] if self._venv else []
        if not self._venv or self._venv.get("include-system-site-packages", "").lower() == "true":
            prefixes += os.path.expanduser("~/.local"), os.path.join(self._base, "local"), self._base
        own = f"python{self._minor}"
        inside = [f"{lib}/{own}/site-packages" for lib in ("lib", "lib64")]
        inside += f"lib/{own}/dist-packages", "lib/python3/dist-packages", "Lib/site-packages"
        folders = [*self._search_path, *(os.path.join(prefix, each) for prefix in prefixes for each in inside)]
        distinct: dict[str, str] = {}
        for folder in filter(os.path.isdir, folders):
            distinct.setdefault(os.path.realpath(folder), folder)
        return list(distinct.values())


def _two_up(path: str) -> str:
    return os.path.dirname(os.path.dirname(path))


def _search(file: str, pattern: bytes) -> str | None:
    with tolerated():
        if os.path.isfile(file) and os.path.getsize(file):
            with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
                found = re.search(pattern, data)
                return found[1].decode() if found else None
    return None


def packages_in(folder: str, since: int) -> dict[str, Any]:
    """`versions` by package, and under `modules` the packages of each module that is not named after its own.

    A package that was installed since that moment is left out.
    """
    names = layout.names_in(folder)
    modules = {name.removesuffix(".py").lower() for name in names}
    versions: dict[str, str] = {}
    owners: dict[str, list[str]] = {}
    for found in filter(None, map(_METADATA.fullmatch, sorted(names))):
        metadata, package = os.path.join(folder, found[0]), package_name(found[1])
        if len(versions) >= _MOST_PACKAGES or has_changed(metadata, since):
            continue
        versions[package] = found[2]
        if package.replace("-", "_") not in modules:
            for module in dict.fromkeys(_modules_of(metadata)):
                owners.setdefault(module, []).append(package)
    return {"folder": folder, "versions": versions, "modules": owners}


def package_name(name: str) -> str:
    """As pip writes it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _modules_of(metadata: str) -> list[str]:
    listed = text_of(os.path.join(metadata, "top_level.txt")).split()
    return listed or _MODULE_OF_A_FILE.findall(text_of(os.path.join(metadata, "RECORD")))
