"""C structures to our types. DCGM writes "no value" as a large number, and here it becomes None."""

import math
from collections.abc import Sequence
from ctypes import addressof, c_ulong, sizeof, string_at
from typing import Any

from instrument.gpu.dcgm import _abi
from instrument.gpu.dcgm._types import Attributes, Entity, Field, Peer, Topology, Value

_MIB = 2**20
_MHZ = 10**6
_FIELD_TYPES = {b"i": "int", b"d": "float", b"s": "str", b"b": "bytes", b"t": "timestamp"}

# What can be true, by field id. DCGM passes on whatever the driver or the profiler gave it.
_RANGES: dict[int, tuple[float, float]] = {
    **dict.fromkeys((100, 101), (0, 100_000)),  # clocks, MHz
    **dict.fromkeys((140, 150), (-100, 250)),  # temperatures
    **dict.fromkeys((155, 157, 160, 164), (0, 100_000)),  # power, W
    **dict.fromkeys((203, 204, 206, 207), (0, 100)),  # utilization, %
    **dict.fromkeys(range(250, 254), (0, _abi.INT32_BLANK - 1)),  # frame buffer, MiB
    **dict.fromkeys(range(1001, 1009), (0, 1)),  # profiling ratios
    **dict.fromkeys((156, *range(1009, 1013)), (0, math.inf)),  # energy, profiling byte rates
}


def name(names: Sequence[str], number: int) -> str:
    """A newer DCGM may add members to an enumeration. Those keep their number."""
    return names[number] if number < len(names) else str(number)


def bits(mask: int) -> tuple[int, ...]:
    return tuple(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def entity(raw: Any) -> Entity:
    return Entity(name(_abi.ENTITY_KINDS, raw.entityGroupId), raw.entityId)


def _text(raw: bytes) -> str | None:
    text = raw.decode(errors="replace").strip()
    return None if not text or (text.startswith("<<<") and ">>>" in text) else text


def _int32(raw: int, scale: int = 1) -> int | None:
    return None if raw >= _abi.INT32_BLANK else raw * scale


def _flag(raw: int) -> bool | None:
    return None if raw >= _abi.INT32_BLANK else bool(raw)


def attributes(raw: Any) -> Attributes:
    ids, memory, power, clocks = raw.identifiers, raw.memoryUsage, raw.powerLimits, raw.clockSets
    return Attributes(
        name=_text(ids.deviceName),
        brand=_text(ids.brandName),
        uuid=_text(ids.uuid),
        serial=_text(ids.serial),
        pci_bus_id=_text(ids.pciBusId),
        pci_device_id=_int32(ids.pciDeviceId),
        pci_subsystem_id=_int32(ids.pciSubSystemId),
        driver_version=_text(ids.driverVersion),
        vbios_version=_text(ids.vbios),
        inforom_version=_text(ids.inforomImageVersion),
        memory_total=_int32(memory.fbTotal, _MIB),
        memory_used=_int32(memory.fbUsed, _MIB),
        memory_free=_int32(memory.fbFree, _MIB),
        bar1_total=_int32(memory.bar1Total, _MIB),
        power_limit=_int32(power.curPowerLimit),
        default_power_limit=_int32(power.defaultPowerLimit),
        enforced_power_limit=_int32(power.enforcedPowerLimit),
        min_power_limit=_int32(power.minPowerLimit),
        max_power_limit=_int32(power.maxPowerLimit),
        slowdown_temperature=_int32(raw.thermalSettings.slowdownTemp),
        shutdown_temperature=_int32(raw.thermalSettings.shutdownTemp),
        clocks=tuple(
            (pair.memClock * _MHZ, pair.smClock * _MHZ) for pair in clocks.clockSet[: _int32(clocks.count) or 0]
        ),
        virtualization_mode=_int32(ids.virtualizationMode),
        persistence_mode=_flag(raw.settings.persistenceModeEnabled),
        mig_mode=_flag(raw.settings.migModeEnabled),
        confidential_compute=_flag(raw.settings.confidentialComputeMode),
    )


def topology(raw: Any) -> Topology:
    width = 8 * sizeof(c_ulong)
    return Topology(
        cpus=bits(sum(word << width * index for index, word in enumerate(raw.cpuAffinityMask))),
        peers=tuple(
            Peer(
                gpu_id=peer.gpuId,
                pci=name(_abi.PCI_PATHS, (peer.path & 0xFF).bit_length() - 1) if peer.path & 0xFF else None,
                nvlinks=(peer.path >> 8).bit_length(),
                local_links=bits(peer.localNvLinkIds),
            )
            for peer in raw.gpuPaths[: raw.numGpus]
        ),
    )


def links(raw: Any) -> dict[Entity, tuple[str, ...]]:
    found = {}
    for kind, rows in (("gpu", raw.gpus[: raw.numGpus]), ("switch", raw.nvSwitches[: raw.numNvSwitches])):
        for row in rows:
            states = [name(_abi.LINK_STATES, state) for state in row.linkState]
            # The rest is padding, and its length depends on the release.
            while states and states[-1] == "unsupported":
                states.pop()
            found[Entity(kind, row.entityId)] = tuple(states)
    return found


def peer_statuses(raw: Any) -> dict[tuple[int, int], str]:
    rows = raw.gpus[: raw.numGpus]
    return {
        (row.entityId, other.entityId): name(_abi.PEER_STATUSES, row.linkStatus[column])
        for row in rows
        for column, other in enumerate(rows)
        if other.entityId != row.entityId
    }


def field(raw: Any) -> Field:
    return Field(
        id=raw.fieldId,
        tag=raw.tag.decode(errors="replace"),
        type=_FIELD_TYPES.get(raw.fieldType, "bytes"),
        unit=_text(raw.valueFormat.contents.unit) if raw.valueFormat else None,
        entity_kind=None if raw.scope == _abi.FS_GLOBAL else name(_abi.ENTITY_KINDS, raw.entityLevel),
    )


def value(raw: Any) -> Value:
    payload = _payload(raw) if raw.status == 0 else None
    time = raw.ts / 1e6 if payload is not None and 0 < raw.ts < _abi.INT64_BLANK else None
    return Value(entity=entity(raw), field_id=raw.fieldId, value=payload, time=time)


def _payload(raw: Any) -> int | float | str | bytes | None:
    number: int | float
    # Each type has its own blank: the blank of a 32-bit number is an ordinary energy reading.
    if raw.fieldType in (ord("i"), ord("t")):
        number, blank = raw.value.i64, _abi.INT64_BLANK
    elif raw.fieldType == ord("d"):
        number, blank = raw.value.dbl, _abi.FP64_BLANK
    elif raw.fieldType == ord("s"):
        return _text(raw.value.str)
    else:
        return string_at(addressof(raw.value), sizeof(raw.value))
    low, high = _RANGES.get(raw.fieldId, (-math.inf, math.inf))
    return number if math.isfinite(number) and number < blank and low <= number <= high else None
