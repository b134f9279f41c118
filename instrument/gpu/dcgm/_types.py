"""What DCGM's answers become. None means that DCGM has no value."""

from dataclasses import dataclass
from typing import NamedTuple


class Entity(NamedTuple):
    """A thing that has fields.

    `kind` is gpu, vgpu, switch, gpu_instance, compute_instance, link, cpu, cpu_core or connectx.
    """

    kind: str
    id: int


@dataclass(frozen=True, kw_only=True)
class Attributes:
    """One GPU, in bytes, watts, hertz and degrees Celsius."""

    name: str | None
    brand: str | None
    uuid: str | None
    serial: str | None
    pci_bus_id: str | None
    pci_device_id: int | None
    pci_subsystem_id: int | None
    driver_version: str | None
    vbios_version: str | None
    inforom_version: str | None
    memory_total: int | None
    memory_used: int | None
    memory_free: int | None
    bar1_total: int | None
    power_limit: int | None
    default_power_limit: int | None
    enforced_power_limit: int | None
    min_power_limit: int | None
    max_power_limit: int | None
    slowdown_temperature: int | None
    shutdown_temperature: int | None
    clocks: tuple[tuple[int, int], ...]
    """The supported pairs of memory clock and SM clock."""
    virtualization_mode: int | None
    persistence_mode: bool | None
    mig_mode: bool | None
    confidential_compute: bool | None


@dataclass(frozen=True, kw_only=True)
class Peer:
    """The way from one GPU to another."""

    gpu_id: int
    pci: str | None
    """From near to far: board, single_switch, multiple_switches, host_bridge, cpu, system."""
    nvlinks: int
    """How many NVLinks join the two."""
    local_links: tuple[int, ...]
    """Their numbers at this end."""


@dataclass(frozen=True, kw_only=True)
class Topology:
    cpus: tuple[int, ...]
    """The CPUs near this GPU."""
    peers: tuple[Peer, ...]


@dataclass(frozen=True, kw_only=True)
class Field:
    """Store the id: tags change between releases."""

    id: int
    tag: str
    type: str
    """int, float, str, bytes or timestamp (microseconds since 1970)."""
    unit: str | None
    entity_kind: str | None
    """The smallest kind of entity that has this field. None for a field of the whole system."""


@dataclass(frozen=True, kw_only=True)
class Value:
    entity: Entity
    field_id: int
    value: int | float | str | bytes | None
    """In the field's own unit. None if it is unsupported, not read yet, or impossible."""
    time: float | None
    """Seconds since 1970 on the host engine's clock."""


@dataclass(frozen=True, kw_only=True)
class EngineUsage:
    """The host engine's resident and swapped bytes, and its share (0 to 1) of the host's CPUs."""

    memory: int
    cpu: float
    cpu_user: float
    cpu_system: float
