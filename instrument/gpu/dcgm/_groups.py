"""What a client makes in the host engine: groups of entities, groups of fields, and watches."""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from ctypes import byref, c_ushort
from typing import TypeVar

from instrument.gpu.dcgm import _abi, _decode, _encode
from instrument.gpu.dcgm._connection import Connection
from instrument.gpu.dcgm._library import DcgmError
from instrument.gpu.dcgm._types import Entity, Value

R = TypeVar("R", bound="_Resource")

# DCGM 3 takes no more entities in one request.
_ENTITIES_PER_REQUEST = 64


class _Resource(ABC):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._closed = False

    def __enter__(self: R) -> R:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees this, and the watches on it. Does nothing to what another client or DCGM itself made."""
        if self._connection.inherited:
            return
        with self._connection.lock, ExitStack() as stack:
            if self in self._connection.owned:
                self._connection.owned.remove(self)
                self._closed = True
                stack.callback(self._destroy)
                for watch in self._watches():
                    stack.callback(watch.close)

    def _own(self: R) -> R:
        with self._connection.lock:
            self._connection.run(self._create)
            self._connection.owned.append(self)
        return self

    def _check(self, connection: Connection) -> None:
        if self._closed:
            raise DcgmError(f"this {type(self).__name__} is closed. Use it inside its `with` block.")
        if connection is not self._connection:
            raise ValueError(f"this {type(self).__name__} belongs to another engine")

    def _watches(self) -> list["Watch"]:
        return [watch for watch in _all_watches(self._connection) if self in (watch._group, watch._fields)]

    @abstractmethod
    def _create(self) -> None: ...

    @abstractmethod
    def _destroy(self) -> None: ...


class _Named(_Resource):
    def __init__(self, connection: Connection, name: str, group_id: int) -> None:
        super().__init__(connection)
        self._name, self._id = name, group_id

    @property
    def id(self) -> int:
        """DCGM's id. It changes with a reconnection."""
        return self._id

    @property
    def name(self) -> str:
        return self._name


class Group(_Named):
    """Entities that are watched together. Made by `Engine.group` and `Engine.default_group`."""

    def __init__(self, connection: Connection, name: str, group_id: int = 0) -> None:
        super().__init__(connection, name, group_id)
        self._members: list[tuple[int, int]] = []

    def __repr__(self) -> str:
        return f"Group(id={self._id}, name={self._name!r})"

    def members(self) -> list[Entity]:
        self._check(self._connection)
        raw = self._connection.run(lambda: self._connection.read("dcgmGroupGetInfo", _abi.GROUP_INFO, self._id))
        return [_decode.entity(pair) for pair in raw.entityList[: raw.count]]

    def add(self, member: int | Entity) -> None:
        """Adds a GPU id or an entity. The group's watches take it in."""
        self._check(self._connection)
        pair = _encode.entity(member)
        with self._connection.lock:
            self._connection.run(lambda: self._connection.call("dcgmGroupAddEntity", self._id, *pair))
            self._members.append(pair)
            for watch in self._watches():
                self._connection.run(watch._create)

    def remove(self, member: int | Entity) -> None:
        self._check(self._connection)
        pair = _encode.entity(member)

        def remove() -> None:
            # DCGM unwatches only the present members, so the one that leaves must go first.
            for watch in self._watches():
                watch._unwatch()
            try:
                self._connection.call("dcgmGroupRemoveEntity", self._id, *pair)
                self._members = [each for each in self._members if each != pair]
            finally:
                _renew_watches(self._connection)

        self._connection.run(remove)

    def _create(self) -> None:
        made = _abi.Handle()
        name = _encode.text("a group's name", self._name)
        self._connection.call("dcgmGroupCreate", _abi.GROUP_EMPTY, name, byref(made))
        self._id = made.value
        for pair in self._members:
            try:
                self._connection.call("dcgmGroupAddEntity", self._id, *pair)
            except DcgmError as error:
                # A restarted engine may lack a member, such as a MIG instance. The others go on.
                if error.code == _abi.ST_CONNECTION_NOT_VALID:
                    raise

    def _destroy(self) -> None:
        self._connection.free("dcgmGroupDestroy", self._id)


