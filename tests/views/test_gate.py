"""`diff --fail-over` ignores noise, says so, and names the line that became slower."""

import copy
import json
import os
import random
import shutil
import sys
import sysconfig

import pytest

from instrument._cli import main
from instrument._context import sources
from instrument._remote import access
from tests.jobs import Job, MiB
from tests.sampler.test_limits import cgroup, inside  # noqa: F401

pytestmark = pytest.mark.slow
needs_stacks = pytest.mark.skipif(bool(access.why_no_reader()), reason="stacks cannot be read from outside here")

NIGHT = """\
import subprocess, sys, time
from instrument import monitored, profile
{new}
password = "hunter2-{child}"
@monitored("etl")
def etl():
    with profile("settings"):
        time.sleep({tiny})
    print(time.monotonic())
    time.sleep(0.8)
    print(time.monotonic())
    time.sleep({slow})  # slow
    print(time.monotonic())
    subprocess.run(["sleep", "{child}"])  # child
etl()
"""


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """Before and after an edit that slows two lines down, and moves them below a new one that looks the same."""
    with Job(tmp_path_factory.mktemp("gate")) as job:
        script = job.folder / "night.py"

        def night(run, **edit):
            """The seconds that two of its lines took by its own clock. A pause of the machine makes a sleep longer."""
            script.write_text(NIGHT.format(**edit))
            printed = job.cli("run", "-q", script.name, env={"INSTRUMENT_RUN_ID": run}).stdout
            first, second, third = map(float, printed.split())
            return {"same": second - first, "slow": third - second}

        before = night("before", new="", tiny=0, slow=0.1, child=0)
        after = night("after", new="import os\ntime.sleep(0.001)\n", tiny=0.02, slow=sum(before.values()), child=0.35)
        job.grew = {line: after[line] - before[line] for line in before}
        job.line_of = {line.partition("# ")[2]: at for at, line in enumerate(script.read_text().splitlines(), 1)}
        job.line_of["same"] = job.line_of["slow"] - 2
        script.unlink()
        job.saved = {run: json.loads(job.cli("report", run, "--json").stdout) for run in ("before", "after")}
        job.wait_until_quiet()
        yield job


@pytest.fixture
def diff(tmp_path, capsys):
    """Compares two reports, and returns the exit status with the output."""

    def compare(before, after, *options):
        for name, report in (("before.json", before), ("after.json", after)):
            (tmp_path / name).write_text(json.dumps(report))
        status = main(["diff", str(tmp_path / "before.json"), str(tmp_path / "after.json"), *options])
        printed = capsys.readouterr()
        return status, " ".join((printed.out + printed.err).split())

    return compare


def step(seconds=1.0, **figures):
    return {"version": 1, "spans": [{"path": ["step"], "count": 1, "total_time": seconds, **figures}]}


def task(peak, exact, **figures):
    usage = {"peak_memory": peak * MiB, "peak_exact": exact, "max_children": figures.pop("children", 0)}
    return step(usage=usage, **figures)


@needs_stacks
@pytest.mark.parametrize("baseline", [["--last", 1], ["saved.json"]])
def test_the_lines_that_grew_are_named_after_an_edit_has_moved_them(nights, baseline):
    (nights.folder / "saved.json").write_text(json.dumps(nights.saved["before"]))
    found = json.loads(nights.cli("diff", *baseline, "--json", "--fail-over", "20%", status=1).stdout)
    increases = [line["after"] - line["before"] for line in found["lines"]]
    assert increases == sorted(increases, reverse=True)
    lines = {line["line"]: line for line in found["lines"] if line["file"] == "night.py"}
    slow, child = lines[nights.line_of["slow"]], lines[nights.line_of["child"]]
    assert found["lines"][0] == slow
    assert slow["after"] - slow["before"] == pytest.approx(nights.grew["slow"], abs=0.25)
    assert slow["states"]["sleep"]["after"] > 0.5 and child["states"]["child"]["after"] > 0.1
    same = lines[nights.line_of["same"]]
    assert same["line_before"] == same["line"] - 2
    assert same["after"] - same["before"] == pytest.approx(nights.grew["same"], abs=0.25)
    assert found["functions"][0]["line"] == slow["line"]


