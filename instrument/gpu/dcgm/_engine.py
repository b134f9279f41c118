"""A host engine, in this process or another, and all that can be asked of it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from ctypes import byref, c_int, c_uint, c_uint64

from instrument.gpu.dcgm import _abi, _decode, _encode, _groups
from instrument.gpu.dcgm._connection import Connection
from instrument.gpu.dcgm._groups import FieldGroup, Group, Watch
from instrument.gpu.dcgm._library import DcgmError, Library
from instrument.gpu.dcgm._types import Attributes, EngineUsage, Entity, Field, Topology, Value


def connect(address: str = "localhost", *, timeout: float = 5.0, retry_for: float = 10.0) -> "Engine":
    """Connects to `nv-hostengine` at `host`, `host:port`, or the absolute path of a Unix socket.

    `timeout` bounds one attempt to connect. A call that finds the connection lost connects again, at
    least once and for up to `retry_for` seconds, and restores this engine's groups and watches.
    """
    path = address.removeprefix("unix://")
    target = _encode.text("the address", path.removeprefix("tcp://"))
    parameters = _abi.new(_abi.ConnectParams)
    parameters.timeoutMs = min(max(1, round(_encode.seconds("timeout", timeout) * 1000)), 2**31)
    parameters.addressIsUnixSocket = path != address or path.startswith("/")

    def start(library: Library) -> int:
        handle = _abi.Handle()
        try:
            library.call("dcgmConnect_v2", target, byref(parameters), byref(handle))
        except DcgmError as error:
            message = f"cannot reach DCGM at {address}: {error}. Start nv-hostengine there, or embed DCGM."
            raise DcgmError(message, error.code) from None
        return handle.value

    retry_for = _encode.seconds("retry_for", retry_for, zero=True)
    return Engine(Connection(start, embedded=False, retry_for=retry_for))


def embedded(*, manual: bool = False) -> "Engine":
    """Starts a host engine in this process. If `manual`, it reads fields only in `Engine.update`."""

    def start(library: Library) -> int:
        handle = _abi.Handle()
        mode = _abi.OPERATION_MODE_MANUAL if manual else _abi.OPERATION_MODE_AUTO
        library.call("dcgmStartEmbedded", mode, byref(handle))
        return handle.value

    return Engine(Connection(start, embedded=True, retry_for=0))


class Engine:
    """Made by `connect` or `embedded`. Threads may share it. Closing it frees all that it made."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    # Discovery

    def gpu_ids(self, *, supported: bool = False) -> list[int]:
        """All GPUs, or only those that DCGM supports."""
        ids, count = (c_uint * _abi.MAX_NUM_DEVICES)(), c_int()
        function = "dcgmGetAllSupportedDevices" if supported else "dcgmGetAllDevices"
        self._connection.call(function, ids, byref(count))
        return list(ids[: count.value])

    def entities(self, kind: str, *, supported: bool = False) -> list[Entity]:
        group = _encode.choice("kind", _abi.ENTITY_KINDS, kind)
        flags = _abi.GEGE_FLAG_ONLY_SUPPORTED if supported else 0
        count = c_int(_abi.MAX_NUM_DEVICES)
        while True:
            ids = (c_uint * count.value)()
            try:
                self._connection.call("dcgmGetEntityGroupEntities", group, ids, byref(count), flags)
                return [Entity(kind, each) for each in ids[: count.value]]
            except DcgmError as error:
                # With this status, DCGM has put the size that it needs in `count`.
                if error.code != _abi.ST_INSUFFICIENT_SIZE or count.value <= len(ids):
                    raise

    def attributes(self, gpu_id: int) -> Attributes:
        gpu_id = _encode.number("a GPU id", gpu_id)
        return _decode.attributes(self._connection.read("dcgmGetDeviceAttributes", [_abi.DeviceAttributes], gpu_id))

    def gpu_status(self, gpu_id: int) -> str:
        """ok, unknown, unsupported, inaccessible, lost, fake, disabled or detached."""
        status = c_uint()
        self._connection.call("dcgmGetGpuStatus", _encode.number("a GPU id", gpu_id), byref(status))
        return _decode.name(_abi.GPU_STATUSES, status.value)

    def topology(self, gpu_id: int) -> Topology:
        gpu_id = _encode.number("a GPU id", gpu_id)
        raw = self._connection.read("dcgmGetDeviceTopology", [_abi.TopologyV2, _abi.TopologyV1], gpu_id)
        # Before 4.6, DCGM does not check this version. It writes the smaller layout, and says so.
        if raw.version == _abi.TopologyV1.VERSION:
            raw = _abi.TopologyV1.from_buffer(raw)
        return _decode.topology(raw)

    def nvlinks(self) -> dict[Entity, tuple[str, ...]]:
        """For each GPU and switch, its links in order: up, down, disabled or unsupported."""
        return _decode.links(self._connection.read("dcgmGetNvLinkLinkStatus", _abi.LINK_STATUS))

    def nvlink_peers(self) -> dict[tuple[int, int], str]:
        """For each pair of GPU ids, "ok" or why they have no peer access over NVLink. Needs DCGM 4.3."""
        return _decode.peer_statuses(self._connection.read("dcgmGetNvLinkP2PStatus", [_abi.PeerStatus]))

    def select_gpus(self, count: int, *, among: Iterable[int] | None = None, ignore_health: bool = False) -> list[int]:
        """The `count` GPUs that are closest to each other, or fewer if too few are healthy."""
        count = _encode.number("count", count, 1)
        mask = 0
        if among is not None:
            mask = sum({1 << _encode.number("a GPU id", each, 0, 63) for each in among})
            if mask == 0:  # To DCGM an empty mask means every GPU.
                return []
        chosen = c_uint64()
        hints = _abi.TOPO_HINT_F_IGNOREHEALTH if ignore_health else 0
        self._connection.call("dcgmSelectGpusByTopology", mask, count, byref(chosen), hints)
        return list(_decode.bits(chosen.value))

    # Groups

    def default_group(self) -> Group:
        """DCGM's own group of all supported GPUs. It cannot be changed."""
        return Group(self._connection, "DCGM_ALL_SUPPORTED_GPUS", _abi.GROUP_ALL_GPUS)

    def group(self, name: str, members: Iterable[int | Entity] = ()) -> Group:
        """Makes a group, empty or of GPU ids and entities."""
        with ExitStack() as stack:
            group = stack.enter_context(Group(self._connection, name)._own())
            for member in members:
                group.add(member)
            stack.pop_all()
        return group

    def group_ids(self) -> list[int]:
        # DCGM's own groups come on top of the limit, and this call is not told the array's size.
        ids, count = (_abi.Handle * (4 * _abi.MAX_NUM_GROUPS))(), c_uint()
        self._connection.call("dcgmGroupGetAllIds", ids, byref(count))
        return list(ids[: count.value])

    def field_group(self, name: str, field_ids: Iterable[int]) -> FieldGroup:
        """Makes a field group. No other client of the host engine may have one of that name."""
        return FieldGroup(self._connection, name, _encode.field_ids(field_ids))._own()

    def field_groups(self) -> list[FieldGroup]:
        """Those of every client. Closing one of these frees nothing."""
        raw = self._connection.read("dcgmFieldGroupGetAll", [_abi.AllFieldGroups])
        return [
            FieldGroup(
                self._connection,
                each.fieldGroupName.decode(errors="replace"),
                each.fieldIds[: each.numFieldIds],
                each.fieldGroupId,
            )
            for each in raw.fieldGroups[: raw.numFieldGroups]
        ]

    def find_field_group(self, name: str) -> FieldGroup | None:
        return next((each for each in self.field_groups() if each.name == name), None)

    # Fields

    def field(self, id_or_tag: int | str) -> Field | None:
        """What a field is, or None if this libdcgm does not know it."""
        key: bytes | int
        if isinstance(id_or_tag, str):
            function, key = "DcgmFieldGetByTag", _encode.text("a tag", id_or_tag)
        else:
            function, key = "DcgmFieldGetById", _encode.number("a field id", id_or_tag, 0, 0xFFFF)

        def look_up() -> Field | None:
            raw = self._connection.library.function(function)(key)
            return _decode.field(raw.contents) if raw else None

        return self._connection.run(look_up)

    def watch(self, fields: FieldGroup | Iterable[int], group: Group | None = None, *, interval: float = 1.0) -> Watch:
        """Has DCGM read `fields` of `group` (by default, all supported GPUs) every `interval` seconds."""
        return Watch(self._connection, fields, group or self.default_group(), interval)

    def update(self, *, wait: bool = True) -> None:
        """Has DCGM read, now, the watched fields that are new or due."""
        self._connection.call("dcgmUpdateAllFields", int(wait))

    def latest(self, members: Iterable[int | Entity], field_ids: Iterable[int], *, live: bool = False) -> list[Value]:
        """Values that some client watches. If `live`, DCGM asks the driver instead, which is slower."""
        return _groups.latest(self._connection, members, _encode.field_ids(field_ids, grouped=False), live=live)

    # The host engine itself

    def modules(self) -> dict[str, str]:
        """Each module's status: not_loaded, denylisted, failed, loaded, unloaded, paused or reloadable."""
        raw = self._connection.read("dcgmModuleGetStatuses", [_abi.ModuleStatuses])
        return {
            _decode.name(_abi.MODULES, each.id): _decode.name(_abi.MODULE_STATUSES, each.status)
            for each in raw.statuses[: raw.numStatuses]
        }

    def denylist(self, module: str) -> None:
        """Keeps a module from loading until the host engine restarts. It must not be loaded yet."""
        self._connection.call("dcgmModuleDenylist", _encode.choice("module", _abi.MODULES, module))

    def usage(self, *, wait: bool = True) -> EngineUsage:
        """Without `wait`, raises if the host engine has not measured itself yet."""
        memory, cpu = _abi.new(_abi.EngineMemory), _abi.new(_abi.EngineCpu)
        self._connection.call("dcgmIntrospectGetHostengineMemoryUsage", byref(memory), int(wait))
        self._connection.call("dcgmIntrospectGetHostengineCpuUtilization", byref(cpu), int(wait))
        return EngineUsage(memory=memory.bytesUsed, cpu=cpu.total, cpu_user=cpu.user, cpu_system=cpu.kernel)

    def pause_profiling(self) -> AbstractContextManager[object]:
        """Leaves the GPU's counters to Nsight, until `resume_profiling` or the end of a `with` block."""
        return self._pause("dcgmProfPause", self.resume_profiling)

    def _pause(self, call: str, resume: Callable[[], None]) -> ExitStack:
        self._connection.call(call)
        (paused := ExitStack()).callback(resume)
        return paused

    def resume_profiling(self) -> None:
        self._connection.call("dcgmProfResume")

    def pause_telemetry(self) -> AbstractContextManager[object]:
        """Stops updates for a diagnostic, until `resume_telemetry` or the end of a `with` block."""
        return self._pause("dcgmPauseTelemetryForDiag", self.resume_telemetry)

    def resume_telemetry(self) -> None:
        self._connection.call("dcgmResumeTelemetryForDiag")
