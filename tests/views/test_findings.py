"""The terminal and the page say the same things about a run."""

import html
import re

import pytest

from tests.journal.test_format_1_stored import restore
from tests.missing import need_module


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
def test_each_finding_on_the_page_is_in_the_terminal_in_the_same_words(job, name, expected):
    need_module("plotly")
    restore(job, name)
    terminal = " ".join(job.cli("report", "--full").stdout.split())
    job.cli("report", "--html", "report.html")
    page = (job.folder / "report.html").read_text("utf-8").partition("<script")[0]
    drawn = re.findall(r'(?:class="(?:answer|remark|caveat)">|class="(?:death|caveat)"><b>|<li><b>)([^<]+)', page)
    findings = list(map(html.unescape, drawn))
    assert [start for start in expected if not any(each.startswith(start) for each in findings)] == []
    assert [each for each in findings if each not in terminal] == []
