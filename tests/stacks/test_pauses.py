"""The rule that makes a pause a stall, on logs whose content the test controls."""

import json
import random
import time

import pytest

from instrument._journal import layout, movement
from instrument._journal.movement import HostPause, MovementLog
from instrument._recording.movement import timeline

SECOND = 1_000_000_000
HOUR = 3600


class Hosts:
    """Times are seconds before now, so that the logs are those of a live run."""

    def __init__(self, folder):
        self.folder, self.now = str(folder), time.time_ns()

    def at(self, ago):
        return self.now - round(ago * SECOND)

    def pause(self, start, end, *gaps):
        return HostPause(self.at(start), self.at(end), tuple((self.at(a), self.at(b)) for a, b in gaps))

    def write(self, space, *pauses, began=24 * HOUR, finished=False, unread=None):
        log = MovementLog(self.folder, space, self.at(began))
        *earlier, current = (self.pause(*each) for each in pauses)
        for pause in (*earlier, current):
            log.write_snapshot(pause, snapshot(space, pause))
            if pause is not current:
                log.add(pause)
        log.write(current, unread, finished=finished)

    def look(self):
        return timeline.look(self.folder)


def snapshot(host, pause):
    thread = {"ident": 1, "native": 7, "main": True, "since": pause.start, "cores": 0, "cores_in_life": 0}
    thread |= {"woke": False, "place": [0, ["socket", "127.0.0.1:9000", []]], "awaits": []}
    process = {"pid": 7, "parent": 1, "rank": 1, "program": "train.py", "python": True, "cores": 0, "stopped": False}
    process |= {"cause": None, "threads": [thread]}
    return {"host": host, "frames": [["read_shard", "train.py", 8, 5]], "stacks": [[0]], "processes": [process]}


@pytest.fixture
def hosts(tmp_path):
    return Hosts(tmp_path)


@pytest.mark.parametrize(
    ("pauses", "stalls"),
    [
        ([(4.9, 0)], []),
        ([(5, 0)], [(5, False)]),
        ([(100, 97), (14, 0)], []),
        ([(100, 97), (15, 0)], [(15, False)]),
        ([(100, 41), (0, 0)], []),
        ([(100, 40), (0, 0)], [(60, True)]),
        ([(200, 187), (100, 40), (0, 0)], []),
        ([(1000, 900), (500, 0)], [(100, True), (500, False)]),
    ],
)
def test_a_stall_lasts_5_s_and_five_times_any_earlier_pause_or_a_minute_if_it_ended(hosts, pauses, stalls):
    hosts.write("a", *pauses)
    assert [(stall.duration, stall.ended) for stall in hosts.look().stalls] == stalls


def test_time_in_which_the_job_was_suspended_is_left_out(hosts):
    hosts.write("a", (HOUR, 0, (HOUR - 1, 2)))
    found = hosts.look()
    assert not found.stalls and found.last_pause.duration == 3


def test_a_run_moves_while_any_host_does(hosts):
    hosts.write("a", (HOUR, 0))
    hosts.write("b", (0.2, 0))
    assert not hosts.look().stalls and hosts.look().last_pause.duration == 0.2


def test_a_stall_begins_when_the_last_host_stops_and_has_the_threads_of_all(hosts):
    hosts.write("a", (5000, 4000), (HOUR, 0))  # Its earlier pause was none of the run's, since the other moved.
    hosts.write("b", (600, 0))
    stall = hosts.look().stall
    assert (stall.start_time, stall.duration, stall.longest_earlier) == (hosts.at(600), 600, 0)
    assert [thread.process.host for thread in stall.snapshot.threads] == ["a", "b"]
    assert stall.snapshot.threads[0].stack[0] == ("read_shard", "train.py", 8, 5)


def test_one_suspended_host_stalls_the_others(hosts):
    hosts.write("a", (60, 0, (60, 0)))
    hosts.write("b", (60, 0))
    assert hosts.look().stall.duration == 60


