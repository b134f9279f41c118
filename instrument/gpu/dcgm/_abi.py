"""The binary interface of libdcgm: the structures, functions and constants that we use.

Members keep their C names, so that a test can ask the C compiler about each of them. Where releases
differ, every layout is here and the caller finds the one that the library takes.
"""

from ctypes import (
    POINTER,
    Structure,
    Union,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_short,
    c_size_t,
    c_ubyte,
    c_uint,
    c_uint64,
    c_ulong,
    c_ushort,
    c_void_p,
    sizeof,
)
from typing import Any

ST_BADPARAM = -1
ST_VER_MISMATCH = -12
ST_FUNCTION_NOT_FOUND = -20
ST_CONNECTION_NOT_VALID = -21
ST_LIBRARY_NOT_FOUND = -25
ST_INSUFFICIENT_SIZE = -31
INT32_BLANK = 0x7FFFFFF0
INT64_BLANK = 0x7FFFFFFFFFFFFFF0
FP64_BLANK = 2**47
OPERATION_MODE_AUTO = 1
OPERATION_MODE_MANUAL = 2
GROUP_EMPTY = 1
GROUP_ALL_GPUS = 0x7FFFFFFF
MAX_NUM_DEVICES = 32
MAX_NUM_GROUPS = 64
MAX_FIELD_IDS_PER_FIELD_GROUP = 128
MAX_STR_LENGTH = 256
FS_GLOBAL = 0
FV_FLAG_LIVE_DATA = 1
GEGE_FLAG_ONLY_SUPPORTED = 1
TOPO_HINT_F_IGNOREHEALTH = 1

Handle = c_size_t
_Text = c_char * MAX_STR_LENGTH


def _struct(name: str, /, **members: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(members.items())})


def _versioned(name: str, /, **members: Any) -> Any:
    """A structure whose first member holds its size and, in the top byte, the number that ends its name."""
    struct = _struct(name, version=c_uint, **members)
    struct.VERSION = sizeof(struct) | int(name.rpartition("_v")[2]) << 24
    return struct


def _uints(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, c_uint)


def new(struct: Any) -> Any:
    return struct(version=struct.VERSION)


ConnectParams = _versioned(
    "dcgmConnectV2Params_v2", **_uints("persistAfterDisconnect", "timeoutMs", "addressIsUnixSocket")
)

_ClockSet = _struct("ClockSet", version=c_int, memClock=c_uint, smClock=c_uint)
DeviceAttributes = _versioned(
    "dcgmDeviceAttributes_v3",
    clockSets=_struct("ClockSets", version=c_uint, count=c_uint, clockSet=_ClockSet * 256),
    thermalSettings=_struct("Thermals", **_uints("version", "slowdownTemp", "shutdownTemp")),
    powerLimits=_struct(
        "PowerLimits",
        **_uints("version", "curPowerLimit", "defaultPowerLimit", "enforcedPowerLimit"),
        **_uints("minPowerLimit", "maxPowerLimit"),
    ),
    identifiers=_struct(
        "Identifiers",
        version=c_uint,
        brandName=_Text,
        deviceName=_Text,
        pciBusId=_Text,
        serial=_Text,
        uuid=_Text,
        vbios=_Text,
        inforomImageVersion=_Text,
        pciDeviceId=c_uint,
        pciSubSystemId=c_uint,
        driverVersion=_Text,
        virtualizationMode=c_uint,
    ),
    memoryUsage=_struct("Memory", **_uints("version", "bar1Total", "fbTotal", "fbUsed", "fbFree")),
    settings=_struct(
        "Settings", **_uints("version", "persistenceModeEnabled", "migModeEnabled", "confidentialComputeMode")
    ),
)


def _topology(name: str, mask: Any) -> Any:
    path = _struct("Path", gpuId=c_uint, path=mask, localNvLinkIds=mask)
    return _versioned(name, cpuAffinityMask=c_ulong * 8, numGpus=c_uint, gpuPaths=path * (MAX_NUM_DEVICES - 1))


