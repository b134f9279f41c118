"""The kernel tells how a process ended to one that is not waiting for it."""

import os
import subprocess

import pytest

from instrument._kernel import process
from instrument._kernel.exit_status import ExitWatch
from tests.missing import linux_is_at_least


def pidfds_keep_the_status():
    return linux_is_at_least(6, 15)


@pytest.mark.parametrize(("ending", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -9 $$", -9)])
def test_the_status_is_read_from_a_zombie_and_on_a_new_kernel_afterwards_too(ending, status):
    child = subprocess.Popen(["sh", "-c", f"read line; {ending}"], stdin=subprocess.PIPE)
    watch = ExitWatch(child.pid, process.stat(child.pid).start)
    assert watch.status() is None
    child.stdin.close()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert watch.status() == status
    child.wait()
    assert watch.status() == (status if pidfds_keep_the_status() else None)
    watch.close()
