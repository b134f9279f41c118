"""Namespaces, memory limits, terminals and samplers of a test's own."""

import contextlib
import fcntl
import functools
import os
import select
import subprocess
import termios
from pathlib import Path

import psutil

from instrument._kernel import cgroup
from tests.components.deadline import wait_until
from tests.components.location import need_program
from tests.missing import missing


@functools.cache
def _unshare(*flags):
    prefix = [need_program("unshare"), "--map-root-user", *flags]
    if (tried := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        missing(f"cannot make a namespace: {tried.stderr.strip()}")
    return prefix


def as_pid_1():
    """A prefix that makes a command the first process of a pid namespace, as in a container."""
    return _unshare("--pid", "--fork", "--mount-proc", "--kill-child")


def with_own_shm(then):
    """A prefix that gives a command an empty /dev/shm, and runs the shell code `then` after it."""
    return [*_unshare("--mount"), "sh", "-c", f'mount -t tmpfs none /dev/shm && "$@"; {then}', "sh"]


@contextlib.contextmanager
def memory_limit(size):
    """A prefix that runs a command in a new memory cgroup below our own."""
    own = cgroup.of_this_process().memory
    if not own:
        missing("there is no memory cgroup")
    group = Path(own[0], f"instrument-test-{os.urandom(4).hex()}")
    try:
        try:
            group.mkdir()
            first = (group / "memory.limit_in_bytes").exists()
            (group / ("memory.limit_in_bytes" if first else "memory.max")).write_text(str(size))
            if (swap := group / ("memory.swappiness" if first else "memory.swap.max")).exists():
                swap.write_text("0")
        except OSError as error:
            missing(f"cannot make a memory cgroup: {error}")
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
    finally:
        if group.exists():
            wait_until(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
            group.rmdir()


def kill_the_sampler(job):
    """With its children. One of those is brief, and may end by itself after it has been listed."""
    for process in job.our_processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Terminal:
    """Runs a command in the foreground of a real terminal."""

    def __init__(self, job, argv, env=None):
        self._master, slave = os.openpty()
        self.shown = b""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        take = functools.partial(fcntl.ioctl, 0, termios.TIOCSCTTY, 0)
        self.process = job.spawn(argv, env, start_new_session=True, preexec_fn=take, **streams)
        os.close(slave)

    def _read(self):
        """False once nothing holds the terminal."""
        assert select.select([self._master], [], [], 60)[0], self.shown
        try:
            data = os.read(self._master, 4096)
        except OSError:
            return False
        self.shown += data
        return bool(data)

    def expect(self, text):
        while text not in self.shown:
            assert self._read(), self.shown

    def type(self, keys):
        os.write(self._master, keys)

    def finish(self):
        while self._read():
            pass
        status = self.process.wait(60)
        os.close(self._master)
        return status, self.shown.decode()
