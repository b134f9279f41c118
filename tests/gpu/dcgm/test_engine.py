"""Finding the library, the connection's life, and the host engine's own state."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from instrument.gpu import dcgm
from instrument.gpu.dcgm import DcgmError, Entity
from tests.components.deadline import wait_until


def python(code, **environ):
    command = [sys.executable, "-W", "ignore", "-c", f"from instrument.gpu import dcgm\n{code}"]
    return subprocess.check_output(command, env=os.environ | environ, text=True).strip()


def test_the_library_is_found_on_the_loaders_path(libdcgm):
    environ = {"INSTRUMENT_DCGM_LIBRARY": "", "LD_LIBRARY_PATH": str(libdcgm.library.parent)}
    assert python("with dcgm.embedded() as engine: print(engine.gpu_ids())", **environ) == "[0, 1, 2]"


def test_a_missing_library_is_an_error_with_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("INSTRUMENT_DCGM_LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(DcgmError, match=r"cannot load libdcgm .*absent\.so.*Install DCGM"):
        dcgm.embedded()


@pytest.mark.parametrize(
    ("address", "passed"),
    [("node:7", "node:7 unix=0"), ("/run/he", "/run/he unix=1"), ("unix://he", "he unix=1")],
)
def test_an_address_is_a_host_or_a_socket(libdcgm, address, passed):
    dcgm.connect(address, timeout=1.5).close()
    assert libdcgm.calls("connect") == [f"connect {passed} timeout=1500 persist=0"]


def test_an_unreachable_engine_is_an_error_that_names_it(libdcgm):
    libdcgm.set({"down": 1})
    with pytest.raises(DcgmError, match=r"cannot reach DCGM at node: .*No connection.*nv-hostengine") as caught:
        dcgm.connect("node")
    assert caught.value.code == -21
    assert libdcgm.calls()[-1] == "dcgmShutdown"


@pytest.mark.parametrize(("code", "text"), [(-1, "Bad parameter"), (-999, "Unknown error")])
def test_dcgms_errors_carry_its_message_and_code(engine, libdcgm, code, text):
    libdcgm.set({"fail dcgmGetAllDevices": code})
    with pytest.raises(DcgmError, match=f"dcgmGetAllDevices: {text}") as caught:
        engine.gpu_ids()
    assert caught.value.code == code


def test_an_exception_in_the_block_still_frees_everything(libdcgm):
    with pytest.raises(KeyError), dcgm.embedded() as engine:
        engine.watch(engine.field_group("heat", [150]), engine.group("job", [0]))
        raise KeyError
    engine.close()
    assert libdcgm.calls()[-2:] == ["dcgmStopEmbedded left=0", "dcgmShutdown"]
    with pytest.raises(DcgmError, match="closed"):
        engine.gpu_ids()


def test_closing_one_engine_leaves_another_working(engine):
    with dcgm.embedded(), pytest.raises(DcgmError, match="already runs"):
        dcgm.embedded()
    dcgm.embedded().close()
    assert engine.gpu_ids() == [0, 1, 2]


def test_after_a_restart_of_the_host_engine_groups_and_watches_are_back(engine, libdcgm):
    group = engine.group("job", [0, 1, Entity("gpu_instance", 1)])
    group.remove(0)
    slow = engine.watch(engine.field_group("heat", [150]), group, interval=9)
    fast = engine.watch([155], group, interval=1)
    libdcgm.set({"entities 4": ""})
    libdcgm.restart()
    assert [(value.entity, value.value) for value in slow.latest()] == [(("gpu", 1), 35)]
    assert [value.value for value in fast.latest()] == [70.0]
    assert group.id in engine.group_ids()


def test_a_call_waits_for_a_host_engine_that_comes_back(libdcgm):
    with dcgm.connect("stand-in", retry_for=60) as engine, ThreadPoolExecutor() as pool:
        libdcgm.set({"down": 1})
        answer = pool.submit(engine.gpu_ids)
        try:
            wait_until(lambda: len(libdcgm.calls("connect")) >= 3, "two attempts to reconnect", 30)
        finally:
            libdcgm.set({"down": None})
        assert answer.result() == [0, 1, 2]


@pytest.mark.parametrize("outage", ["down", "fail dcgmWatchFields"])
def test_a_call_gives_up_and_a_later_one_tries_again(libdcgm, outage):
    with dcgm.connect("stand-in", retry_for=0) as engine:
        watch = engine.watch([203], engine.group("job", [0]))
        libdcgm.set({outage: -1})
        libdcgm.restart()
        with pytest.raises(DcgmError):
            watch.latest()
        libdcgm.set({outage: None})
        assert watch.latest()[0].value == 87


def test_closing_after_the_connection_is_lost_is_quiet_and_does_not_reconnect(libdcgm):
    with dcgm.connect("stand-in") as engine, engine.group("job", [0]) as group, engine.watch([150], group):
        libdcgm.set({"down": 1})
    assert len(libdcgm.calls("connect")) == 1


def test_a_forked_child_can_neither_use_nor_free_the_parents_engine(libdcgm):
    code = """
import os, sys
with dcgm.connect("stand-in") as engine, engine.group("job", [0]):
    if os.fork() == 0:
        try:
            engine.gpu_ids()
        except dcgm.DcgmError as error:
            print(error)
        sys.exit()
    os.wait()
"""
    assert "before a fork" in python(code)
    assert len(libdcgm.calls("dcgmGroupDestroy")) == len(libdcgm.calls("dcgmDisconnect")) == 1


def test_modules_are_listed_and_denylisted(engine):
    engine.denylist("profiling")
    modules = engine.modules()
    assert [modules[name] for name in ("core", "profiling", "diag")] == ["loaded", "denylisted", "not_loaded"]
    assert modules["11"] == "not_loaded"  # One that a later release might add.
    with pytest.raises(DcgmError, match="In use"):
        engine.denylist("core")


def test_the_host_engine_tells_its_own_usage(engine, libdcgm):
    libdcgm.set({"memory bytesUsed": 5 * 2**30, "cpu total": 0.75, "cpu user": 0.5, "cpu kernel": 0.25})
    assert engine.usage() == dcgm.EngineUsage(memory=5 * 2**30, cpu=0.75, cpu_user=0.5, cpu_system=0.25)
    with pytest.raises(DcgmError, match="-14"):
        engine.usage(wait=False)


def test_profiling_is_paused_for_a_block_or_until_resumed(engine):
    watch = engine.watch([1002])
    with pytest.raises(KeyError), engine.pause_profiling():
        assert watch.latest()[0].value is None
        raise KeyError
    assert watch.latest()[0].value == 0.75
    engine.pause_profiling()
    assert watch.latest()[0].value is None
    engine.resume_profiling()
    assert watch.latest()[0].value == 0.75


def test_telemetry_is_paused_for_a_block(engine):
    with engine.pause_telemetry():
        assert engine.modules()["core"] == "paused"
    assert engine.modules()["core"] == "loaded"
