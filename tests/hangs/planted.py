"""planted.py KIND SEED: a job that hangs. The function that is to blame is always called `culprit`.

The seed chooses which rank or worker goes wrong, and which harmless threads run beside it.
"""

import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time

chance = random.Random(int(sys.argv[2]))


def planted():
    """Tells the test that the hang is about to begin."""
    os.close(os.open("planted", os.O_CREAT))


def start(target, *arguments, daemon=False):
    thread = threading.Thread(target=target, args=arguments, daemon=daemon)
    thread.start()
    return thread


def forking():
    import multiprocessing

    return multiprocessing.get_context("fork")


def wait_on_a_silent_peer():
    """The test listens there, and never answers."""
    peer = socket.create_connection(("127.0.0.1", int(os.environ["SILENT_PORT"])))
    planted()
    peer.recv(1)


def heartbeat():
    while True:
        time.sleep(0.5)


def serve_metrics():
    socket.create_server(("127.0.0.1", 0)).accept()


def add_decoys():
    for decoy in (heartbeat, serve_metrics):
        if chance.random() < 0.5:
            start(decoy, daemon=True)


# One process


def silent_peer():
    def culprit():
        wait_on_a_silent_peer()

    add_decoys()
    culprit()


def two_locks():
    first, second, both_hold_one = threading.Lock(), threading.Lock(), threading.Barrier(2, planted)

    def culprit(source, target):
        with source:
            both_hold_one.wait()
            with target:
                pass

    add_decoys()
    threads = start(culprit, first, second), start(culprit, second, first)
    for thread in threads:
        thread.join()


def joined_thread():
    def culprit():
        wait_on_a_silent_peer()

    add_decoys()
    start(culprit).join()


def lock_held_over_a_call():
    lock, is_held = threading.Lock(), threading.Event()

    def culprit():
        with lock:
            is_held.set()
            wait_on_a_silent_peer()

    add_decoys()
    start(culprit)
    is_held.wait()
    with lock:
        pass


def empty_queue():
    import queue

    def produce():
        culprit("raises")

    start(produce).join()
    queue.Queue().get()


def awaited_queue():
    import asyncio

    async def culprit(jobs):
        planted()
        await jobs.get()

    async def main():
        await asyncio.create_task(culprit(asyncio.Queue()))

    asyncio.run(main())


def named_pipe():
    def culprit():
        os.mkfifo("rows")
        planted()
        os.open("rows", os.O_RDONLY)

    add_decoys()
    culprit()


def lock_held_outside():
    import fcntl

    def culprit():
        descriptor = os.open("held.lock", os.O_RDWR)
        planted()
        fcntl.flock(descriptor, fcntl.LOCK_EX)

    add_decoys()
    culprit()


# Several processes


def full_pipe():
    def culprit():
        child = subprocess.Popen(["seq", "10000000"], stdout=subprocess.PIPE)
        planted()
        child.wait()

    culprit()


def join_before_get():
    def produce(results):
        results.put(bytes(1 << 20))

    def culprit():
        results = forking().Queue()
        child = forking().Process(target=produce, args=(results,))
        child.start()
        planted()
        child.join()
        results.get()

    culprit()


def lock_held_by_a_child():
    import fcntl

    descriptor, is_held = os.open("shared.lock", os.O_CREAT | os.O_RDWR), forking().Event()

    def culprit():
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        is_held.set()
        wait_on_a_silent_peer()

    forking().Process(target=culprit).start()
    is_held.wait()
    fcntl.lockf(descriptor, fcntl.LOCK_EX)


BAD = chance.randrange(4)


def culprit(fault):
    if fault == "stuck":
        wait_on_a_silent_peer()
    # It stays until the test has seen its stack recorded.
    os.close(os.open("doomed", os.O_CREAT))
    while not os.path.exists("seen"):
        time.sleep(0.1)
    planted()
    if fault == "raises":
        raise ValueError("bad row")
    os.kill(os.getpid(), signal.SIGKILL if fault == "lost" else signal.SIGSTOP)


def task(fault, item):
    if item == BAD:
        culprit(fault)


def lost_worker():
    forking().Pool(2).starmap(task, [("lost", item) for item in range(4)])


def stopped_worker():
    forking().Pool(2).starmap(task, [("stopped", item) for item in range(4)])


def stuck_worker():
    from concurrent.futures import ProcessPoolExecutor

    list(ProcessPoolExecutor(2, forking()).map(task, ["stuck"] * 4, range(4)))


def stuck_loader():
    from torch.utils.data import DataLoader

    class Rows:
        def __len__(self):
            return 4

        def __getitem__(self, item):
            task("stuck", item)
            return item

    for _ in DataLoader(Rows(), num_workers=2, multiprocessing_context="fork"):
        pass


# Ranks


def rank_and_count():
    names = ("RANK", "WORLD_SIZE") if "RANK" in os.environ else ("SLURM_PROCID", "SLURM_NTASKS")
    return (int(os.environ[name]) for name in names)


def barrier(rank, count):
    os.close(os.open(f"arrived-{rank}", os.O_CREAT))
    while not all(os.path.exists(f"arrived-{each}") for each in range(count)):
        time.sleep(0.2)


def odd_rank():
    def culprit():
        lock = threading.Lock()
        planted()
        with lock, lock:
            pass

    rank, count = rank_and_count()
    if rank == BAD % count:
        culprit()
    barrier(rank, count)


def rank_that_left():
    rank, count = rank_and_count()
    if rank == BAD % count:
        culprit("lost")
    barrier(rank, count)


def training():
    import torch
    import torch.distributed as dist

    def read_shard(step):
        if dist.get_rank() == BAD % dist.get_world_size() and step == 5:
            culprit("stuck")
        return torch.randn(8, 64)

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 2))
    for step in range(10):
        model(read_shard(step)).pow(2).mean().backward()


# These are healthy.


def slow_feed():
    rows = subprocess.Popen(["sh", "-c", "while sleep 0.3; do echo row; done"], stdout=subprocess.PIPE).stdout
    for _ in rows:
        planted()


def idle_http_server():
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    server = ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler)
    planted()
    server.serve_forever()


def idle_asyncio_server():
    import asyncio

    async def main():
        async with await asyncio.start_server(lambda reader, writer: None, "127.0.0.1", 0):
            planted()
            await asyncio.Event().wait()

    asyncio.run(main())


globals()[sys.argv[1]]()
