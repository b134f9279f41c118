"""The `instrument` command. Each module here is one command, with `add_arguments(parser)` and `main(args)`."""

from __future__ import annotations

import argparse
import atexit
import errno
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from instrument._errors import InstrumentError
from instrument._units import printable

# Only the module of the command that is run gets imported.
COMMANDS = {
    "run": "monitor a script, a module or any command, and report on it",
    "attach": "record a process that is already running, and report on it",
    "report": "show where a run's time and resources went",
    "spans": "list single calls: the slowest, the failed, or all as Parquet",
    "timeline": "write a run as Chrome trace JSON, for Perfetto",
    "stacks": "write a run's stacks for speedscope or pprof",
    "top": "show what a live run is doing now",
    "diff": "compare two runs",
    "runs": "list the recorded runs",
    "export": "send what the backend has not yet accepted",
    "gpus": "list the GPUs",
    "watch": "publish host and GPU readings",
    "doctor": "say what works on this machine, what does not, and why",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InstrumentError(f"{message}. See: {self.prog} --help")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *rest: object) -> NoReturn:
        from importlib.metadata import version

        print(f"instrument {version('instrument-sdk')}")
        parser.exit()


def _dispatch(arguments: list[str]) -> int:
    parser = _Parser(prog="instrument", description="A flight recorder for jobs.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", parser_class=_Parser)
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()}
    if not arguments or arguments[0] not in COMMANDS:
        parser.parse_args(arguments)
        parser.print_help()
        return 0
    module = importlib.import_module(f"{__name__}.{arguments[0]}")
    # `run` hands a closed stream on to its command as it is.
    if sys.stdout is None and arguments[0] != "run":
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    module.add_arguments(command := parsers[arguments[0]])
    parse = getattr(module, "parse", type(command).parse_args)
    status: int = module.main(parse(command, arguments[1:]))
    return status


def _collect_less() -> None:
    """A command makes many objects and little garbage. Passes over them would take a tenth of its time."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # Python would make one more as it exits.


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv`, this process is the command."""
    if argv is None:
        _collect_less()
    status = 0
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        if sys.stdout is not None:
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Whoever was reading has seen enough. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status
    except KeyboardInterrupt:
        return 130
    except InstrumentError as error:
        message = str(error)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space, or write elsewhere" if full else "Check the path and its permissions"
        message = f"{error.filename or 'a file'}: {error.strerror or error}. {remedy}"
    print(f"instrument: {printable(message)}", file=sys.stderr)
    return 2
