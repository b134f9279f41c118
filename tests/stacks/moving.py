"""python moving.py NAME: jobs that keep moving in one way each, and jobs that only seem to."""

import asyncio
import copy
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time

GAP = 0.2


def in_the_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def every_so_often(action):
    while True:
        time.sleep(GAP)
        action()


def connection():
    """Both ends."""
    server = socket.create_server(("127.0.0.1", 0))
    return socket.create_connection(server.getsockname()), server.accept()[0]


def fed(ends):
    """The first end, to which a timer sends. That by itself is no movement."""
    in_the_background(every_so_often, lambda: ends[1].send(b"x"))
    return ends[0]


def ready():
    open("ready", "w").close()


# These move, though their main thread is always on one line or in one small loop.


def reads_a_pipe():
    source, sink = os.pipe()
    in_the_background(every_so_often, lambda: os.write(sink, b"x"))
    ready()
    while True:
        os.read(source, 1)


def reads_a_unix_socket():
    end = fed(socket.socketpair())
    end.settimeout(600)
    ready()
    while True:
        end.recv(1)


def reads_in_a_thread():
    end = fed(connection())

    def download():
        while True:
            end.recv(1)

    in_the_background(download)
    ready()
    threading.Event().wait()


def sends_and_sleeps():
    end, _ = connection()
    ready()
    while True:
        end.send(b"x")
        time.sleep(GAP)


def awaits_a_socket():
    async def tick():
        while True:
            await asyncio.sleep(0.1)

    async def main():
        reader, _ = await asyncio.open_connection(sock=fed(connection()))
        ticking = asyncio.create_task(tick())
        ready()
        while not ticking.done():
            await reader.read(1)

    asyncio.run(main())


def takes_from_a_queue():
    items = queue.Queue()
    in_the_background(every_so_often, lambda: items.put(1))
    ready()
    while True:
        items.get(timeout=600)


def waits_for_a_program_that_copies():
    source, sink = os.pipe()
    in_the_background(every_so_often, lambda: os.write(sink, b"x"))
    ready()
    subprocess.run(["cat"], stdin=source, stdout=subprocess.DEVNULL, check=True)


def has_spans():
    import instrument

    ready()
    while True:
        with instrument.profile("step"):
            time.sleep(GAP)


def takes_steps():
    def load():
        time.sleep(GAP)

    def train():
        time.sleep(GAP)

    ready()
    while True:
        load()
        train()


def works_between_sleeps():
    ready()
    while True:
        time.sleep(0.03)
        copy.deepcopy([{"a": (1, [2.0, {3}])} for _ in range(150)])


def computes():
    ready()
    total = 0
    while True:
        for number in range(10**6):
            total += number * number


# These never move again.


def polls_amid_heartbeats():
    import instrument

    log, (end, _) = open("log", "w"), connection()  # noqa: SIM115

    def beat():
        with instrument.profile("beat"):
            print("alive", file=log, flush=True)
            end.send(b"x")

    def clean_up(*_):
        with instrument.profile("checkpoint"):
            for _ in range(10):
                print("saving", file=log, flush=True)
                time.sleep(GAP)
        sys.exit(0)

    signal.signal(signal.SIGTERM, clean_up)
    in_the_background(every_so_often, beat)
    in_the_background(every_so_often, lambda: subprocess.run(["true"], check=True))
    child = subprocess.Popen([sys.executable, __file__, "polls_for_a_file"])
    child.wait(timeout=600)


def starves():
    import instrument

    with instrument.profile("job"):
        for _ in range(20_000):
            with instrument.profile("step"):
                pass
        in_the_background(every_so_often, lambda: subprocess.run(["true"], check=True))
        time.sleep(0.5)
        ready()
        queue.Queue().get()


def polls_for_a_file():
    def is_done():
        return os.path.exists("done")

    ready()
    while not is_done():
        time.sleep(0.1)


def spins():
    done = False
    ready()
    while not done:
        pass


def awaits_for_ever():
    async def tick():
        while True:
            await asyncio.sleep(0.1)

    async def beat():
        while True:
            await asyncio.sleep(GAP)
            os.write(log, b"alive")

    async def consume():
        await asyncio.Queue().get()

    async def amid_a_heartbeat():
        beating = asyncio.create_task(beat())
        await consume()
        beating.cancel()

    async def beside_a_timer():
        await asyncio.gather(consume(), tick())

    log = os.open(os.devnull, os.O_WRONLY)
    in_the_background(asyncio.run, beside_a_timer())
    ready()
    asyncio.run(amid_a_heartbeat())


def waits_and_exits():
    ready()
    sys.stdin.read(1)


globals()[sys.argv[1]]()