class FieldGroup(_Named):
    """Fields that are watched together. Made by `Engine.field_group`, or listed by `Engine.field_groups`."""

    def __init__(self, connection: Connection, name: str, field_ids: Iterable[int], group_id: int = 0) -> None:
        super().__init__(connection, name, group_id)
        self._field_ids = tuple(field_ids)

    def __repr__(self) -> str:
        return f"FieldGroup(id={self._id}, name={self._name!r}, field_ids={self._field_ids})"

    @property
    def field_ids(self) -> tuple[int, ...]:
        return self._field_ids

    def _create(self) -> None:
        made = _abi.Handle()
        ids = (c_ushort * len(self._field_ids))(*self._field_ids)
        name = _encode.text("a field group's name", self._name)
        self._connection.call("dcgmFieldGroupCreate", len(ids), ids, name, byref(made))
        self._id = made.value

    def _destroy(self) -> None:
        self._connection.free("dcgmFieldGroupDestroy", self._id)


class Watch(_Resource):
    """DCGM reads these fields at an interval until this is closed. Made by `Engine.watch`."""

    def __init__(
        self, connection: Connection, fields: FieldGroup | Iterable[int], group: Group, interval: float
    ) -> None:
        super().__init__(connection)
        group._check(connection)
        self._group = group
        self._interval = _encode.seconds("interval", interval)
        if isinstance(fields, FieldGroup):
            fields._check(connection)
        if isinstance(fields, FieldGroup) and fields in connection.owned:
            self._fields, self._private = fields, False
        else:
            # Another client's field group is copied: it can vanish, and we could not make it again.
            ids = _encode.field_ids(fields.field_ids if isinstance(fields, FieldGroup) else fields)
            self._fields = FieldGroup(connection, f"instrument-{uuid.uuid4().hex}", ids)._own()
            self._private = True
        try:
            self._own()
        except BaseException:
            # DCGM may have started on some of the fields before it refused one.
            with suppress(DcgmError):
                self._destroy()
            raise

    def latest(self) -> list[Value]:
        """One value for each member of the group and each field."""
        self._check(self._connection)
        return latest(self._connection, self._group.members(), self._fields.field_ids, live=False)

    def _arguments(self) -> tuple[int, int, int, float, int]:
        # Only the latest value is ever read, so DCGM need keep no history.
        return self._group.id, self._fields.id, max(1, round(self._interval * 1e6)), 0.0, 2

    def _create(self) -> None:
        self._connection.call("dcgmWatchFields", *self._arguments())
        # Where watches overlap, DCGM takes the interval of the last call. The shortest must hold.
        _renew_watches(self._connection, faster_than=self._interval)

    def _unwatch(self) -> None:
        self._connection.free("dcgmUnwatchFields", self._group.id, self._fields.id)

    def _destroy(self) -> None:
        with ExitStack() as stack:
            if self._private:
                stack.callback(self._fields.close)
            stack.callback(_renew_watches, self._connection)
            self._unwatch()


def _all_watches(connection: Connection) -> list[Watch]:
    return [each for each in connection.owned if isinstance(each, Watch)]


def _renew_watches(connection: Connection, faster_than: float = math.inf) -> None:
    """DCGM keeps one watcher per connection and field, so ending a watch also ends those that overlap it."""
    for watch in sorted(_all_watches(connection), key=lambda each: -each._interval):
        if watch._interval < faster_than:
            connection.free("dcgmWatchFields", *watch._arguments())


def latest(
    connection: Connection, members: Iterable[int | Entity], field_ids: Sequence[int], *, live: bool
) -> list[Value]:
    pairs = [_encode.entity(member) for member in members]
    fields = (c_ushort * len(field_ids))(*field_ids)
    flags = _abi.FV_FLAG_LIVE_DATA if live else 0
    values: list[Value] = []
    for start in range(0, len(pairs), _ENTITIES_PER_REQUEST):
        batch = pairs[start : start + _ENTITIES_PER_REQUEST]
        entities = (_abi.EntityPair * len(batch))(*batch)
        raw = (_abi.FieldValue * (len(batch) * len(fields)))()
        for each in raw:
            each.version = _abi.FieldValue.VERSION
        connection.call("dcgmEntitiesGetLatestValues", entities, len(batch), fields, len(fields), flags, raw)
        values += map(_decode.value, raw)
    return values
