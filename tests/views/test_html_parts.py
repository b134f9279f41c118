"""Parts of the page that need no browser."""

import json
import random
import re

import pytest

from instrument._views.html import distinct
from tests.views.test_html import UNSAMPLED, write_report

NESTED = """
    import contextlib

    def load(n, inner, outer):
        with profile(outer[0]):
            try:
                with profile("read"), profile("parse"):
                    raise ValueError(inner.format(n))
            except ValueError as error:
                if outer[0] == "passed on":
                    raise
                if outer[0] == "in handling":
                    raise RuntimeError(outer[1].format(n))
                raise RuntimeError(outer[1].format(n)) from error

    for n in range(5):
        for inner, outer in [
            ("bad row", ("passed on", "")),
            ("bad row", ("wrapped", "file {}")),
            ("bad row {}", ("wrapped alike", "cannot load")),
            ("bad row {}", ("in handling", "file {}")),
        ]:
            with contextlib.suppress(Exception):
                load(n, inner, outer)
    # Two failures, since the second has nothing to do with the first.
    with contextlib.suppress(KeyError), profile("unrelated"):
        with contextlib.suppress(ValueError), profile("parse"):
            raise ValueError("bad row")
        raise KeyError("price")
"""


@pytest.mark.slow
def test_an_exception_counts_once_however_it_leaves_the_spans_around_it(job):
    job.run(NESTED, UNSAMPLED)
    failures = json.loads(job.cli("report", "--json").stdout)["failures"]
    assert sum(failure["count"] for failure in failures) == 22
    assert {failure["type"] for failure in failures} == {"ValueError", "KeyError"}
    page = write_report(job).read_text("utf-8")
    (listed,) = re.findall(r'<section id="failures".*?</section>', page)
    assert ">22 failures<" in page and listed.count("<li>") == 22


def test_different_names_never_look_the_same_and_stay_short():
    chance = random.Random(29)
    for _ in range(200):
        letters = chance.choices("ab/\n", k=chance.randrange(1, 400))
        names = set()
        for _ in range(30):
            letters[chance.randrange(len(letters))] = chance.choice("abc")
            names.add("".join(letters))
        shown = distinct.shorten(sorted(names), 80)
        assert len(set(shown.values())) == len(names)
        assert all(short.isprintable() and len(short) < 180 for short in shown.values())


def test_a_long_name_keeps_its_ends_and_the_places_at_which_it_differs():
    names = [f"start{'-' * 90}day={day}{'-' * 90}shard={shard}{'-' * 90}end" for day in (1, 2) for shard in (1, 2)]
    found = [re.sub("[-…]+", " ", short) for short in distinct.shorten(names, 80).values()]
    assert found == [f"start day={day} shard={shard} end" for day in (1, 2) for shard in (1, 2)]
