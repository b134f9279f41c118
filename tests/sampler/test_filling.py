"""The sampler keeps out of the way of an OOM kill, and only of that. The race itself is too rare for a test to see."""

import pytest

from instrument._sampler.filling import FillForecast
from tests.jobs import MiB


@pytest.mark.parametrize(
    ("limit", "readings", "asked_after", "holds_back"),
    [
        pytest.param(1000, [950, 970], 0, True, id="30 ms from the limit"),
        pytest.param(1000, [500, 520], 0, False, id="half a second from it"),
        pytest.param(1000, [500, 520], 0.45, True, id="the same, with no look since"),
        pytest.param(64_000, [63_480, 63_500], 0, True, id="so large that a sample takes as long"),
        pytest.param(1000, [980, 1000, 999], 0.1, True, id="while the victim dies"),
        pytest.param(1000, [980, 1000, 100], 0, False, id="after the kill"),
        pytest.param(1000, [950, 970, 970], 0.3, False, id="it levelled off"),
        pytest.param(1000, [999, 999], 0, False, id="level just under the limit"),
        pytest.param(1000, [999], 0, False, id="first seen there"),
    ],
)
def test_samples_are_held_back_only_around_a_kill(limit, readings, asked_after, holds_back):
    forecast = FillForecast(limit * MiB)
    for number, used in enumerate(readings):
        now = 0.02 * number
        forecast.note(now, used * MiB)
    assert forecast.is_about_to_fill(now + asked_after) == holds_back