TopologyV1 = _topology("dcgmDeviceTopology_v1", c_uint)
TopologyV2 = _topology("dcgmDeviceTopology_v2", c_uint64)


def _link_status(name: str, per_gpu: int, per_switch: int) -> Any:
    return _versioned(
        name,
        numGpus=c_uint,
        gpus=_struct("GpuLinks", entityId=c_uint, linkState=c_uint * per_gpu) * MAX_NUM_DEVICES,
        numNvSwitches=c_uint,
        nvSwitches=_struct("SwitchLinks", entityId=c_uint, linkState=c_uint * per_switch) * 12,
    )


LINK_STATUS = (
    _link_status("dcgmNvLinkStatus_v5", 36, 256),
    _link_status("dcgmNvLinkStatus_v4", 18, 256),
    _link_status("dcgmNvLinkStatus_v3", 18, 64),
)
PeerStatus = _versioned(
    "dcgmNvLinkP2PStatus_v1",
    numGpus=c_uint,
    gpus=_struct("GpuPeers", entityId=c_uint, linkStatus=c_uint * MAX_NUM_DEVICES) * MAX_NUM_DEVICES,
)

EntityPair = _struct("dcgmGroupEntityPair_t", entityGroupId=c_uint, entityId=c_uint)
GROUP_INFO = (
    _versioned("dcgmGroupInfo_v3", count=c_uint, groupName=_Text, entityList=EntityPair * 1024),
    _versioned("dcgmGroupInfo_v2", count=c_uint, groupName=_Text, entityList=EntityPair * 64),
)

_FieldGroupInfo = _struct(
    "FieldGroupInfo",
    version=c_uint,
    numFieldIds=c_uint,
    fieldGroupId=Handle,
    fieldGroupName=_Text,
    fieldIds=c_ushort * MAX_FIELD_IDS_PER_FIELD_GROUP,
)
AllFieldGroups = _versioned("dcgmAllFieldGroup_v1", numFieldGroups=c_uint, fieldGroups=_FieldGroupInfo * 64)


class _Payload(Union):
    _fields_ = (("i64", c_int64), ("dbl", c_double), ("str", _Text), ("blob", c_char * 4096))


FieldValue = _versioned(
    "dcgmFieldValue_v2",
    entityGroupId=c_uint,
    entityId=c_uint,
    fieldId=c_ushort,
    fieldType=c_ushort,
    status=c_int,
    unused=c_uint,
    ts=c_int64,
    value=_Payload,
)

FieldFormat = _struct("dcgm_field_output_format_t", shortName=c_char * 10, unit=c_char * 4, width=c_short)
FieldMeta = _struct(
    "dcgm_field_meta_t",
    fieldId=c_ushort,
    fieldType=c_char,
    size=c_ubyte,
    tag=c_char * 48,
    scope=c_int,
    nvmlFieldId=c_int,
    entityLevel=c_uint,
    valueFormat=POINTER(FieldFormat),
)

ModuleStatuses = _versioned(
    "dcgmModuleGetStatuses_v1", numStatuses=c_uint, statuses=_struct("Status", id=c_uint, status=c_uint) * 16
)
EngineMemory = _versioned("dcgmIntrospectMemory_v1", bytesUsed=c_int64)
EngineCpu = _versioned("dcgmIntrospectCpuUtil_v1", total=c_double, kernel=c_double, user=c_double)

_Struct = c_void_p  # Untyped, because its layout depends on the release.

