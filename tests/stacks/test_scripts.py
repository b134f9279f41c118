"""A script is the user's own wherever it lies, unless all that it does is to call a package."""

import sys

import pytest

from tests.stacks.programs import UNEDITED, need_reader, report

# There may be only a dozen samples, so nearly all of the work must be inside `json`.
WORK = """
import json
def parse():
    numbers = list(range(5000))
    while not seen("parse"):
        for _ in range(400):
            json.dumps(numbers)
"""
ENTRY_POINT = """\
#!/usr/bin/python3
# -*- coding: utf-8 -*-
import re
import sys
from tool import parse
if __name__ == '__main__':
    sys.argv[0] = re.sub(r'(-script\\.pyw|\\.exe)?$', '', sys.argv[0])
    sys.exit(parse())
"""


def write(job, path, text):
    (file := job.folder / path).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


@pytest.mark.parametrize("path", ["bin/nightly", "env/lib/python3.11/site-packages/examples/nightly.py"])
def test_the_script_that_the_user_named_is_theirs(job, path):
    need_reader()
    job.cli("run", "-q", sys.executable, write(job, path, UNEDITED + WORK + "parse()"))
    hottest = report(job)["functions"][0]
    assert hottest["name"] == "parse" and (job.folder / hottest["file"]).samefile(job.folder / path)


@pytest.mark.parametrize("text, shown", [("rule all:\n    shell: 'true'", "Rules[generated]"), ("x = 1", "Rules")])
def test_lines_of_code_that_was_generated_are_not_given_as_those_of_its_source(job, text, shown):
    need_reader()
    write(job, "Rules", text)
    job.cli("run", "-q", write(job, "job.py", f"{UNEDITED}\nexec(compile({WORK!r}, 'Rules', 'exec'))\nparse()"))
    assert {each["name"]: each["file"] for each in report(job)["functions"]}["parse"] == shown


@pytest.mark.slow
def test_so_is_a_step_of_their_shell_script_but_not_a_helper_that_python_starts(job):
    need_reader()
    helper = write(job, "site-packages/tool/helper.py", UNEDITED + WORK.replace("parse", "assist") + "assist()")
    starts_it = f"parse()\nimport subprocess\nsubprocess.run([sys.executable, {str(helper)!r}])"
    step = write(job, "site-packages/examples/step.py", UNEDITED + WORK + starts_it)
    job.cli("run", "-q", "--", "sh", "-c", f"{sys.executable} {step}; true")
    files = {each["name"]: each["file"] for each in report(job)["functions"]}
    assert "/./step.py" in files["parse"] and "/./" not in files.get("assist", "")


@pytest.mark.slow
def test_an_entry_point_is_not_charged_with_its_packages_work(job):
    need_reader()
    package = write(job, "site-packages/tool.py", UNEDITED + WORK)
    job.cli("run", "-q", sys.executable, write(job, "scripts/tool", ENTRY_POINT), env={"PYTHONPATH": package.parent})
    assert "/json/" in report(job)["functions"][0]["file"]
