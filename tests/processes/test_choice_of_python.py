"""`instrument run x.py` uses the Python that `python x.py` would, unless the user chose an installation."""

import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.components import pythons
from tests.stacks.programs import need_reader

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
    shim = {"PYENV_DIR": job.folder, "PYENV_ROOT": OURS.parent}
    assert prefix(job, "instrument run -q where.py", path, shim) == active
    assert prefix(job, "instrument run -q where.py", path, shim | {"PYENV_DIR": None}) == Path(sys.prefix)
    # A program that a shim started has put an environment of its own first.
    inherited = shim | {"PYENV_ROOT": job.folder / "pyenv"}
    assert prefix(job, "instrument run -q where.py", path, inherited) == Path(sys.prefix)


@pytest.mark.component
@pytest.mark.parametrize("version", ["3.10", "3.13", "3.15", "free-threaded"])
def test_another_python_needs_nothing_of_ours_for_its_exception_to_be_named(job, version):
    code = "import os, sys\nprint(sys.version, sys.path, os.environ.get('PYTHONPATH'))\n{}['price']"
    job.script(code, prelude=False)
    path = {"PATH": os.pathsep.join([os.path.dirname(pythons.need(version)), str(OURS)]), "PYTHONPATH": None}
    alone = job.command(["/bin/sh", "-c", "python job.py"], path, status=1)
    done = job.command(["/bin/sh", "-c", "instrument run job.py"], path, status=1)
    assert done.stdout == alone.stdout and done.stderr.startswith(alone.stderr)
    assert "Failed in job.py\n  KeyError: 'price'\n  at job.py:3, in <module>" in done.stderr


@pytest.mark.component
def test_doctor_says_whether_the_active_python_can_be_read(job):
    need_reader()

    def doctor(folder):
        path = os.pathsep.join([str(folder), str(OURS)])
        return " ".join(job.command(["/bin/sh", "-c", "instrument doctor"], {"PATH": path}, None).stdout.split())

    assert "and can read it (Python 3.15." in doctor(os.path.dirname(pythons.need("3.15")))
    job.script("#!/bin/sh\necho $$ 3.12; read line", "python", prelude=False).chmod(0o755)
    assert "and cannot read it" in doctor(job.folder)
