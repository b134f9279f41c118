"""One frame of `instrument top --pid`."""

from __future__ import annotations

import time

from instrument import _units as units
from instrument._analysis import threads
from instrument._analysis.glance import Glimpse
from instrument._findings.cells import shorten
from instrument._units import plural, printable
from instrument._views.screen import Screen
from instrument._views.threads import show_alike, show_lines

_MOST_OTHERS = 8


def show(title: str, glimpse: Glimpse, screen: Screen, most: int | None = None) -> None:
    """`most` is how many rows there is room for."""
    if not glimpse.members:
        screen.paragraph(f"{printable(title)} has ended.")
        return
    _heading(title, glimpse, screen)
    screen.line()
    members, half = glimpse.members, most and max(1, most // 2 - 2)
    if half and len(members) > half:
        members = sorted(members, key=lambda member: (-(member.cores or 0), -member.memory))[:half]
    rows = []
    for member in members:
        cores = units.UNKNOWN if member.cores is None else f"{member.cores:.1f}"
        rows.append([_name(member.program), str(member.pid), cores, units.size(member.memory), str(member.threads)])
    screen.table(["program", "pid", "cores", "memory", "threads"], rows)
    if len(rows) < len(glimpse.members):
        screen.line(f"… {len(glimpse.members) - len(rows):,} more; --once shows them all", "dim")
    show_lines(threads.positions(glimpse.stacks.threads), screen, half)
    _unread(glimpse, screen)


def show_stacks(title: str, glimpse: Glimpse, screen: Screen) -> None:
    _heading(title, glimpse, screen)
    show_alike(threads.alike(threads.positions(glimpse.stacks.threads)), screen)
    python = {each.pid for each in glimpse.stacks.processes} | {each.process.pid for each in glimpse.stacks.threads}
    others = [f"{_name(each.program)} (pid {each.pid})" for each in glimpse.members if each.pid not in python]
    if others:
        more = f" and {len(others) - _MOST_OTHERS:,} more" if len(others) > _MOST_OTHERS else ""
        screen.line()
        screen.paragraph(f"Running no Python code: {', '.join(others[:_MOST_OTHERS])}{more}", "dim", indent="  ")
    _unread(glimpse, screen)


def _name(program: str) -> str:
    return shorten(printable(program), 40)


def _heading(title: str, glimpse: Glimpse, screen: Screen) -> None:
    screen.line(f"{printable(title)} · {plural(len(glimpse.members), 'process')} · {time.strftime('%H:%M:%S')}", "bold")


def _unread(glimpse: Glimpse, screen: Screen) -> None:
    for note in threads.why_unread(glimpse.stacks.processes):
        screen.line()
        screen.paragraph(printable(note), "yellow", indent="  ")