@needs_stacks
def test_the_terminal_blames_only_what_changed(nights, diff):
    status, printed = diff(*nights.saved.values(), "--fail-over", "20%")
    assert status == 1 and f"night.py:{nights.line_of['slow']})" in printed
    was_held_up = nights.grew["same"] > 0.025
    assert was_held_up or f"night.py:{nights.line_of['same']})" not in printed


def test_no_source_is_stored(nights):
    stored = b"".join(path.read_bytes() for path in nights.dir.rglob("*") if path.is_file())
    assert b"hunter2" not in stored + json.dumps(nights.saved).encode()


def test_the_baselines_own_run_cannot_pass(nights):
    (nights.folder / "own.json").write_text(json.dumps(nights.saved["after"]))
    for baseline in ("own.json", "after"):
        assert "baseline's own" in nights.cli("diff", baseline, "--fail-over", "20%", status=2).stderr


def test_a_latest_run_of_another_script_cannot_pass(nights):
    before = nights.saved["before"]
    other = before | {"run": before["run"] | {"script": "text/late.py"}, "spans": before["spans"][:-1]}
    (nights.folder / "other.json").write_text(json.dumps(other))
    assert "text/late.py" in nights.cli("diff", "other.json", "--fail-over", "9000%", status=2).stderr
    nights.cli("diff", "other.json", "after", "--fail-over", "9000%", status=0)


def test_a_change_too_small_to_matter_is_ignored_and_named(diff):
    status, printed = diff(step(0.00002), step(0.00009), "--fail-over", "20%")
    assert status == 0 and "too small to matter (see --min-change): step: time 20.0 µs → 90.0 µs" in printed
    assert diff(task(10, True), task(14, True), "--fail-over", "20%")[0] == 0
    assert diff(step(0.00002), step(0.00009), "--fail-over", "20%", "--min-change", "0")[0] == 1
    assert diff(step(0.5), step(0.75), "--fail-over", "20%")[0] == 1


def test_a_wait_for_a_cpu_neither_makes_a_regression_nor_hides_one(diff):
    quiet, crowded = step(1, cpu_wait=0), step(3, cpu_wait=2)
    status, printed = diff(quiet, crowded, "--fail-over", "20%")
    assert status == 0 and "machine was slower" in printed and "waiting for a CPU 0 s → 2.00 s" in printed
    assert diff(quiet, crowded, "--fail-over", "20%", "--min-change", "0s")[0] == 1
    assert diff(quiet, step(4.5, cpu_wait=3), "--fail-over", "20%")[0] == 1
    assert diff(crowded, step(1.5, cpu_wait=0), "--fail-over", "20%")[0] == 1


def test_a_slower_cpu_excuses_only_the_time_spent_computing(diff):
    def on_a_cpu(speed, seconds, computing, unit="a"):
        return step(seconds, cpu_wait=0, computing_time=computing, cpu_speed=speed, cpu_speed_unit=unit)

    gate, usual = ("--fail-over", "20%"), on_a_cpu(16, 1, 1)
    status, printed = diff(usual, on_a_cpu(10, 1.5, 1.5), *gate)
    assert status == 0 and "machine was slower" in printed and "on a CPU that was 38% slower" in printed
    assert diff(usual, on_a_cpu(10, 1.5, 1.5), *gate, "--min-change", "0")[0] == 1
    assert diff(usual, on_a_cpu(10, 2.2, 2.2), *gate)[0] == 1
    assert diff(usual, on_a_cpu(10, 1.5, 0.1), *gate)[0] == 1
    assert diff(usual, on_a_cpu(10, 1.5, 1.5, unit="another Python's"), *gate)[0] == 1
    # It is not known whether this code held the GIL, so it may have gained much from a faster CPU, or nothing.
    assert diff(usual, on_a_cpu(24, 1.25, 1.25), *gate)[0] == 1
    status, printed = diff(usual, on_a_cpu(32, 1.05, 1.05), *gate)
    assert status == 0 and "Not checked: this run had a faster CPU" in printed
    status, printed = diff(usual, on_a_cpu(32, 0.6, 0.6), *gate)
    assert status == 0 and "Not checked" not in printed
    status, printed = diff(usual, on_a_cpu(32, 1.05, 1.05), *gate, "--min-change", "0")
    assert status == 0 and "Not checked" not in printed


