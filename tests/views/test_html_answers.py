"""The HTML report leads to the answer by mouse, keyboard and touch. The tests share one Chromium."""

import json
import re
import shlex
import signal
import textwrap
from datetime import datetime, timezone

import pytest

from instrument import _units as units
from tests.components.browser import open_page
from tests.jobs import Job
from tests.journal.test_fold import CAP, PACED
from tests.stacks.programs import UNEDITED, need_reader
from tests.views.test_html import NAMES, UNSAMPLED, column, data_of, spot, write_report, x_range

pytestmark = pytest.mark.component

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 800}
LONG = ["shard-" * 33 + end for end in ("aa", "bb")]
SQL = "SELECT *\nFROM sales WHERE " + " OR ".join(f"id = {n}" for n in range(200))
CRASH = f"""
    import contextlib, threading

    def tokenize(seconds):
        burn(seconds)

    def cache():
        # All on one line, which then gets the growth even if no sample falls within the allocation.
        time.sleep(0.2); kept = b"x" * (120 * MiB); time.sleep(0.2)
        return kept

    def fetch():
        with profile("fetch"):
            time.sleep(0.05)

    with monitored("etl"):
        until_seen("<module>")
        with monitored("load"):
            kept = cache()
        (thread := threading.Thread(target=fetch, name="downloader")).start()
        thread.join()
        for n in range(6):
            with contextlib.suppress(KeyError), profile("step", {{"n": n, "sql": {SQL!r}}}):
                tokenize(0.01)
                if n == 4:
                    time.sleep(1)
                if n == 2:
                    raise KeyError("price")
        for name in {LONG!r}:
            with profile(name), profile(name):
                time.sleep(0.05)
        with profile({NAMES[3]!r}):
            tokenize(0.4)
        with profile("save"):
            raise RuntimeError({NAMES[0]!r})
"""
PLAIN = """
    def grow(kept):
        for _ in range(10):
            kept.append(b"x" * (12 << 20))
            time.sleep(0.1)
        time.sleep(0.5); os.kill(os.getpid(), signal.SIGKILL)

    until_seen("<module>")
    grow([])
"""
CROWD = """
    import contextlib
    for n in range(100_000):
        with contextlib.suppress(ValueError), profile("item", {"n": n} if n % 5000 == 7 else None):
            if n % 5000 == 7:
                raise ValueError("bad row")
"""


@pytest.fixture(scope="module")
def crash(tmp_path_factory):
    need_reader()
    with Job(tmp_path_factory.mktemp("crash")) as job:
        job.run("with monitored('etl'): pass", {"INSTRUMENT_NAME": "etl", "INSTRUMENT_TAGS": "by=<i>me"})
        job.wait_until_quiet()
        job.run(UNEDITED + textwrap.dedent(CRASH), {"INSTRUMENT_NAME": "etl"}, status=1)
        job.wait_until_quiet()
        write_report(job)
        yield job


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    (blank := tmp_path_factory.mktemp("blank") / "blank.html").write_text("")
    with open_page(blank, has_touch=True, permissions=["clipboard-read"]) as visit:
        yield visit


@pytest.fixture
def visit(browser):
    def visit(job, viewport=DESKTOP):
        browser.page.set_viewport_size(viewport)
        browser.page.goto((job.folder / "report.html").as_uri())
        browser.page.wait_for_selector("#plot .main-svg", state="attached")
        return browser.page

    yield visit
    errors, requests = browser.errors[:], [url for url in browser.requests if not url.endswith("/report.html")]
    del browser.errors[:], browser.requests[:]
    assert (errors, requests, browser.page.evaluate("window.ran")) == ([], [], None)


def shown(page):
    start, end = x_range(page)
    return end - start


