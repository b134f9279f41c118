"""The page's states over time, and what a moment or a range narrows. The tests share one Chromium."""

import os
import re
import shutil
import socket
import sys
import textwrap
import time
from datetime import datetime

import psutil
import pytest

from instrument._analysis.summary import summarize
from instrument._journal import processes as process_list
from instrument._recording.run import Run
from instrument._recording.scan import slices
from instrument._recording.stacks import places
from instrument._recording.stacks.lookup import StackLookup
from instrument._views import html
from tests.components.browser import open_page
from tests.components.deadline import wait_until
from tests.gpu import nvml_standin
from tests.gpu.nvml_fixtures import containers, nvml_libraries
from tests.jobs import Job
from tests.journal.test_format_1_stored import restore
from tests.sampler.programs import program
from tests.stacks.programs import UNEDITED, line_of, need_reader, report
from tests.views.test_html import UNSAMPLED, data_of, on_the_axis, write_report, x_range

__all__ = ["containers", "nvml_libraries"]
pytestmark = pytest.mark.component

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 700}
HOSTILE = "<img src=x onerror=window.ran=1>"
ETL = f"""
    import multiprocessing, os, socket, subprocess, sys

    def fetch():
        with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as peer:
            peer.recv(1)

    def crunch(_):
        while not os.access("crunched", os.F_OK): sum(range(50_000))

    def convert():
        subprocess.run(["./{HOSTILE}", "input"])

    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(crunch, range(2), chunksize=1)
    fetch()  # the call
    convert()
"""
A_RANK = """
    import threading
    from instrument import load
    from tests.gpu.nvml_standin import attach

    def idle(): threading.Event().wait()
    def train_RANK():
        until_seen()
        until_seen("idle")
        wait_for(lambda: sum(each.values["index"] == RANK for each in readings("gpu", began)) >= 4)
        wait_for(lambda: any(each.process_id == own for each in load().samples()))
        mark("ready")
        wait_for(lambda: len(load().marks) == 2)
        time.sleep(1)

    for _ in range(int(sys.argv[1])):
        threading.Thread(target=idle, daemon=True).start()
    machine = attach()
    machine.use(RANK, 3 << 30, listed_as=4_000_000 + RANK)
    with monitored("epoch"):
        began = time.time_ns()
        (own,) = (process.id for process in load().processes if process.rank == RANK)
        train_RANK()
"""
STUCK = """
    import threading
    def wedged(lock):
        with lock, lock: pass
    wedged(threading.Lock())
"""
# Writes 40 s of stacks itself: a new one in nearly every sample of the main thread, beside 80 threads that only wait.
CROWD = """
    import random
    from instrument._capture.session import facts
    from instrument._remote.states import Cause, State
    from instrument._stacks.log import Process, StackLog, Thread

    chance, frames = random.Random(29), [(f"f{n}", "/lib/site-packages/big/model.py", n, n) for n in range(300)]
    with profile("job"):
        (run,) = (entry.path for entry in os.scandir(".instrument") if entry.is_dir())
        log, now = StackLog(run, 1 << 22, facts.identity(), "/work"), time.monotonic_ns()
        process = Process(log, {"pid": os.getpid()})
        main, *others = (Thread(process, number, number, main=number == 1) for number in range(1, 82))
        for step in range(1000):
            line = ("first_half", "/work/job.py", 2, 1) if step < 500 else ("second_half", "/work/job.py", 5, 4)
            main.see(now, (line, *chance.choices(frames, k=12)), 100, Cause(State.CPU))
            for thread in others if step == 0 else ():
                thread.see(now, (("idle", "/work/job.py", 8, 7),), 0, Cause(State.LOCK))
            now += 40_000_000
            if step % 10 == 9:
                log.flush(now)
"""


class Phases:
    """Holds a job at one place after another, and notes a time in which the recording certainly has it there."""

    def __init__(self, job):
        self._job, self._began, self.times = job, time.monotonic(), {}

    def wait_for(self, function, *states, threads=1):
        def is_there():
            standing = StackLookup(str(self._job.runs()[0])).now().threads if self._job.runs() else []
            there = [each for each in standing if function in [name.split(".")[-1] for name, *_ in each.stack]]
            return sum(each.cause.state in states for each in there if each.cause) == threads

        wait_until(is_there, f"a sample of {function}", timeout=120)

    def hold(self, function, *states, threads=1):
        self.wait_for(function, *states, threads=threads)
        start = time.time_ns()
        # However long a busy machine makes the run, each phase stays wide enough to point at.
        time.sleep(max(0.5, 0.25 * (time.monotonic() - self._began)))
        self.times[function] = start, time.time_ns()

    def within(self, function, part=0.5):
        """In seconds since the run began."""
        start, end = self.times[function]
        return (start + part * (end - start) - self._job.load().spans[0].start_time) / 1e9


