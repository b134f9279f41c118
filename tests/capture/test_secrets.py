"""Text that we capture ourselves is stored without its secrets. What the user sets is stored as given."""

import json
import random
import string
import sys
from urllib.parse import quote

import pytest

from instrument._secrets import mask
from tests.jobs import named

SECRET = "s3cr3t-Zq81"
FORMS = [
    "no answer from postgresql://app:{}@127.0.0.1/orders",
    "redis://:{}@localhost:6379/0 refused",
    "smtp://me@example.com:{}@localhost",
    "mongodb://app:{}@one:27017,two:27017/db",
    "['http://localhost:80/a','amqp://guest:{}@[::1]:5672']",
    "403 for url: http://localhost/v1?page=2&api_key={}&size=9",
    "http://localhost/blob?sv=2024&sig={}",
    "http://localhost/maps?key={}",
    "http://localhost/o?X-Amz-Signature={}&X-Amz-Date=1",
    "Command '['upload', '--token={}']' returned non-zero exit status 1.",
    "Command '['upload', '--password', '{}', 'file']' timed out",
    "Command 'upload --client-secret {} file' died",
    "Command '['curl', '-u', 'app:{}', 'http://localhost/']' returned non-zero exit status 22.",
    "curl --user me@example.com:{} localhost",
    "PGPASSWORD={} psql",
    "host=db password={} user=app",
    "Server=db;Pwd={};Database=orders",
    "AccountName=me;AccountKey={};Suffix=x",
    "bad settings: {{'user': 'app', 'password': '{}'}}",
    'bad body: {{"accessToken":"{}","n":1}}',
    'b"{{\\"secret\\": \\"{}\\"}}"',
    "Client(aws_secret_access_key='{}', region='x')",
    "Authorization: Bearer {}",
    "[('Authorization', 'Basic {}')]",
    "X-Api-Key: {}\nAccept: text/plain",
    "Cookie: theme=dark; id={}",
    "-Dspring.datasource.password={}",
    "test_login[token={}]",
    "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    '  File "job.py", line 3, in main\n    connect(user, password="{}")\n',
    '  File "job.py", line 3, in main\n    run("upload --token={}".split())\n',
    '  File "job.py", line 3, in main\n    os.environ["HF_TOKEN"] = "{}"\n',
    '  File "job.py", line 3, in main\n    login(os.getenv("DB_PASSWORD", "{}"))\n',
    '  |   File "job.py", line 3, in main\n  |     secret: str = "{}"\n',
]
INNOCENT = [
    "max_tokens=512, pad_token='<pad>', eos_token_id=2, tokenizer=gpt2",
    "CUDA out of memory in the backward pass: tried to allocate 2 GiB",
    "KeyError: 'password'",
    "None of ['token', 'label'] are in the columns",
    "InvalidToken: the signature has expired",
    "sorted(rows, key=len), sort_key=date, token=None, password_file=/run/db",
    "http://localhost:8080/@scope/name and ssh://git@localhost:22/repo and file:///a:b@c",
    "tests/test_auth.py::TestToken::test_password[1]",
    "use --token --help",
    "docker run -u 1000:1000 image python -u job.py, and fetch -u http://localhost/a",
    '  File "/srv/token=1/job.py", line 3, in main\n    token = fetch(password=password, url="--token=" + name)\n',
]


@pytest.mark.parametrize("form", FORMS)
def test_a_secret_is_masked_and_little_else(form):
    masked = mask(form.format(SECRET))
    assert SECRET not in masked
    if not form.startswith(("Cookie", "[('Authorization", "-----")):
        assert masked == form.format("***")


@pytest.mark.parametrize("text", INNOCENT)
def test_text_without_a_secret_stays(text):
    assert mask(text) == text


def test_a_password_may_hold_any_punctuation():
    assert mask("mysql://app:p@ss:w#r?d@db/x") == "mysql://app:***@db/x"
    assert mask("mysql://app:p@ss/w0rd@db/x") == "mysql://app:***@db/x"
    assert mask("git+https://me:p@ss@example.com/repo@v1") == "git+https://me:***@example.com/repo@v1"
    assert mask("mysql://app:a/b@db/x") == "mysql://app:***@db/x"
    assert mask("https://" + "g7" * 12 + "@localhost/repo") == "https://***@localhost/repo"
    assert mask("['login', '--password=a b&c=d']") == "['login', '--password=***']"


def test_random_secrets_in_random_surroundings_never_survive():
    chance = random.Random(23)
    for _ in range(1500):
        secrets = [
            "".join(chance.choices(string.ascii_letters, k=3) + chance.choices(string.digits + "aZé_-+/.$%!", k=9))
            + "x"
            for _ in range(4)
        ]
        lines = [chance.choice(FORMS).format(secret) for secret in secrets] + chance.sample(INNOCENT, 2)
        chance.shuffle(lines)
        masked = mask("\n".join(lines))
        assert not [secret for secret in secrets if secret[:6] in masked or secret[-6:] in masked], lines
        assert mask(masked) == masked
        assert all(line in masked for line in lines if line in INNOCENT)


