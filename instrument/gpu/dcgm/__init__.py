"""NVIDIA's Data Center GPU Manager, through `libdcgm` 4 or 3. See docs/dcgm.md.

Importing this loads nothing: the library is looked for by `connect` and `embedded`.
"""

from instrument.gpu.dcgm._engine import Engine, connect, embedded
from instrument.gpu.dcgm._groups import FieldGroup, Group, Watch
from instrument.gpu.dcgm._library import DcgmError
from instrument.gpu.dcgm._types import Attributes, EngineUsage, Entity, Field, Peer, Topology, Value

__all__ = [
    "Attributes",
    "DcgmError",
    "Engine",
    "EngineUsage",
    "Entity",
    "Field",
    "FieldGroup",
    "Group",
    "Peer",
    "Topology",
    "Value",
    "Watch",
    "connect",
    "embedded",
]
