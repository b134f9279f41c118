"""Who is named as the cause of a stall, and in which words, given its snapshot."""

import random
import re

import pytest

from instrument._remote.states import Action, Cause, State
from tests.hangs.snapshots import (
    BACKWARD,
    CPU,
    EVENT_WAIT,
    JOIN,
    LOCK,
    QUEUE_GET,
    SLEEP,
    TIMED_LOCK,
    Scene,
    child,
    installed,
    own,
    pipe,
    poll,
    reading,
    standard,
)

LISTENING = Cause(State.SOCKET, "a connection to 0.0.0.0:8000")
CALLED_HUNG = re.compile(r"\bhung\b|\bhang|deadlock")
WORKER = standard("multiprocessing/process.py", "BaseProcess._bootstrap")


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


# Ranks


@pytest.mark.parametrize("count", [64, 500])
def test_the_verdict_for_many_ranks_is_three_lines(scene, count):
    scene.ranks(count, BACKWARD, LOCK, {1: (own("read_shard"), reading("127.0.0.1:9000"))})
    assert scene.lines() == [
        "Nothing moved for the last 6h 00m. Rank 1 has been in read_shard (train.py:8), reading from 127.0.0.1:9000.",
        f"Ranks 0 and 2 to {count - 1} wait in train (train.py:20) → Tensor.backward.",
        "Rank 1 is pid 101 on node1.",
    ]
    assert [len(group.parties) for group in scene.explain().groups] == [1, count - 1, 1]


def test_ranks_that_are_all_somewhere_else_still_fit_a_screen(scene):
    scene.ranks(64, BACKWARD, LOCK, {rank: (own("step", rank), LOCK) for rank in range(64)})
    assert len(scene.lines()) <= 8 and "58 more wait elsewhere" in scene.text()


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize("others", [(BACKWARD, LOCK), (BACKWARD, CPU), (own("barrier"), poll(0))], ids=str)
@pytest.mark.parametrize(
    "odd", [(own("odd"), cause) for cause in (LOCK, SLEEP, CPU, reading("db:5432"))] + [(QUEUE_GET + own("odd"), LOCK)]
)
def test_the_odd_rank_is_named_whether_the_others_sleep_spin_or_poll(scene, count, others, odd):
    scene.ranks(count, *others, {1: odd})
    assert scene.first() == (101, "odd")


def test_most_ranks_are_the_cause_if_they_wait_on_the_outside_and_the_rest_in_a_library(scene):
    scene.ranks(8, own("read_shard"), reading("db:5432"), {3: (BACKWARD, LOCK)})
    assert "Ranks 0 to 2 and 4 to 7 have been in read_shard" in scene.lines()[0]


def test_of_ranks_with_equal_stacks_the_one_that_stopped_first_stands_for_them(scene):
    for rank, since in enumerate([0, -30, -1]):
        scene.process(100 + rank, BACKWARD, LOCK, rank=rank, since=since)
    assert scene.first() == (101, "train")


def test_a_stopped_rank_is_named_though_its_stack_is_the_same(scene):
    scene.ranks(4, BACKWARD, LOCK)
    scene.process(104, BACKWARD, Cause(State.OTHER, "SIGCONT"), parent=1, rank=4, stopped=True)
    assert "Rank 4 has been in train (train.py:20) → Tensor.backward, stopped by a signal" in scene.lines()[0]


def test_a_ranks_stuck_worker_comes_before_its_rank_and_that_before_the_others(scene):
    loading = installed("torch/utils/data/dataloader.py", "_get_data")
    scene.ranks(4, BACKWARD, LOCK, {2: (loading + own("train", 19), pipe("read", "train.py", 200, 201))})
    scene.process(200, loading + WORKER, pipe("read", "train.py", 102), parent=102, rank=2)
    scene.process(201, own("__getitem__") + WORKER, Cause(State.DISK, "/nfs/7", (), Action.READ), parent=102, rank=2)
    first, second, third = scene.lines()
    assert first.endswith("A worker (pid 201) of rank 2 has been in __getitem__ (train.py:8), reading from /nfs/7.")
    assert second.startswith("Rank 2 is in train (train.py:19)") and third.startswith("Ranks 0, 1 and 3 wait")


def test_ranks_that_wait_on_sockets_are_followed_to_the_one_that_is_stuck(scene):
    odd = {0: (own("gather"), reading("127.0.0.1:41000", 102)), 2: (own("odd"), poll(102))}
    scene.ranks(4, own("send"), reading("127.0.0.1:29500", 100), odd)
    assert scene.first() == (102, "odd")


def test_a_silent_socket_that_the_ranks_inherited_from_their_driver_does_not_make_them_the_cause(scene):
    scene.process(1, own("drive"), child("train.py", 100))
    scene.process(100, own("barrier"), poll(100), parent=1, rank=0)
    scene.process(101, own("read_shard"), reading("127.0.0.1:9000", 1, 100), parent=1, rank=1)
    assert [group.parties[0].process.facts.pid for group in scene.explain().groups] == [101, 100, 1]


