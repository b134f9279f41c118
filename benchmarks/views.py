"""`report` and `timeline` at 100,000 and 1,000,000 spans: whole commands, start-up included."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import clean_environment, fresh, print_table

JOB = """
import sys
from instrument import monitored, profile

for epoch in range(10):
    with monitored("epoch"):
        for step in range(int(sys.argv[1]) // 40):
            with profile("step"):
                with profile("load"): pass
                with profile("forward"): pass
                with profile("backward"): pass
"""
COMMANDS = {
    "report": ["report"],
    "report --json": ["report", "--json"],
    "report --html": ["report", "--html", "out"],
    "timeline": ["timeline", "-o", "out"],
}


def measure(count, names=tuple(COMMANDS)):
    """CPU seconds, peak bytes and the size of the output, for each command."""
    found = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options = {
            "cwd": folder,
            "env": clean_environment(folder),
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        subprocess.run([sys.executable, "-c", JOB, str(count)], check=True, **options)
        for name in names:
            command = subprocess.Popen([sys.executable, "-m", "instrument", *COMMANDS[name]], **options)
            _, status, used = os.wait4(command.pid, 0)
            assert status == 0, name
            size = Path(folder, "out").stat().st_size if "out" in COMMANDS[name] else None
            found[name] = used.ru_utime + used.ru_stime, used.ru_maxrss * 1024, size
    return found


def main():
    _, sdk_span = fresh("spans", "plain")
    print_table(
        ["command", "spans", "CPU", "for each span", "in SDK spans", "peak memory", "file"],
        [
            [
                f"`{name}`",
                f"{count:,}",
                f"{seconds:.2f} s",
                f"{seconds / count * 1e6:.1f} µs",
                f"{seconds / count / sdk_span:.2f}",
                f"{peak / 2**20:.0f} MiB",
                "" if size is None else f"{size / 1e6:.1f} MB",
            ]
            for count in (100_000, 1_000_000)
            for name, (seconds, peak, size) in measure(count).items()
        ],
    )


if __name__ == "__main__":
    main()
