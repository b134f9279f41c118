"""Runs Ray and Parsl programs where they cannot report home: loopback only, usage reporting off, a private HOME."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tests.components.network import loopback_only
from tests.jobs import Job
from tests.receiver import Receiver


def local_environ(home):
    # Without this file Ray asks the cloud's metadata address what it runs on, even with usage reporting off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_DEDUP_LOGS": "0",
        # Parsl starts its interchange and workers by name.
        "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
    }


class LocalJob:
    def __init__(self, job, network, home):
        self.job, self._network, self.home = job, network, home
        self.prefix = network.prefix

    def run_file(self, path, env=None, timeout=170):
        """Run a program to its end, and return its output. It must succeed."""
        variables = self.job.environ(local_environ(self.home) | (env or {}))
        # To a file, because a pipe stays open for as long as any of the engine's processes lives.
        with tempfile.TemporaryFile("w+") as log:
            options = {"cwd": self.job.folder, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = self._network.start([sys.executable, str(path)], env=variables, **options)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            log.seek(0)
            output = log.read()
        assert process.returncode == 0, f"status {process.returncode}\n{output[-8000:]}"
        return output

    def run(self, code, env=None):
        """What the script left in its dict `told`, with its output under "output"."""
        ending = "\nimport json\nwith open('told.json', 'w') as file:\n    json.dump(told, file)\n"
        # Parsl's monitoring spawns processes, which import the script.
        script = "if __name__ == '__main__':\n" + textwrap.indent("told = {}\n" + code + ending, "    ")
        output = self.run_file(self.job.script(script), env)
        return json.loads((self.job.folder / "told.json").read_text()) | {"output": output}

    def critical_path(self):
        cluster = json.loads(self.job.cli("report", "--json").stdout)["cluster"]
        return [task["name"] for task in cluster["critical_path"]]

    def receiver(self):
        """An OTLP receiver that listens inside the namespace."""
        receiver, inside = Receiver(), self._network.socket()
        inside.bind(("127.0.0.1", receiver._server.server_port))
        inside.listen()
        receiver._server.socket.close()
        receiver._server.socket = inside
        return receiver


@contextlib.contextmanager
def local_job(folder):
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        Job(folder) as job,
        loopback_only() as network,
    ):
        yield LocalJob(job, network, home)


def engine_tasks(recording, name=None):
    tasks = [span for span in recording.spans if "instrument.engine.task_id" in span.attributes]
    return [span for span in tasks if name in (None, span.name)]


def task_id(span):
    return span.attributes["instrument.engine.task_id"]


def files_with(folder, secret):
    return [path for path in Path(folder).rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
