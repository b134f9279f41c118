import pytest

from instrument.gpu import dcgm
from instrument.gpu.dcgm import Entity, Peer
from tests.gpu.dcgm.standin import INT32_BLANK

every_release = pytest.mark.parametrize("release", [303, 402, 406])


def test_gpus_are_listed_all_or_only_the_supported(engine):
    assert engine.gpu_ids() == [0, 1, 2]
    assert engine.gpu_ids(supported=True) == [0, 1]
    assert [engine.gpu_status(gpu) for gpu in (0, 2)] == ["ok", "unsupported"]


def test_entities_of_a_kind_are_listed_however_many(engine, libdcgm):
    libdcgm.set({"entities 8": " ".join(map(str, range(144)))})
    assert engine.entities("switch") == [Entity("switch", 7)]
    assert engine.entities("gpu", supported=True) == [("gpu", 0), ("gpu", 1)]
    assert [core.id for core in engine.entities("cpu_core")] == list(range(144))
    assert engine.entities("vgpu") == []


def test_attributes_come_in_bytes_watts_and_hertz_with_none_for_blanks(engine, libdcgm):
    members = {
        "identifiers.deviceName": "H100 \udcff",
        "identifiers.serial": "<<<NOT_SUPPORTED>>>",
        "identifiers.driverVersion": "580.65",
        "identifiers.pciDeviceId": 0x233010DE,
        "memoryUsage.fbTotal": 81920,
        "memoryUsage.fbUsed": 0,
        "memoryUsage.bar1Total": INT32_BLANK + 2,
        "powerLimits.enforcedPowerLimit": 700,
        "thermalSettings.slowdownTemp": INT32_BLANK,
        "thermalSettings.shutdownTemp": 92,
        "clockSets.count": 2,
        "clockSets.clockSet[1].memClock": 2619,
        "clockSets.clockSet[1].smClock": 1980,
        "settings.persistenceModeEnabled": 1,
        "settings.migModeEnabled": INT32_BLANK + 2,
    }
    libdcgm.members("attributes 1", members)
    gpu = engine.attributes(1)
    assert (gpu.name, gpu.uuid, gpu.serial, gpu.driver_version) == ("H100 \ufffd", "GPU-111", None, "580.65")
    assert (gpu.memory_total, gpu.memory_used, gpu.bar1_total) == (80 * 2**30, 0, None)
    assert (gpu.enforced_power_limit, gpu.slowdown_temperature, gpu.shutdown_temperature) == (700, None, 92)
    assert (gpu.pci_device_id, gpu.clocks[1:]) == (0x233010DE, ((2_619_000_000, 1_980_000_000),))
    assert (gpu.persistence_mode, gpu.mig_mode, gpu.confidential_compute) == (True, None, False)


@every_release
def test_topology_gives_near_cpus_and_the_way_to_each_peer(engine, libdcgm):
    members = {"cpuAffinityMask[0]": 0b110, "cpuAffinityMask[1]": 1, "numGpus": 2}
    members |= {"gpuPaths[0].gpuId": 1, "gpuPaths[0].path": 0x208, "gpuPaths[0].localNvLinkIds": 0b1001}
    members |= {"gpuPaths[1].gpuId": 2, "gpuPaths[1].path": 0x20}
    libdcgm.members("topology 0", members)
    assert engine.topology(0) == dcgm.Topology(
        cpus=(1, 2, 64),
        peers=(
            Peer(gpu_id=1, pci="host_bridge", nvlinks=2, local_links=(0, 3)),
            Peer(gpu_id=2, pci="system", nvlinks=0, local_links=()),
        ),
    )


def test_topology_holds_36_nvlinks(engine, libdcgm):
    members = {"numGpus": 1, "gpuPaths[0].path": 1 << 43, "gpuPaths[0].localNvLinkIds": 2**36 - 1}
    libdcgm.members("topology 0", members)
    assert engine.topology(0).peers == (Peer(gpu_id=0, pci=None, nvlinks=36, local_links=tuple(range(36))),)


@every_release
def test_nvlink_status_covers_gpus_and_switches(engine, libdcgm):
    members = {"numGpus": 2, "gpus[1].entityId": 1, "gpus[1].linkState[0]": 3, "gpus[1].linkState[2]": 2}
    members |= {"numNvSwitches": 2, "nvSwitches[0].entityId": 6}
    members |= {"nvSwitches[1].entityId": 7, "nvSwitches[1].linkState[0]": 1}
    libdcgm.members("nvlinks", members)
    assert engine.nvlinks() == {
        ("gpu", 0): (),
        ("gpu", 1): ("up", "unsupported", "down"),
        ("switch", 6): (),
        ("switch", 7): ("disabled",),
    }


def test_peer_access_is_given_for_each_pair(engine, libdcgm):
    libdcgm.members("peers", {"numGpus": 2, "gpus[1].entityId": 1, "gpus[1].linkStatus[0]": 3})
    assert engine.nvlink_peers() == {(0, 1): "ok", (1, 0): "topology_unsupported"}


@pytest.mark.parametrize("release", [303])
def test_a_function_that_the_release_lacks_is_an_error_that_says_so(engine):
    with pytest.raises(dcgm.DcgmError, match=r"has no dcgmGetNvLinkP2PStatus\. Install a newer DCGM"):
        engine.nvlink_peers()


def test_gpus_are_chosen_among_those_offered(engine, libdcgm):
    libdcgm.set({"unhealthy": "0"})
    assert engine.select_gpus(2) == [1, 2]
    assert engine.select_gpus(2, ignore_health=True) == [0, 1]
    assert engine.select_gpus(2, among=[2, 2, 0]) == [2]
    assert engine.select_gpus(2, among=[]) == []


@pytest.mark.parametrize(
    "misuse",
    [
        lambda engine: engine.attributes(-1),
        lambda engine: engine.topology(2**32),
        lambda engine: engine.entities("gpus"),
        lambda engine: engine.select_gpus(0),
        lambda engine: engine.select_gpus(1, among=[64]),
        lambda engine: engine.group("x" * 256),
        lambda engine: engine.group("a\0b"),
        lambda engine: engine.field_group("none", []),
        lambda engine: engine.field_group("many", range(1, 130)),
        lambda engine: engine.watch([65536 + 150]),
        lambda engine: engine.watch([150], interval=0),
        lambda engine: engine.watch([150], interval=float("nan")),
        lambda engine: engine.denylist("nvml"),
    ],
)
def test_an_argument_that_c_would_misread_is_refused(engine, misuse):
    with pytest.raises(ValueError, match="must be"):
        misuse(engine)
