"""`instrument run x.py` uses the Python that `python x.py` would, unless the user chose an installation."""

import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

OURS = Path(sysconfig.get_path("scripts"))


@pytest.fixture
def active(job):
    """Another environment, without instrument. Its script prints the environment that it runs in."""
    venv.create(job.folder / "active", symlinks=True)
    job.script("import sys; print(sys.prefix)", "where.py", prelude=False)
    return job.folder / "active"


def prefix(job, command, path, env=None):
    done = job.command(["/bin/sh", "-c", command], {"PATH": os.pathsep.join(map(str, path))} | (env or {}))
    return Path(done.stdout.strip())


@pytest.mark.parametrize("program", ["where.py", "-m where"])
def test_found_on_the_path_it_uses_the_active_environment(job, active, program):
    assert prefix(job, f"instrument run -q {program}", [active / "bin", OURS]) == active


@pytest.mark.slow
def test_behind_a_link_as_pipx_makes_it_uses_python3_if_there_is_no_python(job, active):
    (links := job.folder / "links").mkdir()
    (links / "instrument").symlink_to(OURS / "instrument")
    assert prefix(job, "instrument run -q where.py", [links]) == Path(sys.prefix)
    assert prefix(job, f"{OURS}/instrument run -q where.py", [links, active / "bin"]) == Path(sys.prefix)
    (active / "bin" / "python").unlink()
    for name in ("python3", f"python3.{sys.version_info.minor}"):
        (active / "bin" / name).unlink(missing_ok=True)
    (active / "bin" / "python3").symlink_to(os.path.realpath(sys.executable))
    assert prefix(job, "instrument run -q where.py", [links, active / "bin"]) == active


@pytest.mark.parametrize("command", [f"{OURS}/instrument", f"{sys.executable} -m instrument"], ids=["path", "module"])
def test_called_by_its_path_or_as_a_module_it_uses_its_own(job, active, command):
    assert prefix(job, f"{command} run -q where.py", [active / "bin"]) == Path(sys.prefix)


@pytest.mark.slow
def test_the_folder_that_pyenvs_shim_adds_does_not_hide_the_active_environment(job, active):
    path = [OURS, active / "bin"]
    assert prefix(job, "instrument run -q where.py", path, {"PYENV_DIR": job.folder}) == active
    assert prefix(job, "instrument run -q where.py", path, {"PYENV_DIR": None}) == Path(sys.prefix)
