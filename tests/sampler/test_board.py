"""The board, from both of its sides."""

import pytest

from instrument._control.board import Board, GpuSeen, Seen


@pytest.fixture
def sides(tmp_path):
    return Board(str(tmp_path / "board"), create=True), Board(str(tmp_path / "board"), create=False)


def test_a_reused_slot_does_not_hand_on_the_last_tasks_answers(sides):
    program, sampler = sides
    slot = program.post(1, 0.1, False, b"first")
    (first,) = sampler.requests()
    gpu = GpuSeen(1 << 30, None, 2.5, 100, 7, 10, "why", ("GPU-a", "GPU-b"))
    sampler.answer(first, Seen(100, 2, 3))
    sampler.answer_gpu(first, gpu)
    assert program.withdraw(slot, 1) == Seen(100, 2, 3, gpu) and sampler.requests() == []
    assert program.post(2, 0.5, True, b"x" * 5000) == slot
    sampler.answer(first, Seen(200, 2, 3))
    assert [request[1:] for request in sampler.requests()] == [(2, 0.5, True, b"")]
    assert program.withdraw(slot, 2) is None


def test_each_task_in_a_slot_has_its_own_request(sides):
    program, sampler = sides
    asked = [(0.1, False, b"gpu"), (0.1, False, b"gpu"), (0.1, False, b""), (0.1, True, b""), (0.2, True, b"")]
    for task, request in enumerate(asked, 2**64 - 10):
        slot = program.post(task, *request)
        assert sampler.requests() == [(slot, task, *request)]
        program.withdraw(slot, task)


def test_a_list_of_devices_that_does_not_fit_is_not_taken_for_the_whole(sides):
    program, sampler = sides
    slots = [program.post(task, 0.1, False, b"") for task in range(1, 101)]
    devices = tuple(f"GPU-{index:036}" for index in range(56))
    for request in sampler.requests():
        sampler.answer(request, Seen(request.task, 0, 1))
        sampler.answer_gpu(request, GpuSeen(5, devices=devices))
    for task, slot in enumerate(slots, 1):
        seen = program.withdraw(slot, task)
        assert seen[:3] == (task, 0, 1) and seen.gpu.devices == (*devices[:12], "?")


def test_energy_runs_on_to_the_tasks_end_unless_the_readings_stopped():
    seen = GpuSeen(5, 0.5, 40, watts=100, read_at=7, good_until=10)
    assert seen.at(7.25)[:3] == (5, 0.5, 65) and seen.at(10.5)[:3] == (5, None, None)