@pytest.mark.parametrize(
    ("kind", "speed", "seconds", "status"),
    [
        ("cpu_with_gil", 1.7, 0.95, 1),  # Half as much work again, which a faster CPU hid.
        ("cpu_with_gil", 1.5, 1.15, 1),
        ("cpu_with_gil", 1.1, 1.12, 0),  # Within the noise of both figures.
        ("cpu_with_gil", 1.7, 0.63, 0),  # A loop in Python, unchanged.
        ("cpu_with_gil", 1.7, 0.83, 0),  # A search through bytes, unchanged, which gains far less.
        ("cpu_without_gil", 1.7, 0.95, 0),  # A hash, unchanged.
        ("cpu_with_gil", 0.6, 1.7, 0),  # A loop in Python, unchanged.
        ("cpu_without_gil", 0.6, 1.7, 1),  # Half as much compressing again, for which a slower CPU is no excuse.
        ("cpu_without_gil", 0.6, 1.3, 0),
    ],
)
def test_a_cpus_speed_counts_for_more_in_code_that_holds_the_gil(diff, kind, speed, seconds, status):
    def on_a_cpu(speed, seconds):
        return step(seconds, cpu_wait=0, computing_time=seconds, cpu_speed=speed, cpu_speed_unit="a", **{kind: seconds})

    assert diff(on_a_cpu(1, 1), on_a_cpu(speed, seconds), "--fail-over", "20%")[0] == status


@needs_stacks
def test_each_path_has_its_cpu_with_and_without_the_gil(job):
    code = """
        import hashlib

        with profile("both"):
            with profile("python"):
                began = time.thread_time()
                while time.thread_time() < began + 1:
                    sum(number * number for number in range(100_000))
            with profile("hash"):
                data, began = bytes(8 << 20), time.thread_time()
                while time.thread_time() < began + 1:
                    hashlib.sha256(data)
    """
    job.cli("run", "-q", job.script(code))
    rows = {row["path"][-1]: (row["cpu_with_gil"], row["cpu_without_gil"]) for row in job.report().values()}
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert rows["both"] == (None, None)
    else:
        assert rows["python"] == pytest.approx((1, 0), abs=0.35) and rows["hash"] == pytest.approx((0, 1), abs=0.35)
        assert rows["both"] == pytest.approx((1, 1), abs=0.35)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which core a thread is on")
def test_the_speed_of_the_cores_is_measured_while_any_thread_computes(job):
    code = """
        import threading

        def compute():
            def readings():
                return max((sample.speed_readings or 0 for sample in instrument.load().samples()), default=0)

            wait_for(lambda: burn(0.1) or readings() >= 10)

        with profile("compute"):
            (thread := threading.Thread(target=compute)).start()
            thread.join()
        with profile("sleep"):
            time.sleep(0.5)
    """
    job.run(code)
    rows = job.report()
    assert 0.1 < rows["compute"]["cpu_speed"] < 1000
    assert rows["compute"]["computing_time"] > 0.05 and rows["sleep"]["computing_time"] < 0.25