def listed(job):
    return process_list.read(str(job.runs()[0]))


def cpu_of_workers(job):
    threads = StackLookup(str(job.runs()[0])).now().threads
    pids = {each.process.pid for each in threads if each.stack[0][0] == "crunch"}
    return sum(psutil.Process(pid).cpu_times().user for pid in pids)


@pytest.fixture(scope="module")
def etl(tmp_path_factory):
    """A script with no spans, which waits for a pool, then for a peer, and then for another program."""
    need_reader()
    with Job(tmp_path_factory.mktemp("etl")) as job, socket.create_server(("127.0.0.1", 0)) as server:
        job.command(["sh", "-c", f'cp "$(command -v head)" "{HOSTILE}" && mkfifo input'])
        job.source, job.port = job.script(ETL, "etl.py", prelude=False), server.getsockname()[1]
        job.phases = Phases(job)
        process = job.spawn([sys.executable, "-m", "instrument", "run", "-q", job.source, job.port])
        job.phases.wait_for("map", "lock")
        wait_until(lambda: cpu_of_workers(job) > 0.8, "the workers to have used more CPU than anything else", 120)
        job.phases.hold("crunch", "cpu", "runnable", threads=2)
        (job.folder / "crunched").touch()
        job.phases.hold("fetch", "socket")
        server.accept()[0].close()
        wait_until(lambda: HOSTILE in [each.program for each in listed(job)], "the program to be listed", 120)
        job.phases.hold("convert", "child")
        os.close(os.open(job.folder / "input", os.O_WRONLY))
        assert process.wait(120) == 0
        job.wait_until_quiet()
        write_report(job)
        yield job


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("crowd")) as job:
        job.run(CROWD, UNSAMPLED)
        yield job


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    (blank := tmp_path_factory.mktemp("blank") / "blank.html").write_text("")
    with open_page(blank, has_touch=True) as visit:
        yield visit


@pytest.fixture
def visit(browser):
    def visit(job, viewport=DESKTOP, name="report.html"):
        browser.page.set_viewport_size(viewport)
        browser.page.goto((job.folder / name).as_uri())
        browser.page.wait_for_selector("#plot .main-svg", state="attached")
        return browser.page

    yield visit
    errors, requests = browser.errors[:], [url for url in browser.requests if not url.endswith(".html")]
    del browser.errors[:], browser.requests[:]
    assert (errors, requests, browser.page.evaluate("window.ran")) == ([], [], None)


def place(job, function, text):
    return f"{function} ({job.source.name}:{line_of(job.source, text)})"


def band_labels(page):
    return page.evaluate("stacks.bands.map(band => band.label)")


def spot(page, seconds, band=0):
    """Where that moment of a band is on the screen, after scrolling it to the upper part."""
    top = page.evaluate(f"stacks.bands[{band}].top") + 6
    page.evaluate(f"scrollBy(0, document.getElementById('plot').getBoundingClientRect().top + {top} - 200)")
    x, _ = on_the_axis(page, seconds)
    return x, page.locator("#plot").bounding_box()["y"] + top


def is_painted(page, point, state):
    """Whether the band has that state's colour there. Hatching and a label may cover some of its pixels."""
    return page.evaluate(
        """([x, y, state]) => {
            const canvas = document.getElementById("bars"), { left, top } = canvas.getBoundingClientRect();
            const pixels = canvas.getContext("2d").getImageData(x - left - 2, y - top - 5, 4, 18).data;
            const digits = (part) => part.toString(16).padStart(2, "0");
            const hex = (at) => [...pixels.slice(at, at + 3)].map(digits).join("");
            return [...pixels.keys()].some((at) => at % 4 === 0 && `#${hex(at)}` === css(`state-${state}`));
        }""",
        [*point, state],
    )


