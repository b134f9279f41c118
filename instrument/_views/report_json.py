"""`report --json`. Its fields are a contract: add, but never rename or remove."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from instrument._analysis import context, functions, gpu, opening, shares
from instrument._analysis.cluster import Cluster
from instrument._analysis.deaths import Death
from instrument._analysis.failures import Failure
from instrument._analysis.groups import Balance, Group
from instrument._analysis.stalls import Alike, Stall
from instrument._analysis.stragglers.straggler import Straggler, Where
from instrument._analysis.summary import Node, Summary
from instrument._analysis.threads import LastStacks
from instrument._findings import causes, lines, stalls
from instrument._findings.report import Report
from instrument._findings.shares import caveats
from instrument._recording import labels
from instrument._recording.stacks.places import Stack
from instrument._recording.table import Table
from instrument._recording.window import WHOLE_RUN, Window
from instrument._stacks import origin

VERSION = 1
_MOST_IN_A_PATH = 10


def build(report: Report) -> dict[str, Any]:
    found = measurements(report)
    found["run"]["unlike"] = report.history and report.history.unlike()
    return found | {
        "advice": [{"kind": a.kind, "text": a.text, "evidence": a.all_evidence, **a.figures} for a in report.advice],
        "stragglers": list(map(_straggler, report.stragglers)),
        "stalls": list(map(_stall, report.stalls)),
        "by": report.balance and _balance(report.balance),
        "cluster": report.cluster and _cluster(report.cluster, report.summary.table),
    }


def measurements(report: Report) -> dict[str, Any]:
    """The part that `diff` compares, which needs no other run and no row for each span."""
    summary, ended = report.summary, report.verdict
    start = summary.start_time
    limits = [process.memory_limit for process in summary.processes if process.memory_limit]
    notes, for_the_gate, figures = report.notes, report.for_the_gate, report.figures
    around = notes.context()
    added = list(map(for_the_gate.of, summary.root.walk()))
    return {
        "version": VERSION,
        "run": {
            "id": summary.id,
            **labels.of(summary.processes)._asdict(),
            **context.as_json(around),
            "status": ended.status,
            "partial": bool(ended.partial),
            "partial_causes": list(ended.partial),
            "dropped": summary.dropped,
            "uncounted": summary.uncounted,
            "detail_since": summary.detail_since and summary.detail_since / 1e9,
            "window": _window(summary.window),
            "start_time": None if start is None else start / 1e9,
            "duration": figures.span_time,
            "elapsed": figures.elapsed,
            "cpu_time": figures.cpu_time,
            "peak_memory": figures.peak_memory,
            "charged_memory": figures.charged_memory,
            "processes": report.process_count,
            "memory_limit": min(limits, default=None),
            "problems": summary.problems,
            "unexplained_share": shares.of(summary).unexplained_share,
            "stack_rate": summary.stack_rate,
        },
        "deaths": list(map(_death, ended.deaths)),
        "failures": list(map(_failure, ended.failures)),
        "lines": list(map(_line, shares.of(summary).lines)),
        "programs": list(map(_program, shares.of(summary).programs)),
        "phases": _phases(shares.of(summary)),
        "functions": _functions(summary),
        "stack_notes": caveats(summary),
        "spans": [row | more for row, more in zip(rows(summary), added, strict=True)],
        "for_diff": {
            "opening": opening.rows(summary, for_the_gate.waits),
            "installed": context.installed_as_text(around),
            "fingerprints": notes.fingerprints(line.file for line in shares.of(summary).lines),
        },
    }


def rows(summary: Summary) -> list[dict[str, Any]]:
    return [
        {
            "path": list(node.path),
            "count": node.count,
            "errors": node.errors,
            "killed": node.killed,
            "open": node.open,
            "total_time": node.total_time,
            "self_time": node.self_time if node.self_whole else None,
            "usage": (usage := node.usage) and vars(usage),
            "gpu_rough": gpu.rough(node),
            "gpu_notes": gpu.notes(node),
            "spread": _spread(node),
            **_stacks_of_path(summary, node),
        }
        for node in summary.root.walk()
    ]


def _spread(node: Node) -> dict[str, Any]:
    return {name: found._asdict() for name in ("time", "cpu_time", "peak_memory") if (found := node.spread(name))}


def _balance(balance: Balance) -> dict[str, Any]:
    return {
        "key": balance.by,
        "groups": list(map(_group, balance.groups)),
        "straggler": balance.straggler and _straggler(balance.straggler),
        "not_known": balance.doubt or None,
    }


def _group(group: Group) -> dict[str, Any]:
    return group._asdict() | {"usage": group.usage and vars(group.usage), "line": _where(group.line)}


def _straggler(found: Straggler) -> dict[str, Any]:
    names = ("path", "seconds", "typical", "share", "ranks", "pid", "certain")
    places = {name: _where(getattr(found, name)) for name in ("line", "waiting_at", "helpers_at")}
    return {"key": found.by, "group": found.names[0]} | {name: getattr(found, name) for name in names} | places


def _where(where: Where | None) -> dict[str, Any] | None:
    if where is None:
        return None
    (function, file, line, _), cause = where.place.frame, causes.main(where.causes)[0]
    place = {"file": origin.as_shown(file), "line": line, "function": function, "call": where.place.call or None}
    return place | {"state": cause.state.value, "waits_on": cause.waits_on}


def _cluster(cluster: Cluster, table: Table) -> dict[str, Any]:
    def task(row: int) -> dict[str, Any]:
        found, usage = table.engine_tasks[row], table.usage(row)
        return {
            "name": table.names[row],
            "task_id": found.id,
            "try": found.attempt,
            "time": table.duration(row),
            "peak_memory": usage.peak_memory if usage and not usage.overlapped else None,
            "result_size": found.result_size,
        }

    return {
        "functions": [function._asdict() for function in cluster.functions],
        "workers": _balance(cluster.workers),
        "slowest": list(map(task, cluster.slowest)),
        "largest": list(map(task, cluster.largest)),
        "largest_results": list(map(task, cluster.largest_results)),
        "stragglers": [task(row) | {"median_time": median} for row, median in cluster.stragglers],
        "critical_path": list(map(task, cluster.critical_path)),
    }


def _window(window: Window) -> dict[str, object] | None:
    edges = zip(("since", "until"), window[1:], WHOLE_RUN[1:], strict=True)
    found = {"under": window.under} | {name: None if edge == usual else edge / 1e9 for name, edge, usual in edges}
    return None if window == WHOLE_RUN else dict(found)


def _death(death: Death) -> dict[str, Any]:
    return {
        "cause": death.cause,
        "certain": death.certain,
        "evidence": death.evidence or None,
        "signal": death.signal,
        "exit_code": death.exit_code,
        "program": death.program,
        "pid": death.pid,
        "rank": death.rank,
        "worker": death.process.worker,
        "host": death.process.host,
        "time": death.time / 1e9,
        "path": list(death.path),
        "attributes": {name: _plain(value) for name, value in death.attributes.items()},
        "other_paths": list(map(list, death.other_paths)),
        "peak_memory": death.memory,
        "cgroup_memory": death.charged,
        "memory_limit": death.limit,
        "memory_rate": death.growth,
        **_last_stacks(death.stacks),
    }


def _failure(failure: Failure) -> dict[str, Any]:
    names = ("type", "message", "count", "fatal", "file", "line")
    return {"path": list(failure.path)} | {name: getattr(failure, name) for name in names}


def _plain(value: object) -> object:
    """JSON has no bytes, NaN or infinity."""
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.hex()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _frames(stack: Stack) -> list[dict[str, Any]]:
    return [{"name": name, "file": file, "line": line} for name, file, line, _ in stack]


def _last_stacks(last: LastStacks | None) -> dict[str, Any]:
    """The keys that a death gains."""
    threads = last.positions if last else []
    return {
        "stack": _frames(threads[0].place.frames) if threads else [],
        "stack_age": last and last.age,
        "stack_exact": bool(last and last.exact),
        "threads": [{"running": each.thread.running, "stack": _frames(each.place.frames)} for each in threads],
        "memory_held": [_frames((where.frame,))[0] | {"bytes": size} for where, size in (last.held if last else ())],
    }


def _stall(stall: Stall) -> dict[str, Any]:
    return {
        "start_time": stall.pause.start_time / 1e9,
        "duration": stall.pause.duration,
        "ended": stall.pause.ended,
        "kind": stall.nature.value,
        "text": " ".join(stalls.sentences(stall)),
        "threads": list(map(_stalled_threads, stall.groups)),
    }


def _stalled_threads(group: Alike) -> dict[str, Any]:
    """All but `count` and `ranks` are of the first of them."""
    first = group.parties[0]
    return {
        "pid": first.process.facts.pid,
        "rank": first.process.rank,
        "count": len(group.parties),
        "state": first.cause.state.value,
        "waits_on": first.cause.waits_on,
        "stack": _frames(first.place.frames) if first.place else [],
        "part": group.part.value,
        "host": first.process.facts.host,
        "program": first.process.facts.program,
        "ranks": sorted({rank for each in group.parties if (rank := each.process.rank) is not None}),
    }


def _line(line: shares.Line) -> dict[str, Any]:
    names = ("file", "line", "function", "call", "share", "time", "cpu_time", "memory_growth")
    states = {state.value: seconds for state, seconds in line.states.items()}
    more = {"states": states, "waits_on": line.waits_on, "gpu_utilization": line.gpu and line.gpu.utilization}
    return {name: getattr(line, name) for name in names} | more


def _program(program: shares.Program) -> dict[str, Any]:
    names = ("name", "count", "share", "time", "cpu_time", "peak_memory")
    waiter = program.awaited_at
    where = {"file": waiter and origin.as_shown(waiter.frame[1]), "line": waiter and waiter.frame[2]}
    return {name: getattr(program, name) for name in names} | where


def _phases(found: shares.Shares) -> list[dict[str, Any]]:
    line = found.phases_of
    if line is None:
        return []
    return [
        {"file": line.file, "line": line.line, "call": call, "share": seconds / found.duration}
        for call, seconds in found.phases[:_MOST_IN_A_PATH]
    ]


def _as_dicts(listed: Iterable[Any]) -> list[dict[str, Any]]:
    return [function._asdict() for function in listed]


def _functions(summary: Summary) -> list[dict[str, Any]]:
    """The slowest, and any other in which memory grew."""
    every = functions.of(summary).run.functions
    grew = [each for each in every[lines.MOST_FUNCTIONS :] if each.memory_growth >= lines.LEAST_GROWTH]
    return _as_dicts([*every[: lines.MOST_FUNCTIONS], *grew])


def _stacks_of_path(summary: Summary, node: Node) -> dict[str, Any]:
    """What makes up its self time."""
    found = functions.of(summary).in_path(node)
    listed = found.functions[:_MOST_IN_A_PATH]
    return {
        "functions": _as_dicts(function for function in listed if function.self_time or function.memory_growth),
        "states": found.states,
        "waits_on": dict(list(found.waits_on.items())[:_MOST_IN_A_PATH]),
    }