def test_a_host_that_has_finished_holds_nothing_up(hosts):
    hosts.write("a", (HOUR, HOUR), finished=True)
    hosts.write("b", (600, 0))
    assert hosts.look().stall.duration == 600


def test_a_host_whose_clock_is_known_to_be_ahead_is_set_right(hosts):
    hosts.write("a", (600 - HOUR, -HOUR))
    layout.write_json(layout.clock_path(hosts.folder, "a"), {"ahead": HOUR * SECOND})
    stall = hosts.look().stall
    assert stall.start_time == stall.snapshot.threads[0].since == hosts.at(600)


@pytest.mark.parametrize("other", ["silent", "unrecorded", "unread"])
def test_without_evidence_from_one_host_it_is_not_known(hosts, tmp_path, other):
    hosts.write("a", (HOUR, 0))
    if other == "silent":
        hosts.write("b", (600, 600))
    elif other == "unread":
        hosts.write("b", (0, 0), unread="train.py")
    else:
        (tmp_path / "processes.b.jsonl").touch()
    found = hosts.look()
    assert found.not_known and not found.stalls and found.last_pause is None


def test_a_job_that_is_only_a_client_of_work_elsewhere_is_not_known_to_stall(hosts, tmp_path):
    hosts.write("a", (HOUR, 0))
    (path,) = tmp_path.glob("snapshot.*")
    stored = json.loads(path.read_text())
    stored["processes"][0] |= {"program": "srun", "python": False, "threads": []}
    path.write_text(json.dumps(stored))
    assert "srun" in hosts.look().not_known and not hosts.look().stalls


def test_a_run_of_any_length_keeps_a_small_log_with_its_longest_pauses(hosts, tmp_path):
    log, at = MovementLog(hosts.folder, "a", hosts.at(30 * HOUR)), 30 * HOUR
    for length in [*[2] * 150, 6 * HOUR, *[2] * 150]:
        pause, at = hosts.pause(at, at - length), at - length - 60
        log.write_snapshot(pause, snapshot("a", pause))
        log.add(pause)
        log.write(hosts.pause(at + 1, at + 1), None, finished=False)
    log.write(hosts.pause(0, 0), None, finished=False)
    files = list(tmp_path.iterdir())
    assert len(files) <= 12 and sum(path.stat().st_size for path in files) < 64 << 10
    assert all(layout.FILE_OF_A_RUN.fullmatch(path.name) for path in files)
    (stall,) = hosts.look().stalls
    assert stall.duration == 6 * HOUR and stall.longest_earlier == 2 and stall.snapshot.threads


def test_a_pause_that_is_suspended_again_and_again_stays_bounded_and_is_never_overstated():
    pause = HostPause(1, 1)
    for _ in range(1000):
        pause = pause._replace(end=pause.end + SECOND).with_gap_until(pause.end + 2 * SECOND)
    assert len(pause.gaps) <= 32 and 0 < pause.still_ns <= 1000 * SECOND


def mutated(value, rng):
    if rng.random() < 0.06:
        return rng.choice([None, -1, 0, 1 << 70, 0.5, 1e999, "x", "\ud800", [], [[]], {}, True])
    if isinstance(value, dict):
        return {key: mutated(each, rng) for key, each in value.items()}
    return [mutated(each, rng) for each in value] if isinstance(value, list) else value


def test_damaged_files_give_less_and_never_an_error(hosts, tmp_path):
    hosts.write("a", (1000, 900, (950, 940)), (500, 0, (400, 300)))
    whole = {path: list(map(json.loads, path.read_text().splitlines())) for path in tmp_path.iterdir()}
    rng = random.Random(27)
    for _ in range(60):
        for path, lines in whole.items():
            text = "\n".join(json.dumps(mutated(line, rng)) for line in lines)
            path.write_text(text[: rng.randrange(len(text))] if rng.random() < 0.1 else text)
        for stall in hosts.look().stalls:
            assert 0 < stall.duration <= (stall.end_time - stall.start_time) / SECOND
            assert all(thread.stack for thread in stall.snapshot.threads)
        assert len(movement.read(hosts.folder)) <= 1
