"""The HTML report and the notebook display, in a real browser where it matters."""

import json
import re
import signal
import sys
from itertools import pairwise

import pytest

from instrument import _units as units
from instrument._analysis.summary import summarize
from instrument._recording.run import Run
from instrument._views.layout import bars
from tests.components.browser import open_page
from tests.jobs import Job
from tests.missing import need_module

NAMES = [
    "</script><script>window.ran = 1</script>",
    '<img src="missing.png" onerror="window.ran = 1">',
    "<!--<script>",
    "<b>bold</b> &amp; 'single' \"double\"",
    r"$\frac{1}{2}$ $$x$$",
    "{{ 7 * 7 }} ${7 * 7} %{x} {0}",
    "名前 🎉",
]
MIXED = f"""
    import asyncio, multiprocessing

    async def fetch():
        with profile("fetch"):
            await asyncio.sleep(0.05)
            with profile("decode"):
                await asyncio.sleep(0.05)

    async def crawl():
        await asyncio.gather(*(fetch() for _ in range(4)))

    def work():
        with profile("work"):
            time.sleep(0.1)

    with profile({NAMES[0]!r}, {{name: name for name in {NAMES!r}}}):
        with monitored("crawl"):
            asyncio.run(crawl())
        for name in {NAMES[1:]!r}:
            with profile(name):
                mark(name)
        children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
        [child.start() for child in children]
        [child.join() for child in children]
        with monitored("fit"):
            held = hold(50)
            wait_for(lambda: sum(sample.memory > 50 * MiB for sample in instrument.load().samples()) > 2)
            os.kill(os.getpid(), signal.SIGKILL)
"""
UNSAMPLED = {"INSTRUMENT_SAMPLER": "off"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("mixed")) as job:
        job.run(MIXED, status=-signal.SIGKILL)
        job.wait_until_quiet()
        yield job


def write_report(job):
    need_module("plotly")
    job.cli("report", "--html", "report.html")
    return job.folder / "report.html"


def data_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text("utf-8"))[1])


def drawn(job):
    summary = summarize(Run(str(job.runs()[-1])))
    return summary.table, bars.lay_out(summary)


def test_every_span_has_a_bar_and_none_hides_another(mixed):
    table, tracks = drawn(mixed)
    lines = [line for track in tracks for line in track.lines]
    assert sorted(bar.row for line in lines for bar in line) == list(range(len(table)))
    assert all(earlier.end <= later.start for line in lines for earlier, later in pairwise(line))
    assert len(tracks) == 4 and not any(track.folded for track in tracks)
    assert sum(any(table.names[bar.row] == "fetch" for bar in line) for line in lines) == 4


def test_a_crowd_is_merged_and_folded_and_still_counts_every_span_and_failure(job, monkeypatch):
    code = """
        import asyncio, contextlib
        async def one():
            with profile("one"):
                await asyncio.sleep(0)
        async def crowd():
            await asyncio.gather(*(one() for _ in range(1000)))
        asyncio.run(crowd())
        for step in range(5000):
            with contextlib.suppress(KeyError), profile("step"):
                if step % 1000 == 0:
                    raise KeyError
        with profile("last"):
            os.kill(os.getpid(), signal.SIGKILL)
    """
    job.run(code, UNSAMPLED, status=-signal.SIGKILL)
    monkeypatch.setattr(bars, "MOST_BARS", 1500)
    table, (track,) = drawn(job)
    found = [bar for line in track.lines for bar in line]
    assert track.folded and len(track.lines) == 400 and len(found) <= 1501
    assert (sum(bar.spans for bar in found), sum(bar.errors for bar in found)) == (6001, 6)
    assert [bar.spans for bar in found if table.names[bar.row] == "last"] == [1]


def test_without_the_extra_the_command_names_the_remedy_and_a_notebook_gets_a_table(mixed, monkeypatch):
    code = """
        sys.modules["plotly"] = None
        from instrument._cli import main
        sys.argv[1:] = ["report", "--html", "none.html"]
        sys.exit(main())
    """
    (line,) = mixed.run(code, status=2).stderr.splitlines()
    assert "pip install plotly" in line and not (mixed.folder / "none.html").exists()
    monkeypatch.setitem(sys.modules, "plotly", None)
    shown = mixed.load()._repr_html_()
    assert "<table" in shown and "&lt;/script&gt;" in shown and ">p95<" in shown
    assert not re.search("<(script|img|iframe|!--)", shown)


def x_range(page):
    return page.evaluate("document.getElementById('plot').layout.xaxis.range")


def on_the_axis(page, seconds):
    """Where that moment is on the screen now, at the top of the timeline's lines."""
    area, (start, end) = page.locator("#plot .nsewdrag").first.bounding_box(), x_range(page)
    return area["x"] + area["width"] * (seconds - start) / (end - start), area["y"]


def spot(page, seconds, down):
    """Where that moment is in the timeline, `down` pixels below the top of its lines."""
    page.locator("#chart").scroll_into_view_if_needed()
    x, top = on_the_axis(page, seconds)
    return x, top + down


def pixels(page):
    return page.evaluate("document.getElementById('bars').toDataURL()")


def column(page, heading):
    at = page.locator("#spans th").all_inner_texts().index(heading)
    return page.locator(f"#spans td:nth-child({at + 1})").all_inner_texts()


