"""Parse, index and compress the standard library's source, with a process pool and a subprocess.

Run it with: instrument run examples/index_stdlib.py
"""

import argparse
import ast
import collections
import json
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from instrument import bind, mark, monitored, profile

STDLIB = Path(sysconfig.get_path("stdlib"))
SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}


@profile("find sources")
def find_sources(limit):
    paths = (path for entry in STDLIB.iterdir() if entry.name not in SKIPPED for path in [entry, *entry.rglob("*")])
    return sorted(path for path in paths if path.suffix == ".py" and SKIPPED.isdisjoint(path.parts))[:limit]


def names_in(path):
    """Runs in the pool."""
    with profile("file", {"path": path.relative_to(STDLIB)}):
        with profile("read"):
            source = path.read_bytes()
        with profile("ast.parse"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(source)
        with profile("walk"):
            return [(node.id, node.lineno) for node in ast.walk(module) if isinstance(node, ast.Name)]


@monitored
def parse(paths):
    with ProcessPoolExecutor(2) as pool:
        # bind() puts the workers' spans under this one.
        return dict(zip(paths, pool.map(bind(names_in), paths, chunksize=8), strict=True))


@monitored
def index(names, target):
    uses = collections.defaultdict(list)
    with profile("invert"):
        for path, found in names.items():
            file = path.relative_to(STDLIB)
            for name, line in found:
                uses[name].append(f"{file}:{line}")
    mark("inverted", {"names": len(uses)})
    with profile("write"):
        target.write_text(json.dumps(uses))
    return len(uses)


@monitored
def compress(paths, archive):
    with profile("tar"), tarfile.open(archive, "w") as tar:
        for path in paths:
            tar.add(path, path.relative_to(STDLIB))
    with profile("gzip"):
        subprocess.run([sys.executable, "-m", "gzip", archive], check=True)
    return Path(f"{archive}.gz").stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, help="use only this many files")
    paths = find_sources(parser.parse_args().files)
    with tempfile.TemporaryDirectory() as folder:
        count = index(parse(paths), Path(folder, "index.json"))
        size = compress(paths, Path(folder, "source.tar"))
    print(f"{len(paths):,} files, {count:,} distinct names, {size:,} bytes compressed")


if __name__ == "__main__":
    main()