def test_the_odd_one_among_workers_that_have_no_rank_is_named(scene):
    scene.process(1, own("main"), child("train.py", 2))
    for pid in (2, 3):
        scene.process(pid, own("barrier") + own("work") + WORKER, CPU, parent=1)
    scene.process(4, QUEUE_GET + own("odd") + own("work") + WORKER, LOCK, parent=1)
    scene.process(5, own("monitor") + WORKER, SLEEP, parent=1)
    assert scene.first() == (4, "odd")


def test_a_launcher_that_has_the_rank_of_its_task_is_not_that_rank(scene):
    scene.process(1, installed("torch/distributed/run.py", "main"), poll(1), rank=0)
    scene.process(100, BACKWARD, LOCK, parent=1, rank=0)
    scene.process(101, own("read_shard"), SLEEP, parent=1, rank=1)
    assert scene.lines()[1] == "Rank 0 waits in train (train.py:20) → Tensor.backward."


# Chains and circles


def test_a_parent_that_waits_for_a_child_whose_pipe_it_should_read_is_a_deadlock(scene):
    scene.process(1, own("convert"), child("sh", 2))
    scene.program(2, "sh", child("seq", 3), parent=1)
    scene.program(3, "seq", pipe("write", "train.py", 1), parent=2)
    assert scene.lines() == [
        "Nothing moved for the last 6h 00m. The main thread has been in convert (train.py:8), waiting for sh.",
        "sh (pid 2) is waiting for seq.",
        "seq (pid 3) is writing to a full pipe that only train.py can read.",
        "Each waits for the next: a deadlock.",
    ]


def test_the_line_that_waits_for_an_idle_program_comes_before_it(scene):
    scene.process(1, own("download"), pipe("read", "curl", 2))
    scene.program(2, "curl", reading("10.0.0.7:443"), parent=1)
    assert scene.first() == (1, "download")
    assert scene.lines()[1:] == ["curl (pid 2) is reading from 10.0.0.7:443."]


def test_two_threads_on_locks_are_named_with_each_line_before_the_thread_that_joins_them(scene):
    scene.process(1, JOIN + own("main"), LOCK)
    scene.thread(1, own("heartbeat"), poll(1))
    scene.thread(1, own("deposit", 3), LOCK)
    scene.thread(1, own("withdraw", 9), LOCK)
    assert scene.lines() == [
        "Nothing moved for the last 6h 00m. A thread has been in deposit (train.py:3), waiting for a lock.",
        "A thread is in withdraw (train.py:9), waiting for a lock.",
        "Each waits for a lock that another may hold: probably a deadlock.",
        "The main thread waits in main (train.py:8) → Thread.join.",
    ]


def test_a_files_lock_is_followed_inside_the_run_and_its_holder_named_outside(scene):
    scene.process(1, own("save"), Cause(State.LOCK, "/data/.lock", (2,)))
    assert "waiting for a lock on /data/.lock, which pid 2 holds, outside this run." in scene.text()
    scene.process(2, own("upload"), reading("db:5432"), parent=1)
    assert scene.first() == (2, "upload") and "which pid 2 holds." in scene.text()


def test_workers_that_share_an_empty_queue_wait_for_the_parent_that_joins_them(scene):
    getting = standard("multiprocessing/queues.py", "Queue.get") + own("consume") + WORKER
    scene.process(1, own("main"), child("train.py", 3))
    scene.process(2, getting, pipe("read", "train.py", 1, 3), parent=1)
    scene.process(3, getting, LOCK, parent=1)
    assert scene.first() == (1, "main") and "deadlock" in scene.text()


def test_a_task_that_waits_for_its_own_pool_comes_before_the_thread_that_waits_for_it(scene):
    result = standard("threading.py", "Condition.wait") + standard("concurrent/futures/_base.py", "Future.result")
    scene.process(1, result + own("main"), LOCK)
    scene.thread(1, result + own("outer"), LOCK)
    assert scene.first() == (1, "outer") and scene.explain().is_hang


def test_a_task_that_a_library_runs_comes_before_the_line_that_called_the_library(scene):
    scene.process(1, QUEUE_GET + installed("dask/base.py", "compute") + own("main"), LOCK)
    scene.thread(1, QUEUE_GET + own("idle_consumer"), LOCK)
    scene.thread(1, EVENT_WAIT + own("load") + installed("dask/local.py", "execute_task"), LOCK)
    assert scene.first() == (1, "load")


def test_the_join_of_a_queue_comes_before_its_idle_consumers(scene):
    scene.process(
        1, standard("threading.py", "Condition.wait") + standard("queue.py", "Queue.join") + own("main"), LOCK
    )
    scene.thread(1, QUEUE_GET + own("consume"), LOCK)
    assert scene.first() == (1, "main")


