"""Ten times the job may cost at most 15 times the CPU: in the program, in the sampler and in every command.

    python benchmarks/scaling.py [JOB ...]

Each figure is the ratio of the CPU times at the two sizes, the least of a few tries at each. Start-up is left out, so
that it cannot hide the growth: the program's of its first task, and a command's of its imports.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from http.server import ThreadingHTTPServer

from harness import HERE, Discard, clean_environment, print_table

MOST = 15
# Seconds of CPU after which a job is not tried again.
ENOUGH = 1.0
JOBS = {
    "tasks": 2000,
    "concurrent_tasks": 200,
    "threads": 100,
    "concurrent_subprocesses": 20,
    "threads_with_subprocesses": 20,
    "lasting_subprocesses": 20,
    "processes": 200,
    "depth": 100,
    "coroutine_depth": 100,
}
COMMANDS = {
    "report": ["report"],
    "json": ["report", "--json"],
    "html": ["report", "--html", "out.html"],
    "timeline": ["timeline", "-o", "out.json"],
    "spans": ["spans", "--json"],
    "stacks": ["stacks", "-o", "out.speedscope.json"],
    "top": ["top", "--once"],
    "runs": ["runs"],
    "diff": ["diff", "job", "job"],
    "export": ["export", "--all"],
}


def time_commands():
    """In a process of its own. The first try of each command imports what it needs."""
    from instrument._cli import main

    def once(arguments):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            start, status = time.process_time(), main(arguments)
        # A run that is over has nothing for `top`, and the gate refuses one whose workers were lost.
        if status and "--help" in errors.getvalue():
            sys.exit(errors.getvalue())
        return time.process_time() - start

    print(json.dumps({name: min(once(arguments) for _ in range(2)) for name, arguments in COMMANDS.items()}))


def measure(job, size, endpoint):
    def run(folder, *arguments, **variables):
        environment = clean_environment(folder, INSTRUMENT_RUN_ID="job", NO_PROXY="127.0.0.1", **variables)
        return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=environment)

    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)) for _ in range(3)]
        tries = []
        for folder in folders:
            if sum(program for program, _ in tries) < ENOUGH:
                tries.append([*map(float, run(folder, HERE / "scaling_jobs.py", job, str(size)).split())])
        program, sampler = map(min, zip(*tries, strict=True))
        code = "import scaling; scaling.time_commands()"
        path = os.pathsep.join(filter(None, (str(HERE), os.environ.get("PYTHONPATH"))))
        commands = json.loads(run(folders[0], "-c", code, PYTHONPATH=path, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint))
    return {"program": program, "sampler": sampler} | commands


def main(names):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Discard)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rows = []
    for job in names or JOBS:
        sizes = JOBS[job], 10 * JOBS[job]
        small, large = (measure(job, size, f"http://127.0.0.1:{server.server_port}") for size in sizes)
        print(job, *(f"{name} {small[name] * 1e3:.0f}/{large[name] * 1e3:.0f}" for name in small), "ms", flush=True)
        ratios = (large[name] / small[name] for name in small)
        cells = (f"{ratio:.1f}" + " MISSED" * (ratio > MOST) for ratio in ratios)
        rows.append([job.replace("_", " "), f"{sizes[0]:,} to {sizes[1]:,}", *cells])
    print(f"\nTimes the CPU for ten times the job. The target is at most {MOST}.\n")
    print_table(["job", "size", "program", "sampler", *COMMANDS], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
