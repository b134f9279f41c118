"""`instrument watch`. Every test has the stand-in libdcgm, so none can reach a real host engine."""

import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.components.deadline import wait_until
from tests.components.network import loopback_only
from tests.components.prometheus import prometheus
from tests.gpu.dcgm import watching
from tests.gpu.dcgm.standin import FP64_BLANK, INT64_BLANK
from tests.gpu.dcgm.watching import metrics, run
from tests.missing import need_module

pytestmark = pytest.mark.usefixtures("libdcgm")

GiB = 2**30
POWER = ("hw_power_watts", "GPU-000")
HOST = ("system_memory_limit_bytes", None)


@pytest.fixture
def serve(tmp_path):
    need_module("opentelemetry.exporter.prometheus")
    return lambda *flags: watching.start(tmp_path / "log", "-p", "0", "-i", "0.05", *flags)


def of_gpu(found, uuid):
    return {
        (name, kind, unit): value
        for name, (kind, unit, points) in found.items()
        for attributes, value in points
        if attributes.get("hw.id") == uuid and attributes.get("hw.sensor_location") != "memory"
    }


def test_without_a_gpu_the_terminal_shows_the_host_and_nothing_else():
    # A reading that is late by a whole interval is followed at once by the next, which then has no CPU figure.
    done = run("--count", "2", "-i", "2000ms", env={"INSTRUMENT_GPU": "0"})
    assert (done.returncode, done.stderr) == (0, "")
    assert re.fullmatch(r"(\d\d:\d\d:\d\d  host  cpu \d+%  memory [\d.]+ GiB  total [\d.]+ GiB\n){2}", done.stdout)


def test_the_terminal_shows_the_chosen_fields_and_the_log_goes_to_its_file(libdcgm, tmp_path):
    log = tmp_path / "watch.log"
    done = run("-e", "-f", "155, 230,1002,50", "--count", "1", "--log-file", log, "--log-level", "4")
    assert (done.returncode, done.stderr) == (0, "")
    assert [line[10:] for line in done.stdout.splitlines()[1:]] == [
        "gpu0  power 312 W  xid_errors 79  sm_active 0.75",
        "gpu1  power 70 W",
    ]
    assert "WARNING field 50 (name) is not a number" in log.read_text()
    assert re.search(r"DEBUG hw.power .*GPU-000.* = 312.5", log.read_text())
    assert libdcgm.calls("watch")[0].startswith("watch every=5000000 ")
    assert libdcgm.calls("dcgmStopEmbedded") == ["dcgmStopEmbedded left=0"]


@pytest.mark.parametrize(
    ("flags", "variable", "address"),
    [
        (["--source", "dcgm"], "", "localhost"),
        ([], " node1 ", "node1"),
        (["-n", "node2:7"], "node1", "node2:7"),
    ],
)
def test_the_host_engine_is_the_flag_else_the_variable_else_localhost(libdcgm, flags, variable, address):
    done = run(*flags, "--count", "1", "-i", "0.01", "--log-level", "WaRnInG", env={"DCGM_HOSTNAME": variable})
    assert "gpu0  busy 87%" in done.stdout
    assert [line.split()[1] for line in libdcgm.calls("connect")] == [address]


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_otlp_gets_host_and_dcgm_readings_in_the_conventions_units(protocol, receiver):
    if protocol == "grpc":
        need_module("opentelemetry.exporter.otlp.proto.grpc")
    done = run("-n", "node1", "--count", "1", env=receiver.environ(protocol) | {"OTEL_SERVICE_NAME": "fleet"})
    assert (done.returncode, done.stdout, len(receiver.requests)) == (0, "", 1)
    resource = receiver.metrics[0].resource
    assert (resource["service.name"], resource["host.name"]) == ("fleet", socket.gethostname())
    found = metrics(receiver.requests[0])
    assert of_gpu(found, "GPU-000") == {
        ("hw.gpu.utilization", "gauge", "1"): 0.87,
        ("hw.gpu.memory.usage", "updowncounter", "By"): GiB,
        ("hw.gpu.memory.limit", "updowncounter", "By"): 80 * GiB,
        ("hw.power", "gauge", "W"): 312.5,
        ("hw.energy", "counter", "J"): 9000.5,
        ("hw.temperature", "gauge", "Cel"): 61,
        ("instrument.gpu.clock", "gauge", "Hz"): 1.98e9,
        ("dcgm.xid_errors", "gauge", ""): 79,
        ("dcgm.uncorrectable_remapped_rows", "gauge", ""): 17,
    }
    assert found["hw.energy"][2][0][0] == {
        "hw.id": "GPU-000",
        "hw.name": "gpu0",
        "hw.type": "gpu",
        "hw.model": "NVIDIA H100",
        "server.address": "node1",
    }

    def total(name):
        return sum(value for _, value in found[name][2])

    assert total("system.memory.usage") == total("system.memory.limit") == psutil.virtual_memory().total
    assert total("system.cpu.utilization") == pytest.approx(1)
    assert found["system.cpu.time"][:2] == ("counter", "s")
    assert 0 < total("system.cpu.time") <= sum(psutil.cpu_times())


