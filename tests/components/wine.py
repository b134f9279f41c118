"""Real Windows Python, under Wine."""

import os
import subprocess

from tests.components.location import need, need_program
from tests.jobs import ROOT


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    def __init__(self):
        self._python = [need_program("wine"), need("windows/python/python.exe")]
        self._variables = {
            "WINEPREFIX": str(need("windows/prefix")),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml=;winedbg.exe=",
            "PYTHONPATH": ";".join(map(windows_path, (ROOT, need("windows/packages")))),
            "PYTHONIOENCODING": "utf-8",
            "INSTRUMENT_EXIT_TIMEOUT": "120",  # Wine is slow to start a process.
        }

    def start(self):
        """Wine's own processes would otherwise start with a test's program, and hold its pipes open."""
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        for command in (["wineserver", "--persistent=10"], ["wine", "cmd", "/c", "exit"]):
            subprocess.run(command, env=os.environ | self._variables, timeout=120, **quiet)

    def python(self, job, *arguments, env=None, status=0):
        self.start()
        return job.command([*self._python, *arguments], self._variables | (env or {}), status, input="")

    def run(self, job, code, **options):
        return self.python(job, job.script(code).name, **options)

    def cli(self, job, *arguments, **options):
        return self.python(job, "-m", "instrument", *arguments, **options)
