"""Chooses the layout of another process's interpreter, and checks it against what that interpreter says of itself."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from instrument._remote import layouts
from instrument._remote.elf import Copy

Layout = dict[str, int]

_COOKIE = b"xdebugpy"
# How `_Py_DebugOffsets` begins in every version: the cookie, the version, and whether it is free-threaded.
_OFFSETS_HEADER = struct.Struct("=8sQQ")
_WORD = struct.Struct("=Q")
# A process publishes only some of its offsets. If one differs from ours, its neighbours have moved as far.
MOVES_WITH = {
    "thread_chunk_top": "thread_chunk",
    "thread_chunk_limit": "thread_chunk",
    "thread_running_loop": "thread_public_size",
    "thread_tasks": "thread_public_size",
    "frame_stack_top": "frame_owner",
    "code_flags": "code_first_line",
    "code_constants": "code_first_line",
    "code_first_traceable": "code_lines",
}
# Every extension module is compiled with these, so no build of a version can have its own.
_FIXED_BY_THE_ABI = "minor", "free_threaded", "object_", "type_", "bytes_", "text_"
# The fields that are taken from one copy of a structure, each with its width.
_STRUCTURES = {
    "frame_size": {
        "frame_previous": 8,
        "frame_code": 8,
        "frame_instruction": 4,
        "frame_generator": 8,
        "frame_stack_top": 4,
        "frame_values_end": 8,
        "frame_copy": 4,
        "frame_state": 1,
        "frame_is_entry": 1,
        "frame_owner": 1,
    },
    "code_size": {"code_lines": 8, "code_first_traceable": 4, "code_copies": 8},
}
_MEMBER = struct.Struct("=Q8xq16x")  # A `PyMemberDef`: its name and its offset.
_MOST_MEMBERS = 64
_MEMBERS_OF_CODE = {
    b"co_name": "code_name",
    b"co_qualname": "code_qualified_name",
    b"co_filename": "code_file",
    b"co_linetable": "code_lines",
    b"co_firstlineno": "code_first_line",
    b"co_flags": "code_flags",
    b"co_consts": "code_constants",
}
_LONGEST_MEMBER_NAME = 16


def _column(table: dict[str, tuple[int | None, ...]], build: str) -> Layout:
    index = layouts.BUILDS.index(build)
    return {name: value for name, row in table.items() if (value := row[index]) is not None}


def committed(build: str) -> Layout:
    """The layout of a build such as "3.14t", as its headers give it."""
    return _column(layouts.VALUES, build)


def published_places(build: str) -> Layout:
    return _column(layouts.PUBLISHED, build)


def choose(copy: Copy, runtime: int, minor: int) -> Layout:
    """The committed layout, with the process's own offsets from 3.13. Raises ValueError if those make no sense."""
    if not published_places(f"3.{minor}"):
        return committed(f"3.{minor}")
    cookie, version, is_free_threaded = _OFFSETS_HEADER.unpack(_copied(copy, runtime, _OFFSETS_HEADER.size))
    if cookie != _COOKIE or version >> 16 != 3 << 8 | minor or is_free_threaded > 1:
        raise ValueError("it does not publish its offsets")
    build = f"3.{minor}t" if is_free_threaded else f"3.{minor}"
    ours, places = committed(build), published_places(build)
    offsets = _copied(copy, runtime, max(places.values()) + _WORD.size)
    layout = ours | {name: _WORD.unpack_from(offsets, place)[0] for name, place in places.items()}
    for name, neighbour in MOVES_WITH.items():
        if name in layout:
            layout[name] += layout[neighbour] - ours[neighbour]
    return layout


def check_alone(layout: Layout, minor: int) -> None:
    """Raises ValueError if no build of that version can have this layout."""
    ours = committed(f"3.{minor}t" if layout["free_threaded"] and published_places(f"3.{minor}") else f"3.{minor}")
    for name, value in layout.items():
        if name not in ours or (name.startswith(_FIXED_BY_THE_ABI) and value != ours[name]):
            raise ValueError(f"{name} is {value}")
    for size, widths in _STRUCTURES.items():
        end = 0
        for name in sorted(widths.keys() & layout.keys(), key=layout.__getitem__):
            if layout[name] % widths[name] or not end <= layout[name] <= layout[size] - widths[name]:
                raise ValueError(f"{name} does not fit at {layout[name]}")
            end = layout[name] + widths[name]


def check_types(copy: Copy, layout: Layout, type_type: int, code_type: int, bytes_type: int) -> None:
    """Raises ValueError unless the process's own types describe their instances as the layout does."""

    def field(type_address: int, name: str) -> int:
        return int(_WORD.unpack(_copied(copy, type_address + layout[name], _WORD.size))[0])

    if field(code_type, "object_type") != type_type:
        raise ValueError("its objects begin differently")
    stated = {
        "code_size": field(code_type, "type_instance_size"),
        "bytes_data": field(bytes_type, "type_instance_size") - len(b"\0"),
    }
    members = dict(_members(copy, field(code_type, "type_members")))
    stated |= {name: members.get(member, -1) for member, name in _MEMBERS_OF_CODE.items() if name in layout}
    for name, value in stated.items():
        if layout[name] != value:
            raise ValueError(f"{name} is {value} and not {layout[name]}")


def _members(copy: Copy, table: int) -> Iterator[tuple[bytes, int]]:
    for index in range(_MOST_MEMBERS):
        name, offset = _MEMBER.unpack(_copied(copy, table + index * _MEMBER.size, _MEMBER.size))
        if not name:
            return
        yield _copied(copy, name, _LONGEST_MEMBER_NAME).partition(b"\0")[0], offset


def _copied(copy: Copy, address: int, size: int) -> bytes:
    data = copy(address, size)
    if data is None:
        raise ValueError("it leads to memory that is not there")
    return data
