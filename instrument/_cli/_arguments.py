"""Arguments that several commands take."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TypeVar

from instrument import _settings
from instrument._control import spools
from instrument._errors import InstrumentError
from instrument._journal import layout

T = TypeVar("T")


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run's id or folder (default: the latest)")


def add_tags(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--tag", type=checked(_tag), action="append", default=[], metavar="KEY=VALUE", help=help)


def _tag(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError("expected KEY=VALUE, such as size=large")
    return _settings.parse_tags({key: value}).popitem()


def apply_tags(tags: list[tuple[str, str]]) -> None:
    """Add them to those of the settings."""
    if not tags:
        return
    try:
        _settings.update({"tags": _settings.parse_tags(_settings.current().tags) | dict(tags)})
    except ValueError as error:
        raise InstrumentError(f"--tag: {str(error).rpartition(': ')[2]}") from None


def run_folder(run: str | None) -> str:
    return spools.collect(layout.find_run(_settings.current().root, run))


def count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise ValueError("expected a whole number above 0")
    return int(text)


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """For `type=`: keeps the parser's own message, which argparse would replace."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return convert
