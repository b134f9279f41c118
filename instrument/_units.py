"""Numbers and names as a person reads them."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence

UNKNOWN = "-"


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds >= 3599.5:
        return "{}h {:02d}m".format(*divmod(round(seconds / 60), 60))
    if seconds >= 99.95:
        return "{}m {:02d}s".format(*divmod(round(seconds), 60))
    for scale, unit in ((1, "s"), (1e3, "ms"), (1e6, "µs")):
        if seconds * scale >= 0.9995:
            return f"{_three_digits(seconds * scale)} {unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds >= 5e-10 else "0 s"


def size(count: float | None) -> str:
    if count is None:
        return UNKNOWN
    if abs(count) < 1000:
        return f"{count:.0f} B"
    value = abs(count)
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):  # noqa: B007
        value /= 1024
        if value < 999.5:
            break
    return f"{'-' * (count < 0)}{_three_digits(value)} {unit}"


def peak(count: float | None, exact: bool) -> str:
    return size(count) if exact or count is None else f"≥{size(count)}"


def energy(joules: float | None) -> str:
    if joules is None:
        return UNKNOWN
    scale, unit = (1e6, "MJ") if joules >= 999_500 else (1e3, "kJ") if joules >= 999.5 else (1, "J")
    return f"{_three_digits(joules / scale)} {unit}"


def percent(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.0%}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def ranges(numbers: Iterable[int], most: int = 6) -> str:
    """Such as "0 and 2 to 63". Past `most` parts, the rest are counted."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts: list[list[int]] = []
    for run in runs:
        parts += [run] if len(run) > 2 else [[number] for number in run]
    words = [f"{part[0]} to {part[-1]}" if len(part) > 1 else str(part[0]) for part in parts[:most]]
    if len(parts) > most:
        words.append(f"{sum(map(len, parts[most:])):,} more")
    return listed(words)


def listed(words: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranks(numbers: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0 and 2 to 63"."""
    distinct = set(numbers)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {ranges(distinct)}"


def path(names: Iterable[str]) -> str:
    """A path of span names, as `--under` takes it."""
    return "/".join(map(printable, names))


def printable(text: str) -> str:
    """Text from a recording, with whatever could steer a terminal spelled out."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or c == "\u200d" or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text
    )
