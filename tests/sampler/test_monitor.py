"""`ResourceMonitor`."""

import itertools
import json
import socket
from types import SimpleNamespace

import psutil
import pytest

import instrument
from instrument._kernel import host
from tests.jobs import MiB
from tests.sampler.programs import program


@pytest.mark.slow
def test_readings_bracket_the_block_and_match_the_kernel(job):
    code = """
        import json

        def kernel():
            ticks = open("/proc/stat").read().split()[1:5]
            user, nice, system, idle = (int(count) / os.sysconf("SC_CLK_TCK") for count in ticks)
            disks = [name for name in os.listdir("/sys/block") if os.path.exists(f"/sys/block/{name}/device")]
            written = sum(512 * int(open(f"/sys/block/{name}/stat").read().split()[6]) for name in disks)
            return {"cpu_user": user + nice, "cpu_idle": idle, **({"disk_write_bytes": written} if disks else {})}

        marks = [kernel()]
        with instrument.ResourceMonitor(interval="1h") as monitor:
            wait_for(readings)  # Already there, unless the machine is too busy for the sampler to start in time.
            marks.append(kernel())
            burn(0.3)
            with open("data", "wb", buffering=0) as file:
                file.write(hold(4))
                os.fsync(file.fileno())
            marks.append(kernel())
        assert isinstance(monitor, instrument.ResourceMonitor)
        print(json.dumps([*marks, kernel()]))
    """
    marks = json.loads(job.run(program(code)).stdout)
    first, last = job.load().readings
    assert (first.kind, first.host) == ("host", socket.gethostname())
    for name in marks[0]:
        steps = [marks[0][name], first.values[name], marks[1][name], marks[2][name], last.values[name], marks[3][name]]
        assert all(a <= b + 0.002 for a, b in itertools.pairwise(steps)), (name, steps)
    values = last.values
    spent = {name: values[name] - first.values[name] for name in ("cpu_user", "cpu_system", "cpu_idle")}
    assert spent["cpu_user"] + spent["cpu_system"] > 0.2
    assert "cpu_utilization" not in first.values and 0 < values["cpu_utilization"] <= 1
    assert (values["cpu_count"], values["interval"]) == (psutil.cpu_count(), 3600)
    assert (values["memory_total"], values["swap_total"]) == (psutil.virtual_memory().total, psutil.swap_memory().total)
    assert values["memory_used"] == values["memory_total"] - values["memory_available"] > 10 * MiB


@pytest.mark.parametrize(("hardware", "sent"), [({"eth0", "eth1"}, 30), (set(), 60)])
def test_network_bytes_are_counted_once_without_loopback_and_never_fall(monkeypatch, hardware, sent):
    def read(**counts):
        links = {name: SimpleNamespace(bytes_sent=count, bytes_recv=2 * count) for name, count in counts.items()}
        monkeypatch.setattr(psutil, "net_io_counters", lambda **options: links)
        return reader._read_network()

    monkeypatch.setattr(host, "_is_hardware", hardware.__contains__)
    reader = host.HostCounters()
    assert read(lo=1000, eth0=10, eth1=20, bond0=30) == {"network_sent_bytes": sent, "network_received_bytes": 2 * sent}
    assert read(lo=2000, eth0=15)["network_sent_bytes"] == sent + 5


@pytest.mark.slow
def test_stop_and_restart(job):
    code = """
        monitor = instrument.ResourceMonitor(0.02)
        monitor.stop()
        for _ in range(2):
            began = time.time_ns()
            monitor.start()
            monitor.start()
            wait_for(lambda: len(readings(since=began)) >= 3)
            monitor.stop()
            with monitored("stopped", interval=0.02):
                settled = wait_for_samples()[-1].time
                wait_for_samples(5)
            assert not readings(since=settled)
            assert "cpu_utilization" not in readings(since=began)[0].values
        monitor.stop()
    """
    assert {reading.values["interval"] for reading in job.record(program(code)).readings} == {0.02}


@pytest.mark.slow
def test_several_monitors_and_processes_give_one_series(job):
    code = """
        def next_intervals():
            now = time.time_ns()
            found = wait_for(lambda: len(found := readings(since=now)) >= 5 and found)
            gaps = [b.time - a.time for a, b in zip(found[1:], found[2:])]
            assert sum(gaps) / len(gaps) > 0.7e9 * found[-1].values["interval"]
            return {each.values["interval"] for each in found[1:]}

        with instrument.ResourceMonitor(0.1) as outer:
            with instrument.ResourceMonitor(0.05):
                assert next_intervals() == {0.05}
                if not os.fork():
                    outer.stop()  # The parent's, so this does nothing.
                    instrument.ResourceMonitor(0.03).start()
                    os._exit(next_intervals() != {0.03})
                assert os.wait()[1] == 0
            wait_for(lambda: readings()[-1].values["interval"] == 0.1)
            assert next_intervals() == {0.1}
    """
    job.record(program(code))


def test_a_monitor_samples_the_host_even_where_tasks_are_not_sampled(job):
    code = """
        with instrument.ResourceMonitor(), monitored("task"):
            wait_for(readings)
    """
    assert job.record(program(code), {"INSTRUMENT_SAMPLER": "off"}).samples() == []


def test_while_recording_is_off_a_monitor_does_nothing(job):
    code = """
        with instrument.ResourceMonitor():
            assert not samplers()
    """
    assert job.run(program(code), {"INSTRUMENT_ENABLED": "0"}).stderr == "" and not job.dir.exists()


@pytest.mark.parametrize("interval", [0, -1, float("nan"), "soon", None])
def test_a_bad_interval_is_refused_at_once(interval):
    with pytest.raises(ValueError, match="interval="):
        instrument.ResourceMonitor(interval)
