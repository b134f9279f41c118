"""Tries an installed copy as a user would: `PYTHON tests/installed.py [COMMAND]`. It needs no test tools.

PYTHON is the one that has the package. COMMAND is its `instrument`, by default the one beside that Python. Given by
name, it is found on PATH, and so runs the job with the Python of the active environment.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

JOB = """\
import sys, time
print("%d.%d" % sys.version_info[:2])
end = time.process_time() + 1
while time.process_time() < end: sum(range(100_000))
"""
SLOW_LINE = "job.py", 4


def check_files():
    import instrument
    from instrument._capture.core import hot

    package = Path(instrument.__file__).parent
    assert package.parent.samefile(sysconfig.get_path("platlib")), f"{package} is not the installed copy"
    assert (package / "py.typed").is_file()
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert hot.__file__.endswith(".so"), "the hot path is not compiled"


def check_a_job(command):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        job = subprocess.run([command, "run", "job.py"], cwd=folder, capture_output=True, text=True)
        assert job.returncode == 0 and "{}:{}".format(*SLOW_LINE) in job.stderr, job.stderr
        report = json.loads(subprocess.check_output([command, "report", "--json"], cwd=folder))
    slowest = report["functions"][0]
    assert (slowest["file"], slowest["line"]) == SLOW_LINE, slowest
    print(f"An install on Python {sysconfig.get_python_version()} names the slow line of a job on {job.stdout}", end="")


if __name__ == "__main__":
    check_files()
    check_a_job(sys.argv[1] if sys.argv[1:] else str(Path(sys.executable).with_name("instrument")))
