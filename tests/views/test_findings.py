"""The terminal and the page say the same things about a run."""

import html
import re

import pytest

from tests.journal.test_format_1_stored import restore
from tests.missing import need_module


def drawn(page, style):
    """The text of the paragraphs of that class."""
    found = re.findall(f'<p class="{style}">(.*?)</p>', page)
    return [" ".join(html.unescape(re.sub("</?code>", "", each)).split()) for each in found]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("stacks", ["Most time: 51% at compute", "Memory grew by about 116 MiB", "Next time, request 256 MiB"]),
        ("out-of-memory", ["Out of memory in job.py/job/fit", "In fit: 67% job.py:34"]),
        ("failed", ["Failed in job.py"]),
        ("folded", ["Most time: 97% at steps", "In log: 100% steps", "The totals cover the whole run."]),
    ],
)
def test_the_page_has_the_terminals_findings_and_figures_in_the_same_words_and_order(job, name, expected):
    need_module("plotly")
    restore(job, name)
    terminal = " ".join(job.cli("report", "--full").stdout.split())
    job.cli("report", "--html", "report.html")
    page = (job.folder / "report.html").read_text("utf-8").partition("<script")[0]
    titles, lines = (drawn(page, style) for style in ("title", "(?:title|evidence|remedy|background)"))
    assert [start for start in expected if not any(each.startswith(start) for each in titles)] == []
    assert [each for each in lines if each not in terminal] == []
    opening = drawn(page.partition('class="tiles"')[0], "title")
    short = " ".join(job.cli("report").stdout.split())
    assert opening and sorted(opening, key=short.index) == opening
    tiles = dict(re.findall(r'class="tile"><span>([^<]+)</span><b>([^<]+)</b>', page))
    assert "Took" in tiles
    assert [name for name, value in tiles.items() if f"{name} {value}".lower() not in terminal.lower()] == []
