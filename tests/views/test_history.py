"""Runs have a name and tags, and those of one job are each other's history."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import instrument
from instrument._analysis.history import store
from instrument._analysis.history.compare import History
from instrument._analysis.history.digest import Digest
from instrument._cli import main
from instrument._journal import layout, summaries
from instrument._settings import parse, parse_tags
from tests.jobs import ROOT, Job, MiB

pytestmark = pytest.mark.slow

NIGHT = """
    with monitored("fit"):
        held = hold(int(sys.argv[1]))
        burn(0.2)
        time.sleep(float(sys.argv[2]))
"""


def runs(job, *arguments):
    return json.loads(job.cli("runs", "--json", *arguments).stdout)["runs"]


def report(job, *arguments):
    return json.loads(job.cli("report", "--json", *arguments).stdout)


def request(job, *arguments):
    return next(advice for advice in report(job, *arguments)["advice"] if advice["kind"] == "request")


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """Four nights that finished, one that was killed, and another job between them."""
    with Job(tmp_path_factory.mktemp("history")) as job:
        script = job.script(NIGHT, "train.py")
        for size, seconds in (120, 0.3), (420, 0.3), (130, 0.3):
            job.cli("run", "-q", "--name", "nightly", "--tag", f"size={size}", script, size, seconds)
        job.cli("run", "-q", script, 900, 0.3)
        job.run("with profile('fit'): os.kill(os.getpid(), 9)", {"INSTRUMENT_NAME": "nightly"}, status=-9)
        slow = 5 + 2 * max(run["duration"] for run in runs(job, "--name", "nightly"))
        job.cli("run", "-q", "--name=nightly", "--tag=a=1,2", script, 125, slow, env={"INSTRUMENT_TAGS": "site=b"})
        job.wait_until_quiet()
        yield job


def test_runs_gives_names_tags_peaks_and_cpu(nights):
    listed = runs(nights)
    assert [run["name"] for run in listed] == ["nightly"] * 3 + ["train.py"] + ["nightly"] * 2
    assert listed[-1]["tags"] == report(nights)["run"]["tags"] == {"site": "b", "a": "1,2"}
    (large,) = runs(nights, "--name", "nightly", "--tag", "size=420")
    assert 420 * MiB < large["peak_memory"] < 470 * MiB
    (whole, _) = report(nights, large["id"])["spans"]
    assert large["cpu_time"] == pytest.approx(whole["usage"]["cpu_time"], abs=0.05)
    assert "site=b, a=1,2" in nights.cli("runs").stdout


def test_a_run_with_no_summary_yet_is_found_by_its_name(job):
    job.cli("run", "-q", "--name", "nightly", job.script(""))
    job.wait_until_quiet()
    (job.runs()[0] / "summary.json").unlink(missing_ok=True)
    assert len(runs(job, "--name", "nightly")) == 1


def test_runs_has_the_whole_jobs_peak_where_only_forked_workers_record(job):
    job.run("""
        import multiprocessing
        def work(_):
            with monitored("work"):
                wait_for(lambda: len(list(instrument.load().samples())) > 20)
        weights = hold(300)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, range(2))
        """)
    job.wait_until_quiet()
    (run,) = runs(job)
    assert 300 * MiB < run["peak_memory"] < 500 * MiB and run["cpu_time"] is None


def test_a_run_under_a_launcher_has_its_scripts_name(job):
    script, shell = job.script("", "train.py"), job.script("", "night.sh", prelude=False)
    commands = [
        ("train.py", [sys.executable, "-u", script, shell]),
        ("this", ["env", "A=1", sys.executable, "-m", "this"]),
        ("night.sh", ["sh", "-e", shell, script]),
        ("sh", ["sh", "-c", "true secret.py"]),
        ("wc", ["wc", "-m", script]),
    ]
    for _, command in commands:
        job.cli("run", "-q", "--", *command)
    job.cli("run", "-q", "--name", "mine", "--", "sh", shell)
    assert [run["name"] for run in runs(job)] == [name for name, _ in commands] + ["mine"]


def histories(job):
    """For each run, the numbers of those that `diff --last` would compare it with."""
    job.wait_until_quiet()
    folders = layout.runs(str(job.dir))
    earlier = (store.before(folder, store.of_run(folder).digest) for folder in folders)
    return [[folders.index(each.folder) for each in runs] for runs in earlier]


def test_a_history_is_of_one_script_however_it_is_started(job, tmp_path_factory):
    for project in ("vision", "text"):
        (job.folder / project).mkdir()
        job.script("with profile('fit'): pass", f"{project}/train.py")
    job.cli("run", "-q", "vision/train.py")
    job.command(["sh", "-c", f"cd text; {sys.executable} train.py"], {"INSTRUMENT_DIR": job.dir})
    job.command(["sh", "-c", f"cd vision; {sys.executable} train.py"], {"INSTRUMENT_DIR": job.dir})
    job.cli("run", "-q", "--", "env", sys.executable, "-u", "text/train.py")
    assert histories(job) == [[], [], [0], [1]]
    listed = [line.split()[1] for line in job.cli("runs", env={"COLUMNS": "120"}).stdout.splitlines()[1:]]
    assert listed == ["vision/train.py", "text/train.py"] * 2
    # As in CI, which restores the folder of runs into a checkout at another path.
    moved = Job(shutil.copytree(job.folder, tmp_path_factory.mktemp("moved") / "checkout"))
    moved.command([sys.executable, "vision/train.py"])
    assert histories(moved)[-1] == [2, 0]


def test_a_command_whose_arguments_are_the_job_has_a_history_only_by_name(job):
    tool = job.script("#!" + sys.executable + "\nimport sys\nfrom tool import main\nsys.exit(main())\n", "tool", False)
    tool.chmod(0o755)
    job.script("import os\ndef main(): os.system('sleep 0.5')", "tool.py", prelude=False)
    for command in (["--", "sleep", 0], ["--", tool, "big"], ["--name", "small", "--", "sleep", 0]):
        for _ in range(2):
            job.cli("run", "-q", *command)
    assert histories(job) == [[], [], [], [], [], [4]]
    assert "--name" in job.cli("diff", "--last", 1, job.runs()[1], status=2).stderr


def test_a_new_run_has_the_first_releases_runs_of_its_name_unless_they_show_another_script(tmp_path):
    stored = (ROOT / "tests/fixtures/format-1/stored/removed-runs/.summaries.jsonl").read_text().splitlines()[0]
    old = json.loads(stored) | {"name": "train.py"}
    with open(tmp_path / ".summaries.jsonl", "w") as file:
        for script in ("train.py", "text/train.py", "vision/train.py"):
            print(json.dumps(old | {"id": script, "functions": [old["functions"][0] | {"file": script}]}), file=file)
    own = Digest("new", "train.py", start_time=old["start_time"] + 60, job=["script:/project/vision/train.py"])
    assert [each.digest.id for each in store.before(str(tmp_path / "new"), own)] == ["vision/train.py", "train.py"]


def test_diff_last_takes_only_predecessors_with_a_tag(nights):
    found = json.loads(nights.cli("diff", "--last", 5, "--tag", "size=420", "--json").stdout)
    assert found["before"] == runs(nights)[1]["id"]
    assert {"kind": "tag", "name": "size", "before": "420", "after": None} in found["context"]
    assert "with size=1 has finished" in nights.cli("diff", "--last", 5, "--tag", "size=1", status=2).stderr


def test_runs_and_history_read_no_earlier_journal(nights, tmp_path):
    shutil.copytree(nights.dir, tmp_path / ".instrument")
    copy = Job(tmp_path)
    expected = [run | {"path": None, "size": None} for run in runs(nights)]
    for run in runs(nights)[:-1]:
        for segment in (copy.dir / run["id"]).glob("*.seg"):
            segment.unlink()
    assert [run | {"path": None, "size": None} for run in runs(copy)] == expected
    assert request(copy) == request(nights)


def test_a_request_covers_the_largest_night_and_no_other_job(nights):
    advice = request(nights)
    assert advice["own_memory"] < 420 * MiB < advice["memory"] < 900 * MiB
    assert f"This run alone needs {advice['own_memory'] // MiB} MiB" in advice["evidence"]


def test_the_report_says_when_a_run_is_unlike_the_others(nights):
    assert "Unlike its last 3 runs, it took" in nights.cli("report").stdout
    assert "Unlike" not in nights.cli("report", runs(nights)[2]["id"]).stdout


def test_a_run_within_the_range_of_the_others_is_not_unlike_them():
    earlier = [Digest(str(seconds), duration=seconds, whole=True) for seconds in (10, 11, 40)]
    verdicts = [History(Digest("own", duration=seconds, whole=True), earlier).unlike() for seconds in (30, 41, 9, 5)]
    assert list(map(bool, verdicts)) == [False, True, False, True]


def test_diff_last_judges_against_the_median_of_finished_runs(nights):
    done = nights.cli("diff", "--last", "5", "--json", "--fail-over", "50%", "--metric", "memory")
    fit = json.loads(done.stdout)["spans"][1]
    assert 130 * MiB < fit["memory"]["before"] < 180 * MiB and "only 3 earlier runs" in done.stderr
    nights.cli("diff", "--last", "3", "--fail-over", "50%", "--metric", "time", status=1)
    assert "no earlier run named 'train.py'" in nights.cli("diff", "--last", 3, runs(nights)[3]["id"], status=2).stderr
    assert "was killed" in nights.cli("diff", "--last=3", runs(nights)[4]["id"], "--fail-over=9%", status=2).stderr


@pytest.mark.parametrize(
    "damage", [{"peak_memory": "much"}, {"tags": [1]}, {"start_time": 1e99}, {"changed": None}, {"partial": "no"}]
)
def test_a_damaged_summary_is_made_again(nights, tmp_path, damage):
    shutil.copytree(first := runs(nights)[0]["path"], tmp_path / ".instrument/one")
    path = tmp_path / ".instrument/one/summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert runs(Job(tmp_path))[0]["peak_memory"] == runs(nights)[0]["peak_memory"], first


def with_a_wrong_type(value):
    """Copies of a JSON value, each with one part replaced by something that no part is."""
    yield [[]] if isinstance(value, dict) else {"wrong": []}
    for key in value if isinstance(value, dict) else range(min(2, len(value))) if isinstance(value, list) else ():
        for wrong in with_a_wrong_type(value[key]):
            changed = value.copy()
            changed[key] = wrong
            yield changed


def test_a_summary_with_a_wrong_type_anywhere_is_made_again(nights, tmp_path, request, capsys):
    shutil.copytree(runs(nights)[0]["path"], tmp_path / ".instrument/one")
    path = tmp_path / ".instrument/one/summary.json"
    instrument.configure(dir=tmp_path / ".instrument")
    request.addfinalizer(lambda: instrument.configure(dir=None))
    path.unlink()
    assert main(["runs"]) == 0
    good, listed = json.loads(path.read_text()), capsys.readouterr().out
    function = {"name": "f", "file": "a.py", "line": 1, "call": None}
    function |= dict.fromkeys(("self_time", "total_time", "cpu_time", "memory_growth"), 1)
    for damaged in with_a_wrong_type(good | {"functions": [function]}):
        path.write_text(json.dumps(damaged))
        assert (main(["runs"]), capsys.readouterr().out) == (0, listed)
        assert json.loads(path.read_text()) == good, damaged


def test_the_summary_of_a_removed_run_still_counts_if_it_lacks_a_later_field(nights, tmp_path):
    first = runs(nights)[0]
    saved = json.loads(Path(first["path"], "summary.json").read_text())
    del saved["all_paths"], saved["functions"]
    (tmp_path / ".instrument").mkdir()
    (tmp_path / ".instrument/.summaries.jsonl").write_text(json.dumps(saved) + "\n")
    (removed,) = runs(Job(tmp_path))
    assert (removed["removed"], removed["peak_memory"]) == (True, first["peak_memory"])


def test_configure_beats_the_flags_and_may_come_last(job):
    code = """
        with profile("work"): pass
        instrument.configure(name="mine", tags={"loss": 0.5, "a": "code"})
    """
    job.cli("run", "-q", "--name", "flag", "--tag", "a=flag", "--tag", "b=flag", job.script(code))
    (run,) = runs(job)
    assert (run["name"], run["tags"]) == ("mine", {"loss": "0.5", "a": "code", "b": "flag"})


@pytest.mark.parametrize("tags", [{"a": "1,2", "b=c": "x=y", "é": "50%", "d": "%2C"}, {}])
def test_tags_travel_as_text(tags):
    assert parse_tags(parse("tags", tags)) == tags


def test_tags_are_read_as_people_type_them():
    assert parse_tags(" a = 1, b=x y ,") == {"a": "1", "b": "x y"}
    with pytest.raises(ValueError, match="%2C for a comma"):
        parse_tags("shape=1,2")


def test_an_id_that_is_used_again_after_its_run_gets_a_warning(job):
    again = (
        "with profile('x'): subprocess.check_call([sys.executable, '-c', 'import instrument; instrument.mark(\"y\")'])"
    )
    assert job.run(again, {"INSTRUMENT_RUN_ID": "night"}).stderr == ""
    job.wait_until_quiet()
    assert runs(job)[0]["processes"] == 2
    assert job.run(again, {"INSTRUMENT_RUN_ID": "night"}).stderr.count("run night has already ended") == 1
    job.wait_until_quiet()
    assert runs(job)[0]["processes"] == 4


def test_a_summary_outlives_its_run(job):
    variables = {"INSTRUMENT_MAX_SIZE": "256K", "INSTRUMENT_NAME": "nightly"}
    job.run("with monitored('fit'): held = hold(200); wait_for(lambda: instrument.load().samples())", variables)
    job.wait_until_quiet()
    (first,) = runs(job)
    # One chatty run would give up its own detail instead.
    for _ in range(16):
        job.run("for _ in range(300):\n with profile('step'): pass", variables)
        job.wait_until_quiet()
        if not Path(first["path"]).exists():
            break
    assert runs(job)[0] == first | {"size": 0, "removed": True}


def test_the_kept_summaries_stay_within_a_tenth_of_the_cap(tmp_path):
    for number in range(50):
        summaries.keep(str(tmp_path), [json.dumps({"id": number, "text": "x" * 1000}).encode()], 100_000)
    assert [each["id"] for each in summaries.kept(str(tmp_path))] == list(range(41, 50))