def test_otlp_gets_nvml_readings_under_the_same_names(machine, libdcgm, receiver):
    machine.add_gpu(utilization=0.5, power=120, energy=None, temperature=48, sm_clock=None, memory_clock=None)
    instance = machine.add_instance(machine.add_gpu(), 1, memory_used=GiB)
    assert run("--count", "1", env=receiver.environ() | machine.environ()).returncode == 0
    found = metrics(receiver.requests[0])
    assert of_gpu(found, machine.uuid(0)) == {
        ("hw.gpu.utilization", "gauge", "1"): 0.5,
        ("hw.gpu.memory.usage", "updowncounter", "By"): 0,
        ("hw.gpu.memory.limit", "updowncounter", "By"): 40 * GiB,
        ("hw.power", "gauge", "W"): 120,
        ("hw.temperature", "gauge", "Cel"): 48,
    }
    assert of_gpu(found, machine.uuid(instance)) == {
        ("hw.gpu.memory.usage", "updowncounter", "By"): GiB,
        ("hw.gpu.memory.limit", "updowncounter", "By"): 5 * GiB,
    }
    assert libdcgm.calls() == []


@pytest.mark.slow
def test_a_collector_that_never_answers_stops_neither_the_terminal_nor_the_exit():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600000",
            "OTEL_EXPORTER_OTLP_HEADERS": "Bearer s3cret",
        }
        done = run("--to", "otlp", "--to", "terminal", "--count", "3", "-i", "0.01", env=variables)
    assert (done.returncode, done.stdout.count("host")) == (0, 3)
    assert "has not taken the last reading" in done.stderr
    assert "s3cret" not in done.stderr


def test_nothing_is_published_for_a_value_that_is_missing_blank_or_out_of_range(libdcgm, serve):
    with serve("-e", "-f", "155,156,203,1002,150") as watcher:
        assert len([key for key in watcher.scrape_until(lambda found: POWER in found) if "GPU-000" in key]) == 5
        libdcgm.set(
            {
                "value 1 0 155": FP64_BLANK,
                "value 1 0 156": INT64_BLANK,
                "value 1 0 203": None,
                "value 1 0 1002": 3e4,
            }
        )
        watcher.scrape_until(
            lambda found: [name for name, gpu in found if gpu == "GPU-000"] == ["hw_temperature_celsius"]
        )


def test_an_outage_of_dcgm_leaves_a_gap_and_one_warning(libdcgm, serve):
    with serve("-n", "stand-in") as watcher:
        watcher.scrape_until(lambda found: POWER in found)
        libdcgm.set({"down": 1})
        watcher.scrape_until(lambda found: POWER not in found and HOST in found)
        wait_until(lambda: len(libdcgm.calls("connect")) > 3, "attempts to reconnect")
        libdcgm.set({"down": None, "value 1 0 155": 99.0})
        watcher.scrape_until(lambda found: found.get(POWER) == 99)
    assert watcher.log().count("WARNING") == watcher.log().count("DCGM answers again") == 1


@pytest.mark.slow
def test_old_values_are_not_published_as_new(libdcgm, serve):
    with serve("-e") as watcher:
        watcher.scrape_until(lambda found: POWER in found)
        libdcgm.set({"frozen": 1_700_000_000_000_000})
        watcher.scrape_until(lambda found: POWER not in found and ("dcgm_xid_errors", "GPU-000") in found)
        libdcgm.set({"hang dcgmUpdateAllFields": 1})
        watcher.scrape_until(lambda found: HOST not in found)
        assert watcher.stop(signal.SIGTERM) == 0
    assert "a reading has not returned" in watcher.log()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_on_loopback_and_a_signal_stops_it_cleanly(libdcgm, serve, number):
    with serve("-n", "stand-in", "-i", "3600") as watcher, ThreadPoolExecutor(4) as pool:
        watcher.scrape_until(lambda found: POWER in found)
        assert set(pool.map(lambda _: watcher.scrape().get(POWER), range(12))) == {312.5}
        sockets = psutil.Process(watcher.process.pid).net_connections()
        assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
        assert watcher.stop(number) == 0
    assert len(watcher.log().splitlines()) == 1
    assert libdcgm.calls()[-2:] == ["dcgmDisconnect left=0", "dcgmShutdown"]


