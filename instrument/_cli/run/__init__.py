"""`instrument run`"""

from __future__ import annotations

import argparse
import contextlib
import errno
import os
import shutil
import sys

from instrument import _settings
from instrument._capture.session import flush
from instrument._capture.session.state import session
from instrument._cli import _arguments
from instrument._cli.run import caller, limits, python, supervisor
from instrument._cli.run.stalls import StallWatch
from instrument._cli.run.task import Exit, Job
from instrument._control.limits import Limits, parse_max_memory
from instrument._errors import InstrumentError
from instrument._guard import guarded
from instrument._journal.layout import read_file

_TAKES_A_VALUE = (
    "--interval",
    "--max-memory",
    "--max-stall",
    "--max-time",
    "--name",
    "--tag",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT.py | -m MODULE | -- COMMAND) [ARGUMENT ...]"
    parser.allow_abbrev = False
    parser.add_argument(
        "--interval", type=_arguments.checked(_settings.parse_interval), help="sampling interval (default: 100ms)"
    )
    parser.add_argument(
        "--name",
        dest="run_name",
        metavar="NAME",
        type=_arguments.checked(_settings.parse_name),
        help="runs with one name are each other's history (default: the runs of one script)",
    )
    _arguments.add_tags(parser, "label the run; may be repeated")
    parser.add_argument(
        "--max-memory",
        metavar="SIZE",
        type=_arguments.checked(parse_max_memory),
        help="stop the command when its processes hold more than this, such as 8GiB",
    )
    parser.add_argument(
        "--max-time",
        metavar="DURATION",
        type=_arguments.checked(_settings.parse_interval),
        help="stop the command after this long, such as 2h",
    )
    parser.add_argument(
        "--max-stall",
        metavar="DURATION",
        type=_arguments.checked(_settings.parse_interval),
        help="stop the command when nothing in the run has moved for this long, such as 10min",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="record, but print no report or notice of a stall")


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Everything from the program on is the program's, even what looks like our own options."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-") and arguments[at] not in ("-m", "--"):
        at += 2 if arguments[at] in _TAKES_A_VALUE else 1
    args, rest = parser.parse_args(arguments[:at]), arguments[at:]
    if not rest or rest in (["-m"], ["--"]):
        parser.error("name a script, -m and a module, or -- and a command")
    if rest[0] == "-m":
        args.name, args.command = rest[1], [python.for_scripts(), *rest]
    elif rest[0] != "--" and (rest[0].endswith((".py", ".pyz")) or not shutil.which(rest[0])):
        if not os.path.exists(rest[0]):
            raise InstrumentError(f"there is no script or command {rest[0]!r}. Check its name and path")
        if _is_for_another_interpreter(rest[0]):
            raise InstrumentError(f"{rest[0]!r} is not Python. Name its interpreter, as in: instrument run -- sh FILE")
        args.name, args.command = os.path.basename(os.path.abspath(rest[0])), [python.for_scripts(), *rest]
    else:
        args.command = rest[1:] if rest[0] == "--" else rest
        args.name = _name_of(args.command)
    return args


def _is_for_another_interpreter(path: str) -> bool:
    first = (read_file(path, 256) if os.path.isfile(path) else b"").partition(b"\n")[0]
    foreign = path.endswith(".sh") or (first.startswith(b"#!") and b"python" not in first)
    return foreign and not path.endswith((".py", ".pyz"))


def _name_of(command: list[str]) -> str:
    """Never an argument, which may be a secret; only the script that an interpreter is given."""
    name = os.path.basename(command[0])
    return (
        os.path.basename(command[1])
        if name.startswith("python") and command[1:] and command[1].endswith(".py")
        else name
    )


def main(args: argparse.Namespace) -> int:
    if args.interval is not None:
        _settings.update({"interval": args.interval})
    if args.run_name is not None:
        _settings.update({"name": args.run_name})
    _arguments.apply_tags(args.tag)
    held_to = limits.enforceable(args.max_memory, args.max_time, args.max_stall)
    stalls = StallWatch(None if held_to is None else args.max_stall, quiet=args.quiet)
    try:
        exit = _run(args.name, args.command, held_to, stalls)
    except OSError as error:
        raise InstrumentError(f"cannot run {args.command[0]!r}: {error.strerror}. Check its name and path") from None
    if session.recorders and not args.quiet:
        # The command's exit status matters more than our report.
        with contextlib.suppress(OSError, KeyboardInterrupt), guarded("the report"):
            _report(session.recorders[-1].folder)
    if exit.breach is not None:
        with contextlib.suppress(OSError):
            if sys.stderr is not None:
                print(f"instrument: stopped {args.name}: {exit.breach}", file=sys.stderr)
        return limits.STATUS
    return supervisor.exit_like(exit.status)


def _run(name: str, command: list[str], held_to: Limits | None, stalls: StallWatch) -> Exit:
    # Before anything is recorded: a slip of the keyboard should not become the latest run.
    if not shutil.which(command[0]):
        number = errno.EACCES if os.sep in command[0] and os.path.exists(command[0]) else errno.ENOENT
        raise OSError(number, os.strerror(number))
    # With nothing to record, only a container's first process, or one with a limit, still has work to do.
    if not _settings.current().enabled and os.getpid() != 1 and held_to is None and sys.platform != "win32":
        caller.become(command, caller.environment(), caller.ignored_signals())
    session.is_wrapper, session.command = True, command
    with supervisor.Supervisor() as init:
        with Job(name) as task:
            exit = init.run(command, task.environ(command, caller.environment()), held_to, task, stalls)
            task.ended(exit)
        flush.finish()
    return exit


def _report(folder: str) -> None:
    from instrument._cli import report

    if sys.stderr is not None:
        print(file=sys.stderr)
        report.show(folder, sys.stderr)
