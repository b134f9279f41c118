"""`instrument doctor`, where things work and where they do not."""

import re
import socket
import sys

import pytest

from tests.journal.mounts import on_disk
from tests.receiver import Reply


def lines(done):
    """Each check as one line."""
    assert not done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 80
    return [" ".join(check.split()) for check in re.split(r"\n(?! )", done.stdout)]


def starting(found, start):
    return " ".join(line for line in found if line.startswith(start))


def test_it_tries_everything_and_leaves_nothing_behind(job, receiver):
    # Private temporary folders, so that what is left in them is this command's.
    prefix = [*on_disk(job, then="mount -t tmpfs tmpfs /dev/shm"), "sh", "-c", '"$@" && ls -A /dev/shm disk', "sh"]
    done = job.command([*prefix, sys.executable, "-m", "instrument", "doctor"], receiver.environ() | {"TMPDIR": "disk"})
    found = lines(done)
    assert done.stdout.endswith("No problems.\n/dev/shm:\n\ndisk:\n")
    assert [path.name for path in job.folder.iterdir()] == ["disk"]
    assert "can be written" in starting(found, "ok folder")
    assert "CPU, memory" in starting(found, "ok counters")
    assert "CPU" in starting(found, "ok limits")
    assert "sampled a task" in starting(found, "ok sampler")
    assert starting(found, "ok NVTX" if sys.version_info < (3, 15) else "note NVTX not installed")
    assert "GPU" in done.stdout and "hot path" in done.stdout
    assert "accepts traces" in starting(found, "ok export")
    assert [request.message.ByteSize() for request in receiver.requests] == [0, 0]


def test_each_fault_has_its_cause_and_a_remedy_and_no_secret_is_shown(job, receiver):
    receiver.reply = Reply(401, body=b"bad token s3cr3t-value")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        env = receiver.environ() | {
            "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer s3cr3t-value",
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"http://127.0.0.1:{unused.getsockname()[1]}/s3cr3t-value",
            "INSTRUMENT_DIR": "disk/runs",
            "INSTRUMENT_INTERVAL": "soon",
            "INSTRUMENT_EXACT_PEAK": "0",
        }
        prefix = on_disk(job, then="mount -o remount,ro disk")
        found = lines(done := job.command([*prefix, sys.executable, "-m", "instrument", "doctor"], env, status=1))
    assert "INSTRUMENT_INTERVAL" in starting(found, "FAIL settings")
    assert "Read-only" in starting(found, "FAIL folder")
    assert "INSTRUMENT_EXACT_PEAK is off" in starting(found, "note counters")
    assert "401" in starting(found, "FAIL export traces")
    assert "cannot reach" in starting(found, "FAIL export metrics")
    assert all("Remedy: " in line for line in found if line.startswith("FAIL"))
    assert "4 problems." in found and "s3cr3t" not in done.stdout


@pytest.mark.slow
def test_it_says_why_the_sampler_does_not_start(job):
    # A copy of the package, with a sampler that cannot be imported.
    code = """
        import shutil
        being_written = shutil.ignore_patterns("*.pyc.*")
        shutil.copytree(os.path.dirname(instrument.__file__), "copy/instrument", ignore=being_written)
        open("copy/instrument/_sampler/loop.py", "w").write("import a_missing_module")
        path = "copy/instrument/_cli/_trial.py"
        text = open(path).read().replace("_PATIENCE = 15", "_PATIENCE = 3")
        open(path, "w").write(text)
        sys.exit(subprocess.call([sys.executable, "-m", "instrument", "doctor"], cwd="copy"))
        """
    assert "a_missing_module" in starting(lines(job.run(code, status=1)), "FAIL sampler")