def test_any_text_is_taken_and_repetition_does_not_make_it_hang():
    """A quadratic search of these would take far longer than a test may."""
    pieces = ["://", "a:", "@", "token", "token=", "--token ", '"', "'", "\\", " ", "\n", "key", '  File "', "İ\udce9"]
    pieces += ['  File "a", line 1\n    ', "-----BEGIN PRIVATE KEY-----", "Bearer ", 'token="', "'--token', "]
    chance = random.Random(5)
    for _ in range(2000):
        text = "".join(chance.choices(pieces, k=12))
        assert mask(text) == text or "***" in mask(text)
    for piece in pieces:
        for before in ("", '  File "a", line 1\n    '):
            assert mask(f"{before}{piece * (60_000 // len(piece))}\n\nhttp://a:{SECRET}@b").count(SECRET) == 0


def test_the_values_of_secret_named_variables_are_masked_however_they_are_spelled(monkeypatch):
    value = 'a b/c\\d"é+1234'
    monkeypatch.setenv("GITHUB_TOKEN_READONLY", value)
    monkeypatch.setenv("DB_PASS", "1234")
    monkeypatch.setenv("DATABASE_URL", "postgresql://app:opensesame@db/orders")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=abcdefgh1,tenant=1")
    for name in ("TOKENIZERS_PARALLELISM", "TOKEN_FILE", "GOOGLE_APPLICATION_CREDENTIALS", "PWD", "MAX_TOKENS"):
        monkeypatch.setenv(name, "/etc/plain")
    for spelled in (value, repr(value)[1:-1], quote(value), json.dumps(value, ensure_ascii=False)[1:-1]):
        assert mask(f"sent x{spelled}y") == "sent x***y"
    assert mask("1234 of 512345, opensesame, abcdefgh1, /etc/plain") == "*** of 512345, ***, ***, /etc/plain"


def test_what_is_left_of_a_variables_value_after_a_cut_is_masked(monkeypatch):
    monkeypatch.setenv("API_TOKEN", "abc123xyz789def456")
    assert mask("assert 'abc123x...9def456' == 'abc123 is another'") == "assert '***...***' == 'abc123 is another'"
    assert mask("ValueError: xxabc123xy\n") == "ValueError: xx***\n"


FAILING = """
from opentelemetry import trace
token = os.environ.pop("API_TOKEN")

def fail():
    try:
        subprocess.run(["false", "-t", token], check=True)
    except Exception as cause:
        error = ConnectionError("no answer from postgresql://app:opensesame@127.0.0.1/orders")
        error.__notes__ = [f"tried {token}"]
        raise (dict(password="opensesame") and error) from cause

def cut():
    raise ValueError("x" * (65536 - 6) + token)

tracer = trace.get_tracer("library")
used = trace.use_span(tracer.start_span("used"), end_on_exit=True)
for manager in (monitored("task"), tracer.start_as_current_span("library"), used):
    try:
        with manager:
            fail()
    except ConnectionError:
        pass
try:
    profile("cut")(cut)()
except ValueError:
    pass
with monitored("given", attributes={"url": "http://me:as-given@localhost"}, on_finish=lambda usage: fail()):
    pass
fail()
"""
ENABLE = "import instrument.integrations.opentelemetry as ours; ours.enable()\n"
SDK = "from opentelemetry import trace, sdk; import opentelemetry.sdk.trace\n"
SDK += "trace.set_tracer_provider(sdk.trace.TracerProvider())\n"


@pytest.mark.slow
@pytest.mark.parametrize("setup", [ENABLE, SDK + ENABLE], ids=["our provider", "the SDK's"])
def test_no_secret_of_an_exception_reaches_the_recording_a_warning_or_a_backend(job, receiver, setup):
    env = {"API_TOKEN": "abc123xyz789", "INSTRUMENT_NAME": "load redis://:opensesame@db"} | receiver.environ()
    done = job.command([sys.executable, job.script(setup + FAILING)], env, status=1)
    job.wait_until_quiet()
    job.cli("export", "--all", env=receiver.environ())
    (warning,) = (line for line in done.stderr.splitlines() if line.startswith("instrument:"))
    stored = b"".join(path.read_bytes() for path in job.dir.rglob("*") if path.is_file())
    sent = b"".join(request.message.SerializeToString() for request in receiver.trace_requests)
    for kept in (stored, sent, warning.encode()):
        assert b"postgresql://app:***@127.0.0.1/orders" in kept
        assert b"opensesame" not in kept and b"abc123" not in kept
    assert b'raise (dict(password="***") and error) from cause' in stored
    assert named(job.load(), "given").attributes["url"] == "http://me:as-given@localhost"