def lines(page):
    """The table of lines, as each one's label and share."""
    rows = page.locator("#line-table tbody tr").all()
    cells = [row.locator("td").all_inner_texts() for row in rows]
    return [(label.splitlines()[0], share) for label, share, *_ in cells]


def boxes(page):
    """Each box of the flame graph: its label, its share of the whole, and its colour."""
    return page.evaluate("""() => {
        const [{ ids, parents, labels, values, marker }] = document.getElementById("flame").data;
        const total = (at) => parents.reduce((sum, id, child) => sum + (id === ids[at] ? total(child) : 0), values[at]);
        return ids.map((_, at) => [labels[at].replace(/<.*?>/g, ""), total(at) / total(0), marker.colors[at]]);
    }""")


def share_of(page, start):
    return sum(share for label, share, _ in boxes(page) if label.startswith(start))


def first_stack(page):
    return page.inner_text("#panel .threads > li >> nth=0")


def is_the_whole_run(page):
    page.wait_for_selector("#reset:disabled")
    return page.inner_text("#scope") == page.inner_text("#lines-scope") == "The whole run"


def test_a_script_with_no_spans_has_a_band_for_each_thread_and_program(etl, visit):
    page = visit(etl)
    labels = band_labels(page)
    main, *workers = (label for label in labels if re.fullmatch(r"pid \d+", label))
    assert labels[0] == main and len(workers) >= 2 and labels[-1].startswith(HOSTILE[:15])
    assert f"{main} · _handle_results()" in labels
    for function, band, state in ("fetch", 0, "socket"), ("crunch", 0, "lock"), ("convert", len(labels) - 1, "program"):
        assert is_painted(page, spot(page, etl.phases.within(function), band), state)
    assert not is_painted(page, spot(page, etl.phases.within("convert")), "socket")
    assert {"socket waiting on a socket", "cpu computing"} <= set(page.locator("#legend li").all_inner_texts())


def test_the_flame_graph_has_the_reports_shares_and_the_colours_of_states(etl, visit):
    page, found = visit(etl), report(etl)
    shares = {line["line"]: line["share"] for line in found["lines"] if line["file"].endswith("etl.py")}
    for function, text in ("fetch", "peer.recv"), ("crunch", "sum(range"):
        readout = read_box(page, function)
        assert readout.startswith(place(etl, function, text))
        assert int(re.search(r"(\d+)% of the wall", readout)[1]) == pytest.approx(
            100 * shares[line_of(etl.source, text)], abs=0.51
        )
    (head,) = (each for each in found["programs"] if each["name"] == HOSTILE)
    assert share_of(page, "&lt;img") == pytest.approx(head["share"], abs=0.005)
    assert page.evaluate("css('state-socket')") in [
        color for label, _, color in boxes(page) if label.startswith("wait")
    ]


def read_box(page, function):
    """What the page says when the mouse is on the widest box of that function."""
    widest = max(page.locator("#flame .slice", has_text=function).all(), key=lambda box: box.bounding_box()["width"])
    widest.scroll_into_view_if_needed()
    area = widest.bounding_box()
    page.mouse.move(area["x"] + area["width"] / 2, area["y"] + area["height"] / 2)
    page.wait_for_selector(f"#box:has-text('{function}')")
    return page.inner_text("#box")


def test_a_mouse_chooses_a_moment_and_a_range_and_goes_back(etl, visit):
    page, fetch = visit(etl), place(etl, "fetch", "peer.recv")
    whole = lines(page)
    page.mouse.move(*spot(page, etl.phases.within("fetch")))
    assert f"{fetch}: waiting for 127.0.0.1:{etl.port}" in page.inner_text("#tip")
    page.mouse.click(*spot(page, etl.phases.within("fetch")))
    assert first_stack(page).startswith(fetch) and f"socket waiting for 127.0.0.1:{etl.port}" in first_stack(page)
    assert page.locator("#panel .frames li").all_inner_texts() == [
        fetch,
        f"etl.py:{line_of(etl.source, '# the call')}",
    ]
    assert lines(page) == [(fetch, "100%")] and share_of(page, "fetch") == pytest.approx(1, abs=0.01)

    page.mouse.move(*spot(page, etl.phases.within("crunch", 0.1)))
    page.mouse.down()
    page.mouse.move(*spot(page, etl.phases.within("crunch", 0.9)), steps=4)
    page.mouse.up()
    page.wait_for_selector("#scope:has-text('From')")
    assert page.inner_text("#panel .when") == page.inner_text("#scope") == page.inner_text("#lines-scope")
    # The parent's wait is listed, but the time is the workers'.
    assert lines(page)[0][0] == place(etl, "crunch", "sum(range") and share_of(page, "crunch") > 0.6
    assert "Pool.map" in page.inner_text("#panel") and share_of(page, "Pool.map") < 0.3
    assert len(re.findall(r"pid \d+", first_stack(page))) == 2 and share_of(page, "fetch") == 0

    page.click("#all-paths")
    assert is_the_whole_run(page) and lines(page) == whole and x_range(page)[0] == 0
    page.click("#functions button:text-is('CPU')")
    assert page.inner_text("#line-table [aria-sort]").startswith("CPU") and share_of(page, "crunch") > 0.2
    assert "crunch" in [label.split()[0] for label, _ in lines(page)[:2]]


