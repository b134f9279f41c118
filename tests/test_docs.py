"""The manual's links lead somewhere, it names what exists, and its examples run."""

import argparse
import importlib.util
import os
import re
import sys

import pytest

import instrument
from instrument import _cli, _settings
from instrument._remote import access
from tests.components.deadline import wait_until
from tests.jobs import ROOT, MiB

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    """A page without its blocks of code, in which a comment would look like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(name):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / name).read_text("utf-8"), re.MULTILINE | re.DOTALL))


def transcript(name):
    """Each command of a page's console blocks, with the output shown for it."""
    blocks = re.findall(r"^```console\n(.*?)^```", (ROOT / name).read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks), re.MULTILINE)


def flags_of(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"instrument._cli.{command}").add_arguments(parser)
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", parser.format_help()))


def commands(page):
    """The words after `instrument`, wherever the page gives a command: in a shell's block, or inline."""
    blocks = re.findall(r"^```(?:sh|console)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).splitlines() + re.findall(r"`([^`]+)`", prose(page))
    found = [re.search(r"(?:^|^\$ |&& |=\S+ )instrument ([a-z][^#>|&]*)", line) for line in lines]
    return [match[1].split() for match in found if match]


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
            assert wording(paragraph.splitlines()[0]) in lines, printed
        return printed


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_every_command_in_the_manual_has_the_flags_that_it_is_given():
    known = {command: flags_of(command) for command in _cli.COMMANDS}
    unknown = []
    for page in PAGES:
        for command, *words in commands(page):
            for word in words:
                if command == "run" and (word in ("-m", "--") or word.endswith(".py")):
                    break  # The rest belongs to the job.
                if re.match(r"--?[a-z]", word) and word not in known[command]:
                    unknown.append(f"{page.name}: {command} {word}")
    assert unknown == []


def test_every_flag_setting_and_export_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/**/*.md"))
    flags = {flag for command in _cli.COMMANDS for flag in flags_of(command) if flag.startswith("--")}
    variables = {f"INSTRUMENT_{name.upper()}" for name in _settings.Settings._fields}
    assert (flags | variables | set(instrument.__all__)) - set(re.findall(r"[\w-]+", manual)) == set()


def test_the_files_that_the_page_for_developers_names_exist():
    folders = ("instrument", "tests", "tools", "benchmarks")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*")] + list(ROOT.iterdir())
    paths = "".join(f"{path.as_posix()}\n" for path in files)
    named = re.findall(r"`([\w/]+\.(?:py|c|h|js|css))`", prose(ROOT / "docs/development.md"))
    assert named and [name for name in named if f"/{name}\n" not in paths] == []


@pytest.mark.slow
def test_the_readmes_examples_give_the_rows_that_they_show(job):
    reader = Reader(job, "README.md")
    assert re.search(r"^squares.py:[345] ", reader.next(), re.MULTILINE)
    reader.next()
    assert list(job.report()) == ["build", "build/make rows", "build/compress"]
    assert job.report()["build"]["usage"]["peak_memory"] > 100 * MiB
    assert reader.steps == []


@pytest.mark.slow
def test_the_guide_to_a_slow_job_finds_the_line_and_the_call(job):
    reader = Reader(job, "docs/guides/slow.md")
    printed = reader.next()
    assert "\nunique (orders.py:10) " in printed
    # Stacks that are blind in part give no verdict.
    assert ("Most time: " in printed) == ("INSTRUMENT_STACKS" not in reader.env)
    reader.next()
    # On a crowded machine another call can be held up for longer, but this one is always among the slow.
    assert "page=7" in reader.type("instrument spans --under fetch --slowest 10")
    assert reader.steps == []

    further = re.findall(r"^\| .* \| `(instrument [^`]*)`", prose(ROOT / "docs/guides/slow.md"), re.MULTILINE)
    assert further
    for command in further:
        if "--html" not in command or importlib.util.find_spec("plotly"):
            reader.type(command)


@pytest.mark.soak
def test_the_guide_to_deaths_finds_the_hang_and_the_leak(job):
    reader = Reader(job, "docs/guides/died.md")
    assert "The main thread has been in export (hang.py:6)" in " ".join(reader.next(status=124).split())
    assert "export (hang.py:6)" in reader.next()
    # On a crowded machine it may be stopped before it was first looked at, so only the opening is compared.
    assert "Nothing moved" not in reader.next(status=124)
    assert re.search(r"memory still held: about [\d.]+ MiB at leak.py:[89]", reader.next(status=124))
    assert reader.steps == []


@pytest.mark.slow
def test_the_guide_to_deaths_looks_at_a_job_by_its_pid(job):
    if access.why_no_reader() or access.ptrace_scope() > 0:
        pytest.skip("another process's stacks cannot be read here")
    reader = Reader(job, "docs/guides/died.md")
    (block,) = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/guides/died.md").read_text("utf-8"), re.MULTILINE | re.S)
    hanging = job.spawn([sys.executable, "hang.py"])
    top, attach = re.sub(r"\b\d{3,}\b", str(hanging.pid), block).replace("30s", "1s").splitlines()
    try:
        wait_until(lambda: "export (hang.py:6)" in reader.type(top, None), "the job to hang")
        assert "Run " in reader.type(attach)
    finally:
        # Its child then finds the pipe closed, and ends too.
        hanging.kill()
        hanging.wait()


def test_the_guides_show_no_program_or_command_that_is_not_run():
    """`Reader` runs the scripts that have a name, and the commands of console blocks."""
    for page in (ROOT / "docs/guides").glob("*.md"):
        text = page.read_text("utf-8")
        assert not re.search(r"^```python\n(?!# \w+\.py\n)", text, re.MULTILINE), page.name
        assert "```sh" not in text or page.name == "died.md", page.name


@pytest.mark.slow
def test_the_guide_to_requests_covers_both_workers(job):
    reader = Reader(job, "docs/guides/request.md")
    mebibytes = int(re.search(r"request (\d+) MiB", reader.next())[1])
    assert 300 * 1.25 < mebibytes < 1000
    assert f"--mem={mebibytes}M" in reader.next()
    assert re.search("nightly +finished", reader.next())
    assert reader.steps == []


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
    assert reader.steps == []


@pytest.mark.parametrize(("page", "span"), [("api", "step"), ("usage", "sort"), ("sampler", "spike"), ("gpu", "train")])
def test_the_examples_run(job, page, span):
    assert span in {each.name for each in job.record(examples(f"docs/{page}.md")).spans}