@pytest.mark.component
def test_a_browser_shows_sorts_and_zooms_the_report_offline(mixed):
    path, report = write_report(mixed), list(mixed.report().values())
    assert str(mixed.folder) not in path.read_text("utf-8")
    with open_page(path, viewport={"width": 1280, "height": 1600}) as visit:
        page = visit.page
        page.wait_for_selector("#plot .scatterlayer path", state="attached")
        assert page.inner_text(".fatal .title") == mixed.cli("report", env={"COLUMNS": 200}).stdout.splitlines()[0]
        assert page.inner_text(".fatal .title").startswith(f"Killed in {NAMES[0]}")

        names = page.locator("#spans .name")
        assert names.all_inner_texts() == [row["path"][-1] for row in report]
        assert set(NAMES) <= set(names.all_inner_texts())
        assert column(page, "total") == [units.duration(row["total_time"]) for row in report]
        assert column(page, "p95") == [units.duration(row["spread"]["time"]["p95"]) for row in report]
        by_self = [units.duration(seconds) for seconds in sorted(row["self_time"] for row in report)]
        for expected in (by_self[::-1], by_self):
            page.click("#spans th:has-text('self')")
            assert column(page, "self") == expected
        page.click("#paths button:text-is('As a tree')")
        assert names.all_inner_texts() == [row["path"][-1] for row in report]

        page.locator("#plot").scroll_into_view_if_needed()
        box = page.locator("#plot").bounding_box()
        middle, top = box["x"] + box["width"] / 2, box["y"] + 20
        page.mouse.move(middle, top)
        tip = page.inner_text("#tip")
        assert tip.startswith(NAMES[0]) and "killed" in tip and f"{NAMES[3]}: {NAMES[3]}" in tip

        whole, before = x_range(page), pixels(page)
        page.mouse.down()
        page.mouse.move(middle + 150, top, steps=4)
        page.mouse.up()
        page.wait_for_selector("#reset:enabled")
        start, end = x_range(page)
        assert whole[0] < start < end < whole[1] and end - start < whole[1] / 4 and pixels(page) != before
        page.keyboard.down("Shift")
        page.mouse.down()
        page.mouse.move(middle, top, steps=4)
        page.mouse.up()
        page.keyboard.up("Shift")
        page.wait_for_function(f"() => document.getElementById('plot').layout.xaxis.range[0] > {start}")
        assert x_range(page)[1] - x_range(page)[0] == pytest.approx(end - start)
        page.click("#reset")
        page.wait_for_selector("#reset:disabled")
        assert (x_range(page), pixels(page)) == (whole, before)

        # The killed task is on the line below the outermost span. The axis can go on past its end.
        recording = mixed.load()
        fit, outermost = recording.task("fit"), min(recording.spans, key=lambda span: span.start_time)
        page.mouse.click(*spot(page, (fit.start_time - outermost.start_time) / 1e9 + fit.duration / 2, 29))
        page.wait_for_selector("#reset:enabled")
        start, end = x_range(page)
        assert end - start == pytest.approx(1.1 * fit.duration)

        assert page.evaluate("window.ran") is None and page.locator("main img").count() == 0
        assert (visit.errors, visit.requests) == ([], [])


@pytest.mark.component
def test_a_recording_displays_itself_in_a_notebooks_page(mixed):
    need_module("plotly")
    path = mixed.folder / "notebook.html"
    path.write_text(f'<!doctype html><meta charset="utf-8">{mixed.load()._repr_html_() * 2}', "utf-8")
    with open_page(path) as visit:
        for frame in (visit.page.frame_locator("iframe").nth(at) for at in (0, 1)):
            frame.locator("#plot .scatterlayer path").first.wait_for(state="attached")
            assert set(NAMES) <= set(frame.locator("#spans .name").all_inner_texts())
        assert (visit.errors, visit.requests) == ([], [])


@pytest.mark.component
@pytest.mark.parametrize(
    ("code", "words"), [("mark('only this')", "This run has no spans."), ("with profile(''): pass", "no curves")]
)
def test_a_run_with_next_to_nothing(job, code, words):
    job.run(code, UNSAMPLED)
    with open_page(write_report(job)) as visit:
        assert words in visit.page.inner_text("main")
        assert (visit.errors, visit.requests) == ([], [])


@pytest.mark.component
@pytest.mark.parametrize(
    ("count", "span"),
    [(300_000, "profile('step')"), (55_000, "profile(f'{n}' + '<名' * 100, {'<' * 50: f'{n}' + '\\0' * 200})")],
    ids=["many spans", "long names that all differ"],
)
def test_a_huge_run_stays_under_ten_megabytes_and_says_how(job, count, span):
    job.run(f"for n in range({count}):\n    with {span}: pass", UNSAMPLED)
    path = write_report(job)
    assert path.stat().st_size < 10_000_000
    assert f"{count:,} spans are merged" in path.read_text("utf-8")
    assert sum(sum(line[5::8]) for track in data_of(path)["tracks"] for line in track["lines"]) == count


@pytest.mark.component
def test_long_texts_fill_no_more_than_ten_megabytes_and_listed_calls_keep_theirs(job):
    code = """
        import contextlib
        for n in range(1500):
            with contextlib.suppress(ValueError), profile(f"{n}" + "<" * 200, {"sql": f"{n}" + "<" * 1000}):
                raise ValueError(f"row {n}" + "<" * 300)
    """
    job.run(code, UNSAMPLED)
    path = write_report(job)
    data = data_of(path)
    assert path.stat().st_size < 10_000_000 and "attributes or marks are left out" in path.read_text("utf-8")
    _, _, attributes, error, _ = data["details"][data["calls"][0][3]]
    assert data["texts"][attributes[1]] == "0" + "<" * 1000 and "ValueError: row 0<" in data["texts"][error]