CROWDED = """
    import contextlib

    def waited():
        return int(open("/proc/self/schedstat").read().split()[1]) / 1e9

    @contextlib.contextmanager
    def measured(span):
        with span:
            before = waited()
            yield
            print(waited() - before, flush=True)

    if sys.argv[1:]:
        burn(0.4)
        sys.exit(print(waited()))
    with measured(monitored("compute")):
        burn(0.3)
    with measured(profile("span")):
        burn(0.3)
    with measured(profile("sleep")):
        time.sleep(0.3)
    with profile("child"):
        subprocess.run([sys.executable, __file__, "child"])
"""


@needs_stacks
@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel does not count waits")
@pytest.mark.parametrize("cause", ["neighbour", "quota"])
def test_each_paths_wait_for_a_cpu_is_the_kernels(job, cgroup, cause):  # noqa: F811
    pin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
    if cause == "quota":
        _, inner = cgroup("cpu", {"cpu.cfs_period_us": 20_000, "cpu.cfs_quota_us": 10_000})
        printed = job.cli("run", "-q", "--", *inside(inner), sys.executable, job.script(CROWDED)).stdout
    else:
        neighbour = job.spawn([sys.executable, "-S", "-c", pin + "while True: pass"])
        printed = job.cli("run", "-q", job.script(f"    {pin}{CROWDED}")).stdout
        neighbour.kill()
    rows = {row["path"][-1]: row for row in job.report().values()}
    waited = dict(zip(("compute", "span", "sleep", "child"), map(float, printed.split()), strict=True))
    assert waited["compute"] > 0.1
    for name, seconds in waited.items():
        # A child's wait is estimated from those of the whole job.
        error = 0.5 if name == "child" else 0.25
        assert rows[name]["cpu_wait"] == pytest.approx(seconds, rel=error, abs=0.15), name


@pytest.mark.parametrize(
    ("before", "after", "status", "said"),
    [
        (task(100, True), task(200, False), 1, "100 MiB → ≥200 MiB"),
        (task(100, False), task(200, True), 2, "INSTRUMENT_EXACT_PEAK=1"),
        (task(100, False, peak_at_most=190 * MiB), task(200, False), 2, "from ≥100 MiB to ≥200 MiB"),
        (task(100, False, peak_at_most=120 * MiB), task(200, True), 1, "≥100 MiB → 200 MiB"),
        (task(100, False, children=2), task(200, False, children=2), 1, "1 regression"),
        (task(100, True), task(90, False, peak_at_most=500 * MiB), 0, "Not checked: brief spikes"),
    ],
)
def test_a_lower_bound_is_not_taken_for_the_peak(diff, before, after, status, said):
    found, printed = diff(before, after, "--fail-over", "20%")
    assert found == status and said in printed


def test_a_peak_below_an_earlier_high_may_have_been_that_high(job):
    job.run("hold(80)\nwith monitored('later'): held = hold(20)")
    row = job.report()["later"]
    assert not row["usage"]["peak_exact"] and row["usage"]["peak_memory"] + 40 * MiB < row["peak_at_most"]


@pytest.mark.parametrize(
    ("history", "latest", "status"),
    [
        ([1, 2, 1, 2, 1], 2, 0),
        ([1, 1.5, 1, 1.1, 0.9], 1.4, 0),
        ([1, 2, 1, 2, 1], 2.5, 1),
        ([1, 1, 1, 1, 5], 1.5, 1),
    ],
)
def test_the_spread_of_the_history_is_ignored_but_not_one_outlier(nights, tmp_path, capsys, history, latest, status):
    """The earlier runs are summaries, as the size cap leaves them. Their times are in units of the real run's."""
    shutil.copytree(nights.dir / "after", tmp_path / "after")
    summary = json.loads((nights.dir / "before/summary.json").read_text())
    # It only sleeps, so a crowded machine leaves little doubt about its time.
    (etl,) = (row for row in nights.saved["after"]["spans"] if row["path"][-1] == "etl")
    unit = (etl["total_time"] - (etl["cpu_wait"] or 0)) / latest
    with open(tmp_path / ".summaries.jsonl", "w") as file:
        for at, seconds in enumerate(history):
            spans = [{"path": etl["path"], "count": 1, "total_time": seconds * unit}]
            print(json.dumps(summary | {"id": str(at), "spans": spans}), file=file)
    assert main(["diff", "--last", "5", str(tmp_path / "after"), "--fail-over", "20%", "--metric", "time"]) == status
    assert ("within the spread of the earlier runs" in capsys.readouterr().out) == (status == 0)


