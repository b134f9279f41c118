"""The manual's links lead somewhere, and its examples run."""

import re

import pytest

from tests.jobs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(name):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / name).read_text("utf-8"), re.MULTILINE | re.DOTALL))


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
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_readmes_example_gives_the_rows_that_it_shows(job):
    job.record(examples("README.md"))
    assert list(job.report()) == ["build", "build/make rows", "build/compress"]
    assert job.report()["build"]["usage"]["peak_memory"] > 200 << 20


@pytest.mark.parametrize(("page", "span"), [("api", "wait for data"), ("sampler", "spike"), ("gpu", "train")])
def test_the_examples_run(job, page, span):
    assert span in {each.name for each in job.record(examples(f"docs/{page}.md")).spans}
