"""An unedited program whose event loop is idle in one way after another. It runs on every supported Python.

In each scene, all of the time belongs to the lines that end with the comment `# SCENE`, or else to that in
`fetch`. A scene lasts until a line comes on the standard input.
"""

import asyncio
import contextlib
import functools
import gc
import socket
import sys
import threading

FOR_EVER = 1e6
SCENES = []


def scene(function):
    SCENES.append(function.__name__)
    return function


async def heartbeat():
    await asyncio.sleep(FOR_EVER)


async def fetch():
    await asyncio.sleep(FOR_EVER)  # FETCH


@scene
async def gathered():
    async def page():
        await fetch()

    await asyncio.gather(asyncio.gather(page(), page()), page(), asyncio.sleep(0))


@scene
async def task():
    await asyncio.create_task(fetch())


@scene
async def wait_for():
    await asyncio.wait_for(fetch(), FOR_EVER)


@scene
async def wait():
    await asyncio.wait([asyncio.create_task(fetch()) for _ in range(3)])


@scene
async def shield():
    await asyncio.shield(fetch())


@scene
async def as_completed():
    for each in asyncio.as_completed([fetch(), fetch()]):
        await each


@scene
async def task_group():
    if sys.version_info < (3, 11):
        await fetch()
    async with asyncio.TaskGroup() as group:
        group.create_task(fetch())


@scene
async def async_generator():
    async def rows():
        yield await fetch()

    @contextlib.asynccontextmanager
    async def opened():
        async for row in rows():
            yield row

    async with opened():
        pass


@scene
async def awaitable_class():
    class Request:
        def __await__(self):
            return fetch().__await__()

    await Request()


@scene
async def library_only():
    await asyncio.gather(asyncio.sleep(FOR_EVER), asyncio.sleep(FOR_EVER))  # library_only


@scene
async def queue_workers():
    async def worker(queue):
        await queue.get()
        await fetch()

    queue = asyncio.Queue()
    queue.put_nowait(1)
    workers = [asyncio.create_task(worker(queue)) for _ in range(3)]
    await queue.join()
    return workers


@scene
async def global_event():
    global done

    async def worker():
        await fetch()
        done.set()

    done = asyncio.Event()
    working = asyncio.create_task(worker())
    await done.wait()
    return working


@scene
async def empty_queue():
    await asyncio.Queue().get()  # empty_queue


@scene
async def in_a_thread():
    release = threading.Event()
    try:
        await asyncio.to_thread(release.wait)  # in_a_thread
    finally:
        release.set()


@scene
async def server():
    async def handle(reader, writer):
        await reader.read()  # server

    listening = await asyncio.start_server(handle, "127.0.0.1", 0)
    with socket.create_connection(listening.sockets[0].getsockname()):
        await asyncio.Future()


async def through_anyio():
    """Not among the scenes, which need only the standard library."""
    import anyio

    async def get(port):
        async with await anyio.connect_tcp("127.0.0.1", port) as stream:
            await stream.receive()  # through_anyio

    with socket.create_server(("127.0.0.1", 0)) as listening:
        async with anyio.create_task_group() as group:  # through_anyio
            group.start_soon(get, listening.getsockname()[1])
            group.start_soon(anyio.sleep, FOR_EVER)
            group.start_soon(asyncio.Event().wait)  # Only waits to be woken.


@scene
async def semaphore():
    async def limited(slots):
        async with slots:
            await fetch()

    slots = asyncio.Semaphore(2)
    await asyncio.wait([asyncio.create_task(limited(slots)) for _ in range(2000)])


@scene
async def straggler():
    async def quick():
        pass

    await asyncio.gather(*(fetch() if number == 1234 else quick() for number in range(2000)))


async def play(name):
    """Beside each scene there is a task that nobody waits for."""
    loop, main = asyncio.get_running_loop(), asyncio.current_task()
    background = {asyncio.create_task(heartbeat())}
    next(iter(background)).add_done_callback(background.discard)
    loop.add_reader(0, lambda: (loop.remove_reader(0), sys.stdin.readline(), main.cancel()))
    loop.call_soon(functools.partial(print, name, flush=True))
    with contextlib.suppress(asyncio.CancelledError):
        await globals()[name]()


if __name__ == "__main__":
    for name in sys.argv[1:] or SCENES:
        asyncio.run(play(name))
        gc.collect()
