"""Looks up the symbols that another process's executable and libraries export.

They are read from its memory, as its dynamic linker reads them, and not from its files. So it does not matter if a file
is stripped, lies in another mount namespace, or has been replaced by an upgrade since the process started.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

Copy = Callable[[int, int], "bytes | None"]
"""Gives that many bytes at an address of the process."""

_MAGIC_OF_64_BITS = b"\x7fELF\x02"
_HEADER = struct.Struct("=5s27xQ16xH")  # Its magic, and the place and number of its segments' headers.
_SEGMENT = struct.Struct("=I4xQQ16xQ8x")  # Its kind, place in the file, address and size.
_DYNAMIC_ENTRY = struct.Struct("=qQ")
_SYMBOL = struct.Struct("=I2xHQ8x")  # Its name, its section or 0 if another file defines it, and its address.
_WORD, _GNU_HASH_HEADER = struct.Struct("=I"), struct.Struct("=III4x")
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH = 1, 4, 5, 6, 0x6FFFFEF5
_MOST_SEGMENTS, _MOST_DYNAMIC_ENTRIES, _LONGEST_CHAIN = 64, 1024, 256


class _Malformed(Exception):
    pass


class Image:
    """One file, as the process has loaded it at `start`. One that makes no sense has no symbols."""

    def __init__(self, copy: Copy, start: int) -> None:
        self._copy = copy
        self._shift = 0
        """From an address in the file to the same in the process."""
        self._needed: list[int] = []
        try:
            self._tables = self._find_tables(start)
        except _Malformed:
            self._tables = {}

    def symbol(self, name: str) -> int | None:
        """Its address in the process, if this file defines it."""
        if _DT_SYMTAB not in self._tables or _DT_STRTAB not in self._tables:
            return None
        wanted = name.encode()
        indexes = self._by_gnu_hash(wanted) if _DT_GNU_HASH in self._tables else self._by_classic_hash(wanted)
        try:
            for index in itertools.islice(indexes, _LONGEST_CHAIN):
                name_at, section, address = self._item(_SYMBOL, self._tables[_DT_SYMTAB], index)
                if section and self._copy(self._tables[_DT_STRTAB] + name_at, len(wanted) + 1) == wanted + b"\0":
                    return self._shift + int(address)
        except _Malformed:
            pass
        return None

    def needs_library(self, prefix: str) -> bool:
        """Whether it is linked against a library whose name begins so."""
        names = self._tables.get(_DT_STRTAB, 0)
        return any(self._copy(names + place, len(prefix)) == prefix.encode() for place in self._needed)

    def _find_tables(self, start: int) -> dict[int, int]:
        magic, segments_at, count = self._item(_HEADER, start)
        if magic != _MAGIC_OF_64_BITS:
            raise _Malformed
        segments = self._items(_SEGMENT, start + segments_at, min(count, _MOST_SEGMENTS))
        first_of_kind = {kind: rest for kind, *rest in reversed(segments)}
        if _PT_LOAD not in first_of_kind or _PT_DYNAMIC not in first_of_kind:
            raise _Malformed
        place_in_file, address, _ = first_of_kind[_PT_LOAD]
        self._shift = start - (address - place_in_file)
        _, address, size = first_of_kind[_PT_DYNAMIC]
        count = min(size // _DYNAMIC_ENTRY.size, _MOST_DYNAMIC_ENTRIES)
        entries = self._items(_DYNAMIC_ENTRY, self._shift + address, count)
        self._needed = [value for tag, value in entries if tag == _DT_NEEDED]
        # glibc shifts these addresses in place when it loads the file. musl does not.
        return {tag: value if value >= start else value + self._shift for tag, value in entries}

    def _by_gnu_hash(self, name: bytes) -> Iterator[int]:
        """The indexes of the symbols that may have that name."""
        code = 5381
        for byte in name:
            code = (code * 33 + byte) & 0xFFFFFFFF
        bucket_count, first_index, filter_words = self._item(_GNU_HASH_HEADER, self._tables[_DT_GNU_HASH])
        buckets = self._tables[_DT_GNU_HASH] + _GNU_HASH_HEADER.size + 8 * filter_words
        (index,) = self._item(_WORD, buckets, code % bucket_count) if bucket_count else (0,)
        while index:
            yield index
            (link,) = self._item(_WORD, buckets, bucket_count + index - first_index)
            index = 0 if link & 1 else index + 1

    def _by_classic_hash(self, name: bytes) -> Iterator[int]:
        code = 0
        for byte in name:
            code = (code << 4) + byte
            code = (code ^ (code & 0xF0000000) >> 24) & 0x0FFFFFFF
        table = self._tables.get(_DT_HASH, 0)
        (bucket_count,) = self._item(_WORD, table)
        buckets = table + 2 * _WORD.size
        (index,) = self._item(_WORD, buckets, code % bucket_count) if bucket_count else (0,)
        while index:
            yield index
            (index,) = self._item(_WORD, buckets, bucket_count + index)

    def _item(self, form: struct.Struct, array: int, index: int = 0) -> tuple[Any, ...]:
        return self._items(form, array + index * form.size, 1)[0]

    def _items(self, form: struct.Struct, address: int, count: int) -> list[tuple[Any, ...]]:
        data = self._copy(address, count * form.size)
        if data is None:
            raise _Malformed
        return list(form.iter_unpack(data))
