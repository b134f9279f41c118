"""Which lines of code are worth naming, and the sentences that name them."""

from __future__ import annotations

from instrument import _units as units
from instrument._analysis import functions, gpu_waits
from instrument._analysis.summary import Summary
from instrument._analysis.threads import LastStacks
from instrument._findings import causes
from instrument._findings.cells import shorten
from instrument._findings.labels import label, label_of
from instrument._recording.stacks.places import Place
from instrument._recording.stacks.profile import Line, Profile
from instrument._stacks import origin
from instrument._units import printable

_MOST_LINES, _MOST_SPANS, _MOST_GROWTH, _MOST_THREADS, _MOST_CALLERS = 6, 3, 3, 4, 2
MOST_FUNCTIONS = 500
# With fewer samples than in this many seconds, shares are noise.
LEAST_TIME = 0.25
_LEAST_SHARE, _LARGE_SPAN, LEAST_GROWTH = 0.02, 0.1, 16 << 20
# Bytes a second. Slower growth comes in steps that mostly fall between two samples.
_GRADUAL, _OR_NEAR = 300 << 20, " (slow growth may belong to another line of the loop)"


def hottest(found: Profile, most: int = _MOST_LINES) -> list[Line]:
    """The lines that are worth showing, the user's own first."""
    least = _LEAST_SHARE * found.time
    lines = [line for line in found.lines if line.self_time > least] or list(found.lines[:most])
    return sorted(lines[:most], key=lambda line: not line.own) if found.time >= LEAST_TIME else []


def growth(summary: Summary, already_said: LastStacks | None = None) -> str:
    """One sentence, or "". A death's last stacks name the lines that held memory, and those are not repeated."""
    found = functions.of(summary)
    lines = sorted(found.run.lines, key=lambda line: -line.memory_growth)[:_MOST_GROWTH]
    least = max([LEAST_GROWTH, *(line.memory_growth // 10 for line in lines)])
    notable = [line for line in lines if line.memory_growth >= least]
    if set(map(label_of, notable)) <= {label_of(where) for where, _ in _holders(already_said)}:
        return ""
    grown = "about " + "; ".join(f"{units.size(line.memory_growth)} at {label_of(line)}" for line in notable)
    if _may_be_another_line(lines[0], summary):
        return f"Memory grew by {grown}{_OR_NEAR}"
    return f"Memory grew by {grown}"


def most_growth(summary: Summary) -> str:
    """The one line at which memory grew most, in a sentence, or ""."""
    line = max(functions.of(summary).run.lines, key=lambda line: line.memory_growth, default=None)
    if line is None or line.memory_growth < LEAST_GROWTH:
        return ""
    where = "at or near" if _may_be_another_line(line, summary) else "at"
    return f"It grew most {where} {label_of(line)}, by about {units.size(line.memory_growth)}."


def _may_be_another_line(line: Line, summary: Summary) -> bool:
    is_gradual = line.memory_growth < _GRADUAL * line.self_time and not line.call.startswith("import")
    return is_gradual and any(each.looping for each in functions.of(summary).processes)


def _with_cause(line: Line, summary: Summary) -> str:
    words = causes.in_words(line.causes, gpu_waits.at(summary, line.file, line.line, line.self_time))
    return f"{label_of(line)}, {words}" if words else label_of(line)


def inside_spans(summary: Summary, *, full: bool) -> list[str]:
    """A sentence for each path whose self time is large."""
    found = functions.of(summary)
    total = sum(node.self_time for node in summary.root.walk())
    large = [node for node in found.by_path if found.is_span(node) and node.self_time >= _LARGE_SPAN * total]
    sentences = []
    for node in sorted(large, key=lambda node: -node.self_time)[: None if full else _MOST_SPANS]:
        inside = found.in_path(node)
        lines = [line for at, line in enumerate(hottest(inside, 2)) if not at or line.self_time > 0.15 * inside.time]
        if parts := [f"{line.self_time / inside.time:.0%} {_with_cause(line, summary)}" for line in lines]:
            where = shorten(printable(node.name), 30) + (", outside its children" if node.children else "")
            sentences.append(f"In {where}: {'; '.join(parts)}")
    return sentences


def last_stacks(last: LastStacks | None, rate: float | None = None) -> list[str]:
    """The lines that a death's banner adds. `rate` is the bytes a second by which its memory was rising."""
    if last is None:
        return []
    ago = "at the end" if last.age < 0.001 else f"{units.duration(last.age)} before the end"
    lines = []
    for at, (thread, where, _) in enumerate(last.positions[:_MOST_THREADS]):
        state = "running" if thread.running else "waiting"
        lead = "crashed in" if last.exact else f"another thread {state} in" if at else f"{ago} it was {state} in"
        outer = where.frames[where.frames.index(where.frame) + 1 :]
        callers = [label(*frame[:3]) for frame in outer if origin.library(frame[1]) is None or not where.own]
        lines.append(f"{lead} {', called by '.join([label_of(where), *callers[:_MOST_CALLERS]])}")
    if len(last.positions) > _MOST_THREADS:
        lines.append(f"… and {units.plural(len(last.positions) - _MOST_THREADS, 'more busy thread')}")
    if held := _held(last):
        gradual = last.positions[0].thread.process.looping and 0 < (rate or 0) < _GRADUAL
        lines.append(f"memory still held: {held}" + _OR_NEAR * gradual)
    return lines


def vanished(last: LastStacks, exit_code: int | None) -> str:
    (thread, where, _), held = last.positions[0], _held(last)
    fate = "was probably killed" if exit_code is None else f"exited with status {exit_code}"
    text = f"a worker of its pool {fate}: pid {thread.process.pid} vanished in {label_of(where)}"
    return text + f", holding {held}" * bool(held)


def _holders(last: LastStacks | None) -> list[tuple[Place, int]]:
    """What a line still held at the end can be less than its growth, which is the most that it ever held."""
    held = last.held if last else ()
    least = max([LEAST_GROWTH, *(size // 10 for _, size in held)])
    return [(where, size) for where, size in held if size >= least][:_MOST_GROWTH]


def _held(last: LastStacks | None) -> str:
    parts = [f"{units.size(size)} at {label_of(where)}" for where, size in _holders(last)]
    return f"about {'; '.join(parts)}" if parts else ""
