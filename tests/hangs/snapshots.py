"""Builds the snapshot of a stall by hand, so that a test controls every fact in it."""

from instrument._analysis import stalls
from instrument._findings import stalls as words
from instrument._recording.movement.pauses import Pause, PausedProcess, PausedThread, Snapshot
from instrument._recording.stacks.places import MAIN, OTHER
from instrument._remote.states import Action, Cause, State

LIBRARY, INSTALLED = "/usr/lib/python3.12/", "/venv/lib/python3.12/site-packages/"
START = 1_700_000_000 * 10**9


def own(name, line=8):
    return [(name, "train.py", line, 1)]


def standard(file, *names):
    return [(name, LIBRARY + file, 100, 90) for name in names]


def installed(file, *names):
    return [(name, INSTALLED + file, 100, 90) for name in names]


LOCK, TIMED_LOCK = Cause(State.LOCK), Cause(State.LOCK, action=Action.TIME_OUT)
CPU, SLEEP = Cause(State.CPU), Cause(State.SLEEP)
BACKWARD = installed("torch/_tensor.py", "Tensor.backward") + own("train", 20)
JOIN = standard("threading.py", "Thread._wait_for_tstate_lock", "Thread.join")
QUEUE_GET = standard("threading.py", "Condition.wait") + standard("queue.py", "Queue.get")
EVENT_WAIT = standard("threading.py", "Condition.wait", "Event.wait")


def reading(address, *pids):
    return Cause(State.SOCKET, address, pids, Action.READ)


def pipe(action, name, *pids):
    return Cause(State.PIPE, name, pids, Action(action))


def child(name, *pids):
    return Cause(State.CHILD, name, pids)


def poll(pid):
    return Cause(State.SLEEP, None, (pid,))


class Scene:
    def __init__(self, folder):
        self._folder, self._processes, self._threads = str(folder), {}, []

    def process(self, pid, stack, cause, *, parent=None, rank=None, host="node1", since=0, stopped=False):
        """A Python process, with its main thread. `since` is in seconds from the start of the pause."""
        cores = float(cause == CPU)
        self._processes[pid] = PausedProcess(host, host, pid, parent, rank, "train.py", True, cores, stopped)
        self.thread(pid, stack, cause, since=since, role=MAIN)

    def program(self, pid, name, cause, parent=None):
        self._processes[pid] = PausedProcess("node1", "node1", pid, parent, None, name, False, 0.0, cause=cause)

    def thread(self, pid, stack, cause, *, since=0, role=OTHER, woke=False):
        frames, moment, ident = (*stack, (role, "", 0, 0)), START + int(since * 1e9), len(self._threads)
        process, cores = self._processes[pid], float(cause == CPU)
        self._threads.append(PausedThread(process, ident, ident, role == MAIN, frames, cause, moment, cores, woke))

    def ranks(self, count, stack, cause, odd=None):
        """Under a launcher. `odd` has the stack and cause of those that differ. Rank N has the pid 100 + N."""
        self.process(1, installed("torch/distributed/run.py", "main"), poll(1))
        for rank in range(count):
            self.process(100 + rank, *(odd or {}).get(rank, (stack, cause)), parent=1, rank=rank)

    def snapshot(self):
        return Snapshot(tuple(self._processes.values()), tuple(self._threads))

    def explain(self, *, ended=False):
        pause = Pause(START, START + 21_600 * 10**9, 21_600.0, ended, read_snapshot=self.snapshot)
        return stalls.explain(pause, self._folder)

    def first(self):
        """The pid and the function of the likeliest cause."""
        party = self.explain().groups[0].parties[0]
        return party.process.facts.pid, party.place.frame[0]

    def lines(self, **options):
        found = words.finding(self.explain(**options))
        return [found.title, *found.evidence]

    def text(self):
        return " ".join(self.lines())
