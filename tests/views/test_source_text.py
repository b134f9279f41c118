"""The text of a line is given only from the file that ran, and without its secrets."""

import ast
import json
import os
import shutil
import textwrap

import pytest

from instrument._analysis import source_text
from instrument._analysis.source_text import SourceText
from instrument._analysis.summary import summarize
from instrument._recording.run import Run
from tests.jobs import Job
from tests.stacks.programs import UNEDITED, need_reader

SECRET = "opensesame"
TOKENS = [
    "ghp_" + "aB3d" * 9,
    "sk-proj-abcdefghijklmnop",
    "AKIA" + "ABCDEFGH" * 2,
    "9f86d081884c7d659a2feaa0c55ad015",
    "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
]
FORMS = [
    'password = "{}"',
    'é = "é"; connect(host, password="{}", port=1)',
    'connect(password=\n    "{}")',
    'token = (\n    "abc"\n    "{}"\n)',
    'token = """\n{}\n"""',
    'user, password = "me", "{}"',
    'self.api_key: bytes = b"{}"',
    'get(url, auth=("me", "{}"))',
    'get(url, headers={{"Authorization":\n    f"Basic {}{{suffix}}"}})',
    'get(url, auth=HTTPBasicAuth("me", "{}"))',
    'server.login("me", "{}")',
    'password = os.environ.get("X") or "{}"',
    'secret = SecretStr("{}")',
    'os.environ.setdefault("HF_TOKEN",\n    "{}")',
    'run(["upload", "--token",\n    "{}"])',
    'def connect(host, password): pass\nconnect("db", "{}")',
    'def connect(password="{}"): pass',
    'PASSWORD = "{0}"\nsend("{0}")',
    'read_sql(query, "postgresql://app:{}@db/orders")',
    'read_sql(query, "postgresql://app:"\n    "{}@db/orders")',
    'get(f"http://{{host}}/v1?api_key={}&page={{page}}")',
    "wait()  # password: {}",
]
INNOCENT = [
    'token = os.environ["API_TOKEN"]',
    "connect(user, password=password)",
    'rows = sorted(frame[["token", "label"]], key=len)',
    'model = load("meta-llama/Llama-2-7b-chat-hf", max_tokens=512, pad_token="<pad>")',
    'read("/data/2025-03-01/part-00000.snappy.parquet", "DataFrameGroupByAggregation")',
    "token = tokenizer(text, max_length=512)",
]


def shown(code):
    file = source_text._File(code, ast.parse(code))
    return "\n".join(file.line(number + 1, "<module>") for number in range(code.count("\n") + 1))


@pytest.mark.parametrize("form", FORMS)
def test_a_secret_in_the_source_is_masked(form):
    text = shown(form.format(SECRET))
    assert SECRET not in text and "***" in text
    assert text.startswith(form[:4])


@pytest.mark.parametrize("token", TOKENS)
def test_a_token_is_masked_under_any_name(token):
    assert shown(f'Client("{token}").wait(5)') == 'Client("***").wait(5)'


@pytest.mark.parametrize("code", INNOCENT)
def test_source_without_a_secret_stays(code):
    assert shown(code) == code


HELPER = "def rest(until_seen):\n    until_seen('rest')  # the original\n"
MAIN = """
    import helper
    helper.rest(until_seen)
    for name, function in (("settings.env", "<module>"), ("other.py", "borrowed")):
        code = "until_seen(function)" if function == "<module>" else "def borrowed(): until_seen(function)\\nborrowed()"
        exec(compile(code, os.path.abspath(name), "exec"))
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    need_reader()
    with Job(tmp_path_factory.mktemp("sources")) as job:
        (job.folder / "helper.py").write_text(HELPER)
        (job.folder / "settings.env").write_text("HOST=private\n")
        (job.folder / "other.py").write_text("host = 'private'\n")
        job.cli("run", job.script(UNEDITED + textwrap.dedent(MAIN), "main.py", prelude=False))
        job.wait_until_quiet()
        yield job


@pytest.fixture
def project(recorded, tmp_path):
    """A copy of the project with its recording. The original is out of reach meanwhile, as on another machine."""
    copy = shutil.copytree(recorded.folder, tmp_path / "copy")
    run = copy / recorded.runs()[-1].relative_to(recorded.folder)
    away = recorded.folder.rename(tmp_path / "away")
    yield copy, run
    away.rename(recorded.folder)


def text_of(run, file, line, function):
    return SourceText(summarize(Run(str(run)))).line(file, line, function)


@pytest.mark.slow
def test_a_line_is_read_from_its_file_and_from_a_library(recorded):
    run = recorded.runs()[-1]
    assert text_of(run, "helper.py", 2, "rest") == "until_seen('rest')  # the original"
    assert text_of(run, json.__file__, json.dumps.__code__.co_firstlineno, "dumps").startswith("def dumps(")


@pytest.mark.slow
def test_a_file_whose_name_was_only_borrowed_is_not_read(recorded):
    run = recorded.runs()[-1]
    assert text_of(run, "settings.env", 1, "<module>") == text_of(run, "other.py", 1, "borrowed") == ""


@pytest.mark.slow
def test_a_project_that_was_moved_keeps_its_text(project):
    assert "the original" in text_of(project[1], "helper.py", 2, "rest")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edited", "keeps_its_time"), [(HELPER.replace("original", "modified"), False), (HELPER + "x = 1\n", True)]
)
def test_a_file_that_has_changed_is_not_read(project, edited, keeps_its_time):
    helper = project[0] / "helper.py"
    before = helper.stat()
    helper.write_text(edited)
    if keeps_its_time:
        os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(project[1], "helper.py", 2, "rest") == ""


@pytest.mark.slow
def test_a_recording_cannot_name_a_file_of_which_it_has_no_fingerprint(recorded):
    assert text_of(recorded.runs()[-1], __file__, 1, "<module>") == ""


@pytest.mark.slow
def test_the_recording_of_another_machine_gets_no_text_of_a_library(recorded, monkeypatch):
    monkeypatch.setattr("instrument._kernel.process.pid_space", lambda: "another")
    assert text_of(recorded.runs()[-1], json.__file__, json.dumps.__code__.co_firstlineno, "dumps") == ""
