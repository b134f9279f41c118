"""Goes down into a library's code, to where its time divides.

A profile of `trainer.train()` is one line of the user's, and its leaves are a hundred small functions. What a reader
wants lies between: the trunk is the chain of calls that holds most of the time, and the phases are its branches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from instrument._recording.stacks import places
from instrument._recording.stacks.places import MAIN, Place
from instrument._stacks import origin

# Shares of all the time that is looked at.
_TRUNK, _PHASE, _FORK = 2 / 3, 0.1, 0.04

_Function = tuple[str, str, int]


class Phase(NamedTuple):
    call: str
    seconds: float


class _Path(NamedTuple):
    """A stack as the calls that it made, outermost first."""

    functions: list[_Function]
    depths: list[int]
    """The index of each in its place's frames."""
    place: Place
    seconds: float


def _path(place: Place, below: int, seconds: float) -> _Path:
    """Of the frames inside the one at `below`. Python's own modules only carry an installed package's calls along."""
    depths = list(reversed(range(below)))
    installed = [depth for depth in depths if origin.is_installed(place.frames[depth][1])]
    path = _Path([], [], place, seconds)
    for depth in installed or depths:
        name, file, _, first_line = place.qualified[depth]
        if path.functions[-1:] == [(name, file, first_line)]:
            path.depths[-1] = depth  # A function that calls itself is one step, at its innermost line.
        else:
            path.functions.append((name, file, first_line))
            path.depths.append(depth)
    return path


class _Trunk:
    def __init__(self, paths: Sequence[_Path]) -> None:
        self.functions: list[_Function] = []
        self.forks: list[list[float]] = []
        """For each function and one more, the shares of the calls that are made at that level, the largest first."""
        total = sum(path.seconds for path in paths)
        while total:
            level = len(self.functions)
            paths = [path for path in paths if len(path.functions) > level]
            shares: dict[_Function, float] = defaultdict(float)
            for path in paths:
                shares[path.functions[level]] += path.seconds / total
            self.forks.append(sorted(shares.values(), reverse=True))
            heaviest = max(shares, key=shares.__getitem__, default=None)
            if heaviest is None or shares[heaviest] < _TRUNK:
                return
            self.functions.append(heaviest)
            paths = [path for path in paths if path.functions[level] == heaviest]

    def cut_at_the_last_fork(self) -> None:
        """A trunk that ends without dividing has run into a helper. The call that led there names the phase better."""
        if _has_two(self.forks[-1], _PHASE):
            return
        levels = [level for level, shares in enumerate(self.forks[:-1]) if _has_two(shares, _FORK)]
        if levels:
            del self.functions[levels[-1] :]

    def shared_by(self, path: _Path) -> int:
        """How many of its functions a path goes through."""
        pairs = enumerate(zip(self.functions, path.functions, strict=False))
        return next(
            (level for level, (one, other) in pairs if one != other), min(len(self.functions), len(path.depths))
        )


def _has_two(shares: Sequence[float], least: float) -> bool:
    return len(shares) > 1 and shares[1] >= least


def of_call(samples: Sequence[tuple[Place, float]]) -> list[Phase]:
    """The phases of the library call that one line made, from its places and their seconds. The longest first."""
    paths = [_path(place, place.depth, seconds) for place, seconds in samples if place.depth and seconds > 0]
    if not paths:
        return []
    trunk = _Trunk(paths)
    trunk.cut_at_the_last_fork()
    seconds: dict[str, float] = defaultdict(float)
    for path in paths:
        # Time in a function of the trunk itself goes by that function's name.
        depth = path.depths[min(trunk.shared_by(path), len(path.depths) - 1)]
        seconds[places.call_of(path.place.qualified[: depth + 1])] += path.seconds
    return sorted((Phase(*item) for item in seconds.items() if item[0]), key=lambda phase: -phase.seconds)


def charge_to_phases(seconds: dict[Place, float]) -> dict[Place, Place]:
    """For stacks with none of the user's code: each is charged to the line at which it leaves its trunk."""
    by_root: dict[_Function, list[_Path]] = defaultdict(list)
    for place, weight in seconds.items():
        path = _path(place, len(place.frames), weight)
        by_root[path.functions[0]].append(path)
    charged = {}
    for paths in by_root.values():
        trunk = _Trunk(paths)
        for path in paths:
            place, depth = path.place, _innermost_of_the_application(path, max(1, trunk.shared_by(path)))
            call = places.call_of(place.qualified[:depth])
            charged[place] = place._replace(frame=place.frames[depth], call=call, depth=depth)
    return charged


def _innermost_of_the_application(path: _Path, levels: int) -> int:
    """The depth to charge, of the first `levels`. To whoever runs a package, its lines say more than its libraries'."""
    outermost_file = path.functions[0][1]
    if path.place.role == MAIN and origin.is_installed(outermost_file):
        while origin.library(path.functions[levels - 1][1]) != origin.library(outermost_file):
            levels -= 1
    return path.depths[levels - 1]
