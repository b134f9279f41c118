"""One frame of `instrument top`."""

from __future__ import annotations

import os
import time

from instrument import _units as units
from instrument._analysis import catalog, functions, threads
from instrument._analysis.groups import host_names
from instrument._analysis.live import Activity, positions_in
from instrument._analysis.stalls import Stall
from instrument._findings.cells import shorten
from instrument._findings.stalls import finding
from instrument._journal.model import Span
from instrument._recording.stacks.lookup import Standing
from instrument._units import plural, printable
from instrument._views.screen import Screen
from instrument._views.threads import show_alike, show_lines


def show_stall(stall: Stall, screen: Screen, *, is_live: bool = True) -> int:
    """Returns about how many lines that took."""
    found = finding(stall, is_live=is_live)
    screen.paragraph(found.title, "bold red" if found.fatal else "bold yellow", indent="  ")
    for sentence in found.evidence:
        screen.paragraph(f"  {sentence}", indent="    ")
    screen.line()
    return 1 + sum(1 + len(text) // (screen.width - 8) for text in (found.title, *found.evidence))


def show(
    folder: str, activities: list[Activity], screen: Screen, most: int | None = None, stacks: Standing | None = None
) -> None:
    run = printable(os.path.basename(folder))
    if not activities:
        status = catalog.describe(folder).status
        screen.paragraph(f"Nothing is running in run {run} ({status}). See how it went with: instrument report")
        return
    positions = threads.positions(stacks.threads if stacks else ())
    most_lines = most and max(1, most - len(activities) - 3, most // 2 - 3)
    if most and most_lines and positions:
        most = max(1, most - min(most_lines, len(positions)) - 3)
    processes = {activity.process for activity in activities}
    hosts, now = host_names(processes), time.time_ns()
    several, gpu = len(set(hosts.values())) > 1, any(activity.gpu_memory is not None for activity in activities)
    room = max(8, (screen.width - 50 - 11 * several - 15 * gpu) // 2)

    def cells(span: Span | None) -> tuple[str, str]:
        if span is None:
            return units.UNKNOWN, ""
        return shorten(printable(span.name), room), units.duration(max(0, now - span.start_time) / 1e9)

    rows = []
    for activity in activities[:most]:
        (task, task_age), (span, span_age) = (
            cells(activity.task),
            cells(None if activity.span is activity.task else activity.span),
        )
        host = f"{shorten(printable(hosts[activity.process.id]), 10)}:" * several
        row = [task, span, f"{host}{activity.process.pid}", task_age, span_age]
        row += [units.UNKNOWN if activity.cores is None else f"{activity.cores:.1f}", units.size(activity.memory)]
        rows.append(row + [units.size(activity.gpu_memory), units.percent(activity.gpu_utilization)] * gpu)
    # Processes that record no spans are known only by their stacks.
    count = max(len(processes), len({each.thread.process for each in positions}))
    screen.line(f"Run {run} · {plural(count, 'process')} · {time.strftime('%H:%M:%S')}", "bold")
    screen.line()
    screen.table(
        ["task", "in span", "pid", "task age", "span age", "cores", "memory", *["GPU", "busy"] * gpu], rows, left=2
    )
    if len(rows) < len(activities):
        screen.line(f"… {len(activities) - len(rows):,} newer; --once shows them all", "dim")
    screen.line("Cores and memory are the whole process's, with its children.", "dim")
    if age := max(activity.age for activity in activities):
        screen.line(f"The oldest of them was sampled {units.duration(age)} ago.", "dim")
    show_lines(positions, screen, most_lines)


def show_stacks(folder: str, stacks: Standing, screen: Screen) -> None:
    _heading(folder, stacks, time.strftime("%H:%M:%S"), screen)
    show_alike(threads.alike(threads.positions(stacks.threads)), screen)
    _caveats(stacks, "no Python is running", screen)


def show_last_stacks(folder: str, stacks: Standing, screen: Screen) -> None:
    """Of a run in which nothing is running."""
    _heading(folder, stacks, f"{catalog.describe(folder).status} · last stacks", screen)
    end = max((thread.seen for thread in stacks.threads), default=0)
    show_alike(threads.alike(threads.positions(stacks.threads)), screen, end=end)
    _caveats(stacks, "no Python ran for long enough to be sampled", screen)


def show_stacks_of_a_stall(folder: str, stall: Stall, screen: Screen, *, is_live: bool) -> None:
    """They are from within the stall, so whatever then stopped the run has not disturbed them."""
    show_stall(stall, screen, is_live=is_live)
    groups = positions_in(stall)
    when = time.strftime("%H:%M:%S") if is_live else f"{catalog.describe(folder).status} · stacks of the stall"
    _heading(folder, Standing([], [each.thread for group in groups for each in group]), when, screen)
    show_alike(groups, screen)


def _heading(folder: str, stacks: Standing, when: str, screen: Screen) -> None:
    parts = [f"Run {printable(os.path.basename(folder))}"]
    if stacks.threads:
        parts.append(plural(len({(each.process.space, each.process.pid) for each in stacks.threads}), "process"))
    screen.line(" · ".join([*parts, when]), "bold")


def _caveats(stacks: Standing, why_none: str, screen: Screen) -> None:
    notes = functions.caveats_of(stacks.processes)
    if not notes and not stacks.threads:
        notes = [f"No stacks: INSTRUMENT_STACKS is off, or {why_none}."]
    for note in notes:
        screen.paragraph(printable(note), "yellow", indent="  ")