def test_a_keyboard_goes_through_moments_and_threads_and_crops_a_range(etl, visit):
    page = visit(etl)
    press, whole = page.keyboard.press, x_range(page)

    def go_to(seconds):
        while page.evaluate("choice.time?.from ?? 0") < seconds:
            press("ArrowRight")

    page.focus("#zoom-out")
    while not page.locator("#chart:focus").count():
        press("Tab")
    go_to(etl.phases.within("convert", 0.1))
    assert first_stack(page).startswith(place(etl, "convert", "subprocess.run") + " → subprocess.run")
    assert place(etl, "convert", "subprocess.run") in page.inner_text("#selected")
    for _ in band_labels(page):
        press("ArrowDown")
    assert first_stack(page).startswith(HOSTILE[:15]) and "another program" in first_stack(page)
    press("[")
    page.wait_for_selector("#scope:has-text('From')")
    assert x_range(page)[0] >= etl.phases.within("convert", 0.1) and share_of(page, "&lt;img") > 0
    assert not [label for label, _ in lines(page) if label.startswith(("fetch", "crunch"))]
    press("Escape")
    assert is_the_whole_run(page) and x_range(page) == whole


def test_a_chosen_moment_outlasts_a_frame_that_is_collapsed_and_a_change_of_theme(etl, visit):
    page = visit(etl)
    page.mouse.click(*spot(page, etl.phases.within("fetch")))
    for viewport in {"width": 40, "height": 700}, DESKTOP:
        page.set_viewport_size(viewport)
        page.evaluate("() => new Promise(requestAnimationFrame).then(() => emit('time', choice.time))")
    page.emulate_media(color_scheme="dark")
    try:
        page.wait_for_function("() => byId('flame').data[0].root.color === css('edge')")
        assert first_stack(page).startswith("fetch") and share_of(page, "fetch") > 0.9
    finally:
        page.emulate_media(color_scheme="light")


def is_on_screen(page, selector):
    return page.locator(selector).first.evaluate(
        """(element) => {
            const { left, top, bottom } = element.getBoundingClientRect();
            return bottom <= innerHeight + 1 && element.contains(document.elementFromPoint(left + 5, top + 5));
        }"""
    )


def test_on_a_phone_the_answer_to_a_tap_is_on_the_screen_and_a_pinch_chooses_a_range(etl, visit):
    page = visit(etl, PHONE)
    x, y = spot(page, etl.phases.within("fetch"))
    page.evaluate("scrollBy(0, -400)")
    y = page.locator("#plot").bounding_box()["y"] + page.evaluate("stacks.bands[0].top") + 6
    page.touchscreen.tap(x, y)
    assert first_stack(page).startswith(place(etl, "fetch", "peer.recv"))
    assert is_on_screen(page, "#panel .place") and is_on_screen(page, "#panel .why")
    tapped = page.locator("#plot").bounding_box()["y"] + page.evaluate("stacks.bands[0].top")
    assert 0 < tapped < page.locator("#panel").bounding_box()["y"]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.tap("#panel button:text-is('Hide')")
    assert not page.locator("#panel.raised").count()

    session, (x, y) = page.context.new_cdp_session(page), spot(page, etl.phases.within("crunch"))
    for kind, apart in ("touchStart", 3), ("touchMove", 30), ("touchMove", 90):
        fingers = [{"x": x, "y": y - apart}, {"x": x, "y": y + apart}]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        page.evaluate("() => new Promise(requestAnimationFrame)")
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function("() => choice.time.to > choice.time.from && choice.time.duration < data.duration / 20")
    assert lines(page)[0][0].startswith("crunch") and is_on_screen(page, "#panel .place")

    page.locator("#flame").evaluate("(flame) => flame.scrollIntoView()")
    area = page.locator("#flame .slice", has_text="crunch").first.bounding_box()
    page.touchscreen.tap(area["x"] + area["width"] / 2, area["y"] + area["height"] / 2)
    page.wait_for_selector("#box:has-text('crunch')")
    assert is_on_screen(page, "#box")
    page.tap("#all-paths")
    assert is_the_whole_run(page)