def test_ranks_that_sleep_in_different_collectives_are_not_computing(scene):
    receiving = installed("torch/distributed/distributed_c10d.py", "recv") + own("gather")
    scene.ranks(2, BACKWARD, Cause(State.NATIVE), {1: (receiving, LOCK)})
    assert "The ranks are in different calls." in scene.text() and "core" not in scene.text()


def test_an_idle_pool_and_a_heartbeat_are_not_blamed_for_the_main_threads_wait(scene):
    scene.process(1, QUEUE_GET + own("collect"), LOCK)
    scene.thread(1, own("heartbeat"), poll(1))
    scene.thread(1, standard("multiprocessing/pool.py", "_handle_results"), pipe("read", "train.py", 2))
    scene.process(2, standard("multiprocessing/pool.py", "worker") + WORKER, pipe("read", "train.py", 1), parent=1)
    assert scene.first() == (1, "collect") and len(scene.lines()) == 1


# What it is called


@pytest.mark.parametrize(
    ("stack", "cause"),
    [
        (installed("numpy/linalg/_linalg.py", "svd") + own("fit"), CPU),
        (own("spin"), CPU),
        (own("rest"), SLEEP),
        (own("page_through"), poll(1)),
        (own("query"), LOCK),
        (own("fetch"), reading("db:5432")),
        (own("save"), Cause(State.DISK, "/nfs/model.pt", (), Action.WRITE)),
        (EVENT_WAIT + own("rest"), TIMED_LOCK),
        (BACKWARD, LOCK),
        (standard("asyncio/streams.py", "read") + own("fetch"), Cause(State.AWAIT, "127.0.0.1:9000", (1,))),
    ],
)
def test_a_wait_that_may_yet_end_gets_the_facts_and_is_not_called_hung(scene, stack, cause):
    scene.process(1, stack, cause)
    assert not scene.explain().is_hang and not CALLED_HUNG.search(scene.text())


def test_a_barrier_is_called_that(scene):
    scene.process(1, standard("threading.py", "Condition.wait", "Barrier.wait") + own("step"), LOCK)
    assert scene.lines()[0].endswith("step (train.py:8) → Barrier.wait, waiting at a barrier.")


def test_a_wait_on_a_queue_that_no_thread_can_fill_is_called_hung(scene):
    scene.process(1, QUEUE_GET + own("consume"), LOCK)
    assert scene.lines()[1] == "Nothing is left that could end this wait, so it has probably hung."


@pytest.mark.parametrize("main", [(JOIN + own("main"), LOCK), (EVENT_WAIT + own("main"), LOCK), (own("main"), poll(1))])
def test_a_server_in_a_thread_is_waiting(scene, main):
    scene.process(1, *main)
    scene.thread(1, standard("socketserver.py", "BaseServer.serve_forever"), LISTENING)
    assert scene.lines()[-1] == "It is an idle server, waiting for work."


def test_a_server_whose_handler_is_stuck_is_not_idle(scene):
    scene.process(1, standard("socketserver.py", "BaseServer.serve_forever") + own("main"), LISTENING)
    scene.thread(1, own("do_GET"), reading("db:5432"))
    assert scene.first() == (1, "do_GET") and "idle" not in scene.text()


def test_a_stall_from_which_the_run_recovered_is_in_the_past_and_never_called_hung(scene):
    scene.process(1, QUEUE_GET + own("consume"), LOCK)
    (title,) = scene.lines(ended=True)
    assert title.startswith("Nothing moved for 6h 00m, and then it went on. The main thread was in consume")
    assert not scene.explain(ended=True).is_hang


def test_a_stall_without_stacks_says_so(scene):
    assert scene.lines() == ["Nothing moved for the last 6h 00m. No stacks were recorded of it."]


@pytest.mark.parametrize("seed", range(5))
def test_any_snapshot_gives_a_short_printable_verdict_that_lists_each_thread_once(tmp_path, seed):
    chance = random.Random(seed)
    stacks = own("f\x1b[2J"), BACKWARD, JOIN + own("g"), QUEUE_GET + own("h"), JOIN, own("k") + WORKER

    def cause():
        pids = tuple(chance.sample(range(1, 9), chance.randrange(3)))
        name = chance.choice([None, "train.py", "a\n:1", "/x", "SIGCONT", LISTENING.waits_on])
        return Cause(chance.choice(list(State)), name, pids, chance.choice([None, *Action]))

    for _ in range(40):
        scene, threads = Scene(tmp_path), 0
        for pid in range(1, chance.randrange(2, 8)):
            parent = chance.randrange(8)
            if chance.random() < 0.2:
                scene.program(pid, "sh", chance.choice([None, cause()]), parent)
                continue
            scene.process(pid, chance.choice(stacks), cause(), parent=parent, rank=chance.choice([None, pid % 3]))
            others = chance.randrange(3)
            for _ in range(others):
                scene.thread(pid, chance.choice(stacks), cause())
            threads += 1 + others
        listed = [party for group in scene.explain().groups for party in group.parties if party.place]
        assert len(listed) == len(set(listed)) == threads
        assert len(scene.lines()) <= 10 and scene.text().isprintable()
