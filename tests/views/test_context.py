"""A run's commit, Python, packages and machine are noted from outside, and `diff` lists those that differ."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from instrument._context import git, log
from instrument._context.python import Interpreter
from instrument._remote import access
from tests.components import pythons
from tests.missing import missing
from tests.stacks.programs import UNEDITED

# A package counts as having run only once a sample has found it. Each version has a function of its own to be found in.
PARSER = """
def parse():
    parse_{major}()

def parse_{major}():
    until_seen()
    end = time.monotonic() + 90
    while not any('"fast-parser":"{major}.0"' in open(path).read() for path in glob.glob(".instrument/*/context.*")):
        assert time.monotonic() < end, "the package was never noted"
        time.sleep(0.05)
"""


def run_git(folder, *arguments):
    if not shutil.which("git"):
        missing("git is not installed")
    identity = "-c", "user.name=Ada", "-c", "user.email=ada@example.org"
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()


def commit(folder):
    run_git(folder, "init", "-q")
    run_git(folder, "commit", "-q", "--allow-empty", "-m", "A change")
    return run_git(folder, "rev-parse", "HEAD")


def install(folder, package, version, module, code):
    for old in folder.glob(f"{package}-*.dist-info"):
        shutil.rmtree(old)
    (folder / f"{package}-{version}.dist-info").mkdir(parents=True)
    (folder / f"{package}-{version}.dist-info/RECORD").write_text(f"{module}.py,,\n")
    (folder / f"{module}.py").write_text(code)


@pytest.mark.slow
@pytest.mark.component
@pytest.mark.skipif(bool(access.why_no_reader()), reason="stacks cannot be read from outside here")
def test_diff_lists_what_differs_around_a_job_on_another_python(job):
    python, packages = pythons.need("debian"), job.folder / "packages"
    job.script("import parser_core; parser_core.parse()", "etl.py", prelude=False)
    # Without -S, a sample can fall in a package that a .pth file imports, such as setuptools.
    job.script(f"{python} -S etl.py --token=hunter22; true", "night.sh", prelude=False)
    variables = {"PYTHONPATH": packages, "PYTHONDONTWRITEBYTECODE": 1, "PASSPHRASE": "hunter33"}
    commits = []
    for major in 1, 2:
        version = f"{major}.0"
        commits.append(commit(job.folder))
        install(packages, "fast_parser", version, "parser_core", UNEDITED + PARSER.format(major=major))
        install(packages, "unused", version, "unused", "")
        job.cli("run", "-q", "--tag", f"v={version}", "--", "sh", "night.sh", env=variables)
        job.wait_until_quiet()
    # What is there when the runs are read is no evidence of either.
    commit(job.folder)
    shutil.rmtree(packages)
    saved = job.cli("report", job.runs()[0], "--json").stdout
    (job.folder / "baseline.json").write_text(saved)
    run = json.loads(saved)["run"]
    assert (run["git_commit"], run["packages"]) == (commits[0], {"fast-parser": "1.0"})
    assert f"Python {run['python']}" == job.command([python, "-V"]).stdout.strip()
    assert run["cores"] <= len(os.sched_getaffinity(0))
    expected = [("git_commit", None, *commits), ("package", "fast-parser", "1.0", "2.0"), ("tag", "v", "1.0", "2.0")]
    differences = json.loads(job.cli("diff", "--last", 1, "--json").stdout)["context"]
    assert [tuple(each.values()) for each in differences] == expected

    elsewhere = run | {"python": "3.9.1", "cpu_model": "Z80", "cores": 640, "packages": {}, "script": "b/night.py"}
    (job.folder / "baseline.json").write_text(json.dumps(json.loads(saved) | {"run": elsewhere}))
    printed = job.cli("diff", "baseline.json").stdout
    for said in (commits[1][:12], "Python: 3.9.1 →", "CPU model: Z80 →", "cores: 640 →", "fast-parser: 1.0 → 2.0"):
        assert said in printed
    assert "script: b/night.py → night.sh" in printed and "unused" not in printed
    # As in CI, where the job has recorded nothing since the folder of runs was restored.
    assert "is checked out" in job.cli("diff", "--last", 1, "--fail-over", "900%", status=2).stderr
    job.cli("diff", "--last", 1, job.runs()[1], "--fail-over", "900%", "--min-change", "1h")
    assert not any(b"hunter" in path.read_bytes() for path in job.dir.rglob("*") if path.is_file())


@pytest.mark.slow
def test_without_a_sampler_the_commit_is_known_until_it_changes(job):
    first = commit(job.folder)
    job.run("with profile('x'): pass", {"INSTRUMENT_SAMPLER": "off"})
    run = json.loads(job.cli("report", "--json").stdout)["run"]
    assert (run["git_commit"], run["python"]) == (first, sys.version.split()[0])
    commit(job.folder)
    assert json.loads(job.cli("report", "--json").stdout)["run"]["git_commit"] is None


def test_the_commit_is_gits_in_every_kind_of_checkout(tmp_path):
    (main := tmp_path / "main").mkdir()
    first, second = commit(main), commit(main)
    run_git(main, "worktree", "add", "-q", "-b", "side/one", tmp_path / "side", first)
    run_git(main, "worktree", "add", "-q", "--detach", tmp_path / "detached", first)
    for _ in range(2):
        found = [git.commit_of(f"{tmp_path}/{name}/src/a.py", time.time_ns()) for name in ("main", "side", "detached")]
        assert found == [second, first, first]
        run_git(main, "pack-refs", "--all")
    run_git(main, "checkout", "-q", "--orphan", "empty")
    assert git.commit_of(str(main), time.time_ns()) is None


@pytest.mark.component
@pytest.mark.skipif(sys.platform != "linux", reason="the version is read from Linux's files")
@pytest.mark.parametrize("name", pythons.NAMES)
def test_any_pythons_version_is_read_from_its_files(name):
    python = pythons.need(name)
    *_, note = log.of_an_interpreter(Interpreter(python), None, time.time_ns())
    assert note["python"] == subprocess.check_output([python, "-V"], text=True).split()[1]