def test_two_hosts_with_gpus_and_many_threads_keep_their_ranks_apart(job, visit, containers, nvml_libraries):
    """Each pid namespace has a sampler of its own, as each host has, and the two ranks have the same pid."""
    need_reader()
    machine, ranks = nvml_standin.Machine(job.folder / "machine", nvml_libraries), []
    machine.add_gpu(utilization=0.75)
    machine.add_gpu(utilization=0.25)
    for rank, threads in (0, 0), (1, 60):
        code = textwrap.dedent(A_RANK).replace("RANK", str(rank))
        script = job.script(UNEDITED + program(nvml_standin.PATIENT + code), f"rank{rank}.py")
        variables = {"INSTRUMENT_RUN_ID": "both", "RANK": rank, "WORLD_SIZE": 2, "CUDA_VISIBLE_DEVICES": None}
        on_a_host = ["unshare", "-rpf", "--mount-proc", "sh", "-c", f"{sys.executable} {script} {threads}; sleep 0.5"]
        ranks.append(job.spawn(on_a_host, machine.environ() | variables))
    assert [(rank.communicate(timeout=120)[1], rank.returncode) for rank in ranks] == [("", 0)] * 2
    job.wait_until_quiet()
    panels = {panel["title"]: panel["curves"] for panel in data_of(write_report(job))["panels"]}
    assert len(panels["Memory"]) == 2
    assert [max(filter(None, curve["values"])) for curve in panels["GPU busy"]] == [75, 25]

    page = visit(job)
    labels = band_labels(page)
    first, second = (next(label for label in labels if label.startswith(f"rank {rank}")) for rank in (0, 1))
    assert first.split(" · ")[1] != second.split(" · ")[1] and len(labels) <= 48
    assert [label for label in labels if re.fullmatch(rf"{re.escape(second)} · \d+ more", label)]
    met = max(mark.time for mark in job.load().marks) - job.load().spans[0].start_time
    page.mouse.click(*spot(page, met / 1e9 + 0.3, labels.index(second)))
    assert "rank1.py" in first_stack(page) and second in first_stack(page)
    assert first in page.inner_text("#panel") and "idle (rank1.py" in page.inner_text("#panel")

    at = [index for index, value in enumerate(panels["GPU busy"][0]["values"]) if value == 75]
    x, _ = spot(page, (at[len(at) // 2] + 0.5) * page.evaluate("data.step"))
    page.locator("#plot .nsewdrag").nth(3).evaluate("(plot) => plot.scrollIntoView({ block: 'center' })")
    page.mouse.click(x, DESKTOP["height"] / 2)
    assert re.search(r"GPU busy.*: 75 %", page.inner_text("#panel")) and is_on_screen(page, "#panel .when")


def test_a_recording_of_the_first_release_has_bands_without_states(job, visit):
    restore(job, "stacks")
    write_report(job)
    page, top = visit(job), report(job)["lines"][0]
    assert page.locator("#legend li").all_inner_texts() == ["unknown state not recorded"]
    assert share_of(page, top["function"]) >= top["share"] - 0.005
    middle = sum(page.evaluate("data.stacks.sampled")) / 2
    assert is_painted(page, spot(page, middle), "unknown")
    page.mouse.click(*spot(page, middle))
    assert "state not recorded" in first_stack(page) and page.inner_text("#scope").startswith("At ")


def test_a_page_of_a_part_of_the_run_keeps_the_runs_clock_and_has_only_that_part(etl, visit):
    since, until = (datetime.fromtimestamp(time / 1e9).isoformat() for time in etl.phases.times["convert"])
    etl.cli("report", "--html", "part.html", "--since", since, "--until", until)
    page = visit(etl, name="part.html")
    start, end = x_range(page)
    assert start > etl.phases.within("convert", 0) - 0.01
    assert [label[:4] for label in band_labels(page)] == ["pid ", "<img"]
    page.mouse.click(*spot(page, (start + end) / 2))
    assert first_stack(page).startswith("convert") and not re.search(
        r"[-−]\d+ n?s|hole run", page.inner_text("#timeline")
    )
    assert float(page.inner_text("#scope").split()[1]) == pytest.approx((start + end) / 2, abs=0.05)


def test_a_stall_is_marked_and_leads_to_its_stacks_by_mouse_keyboard_and_touch(job, visit):
    need_reader()
    script = job.script(STUCK, "stuck.py", prelude=False)
    job.cli("run", "-q", "--max-stall", "5s", script, status=None)
    job.wait_until_quiet()
    (stall,) = data_of(write_report(job))["stalls"]
    page, expected = visit(job), report(job)["stalls"][-1]
    assert stall["to"] - stall["from"] == pytest.approx(expected["duration"], rel=0.25)

    opening = job.cli("report").stdout.split()[:4]

    def shows_the_stall():
        assert page.inner_text("#panel .stall").split()[:4] == opening
        assert first_stack(page).startswith("wedged (stuck.py:") and "lock waiting for a lock" in first_stack(page)
        assert lines(page)[0][0].startswith("wedged") and is_on_screen(page, "#panel .stall")
        page.click("#reset")
        return is_the_whole_run(page)

    x, _ = spot(page, (stall["from"] + stall["to"]) / 2)
    page.mouse.click(x, page.locator("#plot").bounding_box()["y"] + 15)
    assert shows_the_stall()
    page.press("#stalls button", "Enter")
    assert shows_the_stall()
    visit(job, PHONE).tap("#stalls button")
    assert shows_the_stall()


def column_sums(rows):
    return [sum(column) for column in zip(*rows, strict=True)]


def test_a_crowded_run_stays_bounded_and_every_range_keeps_its_line(crowd, monkeypatch):
    """The bounds are lowered, so that a small recording passes all of them."""
    bounds = {
        "_MOST_CELLS": 3000,
        "_MOST_DOINGS": 200,
        "_MOST_LANES": 60,
        "_MOST_SLICES": 100,
        "_FEW_SLICES": 40,
        "_FEW_DOINGS": 50,
    }
    for name, bound in bounds.items():
        monkeypatch.setattr(slices, name, bound)
    summary = summarize(Run(str(crowd.runs()[0])), rows=html.ROWS)
    found = summary.slices
    assert len(found.cells) <= 3000 and len(found.doings.values) <= 200 and len(found.lanes.values) <= 60
    totals = [figures for node in (summary.root, *summary.root.walk()) for figures in node.stacks.values()]
    assert column_sums(found.cells.values()) == pytest.approx(column_sums(totals))
    for cell in found.cells:
        where = places.place(found.doings.values[cell.doing].activity.stack)
        start = (cell.slice * found.step - found.start) / 1e9
        if where.frame[0] == "first_half":
            assert start < 20
        elif where.frame[0] == "second_half":
            assert start + found.step / 1e9 > 20
        else:
            assert where.frame[0] == "idle"


def test_a_run_that_lost_its_first_stacks_says_so_and_shows_the_rest(crowd, job, visit):
    shutil.copytree(crowd.dir, job.dir)
    first, *_ = sorted(job.dir.glob("*/s-*.seg"))
    first.unlink()
    assert write_report(job).stat().st_size < 10_000_000
    page = visit(job)
    since, until = page.evaluate("data.stacks.sampled")
    assert 0 < since < until and "removed the states and stacks from before" in page.inner_text("#timeline")
    assert band_labels(page)[1:] == [f"{band_labels(page)[0]} · 80 more"]
    page.mouse.click(*spot(page, since / 2))
    assert "The size cap has removed the stacks of this time" in page.inner_text("#panel") and lines(page) == []
    page.mouse.click(*spot(page, until - 2))
    assert lines(page)[0][0].startswith("second_half") and lines(page)[0][1] == "100%"