def test_a_line_is_not_blamed_for_a_start_that_the_baseline_missed(diff):
    def report(fetch_sampled, work):
        rows = [{"file": "a.py", "line": 7, "function": "work", "share": work / 9, "states": {"cpu": work}}]
        opening = {"path": ["fetch"], "unsampled": 0.5 - fetch_sampled, "lines": []}
        if fetch_sampled:
            rows.append({"file": "a.py", "line": 3, "share": fetch_sampled / 9, "states": {"sleep": fetch_sampled}})
            opening["lines"].append(["a.py", 3])
        return step() | {"run": {"duration": 9}, "lines": rows, "for_diff": {"opening": [opening]}}

    lines = json.loads(diff(report(0, 0.5), report(0.45, 0.75), "--json")[1])["lines"]
    assert [(each["line"], round(each["after"] - each["before"], 3)) for each in lines] == [(7, 0.25), (3, 0)]
    before, after = (report(0, 0.5) | {"spans": [{"path": ["fetch"], "total_time": time}]} for time in (0.5, 0.75))
    assert "The line is not known: fetch was over" in diff(before, after, "--fail-over", "20%")[1]


def test_a_baseline_that_was_edited_anywhere_gives_no_traceback(nights, diff):
    chance = random.Random(0)
    for _ in range(60):
        report = holder = copy.deepcopy(nights.saved["before"])
        key = chance.choice(["for_diff", "for_diff", "lines", "programs", "run"])
        while isinstance(holder[key], dict | list) and holder[key] and chance.random() < 0.8:
            holder = holder[key]
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = chance.choice([None, -1, 1e308, "text\x1b", [], [[]], {"a": []}, True])
        status, printed = diff(report, nights.saved["after"], "--fail-over", "20%")
        assert status in (1, 2) and "\x1b" not in printed


@pytest.mark.parametrize("seed", range(20))
def test_a_line_is_followed_through_edits_around_it(tmp_path, seed):
    def fingerprint(lines):
        (tmp_path / "a.py").write_text("\n".join(lines))
        return sources.fingerprint(str(tmp_path / "a.py"), 1 << 62)

    chance = random.Random(seed)
    blocks = [[f"def f{n}(x):", *(f"    x = step_{n}_{at}(x, 'a', {at})" for at in range(4))] for n in range(6)]
    old = [line for block in blocks for line in block]
    blocks.insert(chance.randrange(6), blocks.pop(chance.randrange(6)))
    new = [f"    {line}  " for block in blocks for line in block]
    for at in range(5):
        new.insert(chance.randrange(len(new)), f"added_{at}()")
    moves = sources.moves(fingerprint(old), fingerprint(new))
    assert [new[moves[number] - 1].strip() for number in range(1, len(old) + 1)] == list(map(str.strip, old))


def test_a_line_that_is_both_moved_and_given_another_number_is_followed(tmp_path):
    convert, load = "def convert():\n    run(['sleep', '{}'])\n", "def load():\n    a = read()\n    return check(a)\n"
    (tmp_path / "old.py").write_text(convert.format(0.6) + load)
    (tmp_path / "new.py").write_text(load + convert.format(1.0))
    old, new = (sources.fingerprint(str(tmp_path / name), 1 << 62) for name in ("old.py", "new.py"))
    assert sources.moves(old, new)[2] == 5