# The result, then the arguments.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "errorString": (c_char_p, c_int),
    "DcgmFieldGetById": (POINTER(FieldMeta), c_ushort),
    "DcgmFieldGetByTag": (POINTER(FieldMeta), c_char_p),
    "dcgmInit": (c_int,),
    "dcgmShutdown": (c_int,),
    "dcgmStartEmbedded": (c_int, c_uint, POINTER(Handle)),
    "dcgmStopEmbedded": (c_int, Handle),
    "dcgmConnect_v2": (c_int, c_char_p, _Struct, POINTER(Handle)),
    "dcgmDisconnect": (c_int, Handle),
    "dcgmGetAllDevices": (c_int, Handle, POINTER(c_uint), POINTER(c_int)),
    "dcgmGetAllSupportedDevices": (c_int, Handle, POINTER(c_uint), POINTER(c_int)),
    "dcgmGetEntityGroupEntities": (c_int, Handle, c_uint, POINTER(c_uint), POINTER(c_int), c_uint),
    "dcgmGetDeviceAttributes": (c_int, Handle, c_uint, _Struct),
    "dcgmGetDeviceTopology": (c_int, Handle, c_uint, _Struct),
    "dcgmGetGpuStatus": (c_int, Handle, c_uint, POINTER(c_uint)),
    "dcgmGetNvLinkLinkStatus": (c_int, Handle, _Struct),
    "dcgmGetNvLinkP2PStatus": (c_int, Handle, _Struct),
    "dcgmSelectGpusByTopology": (c_int, Handle, c_uint64, c_uint, POINTER(c_uint64), c_uint64),
    "dcgmGroupCreate": (c_int, Handle, c_uint, c_char_p, POINTER(Handle)),
    "dcgmGroupDestroy": (c_int, Handle, Handle),
    "dcgmGroupAddEntity": (c_int, Handle, Handle, c_uint, c_uint),
    "dcgmGroupRemoveEntity": (c_int, Handle, Handle, c_uint, c_uint),
    "dcgmGroupGetInfo": (c_int, Handle, Handle, _Struct),
    "dcgmGroupGetAllIds": (c_int, Handle, POINTER(Handle), POINTER(c_uint)),
    "dcgmFieldGroupCreate": (c_int, Handle, c_int, POINTER(c_ushort), c_char_p, POINTER(Handle)),
    "dcgmFieldGroupDestroy": (c_int, Handle, Handle),
    "dcgmFieldGroupGetAll": (c_int, Handle, _Struct),
    "dcgmWatchFields": (c_int, Handle, Handle, Handle, c_int64, c_double, c_int),
    "dcgmUnwatchFields": (c_int, Handle, Handle, Handle),
    "dcgmUpdateAllFields": (c_int, Handle, c_int),
    "dcgmEntitiesGetLatestValues": (c_int, Handle, _Struct, c_uint, POINTER(c_ushort), c_uint, c_uint, _Struct),
    "dcgmModuleGetStatuses": (c_int, Handle, _Struct),
    "dcgmModuleDenylist": (c_int, Handle, c_uint),
    "dcgmIntrospectGetHostengineMemoryUsage": (c_int, Handle, _Struct, c_int),
    "dcgmIntrospectGetHostengineCpuUtilization": (c_int, Handle, _Struct, c_int),
    "dcgmProfPause": (c_int, Handle),
    "dcgmProfResume": (c_int, Handle),
    "dcgmPauseTelemetryForDiag": (c_int, Handle),
    "dcgmResumeTelemetryForDiag": (c_int, Handle),
}

# C enumerations, in order from 0.
ENTITY_KINDS = (
    *("none", "gpu", "vgpu", "switch", "gpu_instance", "compute_instance"),
    *("link", "cpu", "cpu_core", "connectx"),
)
GPU_STATUSES = ("unknown", "ok", "unsupported", "inaccessible", "lost", "fake", "disabled", "detached")
LINK_STATES = ("unsupported", "disabled", "down", "up")
PEER_STATUSES = (
    *("ok", "chipset_unsupported", "gpu_unsupported", "topology_unsupported"),
    *("disabled", "unsupported", "unknown"),
)
MODULES = (
    *("core", "nvswitch", "vgpu", "introspect", "health", "policy"),
    *("config", "diag", "profiling", "sysmon", "mndiag"),
)
MODULE_STATUSES = ("not_loaded", "denylisted", "failed", "loaded", "unloaded", "paused", "reloadable")
# In order of their bit in the low byte of a path. Above that byte, bit n - 1 stands for n NVLinks.
PCI_PATHS = ("board", "single_switch", "multiple_switches", "host_bridge", "cpu", "system")
