"""The manual's links lead somewhere, and its examples run."""

import os
import re
import sys

import pytest

from instrument._remote import access
from tests.components.deadline import wait_until
from tests.jobs import ROOT, MiB

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(name):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / name).read_text("utf-8"), re.MULTILINE | re.DOTALL))


def transcript(name):
    """Each command of a page's console blocks, with the output shown for it."""
    blocks = re.findall(r"^```console\n(.*?)^```", (ROOT / name).read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks), re.MULTILINE)


def wording(line):
    """A line without what differs from run to run."""
    return re.sub(r"≥?\d[\w.:,-]*( (?:[KMG]iB|[mµn]?s|cores?)\b)?", "N", line).split()[:4]


class Reader:
    """Saves a page's scripts under the names in their first lines, and types its commands."""

    def __init__(self, job, name, endpoint=""):
        self.job, self.steps, self.endpoint, self.exports = job, transcript(name), endpoint, ""
        for script in re.findall(r"^# \w+\.py\n(?:(?!# \w+\.py).*\n)*", examples(name), re.MULTILINE):
            (job.folder / script.split()[1]).write_text(script)
        self.env = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
        if access.why_no_reader():
            self.env["INSTRUMENT_STACKS"] = "thread"

    def type(self, command, status=0):
        command = command.replace("http://localhost:4318", self.endpoint)
        done = self.job.command(["sh", "-c", f"exec 2>&1; {self.exports}{command}"], self.env, status)
        self.exports += f"{command}; " * command.startswith("export ")
        return done.stdout

    def next(self, status=0):
        """Run the next command. Each paragraph that the page shows must open as one of its output does."""
        command, shown = self.steps.pop(0)
        printed = self.type(command, status)
        lines = list(map(wording, printed.splitlines()))
        for paragraph in filter(None, shown.split("\n\n")):
            # Stacks that are blind in part give no verdict, and which line wins differs from run to run.
            assert paragraph.startswith("Most time") or wording(paragraph.splitlines()[0]) in lines, printed
        return printed


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.slow
def test_the_readmes_examples_give_the_rows_that_they_show(job):
    reader = Reader(job, "README.md")
    assert re.search(r"^squares.py:[345] ", reader.next(), re.MULTILINE)
    reader.next()
    assert list(job.report()) == ["build", "build/make rows", "build/compress"]
    assert job.report()["build"]["usage"]["peak_memory"] > 200 * MiB


@pytest.mark.slow
def test_the_guide_to_a_slow_job_finds_the_line_and_the_call(job):
    reader = Reader(job, "docs/guides/slow.md")
    printed = reader.next()
    assert "\nunique (orders.py:10) " in printed
    # Stacks that are blind in part give no verdict.
    assert printed.splitlines()[2].startswith("Most time: ") == ("INSTRUMENT_STACKS" not in reader.env)
    assert "page=7" in reader.next()


@pytest.mark.slow
def test_the_guide_to_deaths_finds_the_leak_and_the_hang(job):
    reader = Reader(job, "docs/guides/died.md")
    assert re.search(r"memory had grown by about [\d.]+ MiB at leak.py:[89]", reader.next(status=124))
    hanging = job.spawn(["instrument", "run", "-q", "hang.py"], reader.env)
    try:
        wait_until(lambda: "consume (hang.py:5)" in reader.type(reader.steps[0][0], None), "the job to hang")
        assert "waiting" in reader.next()
    finally:
        hanging.terminate()
        hanging.wait()


@pytest.mark.slow
def test_the_guide_to_requests_covers_both_workers(job):
    reader = Reader(job, "docs/guides/request.md")
    assert 300 * 1.25 < int(re.search(r"--mem=(\d+)M", reader.next())[1]) < 1000
    assert re.search("nightly +finished", reader.next())


@pytest.mark.slow
def test_the_guide_to_backends_delivers_both_runs_and_fails_the_slower(job, receiver):
    reader = Reader(job, "docs/guides/backend.md", receiver.endpoint)
    for _ in range(3):
        reader.next()
    assert receiver.names == ["transform"]
    reader.next()
    assert [span.resource["service.name"] for span in receiver.spans] == ["etl", "etl"]
    reader.next(), reader.next()
    assert "transform: time" in reader.next(status=1)


@pytest.mark.parametrize(("page", "span"), [("api", "wait for data"), ("sampler", "spike"), ("gpu", "train")])
def test_the_examples_run(job, page, span):
    assert span in {each.name for each in job.record(examples(f"docs/{page}.md")).spans}
