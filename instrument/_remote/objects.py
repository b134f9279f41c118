"""Follows references between the objects of another process, to find asyncio's tasks and the names of threads.

An object is its address, and 0 stands for none. The process runs on while it is read, so any address may hold anything.
What does not look right reads as 0 or as empty, and every size is bounded. No other value leaves this package.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from instrument._remote.runtime import Interpreter

WORD = 8
_MOST_ITEMS = 1 << 18
_MOST_ENTRIES, _MOST_BASES, _MOST_FIELDS = 1 << 14, 32, 64
_MOST_TYPES = 512
_LONGEST_NAME = 64
# Bits of `tp_flags`. Each has had the same meaning since it was introduced.
_INLINE_VALUES, _MANAGED_DICT, _IS_A_TYPE = 1 << 2, 1 << 4, 1 << 31
_GENERAL_KEYS = 0


class Type(NamedTuple):
    address: int
    name: str
    """With its module if it is written in C, as in "_asyncio.Task"."""
    bases: frozenset[str]
    """The names of all that it inherits from, and its own."""
    size: int
    flags: int
    dict_offset: int


_NO_TYPE = Type(0, "", frozenset(), 0, 0, 0)


class Objects:
    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self.layout = interpreter.layout
        self._types: dict[int, Type] = {}
        self._keys: dict[str, int] = {}
        """The address of each name that has been found in a dictionary. Names are interned, so it comes up again."""

    # Memory

    def number(self, address: int, size: int = WORD) -> int:
        data = self.interpreter.copy(address, size)
        return int.from_bytes(data, "little") if data else 0

    def field(self, structure: int, name: str) -> int:
        """The word that the layout has under this name."""
        return self.number(structure + self.layout[name])

    def array(self, address: int, count: int) -> Sequence[int]:
        data = self.interpreter.copy(address, count * WORD) if 0 < count <= 3 * _MOST_ITEMS else None
        return memoryview(data).cast("Q") if data else ()

    # Types

    def type_of(self, instance: int) -> Type:
        return self.type_at(self.field(instance, "object_type"))

    def type_at(self, address: int) -> Type:
        if address in self._types:
            return self._types[address]
        if not self.field(self.field(address, "object_type"), "type_flags") & _IS_A_TYPE:
            return _NO_TYPE
        if len(self._types) >= _MOST_TYPES:
            self._types.clear()
        bases = self._tuple(self.field(address, "type_mro"))[:_MOST_BASES]
        self._types[address] = Type(
            address,
            self._type_name(address),
            frozenset(self._type_name(base) for base in bases),
            self.field(address, "type_instance_size"),
            self.field(address, "type_flags"),
            self.field(address, "type_dict_offset"),
        )
        return self._types[address]

    def _type_name(self, address: int) -> str:
        data = self.interpreter.copy(self.field(address, "type_name"), _LONGEST_NAME) or b""
        return data.partition(b"\0")[0].decode(errors="replace")

    # Containers

    def members(self, collection: int) -> Sequence[int]:
        """Of a list, a tuple or a set."""
        bases = self.type_of(collection).bases
        if "list" in bases:
            return self.array(self.field(collection, "list_items"), self._length(collection))
        if "tuple" in bases:
            return self._tuple(collection)
        return self._set(collection) if "set" in bases else ()

    def _length(self, sequence: int) -> int:
        return min(self.field(sequence, "object_length"), _MOST_ITEMS)

    def _tuple(self, address: int) -> Sequence[int]:
        return self.array(address + self.layout["tuple_items"], self._length(address))

    def _set(self, address: int) -> list[int]:
        slots = min(self.field(address, "set_mask") + 1, _MOST_ITEMS)
        table = self.array(self.field(address, "set_table"), 2 * slots)
        # Each slot is a key and its hash. One whose key was removed keeps a placeholder, with a hash of -1.
        removed = (1 << 64) - 1
        return [key for key, hashed in zip(table[::2], table[1::2], strict=True) if key and hashed != removed]

    def unwrap_cell(self, variable: int) -> int:
        """A variable that a nested function uses is kept in a cell."""
        return self.field(variable, "cell_value") if self.type_of(variable).name == "cell" else variable

    # Dictionaries

    def lookup(self, dictionary: int, name: str) -> int:
        return self._find(self.entries(dictionary), name)

    def entries(self, dictionary: int) -> dict[int, int]:
        if "dict" not in self.type_of(dictionary).bases:
            return {}
        return self._entries(self.field(dictionary, "dict_keys"), self.field(dictionary, "dict_values"))

    def _entries(self, keys: int, values: int) -> dict[int, int]:
        """The instances of a class share their `keys`, and each has `values` of its own. Otherwise that is 0."""
        count = min(self.field(keys, "keys_count"), _MOST_ENTRIES)
        start, width = self._entry_table(keys)
        table = self.array(start, count * width)
        found = self.array(values + self.layout["values_items"], count) if values else table[width - 1 :: width]
        return {key: value for key, value in zip(table[width - 2 :: width], found, strict=False) if value}

    def _entry_table(self, keys: int) -> tuple[int, int]:
        """Where the entries begin, after the hash table, and the words in each. The last two are its key and value."""
        indices = keys + self.layout["keys_indices"]
        if "keys_kind" not in self.layout:
            slots = self.field(keys, "keys_size")
            return indices + slots * (1 if slots <= 0xFF else 2 if slots <= 0xFFFF else 4), 3
        index_bytes = 1 << self.number(keys + self.layout["keys_log2_index_bytes"], 1) % 32
        has_hashes = self.number(keys + self.layout["keys_kind"], 1) == _GENERAL_KEYS
        return indices + index_bytes, 3 if has_hashes else 2

    def _find(self, entries: dict[int, int], name: str) -> int:
        if self._keys.get(name) in entries:
            return entries[self._keys[name]]
        for key, value in entries.items():
            if self.interpreter.text(key) == name:
                self._keys[name] = key
                return value
        return 0

    # Instances

    def attribute(self, instance: int, name: str) -> int:
        """One that the instance keeps in its `__dict__`."""
        return self._find(self._attributes(instance), name)

    def references(self, instance: int) -> list[int]:
        """Its attributes, and the words of its own structure. Not all of those are objects."""
        header = self.layout["object_header"]
        fields = min(_MOST_FIELDS, (self.type_of(instance).size - header) // WORD)
        return [word for word in (*self.array(instance + header, fields), *self._attributes(instance).values()) if word]

    def _attributes(self, instance: int) -> dict[int, int]:
        kind = self.type_of(instance)
        version = self.interpreter.version
        if version < (3, 11) or not kind.flags & _MANAGED_DICT:
            return self.entries(self.number(instance + kind.dict_offset)) if 0 < kind.dict_offset < kind.size else {}
        # An instance has bare values until something asks for its dictionary. Each version keeps them elsewhere.
        dictionary = self.number(instance - self.layout["managed_dict_before"])
        if version == (3, 12) and dictionary & 1:
            values = dictionary + 1
        elif dictionary:
            return self.entries(dictionary)
        elif version == (3, 11):
            values = self.number(instance - self.layout["managed_dict_before"] - WORD)
        else:
            values = instance + kind.size if version >= (3, 13) and kind.flags & _INLINE_VALUES else 0
        return self._entries(self.field(kind.address, "type_cached_keys"), values) if values else {}
