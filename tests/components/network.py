"""A network namespace with loopback only, so that other people's servers cannot report home.

A holder process keeps the namespace alive, and commands join it through `nsenter`, which execs them: their
pid, signals and exit status are their own. A socket stays in the namespace that it was made in, so the holder
also hands sockets to the test, which then talks to the inside without being there.
"""

import contextlib
import http.client
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from urllib.parse import urlsplit

from tests.components.deadline import wait_until
from tests.components.location import need_program
from tests.missing import missing

_HOLDER = """
import socket, subprocess, sys
subprocess.run([sys.argv[1], "link", "set", "lo", "up"], check=True)
channel = socket.socket(fileno=0)
channel.send(b".")
while channel.recv(1):
    with socket.socket() as made:
        socket.send_fds(channel, [b"."], [made.fileno()])
"""


class HTTPStatusError(OSError):
    def __init__(self, url, status, body):
        super().__init__(f"GET {url} gave {status}: {body[:500]}")
        self.status = status


class Network:
    def __init__(self, holder_pid, channel, cleanup):
        #: Put this before a command to run it inside.
        self.prefix = [need_program("nsenter"), f"-t{holder_pid}", "-U", "-n", "--preserve-credentials"]
        self._channel = channel
        self._channel_lock = threading.Lock()
        self._cleanup = cleanup
        self._ports = itertools.count(20000)

    def free_port(self):
        """A port not handed out before. It is below the range that the kernel picks from."""
        return next(self._ports)

    def socket(self):
        """A TCP socket inside, to connect or to listen with."""
        with self._channel_lock:
            self._channel.send(b".")
            _, (descriptor,), _, _ = socket.recv_fds(self._channel, 1, 1)
        os.set_inheritable(descriptor, False)
        return socket.socket(fileno=descriptor)

    def listening(self, port):
        with self.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def get(self, url, timeout=30):
        """The body of a 200 reply, as text. Anything else raises an OSError."""
        parts = urlsplit(url)
        with contextlib.closing(http.client.HTTPConnection(parts.netloc)) as connection:
            connection.sock = self.socket()
            connection.sock.settimeout(timeout)
            connection.sock.connect((connection.host, connection.port))
            connection.request("GET", parts._replace(scheme="", netloc="").geturl())
            response = connection.getresponse()
            body = response.read().decode()
        if response.status != 200:
            raise HTTPStatusError(url, response.status, body)
        return body

    def run(self, argv, *, env=None, **options):
        """`subprocess.run` inside. By default it captures the output as text."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        return subprocess.run([*self.prefix, *argv], env=_without_proxy(env), **options)

    def start(self, argv, *, env=None, **options):
        """`subprocess.Popen` inside. Its process group is killed when the namespace closes."""
        process = subprocess.Popen([*self.prefix, *argv], env=_without_proxy(env), start_new_session=True, **options)
        self._cleanup.enter_context(process)
        self._cleanup.callback(_kill, process)
        return process

    @contextlib.contextmanager
    def serve(self, argv, *, ready_url=None, ports=(), env=None, timeout=120):
        """Run a server, from when `ready_url` answers and `ports` accept. A failure shows its output."""
        with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as log:
            process = self.start(
                # A test run that is killed must not leave servers behind.
                [need_program("setpriv"), "--pdeathsig", "KILL", *argv],
                # Nothing else is inherited: the test's OTEL_* settings are not meant for the server.
                env={"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home, **(env or {})},
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

            def output():
                return os.pread(log.fileno(), 1 << 20, 0).decode(errors="replace")[-4000:]

            def ready():
                if process.poll() is not None:
                    raise RuntimeError(f"{argv[0]} exited with {process.returncode}:\n{output()}")
                return all(map(self.listening, ports)) and (ready_url is None or self._answers(ready_url))

            try:
                wait_until(ready, lambda: f"{argv[0]} to start:\n{output()}", timeout)
                yield process
            finally:
                _kill(process)

    def _answers(self, url):
        try:
            self.get(url)
        except OSError:
            return False
        return True


@contextlib.contextmanager
def loopback_only():
    """A new `Network`. Everything in it runs as root of a user namespace, which needs no privilege."""
    unshare = [need_program("unshare"), "--map-root-user", "--net"]
    argv = [*unshare, sys.executable, "-IS", "-c", _HOLDER, need_program("ip")]
    with contextlib.ExitStack() as cleanup:
        ours, theirs = socket.socketpair()
        cleanup.enter_context(ours)
        with theirs:
            holder = subprocess.Popen(argv, stdin=theirs, stderr=subprocess.PIPE, text=True, start_new_session=True)
        cleanup.enter_context(holder)
        cleanup.callback(holder.kill)
        if not ours.recv(1):
            missing(f"cannot make a network namespace: {holder.stderr.read().strip()}")
        yield Network(holder.pid, ours, cleanup)


def _without_proxy(env):
    local = "127.0.0.1,localhost"
    return {**(os.environ if env is None else env), "NO_PROXY": local, "no_proxy": local}


def _kill(process):
    # Once the process is reaped, its pid may be someone else's.
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
