"""Runs one measurement in a fresh process, with its own recording folder and none of the caller's settings."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path

HERE = Path(__file__).parent


class Discard(BaseHTTPRequestHandler):
    """A backend that accepts everything."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def clean_environment(folder, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "INSTRUMENT_"))}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    return kept | {"INSTRUMENT_DIR": str(Path(folder, "runs"))} | variables


def fresh(module, function, *arguments, plain_python=False, **variables):
    """The JSON result of `module.function(*arguments)`. `plain_python` hides the compiled modules."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if plain_python:
            import instrument

            ignored = shutil.ignore_patterns("*.so", "*.pyd")
            shutil.copytree(Path(instrument.__file__).parent, Path(folder, "instrument"), ignore=ignored)
        code = f"import json, sys; sys.path.insert(1, {str(HERE)!r}); import {module}; "
        code += f"print(json.dumps({module}.{function}(*{arguments!r})))"
        done = subprocess.run(
            [sys.executable, "-c", code],
            cwd=folder,
            env=clean_environment(folder, **variables),
            stdout=subprocess.PIPE,
            check=True,
        )
    return json.loads(done.stdout.splitlines()[-1])


def print_table(headings, rows):
    """As Markdown, ready for the docs."""
    rows = [headings, *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(row[index]) for row in rows) for index in range(len(headings))]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(flush=True)