def test_a_closed_pipe_ends_it_quietly():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*watching.COMMAND, "-i", "0.01"], env=watching.environ(), **pipes) as process:
        assert b"host" in process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["-n", "node", "-e"], {}, "not allowed with"),
        (["-i", "0"], {}, "expected from 1 ms"),
        (["-p", "70000"], {}, "expected a port"),
        (["-f", "150,power"], {}, "expected field ids"),
        (["--log-level", "5"], {}, "or 0 to 4"),
        (["--log-file", "/dev/null/log"], {}, "Choose another --log-file"),
        (["--source", "nvml", "-e"], {}, "are for DCGM"),
        (["--source", "nvml"], {"INSTRUMENT_GPU": "0"}, "cannot read GPUs"),
        (["-e", "-f", "9999"], {}, "DCGM has no field 9999"),
        (["-e"], {"INSTRUMENT_DCGM_LIBRARY": "/dev/null/libdcgm.so"}, "Install DCGM"),
        (["--to", "otlp"], {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "Use http/protobuf or grpc"),
    ],
)
def test_a_mistake_is_told_with_its_remedy(flags, variables, message):
    done = run(*flags, "--count", "1", env=variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr.splitlines()[-1]


def test_as_many_fields_as_the_flag_takes_fit_into_one_group(libdcgm):
    ids = range(2000, 2126)
    libdcgm.set({f"field {each}": f"field_{each}" for each in ids} | {f"meta {each} fieldType": "i" for each in ids})
    most, more = (run("-e", "-f", ",".join(map(str, ids[:count])), "--count", "1") for count in (125, 126))
    assert (most.returncode, more.returncode) == (0, 2) and "at most 125" in more.stderr


def test_a_port_that_is_taken_is_told():
    need_module("opentelemetry.exporter.prometheus")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = run(env={"OTEL_METRICS_EXPORTER": "prometheus", "OTEL_EXPORTER_PROMETHEUS_PORT": port})
    assert done.returncode == 2
    assert re.fullmatch(rf".*cannot listen on 127.0.0.1:{port}: .*--publish-port.*\n", done.stderr)


@pytest.mark.component
def test_a_real_prometheus_scrapes_it():
    need_module("opentelemetry.exporter.prometheus")
    with loopback_only() as network:
        port = network.free_port()
        flags = ["-e", "-i", "0.5", "-p", str(port), "-t", "127.0.0.1"]
        network.start([*watching.COMMAND, *flags], env=watching.environ())
        with prometheus(network, port) as server:
            power = server.wait_for("hw_power_watts")
            assert {each.labels["hw_id"]: each.value for each in power} == {"GPU-000": 312.5, "GPU-111": 70}
            assert [each.value for each in server.query("hw_energy_joules_total")] == [9000.5]
            assert [each.value for each in server.query("dcgm_xid_errors")] == [79]
            assert server.query("sum(system_memory_usage_bytes)")[0].value == psutil.virtual_memory().total


@pytest.mark.slow
def test_a_timeout_of_1000_or_more_is_in_milliseconds_as_in_export(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "1000",
        }
        with watching.start(tmp_path / "log", env=variables) as watcher:
            wait_until(lambda: "did not answer within 1 s" in watcher.log(), watcher.log, 30)


@pytest.mark.slow
def test_watch_and_export_mean_the_same_by_the_hosts_metrics(job, receiver):
    def received():
        memory = {p.attributes["system.memory.state"]: p.value for p in receiver.points("system.memory.usage")}
        shares = {p.attributes["cpu.mode"]: p.value for p in receiver.points("system.cpu.utilization")}
        assert sum(memory.values()) == psutil.virtual_memory().total
        assert sum(shares.values()) == pytest.approx(1)
        resource = receiver.points("system.memory.usage")[0].resource
        temporality = {m.name: m.sum.aggregation_temporality for m in receiver.metrics}["system.cpu.time"]
        receiver.requests.clear()
        return set(memory), set(shares), temporality, resource["team"], resource["telemetry.sdk.name"]

    variables = receiver.environ() | {
        "OTEL_RESOURCE_ATTRIBUTES": "team=a%20b",
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta",
        "OTEL_METRIC_EXPORT_INTERVAL": "50",
    }
    job.record("with instrument.ResourceMonitor(0.1):\n    wait_for(lambda: instrument.load().readings[2:])", variables)
    job.wait_until_quiet()
    exported = received()
    assert run("--count", "2", env=variables).returncode == 0
    assert received() == exported


def test_prometheus_gets_totals_whatever_the_temporality(tmp_path):
    need_module("opentelemetry.exporter.prometheus")
    variables = {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"}
    with watching.start(tmp_path / "log", "-e", "-p", "0", "-i", "0.05", env=variables) as watcher:
        assert watcher.scrape_until(lambda found: POWER in found)["hw_energy_joules_total", "GPU-000"] == 9000.5
