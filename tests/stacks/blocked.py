"""A program with a thread in each kind of wait. It prints what each waits for, and stays until its input ends."""

import contextlib
import fcntl
import json
import multiprocessing
import os
import select
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time

ME = os.getpid()
expected, kept, children = {}, [], []


def case(name, wait, state, waits_on=None, waits_for=()):
    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    expected[name] = thread.native_id, state, waits_on, sorted(waits_for)


def keep(thing):
    kept.append(thing)
    return thing


def child(command=("sleep", "600"), **options):
    children.append(subprocess.Popen(command, **options))
    return children[-1]


def handed_to_a_child(end):
    """The pid of the only process that has this socket from now on."""
    with end:
        return child(pass_fds=[end.fileno()]).pid


def connected(server, host):
    """Our end, the server's address as text, and the process that has the other end."""
    with server:
        port = server.getsockname()[1]
        ours = keep(socket.create_connection((host, port)))
        return ours, f"[{host}]:{port}" if ":" in host else f"{host}:{port}", [handed_to_a_child(server.accept()[0])]


def listener(**options):
    return socket.create_server(("127.0.0.1", 0), **options)


def forks():
    """These come first, so that they inherit nothing of the other cases."""
    ours, theirs = keep(multiprocessing.Pipe())
    worker = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
    worker.start()
    theirs.close()
    children.append(worker)
    case("a connection of multiprocessing", ours.recv, "socket", "blocked.py", [worker.pid])
    case("a sentinel of multiprocessing", lambda: worker.join(600), "pipe", "blocked.py", [worker.pid])


def sleeps_and_locks():
    case("sleep", lambda: time.sleep(600), "sleep")
    case("a select of nothing", lambda: select.select([], [], [], 600), "sleep")
    case("a signal", signal.pause, "sleep", "a signal")
    case("an event", threading.Event().wait, "lock")
    path = os.path.abspath(f"{os.environ['API_TOKEN']}.lock")
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        holder = child(pass_fds=[file.fileno()]).pid
    masked = os.path.abspath("***.lock")
    case("flock", lambda: fcntl.flock(keep(open(path)), fcntl.LOCK_EX), "lock", masked, [holder])  # noqa: SIM115
    code = "import fcntl, signal; fcntl.lockf(f := open('db', 'w'), fcntl.LOCK_EX); print(flush=True); signal.pause()"
    locker = child([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE)
    locker.stdout.readline()
    database = os.open("db", os.O_RDWR)
    case("fcntl", lambda: fcntl.lockf(database, fcntl.LOCK_EX), "lock", os.path.abspath("db"), [locker.pid])


def children_and_pipes():
    one = child()
    case("wait", one.wait, "child", "sleep", [one.pid])
    case("waitid", lambda: os.waitid(os.P_PID, one.pid, os.WEXITED | os.WNOWAIT), "child", "sleep", [one.pid])
    with contextlib.suppress(AttributeError, OSError):
        pidfd = os.pidfd_open(one.pid)
        case("a pidfd", lambda: select.select([pidfd], [], []), "child", "sleep", [one.pid])
    talker = child(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    case("communicate", talker.communicate, "pipe", "sleep", [talker.pid])
    # The shell's command ends when we do, and so close its input.
    shell = child(["sh", "-c", "echo $$; sh -c 'echo $$; exec cat'; :"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    both = [int(shell.stdout.readline()) for _ in range(2)]
    case("a shell's output", shell.stdout.read, "pipe", "sh", both)
    deaf = child(stdin=subprocess.PIPE)
    case("a full pipe", lambda: os.write(deaf.stdin.fileno(), bytes(1 << 21)), "pipe", "sleep", [deaf.pid])
    case("a pipe between threads", lambda: os.read(os.pipe()[0], 1), "pipe", "its own process", [ME])
    os.mkfifo("unopened")
    case("opening a named pipe", lambda: os.open("unopened", os.O_RDONLY), "pipe", "unopened")
    os.mkfifo("named")
    named = os.open("named", os.O_RDONLY | os.O_NONBLOCK)
    with open("named", "wb") as end:
        writer = child(stdout=end).pid
    os.set_blocking(named, True)
    case("a named pipe", lambda: os.read(named, 1), "pipe", os.path.abspath("named"), [writer])
    case("a terminal", lambda: os.read(os.openpty()[1], 1), "other", "the terminal")


def internet_sockets():
    plain, *peer = connected(listener(), "127.0.0.1")
    case("recv", lambda: plain.recv(1), "socket", *peer)
    case("send", lambda: plain.sendall(bytes(64 << 20)), "socket", *peer)
    timed, *peer = connected(listener(), "127.0.0.1")
    timed.settimeout(600)
    case("recv with a timeout", lambda: timed.recv(1), "socket", *peer)

    server = keep(listener())
    case("accept", server.accept, "socket", f"a connection to 127.0.0.1:{server.getsockname()[1]}")
    loop = keep(selectors.EpollSelector())
    for each in (keep(socket.socketpair())[0], server, timed):
        loop.register(each, selectors.EVENT_READ)
    case("epoll", loop.select, "socket", *peer)

    full = listener(backlog=0)
    address = full.getsockname()
    peer = f"127.0.0.1:{address[1]}", [handed_to_a_child(full)]
    unaccepted = keep(socket.create_connection(address))
    case("not yet accepted", lambda: unaccepted.recv(1), "socket", *peer)
    case("connect", lambda: socket.create_connection(address), "socket", *peer)

    bound, sender = (keep(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2))
    bound.bind(("127.0.0.1", 0))
    sender.connect(bound.getsockname())
    case("UDP", lambda: bound.recv(1), "socket", f"a datagram to 127.0.0.1:{bound.getsockname()[1]}")
    case("connected UDP", lambda: sender.recv(1), "socket", f"127.0.0.1:{bound.getsockname()[1]}", [ME])

    with contextlib.suppress(OSError):  # A host may have no IPv6.
        six, *peer = connected(socket.create_server(("::1", 0), family=socket.AF_INET6), "::1")
        case("IPv6", lambda: six.recv(1), "socket", *peer)
        mapped = socket.create_server(("::ffff:127.0.0.1", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        four, *peer = connected(mapped, "127.0.0.1")
        case("IPv4 to an IPv6 server", lambda: four.recv(1), "socket", *peer)


def unix_sockets():
    server, client = keep(socket.create_server("db.sock", family=socket.AF_UNIX)), keep(socket.socket(socket.AF_UNIX))
    client.connect("db.sock")
    case("a Unix socket", lambda: client.recv(1), "socket", "db.sock", [handed_to_a_child(server.accept()[0])])
    case("a Unix listener", server.accept, "socket", "a connection to db.sock")


if __name__ == "__main__":
    try:
        for group in (forks, sleeps_and_locks, children_and_pipes, internet_sockets, unix_sockets):
            group()
        print(json.dumps(expected), flush=True)
        sys.stdin.read()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        threading.excepthook = lambda _: None  # Their other ends are about to go.
        for each in children:
            each.kill()
        os._exit(0)