def terms(page):
    return dict(zip(*(page.locator(f"#panel {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))


def boxes(page):
    return page.locator("#flame .slicetext").all_text_contents()


def box(page, label):
    """The middle of a box of the flame graph."""
    (found := page.locator("#flame .slice", has_text=label).first).scroll_into_view_if_needed()
    place = found.bounding_box()
    return place["x"] + place["width"] / 2, place["y"] + place["height"] / 2


def steps(job):
    return [span for span in job.load().spans if span.name == "step"]


def test_the_page_opens_with_the_terminals_verdict_and_a_traceback_to_copy(crash, visit):
    page = visit(crash)
    verdict = crash.cli("report", env={"COLUMNS": 200}).stdout.split("\n\n")[0]
    assert page.inner_text(".fatal").split() == verdict.split()
    page.click("#traces .copy")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.startswith("Traceback") and 'File "job2.py"' in copied
    assert copied.endswith(f"RuntimeError: {NAMES[0]}")
    own, earlier = page.locator("#history tbody tr").all_inner_texts()
    assert "This run" in own and "failed" in own
    assert "by=<i>me" in earlier and crash.runs()[0].name in earlier


def test_a_mouse_goes_from_a_count_or_a_list_to_the_call_and_from_a_path_to_its_functions(crash, visit):
    page, calls = visit(crash), steps(crash)
    page.click("#spans button:text-is('1 failed')")
    assert shown(page) == pytest.approx(1.1 * calls[2].duration)
    assert (terms(page)["n"], terms(page)["sql"]) == ("2", SQL)
    assert page.inner_text("#panel pre").endswith("KeyError: 'price'")
    for slowest in ("#spans tr:has(.name:text-is('step')) td[data-v] button", "#slowest button:has-text('n=4')"):
        page.click("#reset")
        page.click(slowest)
        assert shown(page) == pytest.approx(1.1 * calls[4].duration) and terms(page)["n"] == "4"
    assert "during this call" in page.inner_text("#panel") and "job2.py" in page.inner_text("#panel .compact")
    page.click("#slowest button:has-text('load')")
    assert {"CPU", "peak memory", "read", "written"} <= terms(page).keys()
    page.click("#slowest button:has-text('fetch')")
    assert "downloader" in page.inner_text("#panel")

    page.locator("#spans .name").get_by_text(NAMES[3]).click()
    assert boxes(page)[0] == NAMES[3] and "burn" in page.inner_text("#line-table tbody tr >> nth=0")
    page.mouse.click(*box(page, "tokenize"))
    assert boxes(page)[0].startswith("tokenize (job2.py:")
    page.click("#all-paths")
    page.click("#functions button:text-is('Memory growth')")
    assert page.inner_text("#line-table tbody tr >> nth=0").startswith("cache (job2.py:")
    page.mouse.move(*box(page, "cache"))
    assert "MiB" in page.inner_text("#box") and page.inner_text("#box").startswith("cache")


def test_names_that_differ_at_their_end_can_be_told_apart_and_read_whole(crash, visit):
    page = visit(crash)
    assert [name[-2:] for name in page.locator("#spans .name:has-text('shard')").all_inner_texts()] == [
        *["aa"] * 2,
        *["bb"] * 2,
    ]
    outer, inner, *_ = (
        each.get_attribute("class") for each in page.locator("#spans tr:has-text('shard') .swatch").all()
    )
    assert outer != inner
    heading = page.locator("#spans th:has-text('self')").first
    before = heading.bounding_box()["x"]
    heading.click()
    assert heading.bounding_box()["x"] == pytest.approx(before, abs=30)
    page.click("#paths button:text-is('As a tree')")
    page.locator("#spans tr:has-text('shard') td[data-v] button").last.click()
    assert page.inner_text("#panel .title") == LONG[1]
    data = data_of(crash.folder / "report.html")
    assert list(data["tracks"][0]["threads"].values()) == ["MainThread", "downloader"]


def test_a_keyboard_reaches_the_lists_the_timeline_and_the_flame_graph(crash, visit):
    page, calls = visit(crash), steps(crash)
    press, whole = page.keyboard.press, x_range(page)

    def tab_to(selector):
        for _ in range(100):
            press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        raise AssertionError(f"Tab does not reach {selector}")

    tab_to("#failures button:has-text('KeyError')")
    press("Enter")
    assert shown(page) == pytest.approx(1.1 * calls[2].duration) and page.locator("#chart:focus").count()
    press("ArrowRight")
    press("Enter")
    assert terms(page)["n"] == "3" and shown(page) == pytest.approx(1.1 * calls[3].duration)
    press("+")
    assert shown(page) == pytest.approx(0.55 * calls[3].duration)
    start = x_range(page)[0]
    press("Shift+ArrowLeft")
    assert x_range(page)[0] == pytest.approx(start - shown(page) / 4)
    press("ArrowUp")
    press("Escape")
    assert page.inner_text("#panel .title") == "etl" and x_range(page) == whole

    tab_to("#spans [data-path]:has-text('bold')")
    press("Enter")
    press("ArrowDown")
    press("ArrowDown")
    assert page.inner_text("#box").startswith("tokenize")
    press("Enter")
    assert boxes(page)[0].startswith("tokenize")
    press("Escape")
    assert boxes(page)[0] == NAMES[3]


def test_on_a_phone_a_tap_selects_a_swipe_scrolls_and_a_pinch_zooms(crash, visit):
    page, slow = visit(crash, PHONE), steps(crash)[4]
    session = page.context.new_cdp_session(page)

    def swipe(*fingers):
        """Each finger is where it starts and how far it goes."""
        for at in range(6):
            points = [{"x": x + dx * at / 5, "y": y + dy * at / 5} for x, y, dx, dy in fingers]
            session.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if at else "touchStart", "touchPoints": points}
            )
        page.evaluate("() => new Promise(requestAnimationFrame)")
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    (last := page.locator("#spans tbody tr").first.locator("td").last).scroll_into_view_if_needed()
    for cell in (last, page.locator("#spans .name").first):
        assert 0 < cell.bounding_box()["x"] < PHONE["width"] - cell.bounding_box()["width"]
    assert column(page, "max")[0] == units.duration(crash.load().task("etl").duration)

    page.tap("#failures button:has-text('KeyError')")
    assert terms(page)["n"] == "2"
    page.tap("#reset")
    middle = (slow.start_time - crash.load().task("etl").start_time) / 1e9 + slow.duration / 2
    page.touchscreen.tap(*spot(page, middle, 55))
    assert terms(page)["n"] == "4" and shown(page) == pytest.approx(1.1 * slow.duration)
    x, y = spot(page, middle, 55)
    swipe((x - 30, y, -30, 0), (x + 30, y, 30, 0))
    assert shown(page) == pytest.approx(0.55 * slow.duration, rel=0.05)
    start = x_range(page)[0]
    swipe((x, y, -100, 0))
    assert x_range(page)[0] > start and shown(page) == pytest.approx(0.55 * slow.duration, rel=0.05)

    page.touchscreen.tap(*box(page, "step"))
    page.wait_for_selector("#all-paths:enabled")
    assert boxes(page)[0] == "step"

    x, y = spot(page, x_range(page)[0] + shown(page) / 2, 150)
    before, scrolled = x_range(page), page.evaluate("scrollY")
    swipe((x, y, 0, -120))
    page.wait_for_function(f"() => scrollY > {scrolled} + 50")
    assert x_range(page) == before


def test_a_few_failures_in_a_crowd_keep_their_text_and_can_be_pointed_at(job, visit):
    job.run(CROWD, UNSAMPLED)
    write_report(job)
    page = visit(job)
    page.click("header button:text-is('20 failures')")
    assert page.locator("#failures:focus").count()
    entries = page.locator("#failures .calls button")
    assert [text.split("n=")[1] for text in entries.all_inner_texts()] == [str(n) for n in range(7, 100_000, 5000)]
    assert all(text.startswith("ValueError: bad row") for text in entries.all_inner_texts())
    entries.nth(10).click()
    moment = x_range(page)[0] + shown(page) / 2
    assert terms(page)["n"] == "50007"
    page.click("#reset")
    x, y = spot(page, moment, 9)
    page.mouse.move(x + 1, y)
    assert "ValueError: bad row" in page.inner_text("#tip")


def test_an_unedited_script_that_is_killed_gets_its_stack_its_lines_and_a_curve_to_the_end(job, visit):
    need_reader()
    job.cli("run", job.script(UNEDITED + textwrap.dedent(PLAIN), "plain.py", prelude=False), status=-signal.SIGKILL)
    job.wait_until_quiet()
    data = data_of(write_report(job))
    page = visit(job)
    assert "grow (plain.py:" in page.inner_text("#traces pre") and "grow (plain.py:" in page.inner_text("#line-table")
    assert any(label.startswith("grow") for label in boxes(page))
    page.click("#functions button:text-is('Memory growth')")
    assert page.inner_text("#line-table tbody tr >> nth=0").startswith("grow (plain.py:")
    memory = data["panels"][0]["curves"][0]["values"]
    assert memory[-1] > 120 and len(memory) * data["step"] > 0.999 * data["duration"]


def test_calls_that_the_size_cap_removed_are_still_listed_with_their_text(job, visit):
    job.run(PACED + "steps(0, 2000); pace()", {"INSTRUMENT_MAX_SIZE": CAP})
    job.wait_until_quiet()
    write_report(job)
    page = visit(job)
    page.click("#slowest button:has-text('n=7 ')")
    assert terms(page)["text"] == "x" * 250 and "It has no bar" in page.inner_text("#panel")
    assert "ValueError: bad batch" in page.inner_text("#failures .calls")


MIDDLES = [f"{'warehouse/' * 7}shard={number}{'/part' * 14}" for number in (10, 2, 1)]
NIGHTLY = f"""
    import contextlib, subprocess
    from instrument import profile

    def connect(url, password, seconds):
        time.sleep(seconds)

    def download(seconds):
        time.sleep(seconds); connect("postgresql://app:opensesame@db/orders", "hunter2", 0)  # <b>slow</b>

    until_seen("<module>")
    kept = b"x" * (200 << 20)
    program = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with profile("download"):
        download(float(sys.argv[1]))
    program.communicate()
    if float(sys.argv[1]):
        for name in {MIDDLES!r}:
            with profile(name):
                pass
        for n in range(20):
            with contextlib.suppress(ValueError), profile("file", {{"file": f"part-{{n}}.csv"}}), profile("parse"):
                raise ValueError("bad row")
"""


@pytest.fixture(scope="module")
def nightly(tmp_path_factory):
    """Three nights under Slurm, and a fourth that is slower by more than any of them took."""
    need_reader()
    with Job(tmp_path_factory.mktemp("nightly")) as job:
        script = job.script(UNEDITED + textwrap.dedent(NIGHTLY), "nightly.py", prelude=False)

        def night(seconds):
            job.cli("run", script, str(seconds), env={"SLURM_JOB_ID": str(len(job.runs()) + 1)})
            job.wait_until_quiet()

        for _ in range(3):
            night(0)
        longest = max(run["duration"] for run in json.loads(job.cli("runs", "--json").stdout)["runs"])
        night(max(3, 1.6 * longest))
        write_report(job)
        yield job


def rows(page, table):
    return page.locator(f"{table} tbody tr").all_inner_texts()


def test_a_line_shows_its_text_without_secrets_and_its_state_and_a_program_has_a_row(nightly, visit):
    page = visit(nightly)
    if page.locator("#more-lines").is_visible():
        page.click("#more-lines")
    slow = page.locator("#line-table tbody tr", has_text="download (nightly.py").first
    assert slow.locator(".source").inner_text() == (
        'time.sleep(seconds); connect("postgresql://app:***@db/orders", "***", 0)  # <b>slow</b>'
    )
    assert "sleeping" in slow.inner_text() and slow.locator(".state-sleep").count() == 1
    assert any(row.startswith("cat") and "another program" in row for row in rows(page, "#line-table"))
    assert "sleeping" in page.inner_text("#spans tr:has(.name:text-is('download')) .why")
    whole = (nightly.folder / "report.html").read_text("utf-8")
    assert "opensesame" not in whole and "hunter2" not in whole

    page.focus("#line-table th button:text-is('memory growth')")
    page.keyboard.press("Enter")
    assert "MiB" in page.inner_text("#line-table tbody td:nth-child(5) >> nth=0")
    assert page.inner_text("#line-table th[aria-sort]") == "memory growth"
    page.tap("#line-table th button:text-is('CPU')")
    assert page.inner_text("#line-table th[aria-sort]") == "CPU"
    page.click("#spans .name:text-is('download')")
    assert page.inner_text("#lines-scope") == "nightly.py/download"
    page.click("#all-lines")
    assert page.inner_text("#lines-scope") == "The whole run"


def test_an_unusual_run_names_the_line_that_changed_and_a_command_that_compares_that_run(nightly, visit, tmp_path):
    page, run = visit(nightly), nightly.runs()[-1]
    assert "download (nightly.py:" in page.inner_text("[data-kind=unusual]")
    assert any(row.startswith("download") and "time.sleep(seconds)" in row for row in rows(page, "#changes"))
    command = page.inner_text("[data-kind=unusual] .remedy code")
    assert command == page.inner_text("#history code") == f"instrument diff --last 3 {run.name}"
    assert json.loads(nightly.cli(*shlex.split(command)[1:], "--json").stdout)["after"] == run.name
    # From a folder with other runs, the id alone would find nothing.
    elsewhere = {"INSTRUMENT_DIR": str(tmp_path), "COLUMNS": 300}
    command = nightly.cli("report", str(run), env=elsewhere).stdout.partition("See: ")[2].splitlines()[0]
    assert json.loads(nightly.cli(*shlex.split(command)[1:], "--json", env=elsewhere).stdout)["after"] == run.name


def test_on_a_phone_the_request_is_on_the_first_screen_and_other_schedulers_are_a_tap_away(nightly, visit):
    page = visit(nightly, {"width": 360, "height": 480})
    request = page.locator("[data-kind=request]")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    place = request.bounding_box()
    assert place["y"] >= 0 and place["y"] + place["height"] <= 480
    assert "--mem=" in request.inner_text() and "num_cpus" not in request.inner_text()
    request.locator("summary").tap()
    assert "num_cpus" in request.inner_text()


def test_names_and_earlier_runs_sort_and_names_that_differ_in_the_middle_look_different(nightly, visit):
    page = visit(nightly)

    def shards():
        names = page.locator("#spans .name:has-text('warehouse')").all_inner_texts()
        return [int(name.split("shard=")[1].split("/")[0]) for name in names]

    assert shards() == [10, 2, 1]
    page.focus("#spans th button:text-is('span')")
    for expected in ([1, 2, 10], [10, 2, 1]):
        page.keyboard.press("Enter")
        assert shards() == expected
    page.keyboard.press("Space")
    assert page.inner_text("#spans .name >> nth=0") == "nightly.py"

    page.tap("#runs th button:text-is('run')")
    assert [row.split()[-1] for row in rows(page, "#runs")] == sorted(run.name for run in nightly.runs())
    for place in (0, -1):
        page.click("#runs th button:text-is('took')")
        assert rows(page, "#runs")[place].startswith("This run")


def test_nested_failures_count_once_and_are_told_apart_by_the_span_around_them(nightly, visit):
    page = visit(nightly)
    page.click("header button:text-is('20 failures')")
    entries = page.locator("#failures .calls small").all_inner_texts()
    assert [entry.split("file=")[1] for entry in entries] == [f"part-{n}.csv" for n in range(20)]


def test_a_page_of_part_of_a_run_says_which_part(nightly, browser):
    download = next(span for span in nightly.load().spans if span.name == "download")
    start = download.start_time // 10**9 + 1
    since, until = (datetime.fromtimestamp(moment, timezone.utc).isoformat() for moment in (start, start + 1))
    nightly.cli("report", "--since", since, "--until", until, "--html", "part.html")
    page = browser.page
    page.goto((nightly.folder / "part.html").as_uri())
    page.wait_for_selector("#plot .main-svg", state="attached")
    del browser.requests[:]
    assert page.inner_text(".part") == page.inner_text("#lines-scope")
    zero = nightly.load().task("nightly.py").start_time
    times = (units.duration((moment * 10**9 - zero) / 1e9) for moment in (start, start + 1))
    assert page.inner_text(".part") == "The part of the run from {} to {}".format(*times)
    assert not re.search(r"whole run|(from|at) [-−]\d", page.inner_text("main"), re.IGNORECASE)
    assert browser.errors == []
