"""The memory of a tree of real processes, read again and again."""

import contextlib
import subprocess
import sys

import pytest

from instrument._kernel import process, tree
from tests.jobs import MiB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is shared")

# Their share of Python's own pages moves as other tests start and end. A wrong count is off by 40 MiB.
SLACK = 12 * MiB
OBEYS = """
import mmap, os, sys
def mapped(path):
    with open(path, "r+b") as file:
        area = mmap.mmap(file.fileno(), 0)
    sum(area[::4096])
    return area
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


class Members:
    def __init__(self, children):
        self.children, self.tree = children, tree.Tree()

    def do(self, code, *which):
        for index in which:
            print(code, file=self.children[index].stdin, flush=True)
            assert self.children[index].stdout.readline()

    def memory(self):
        return self.tree.memory([process.stat(child.pid) for child in self.children])


@pytest.fixture
def members():
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", OBEYS]
        members = Members(
            [stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True)) for _ in "abc"]
        )
        members.do("semaphore = mmap.mmap(-1, 4096); semaphore[0] = 1", 0, 1, 2)
        yield members


def test_a_few_shared_pages_do_not_cost_a_walk_of_the_first_process(members, monkeypatch):
    start, paths, read = members.memory(), [], tree.read
    monkeypatch.setattr(tree, "read", lambda path: paths.append(path) or read(path))
    members.do("a = b'x' * (40 << 20)", 0, 1)
    assert members.memory() - start == pytest.approx(80 * MiB, abs=SLACK)
    walked = {int(path.split("/")[2]) for path in paths if "smaps" in path}
    assert walked == {child.pid for child in members.children[1:]}


def test_a_file_that_they_come_to_share_counts_once(members, tmp_path):
    (path := tmp_path / "data").write_bytes(b"x" * 40 * MiB)
    start = members.memory()
    for index in range(3):
        members.do(f"area = mapped({str(path)!r})", index)
        assert members.memory() - start == pytest.approx(40 * MiB, abs=SLACK)


def test_a_file_swapped_for_another_of_its_size_shows_at_once(members, tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"x" * 40 * MiB)
    start = members.memory()
    members.do(f"area = mapped({str(tmp_path / 'a')!r})", 1, 2)
    for name, growth in ("a", 40), ("b", 80), ("a", 40):
        members.do(f"area = mapped({str(tmp_path / name)!r}); private = b'x' * (1 << 20)", 2)
        assert members.memory() - start == pytest.approx(growth * MiB, abs=SLACK)
