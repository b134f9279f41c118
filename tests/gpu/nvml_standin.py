"""A machine with GPUs, for programs that a test starts: stand-ins for the driver's two libraries.

The unchanged `pynvml` finds them through `environ()`. The scenario is a file, so the test, or the program
itself through `attach()`, can change it at any time. Values are in the units of `instrument.gpu`, with
clocks in MHz. `None` is "not supported", and `Error(code)` any other failure.
"""

import contextlib
import ctypes
import mmap
import os
import pickle
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple
from uuid import NAMESPACE_OID, UUID, uuid5

MiB, GiB = 2**20, 2**30
_HERE = Path(__file__).parent
_SCALE = {"utilization": 100, "energy": 1000, "power": 1000, "power_limit": 1000}
_LONGEST_HISTORY = 200
H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "memory_total": 80 * GiB,
    "power": 70,
    "power_limit": 700,
    "power_window": 1,
    "energy_step": 0.1,
}
"""For `add_gpu`: `nvmlDeviceGetPowerUsage` is the mean of a second, and the energy counter moves in steps."""
CONTAINER = ["unshare", "-rpf", "--mount-proc", "--kill-child"]
"""Goes before a command, to give it pids of its own."""
PATIENT = "from instrument.gpu import _bounded; _bounded.PATIENCE = _bounded.SAVED = _bounded.SHARE = 30\n"
"""For a program whose edges must be read, however loaded the machine is."""


class Error(NamedTuple):
    code: int


NO_PERMISSION, DRIVER_NOT_LOADED, LOST, VERSION_MISMATCH, NOT_READY = map(Error, (4, 9, 15, 18, 27))


def build(folder, header):
    """Compile the libraries into `folder`, and an older driver's into `folder/old`."""
    (folder / "old").mkdir()
    for source, library, flags in (
        ("nvml_standin.c", "libnvidia-ml.so.1", []),
        ("nvml_standin.c", "old/libnvidia-ml.so.1", ["-DOLD_DRIVER"]),
        ("cuda_standin.c", "libcuda.so.1", []),
    ):
        # The warning about prototypes catches a function that the header does not declare.
        strict = ["-Wall", "-Werror", *(["-Wmissing-prototypes"] if "nvml" in source else [])]
        shared = ["-shared", "-fPIC", f"-Wl,-soname,{Path(library).name}", f"-I{header.parent}"]
        subprocess.run(["cc", *shared, *strict, *flags, _HERE / source, "-o", folder / library], check=True)
    return folder


def attach():
    """In a program started with `environ()`: the machine that it runs on."""
    return Machine(Path(os.environ["NVML_STANDIN_SCENARIO"]).parent)


def _node(device):
    """A device is a GPU's index, or (that index, a MIG instance's slot)."""
    return 100 * (device + 1) if isinstance(device, int) else 100 * (device[0] + 1) + device[1] + 1


class Machine:
    def __init__(self, folder, libraries=None):
        self.folder, self.libraries = folder, libraries
        self._mappings, self._visible = [], None
        if libraries is not None:
            (folder / "dev").mkdir(parents=True)
            self.driver(init=folder / "starts", count=0, driver_version="570.86.15", cuda_version=12080)

    def environ(self, old_driver=False):
        """What to add to a program's environment."""
        libraries = [self.libraries / "old"] * old_driver + [self.libraries]
        return {
            "NVML_STANDIN_SCENARIO": str(self.folder / "scenario"),
            "LD_LIBRARY_PATH": _in_front("LD_LIBRARY_PATH", *libraries),
            "PYTHONPATH": _in_front("PYTHONPATH", _HERE.parent.parent),
        }

    def run(self, code, *, container=False, old_driver=False, **variables):
        """Run Python code, in which `gpu` is `instrument.gpu` and `machine` is this. Gives its output.

        It must succeed and keep stderr empty. With `container`, it has a pid namespace of its own.
        """
        prelude = (
            "import os, sys, time; from instrument import gpu; "
            "from tests.gpu.nvml_standin import *; machine = attach()\n"
        )
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_", "INSTRUMENT_GPU"))}
        wrapper = CONTAINER if container else []
        done = subprocess.run(
            [*wrapper, sys.executable, "-c", prelude + textwrap.dedent(code)],
            env={**inherited, **self.environ(old_driver), **variables},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (done.returncode, done.stderr) == (0, ""), f"{done.stdout}{done.stderr}"
        return done.stdout

    def driver(self, **values):
        """`slow=S` makes every call take that many seconds, and `slow_init` or `slow_processes` those calls only.

        With `spins=1` they take that time on a CPU, as the real energy counter does.

        `sandbox=PID` lists all who `use` a device under that one pid, with the sum of their memory, as under gVisor.
        """
        with self._editing() as nodes:
            nodes.setdefault(0, {}).update(values)

    def add_gpu(self, **values):
        """Add an idle GPU that supports everything but MIG. Gives its index."""
        with self._editing() as nodes:
            index = nodes[0]["count"]
            nodes[0]["count"] += 1
        healthy = {
            "uuid": self.uuid(index),
            "name": "NVIDIA A100-SXM4-40GB",
            "minor": index,
            "pci_bus_id": f"00000000:{index + 1:02X}:00.0",
            "memory_total": 40 * GiB,
            "memory_reserved": 500 * MiB,
            "memory_used": 0,
            "utilization": 0,
            "power": 50,
            "power_limit": 400,
            "energy": 1000,
            "temperature": 35,
            "sm_clock": 1410,
            "memory_clock": 1215,
            "throttle_reasons": 0,
            "processes": {},
        }
        self.set(index, **{**healthy, **values})
        return index

    def add_instance(self, index, slot, **values):
        """Put a GPU in MIG mode and give it an instance. Gives the pair that names the instance."""
        self.set(index, mig_mode=1, mig_mode_pending=1, utilization=None)
        healthy = {
            "uuid": self.uuid((index, slot)),
            "name": "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
            "memory_total": 5 * GiB,
            "memory_used": 0,
            "gpu_instance": 7 + slot,
            "compute_instance": 0,
            "processes": {},
        }
        self.set((index, slot), **{**healthy, **values})
        return index, slot

    def set(self, device, **values):
        """Change a device. `fault=LOST` fails every call on it. `processes` maps pids to bytes.

        The energy counter runs on at the rate of `power`; `energy=` moves it, or takes it away.
        """
        with self._editing() as nodes:
            node, now = nodes.setdefault(_node(device), {}), time.monotonic()
            node.update(values)
            if "power" in values:
                _draw(node, now, _rate(node))
            if _is_number(values.get("energy")):
                node["energy"] -= _drawn(node, now)

    def launch(self, device, seconds):
        """Queue a kernel, which draws the device's `power_limit` while it runs. Gives the monotonic time of its end."""
        with self._editing() as nodes:
            node = nodes[_node(device)]
            start = max(time.monotonic(), node.get("busy_until", 0))
            _draw(node, start, node["power_limit"])
            _draw(node, start + seconds, _rate(node))
            node["busy_until"] = start + seconds
        return start + seconds

    def uuid(self, device):
        return f"{'GPU' if isinstance(device, int) else 'MIG'}-{uuid5(NAMESPACE_OID, str(device))}"

    def starts(self):
        """The pid of each start of NVML so far."""
        log = self.folder / "starts"
        return [int(pid) for pid in log.read_text().split()] if log.exists() else []

    def start_cuda(self, *devices):
        """In a program: start CUDA with these devices in this order, and no context."""
        self._visible = devices
        packed = b"".join(UUID(self.uuid(device)[4:]).bytes for device in devices)
        ctypes.CDLL("libcuda.so.1").standin_start(packed, len(devices))
        self._map("nvidiactl")

    def use(self, device, memory, *, listed_as=None, primary=True):
        """In a program: hold a context on `device`, with this much memory in all.

        NVML lists the process under its pid, or under `listed_as`, as it does in a container.
        """
        if self._visible is None:
            self.start_cuda(device)
        ctypes.CDLL("libcuda.so.1").standin_create_context(self._visible.index(device), primary)
        with self._editing() as nodes:
            for node in {_node(device), _node(device) // 100 * 100}:
                listed = nodes[node]["processes"]
                if isinstance(listed, dict):
                    if sandbox := nodes[0].get("sandbox"):
                        nodes[node].setdefault("_held", {})[os.getpid()] = memory
                        listed[sandbox] = sum(nodes[node]["_held"].values())
                    else:
                        listed[listed_as or os.getpid()] = memory
                    if _is_number(nodes[node]["memory_used"]):
                        nodes[node]["memory_used"] = sum(size or 0 for size in listed.values())
            minor = nodes[_node(device) // 100 * 100]["minor"]
        self._map(f"nvidia{minor}")
        self._map("nvidia-uvm")

    def release(self, device):
        """In a program that is about to exit: the driver frees its memory."""
        self.use(device, 0)
        with self._editing() as nodes:
            node = nodes[_node(device)]
            node["processes"] = {pid: size for pid, size in node["processes"].items() if size != 0}

    def _map(self, name):
        """Leave the trace in /proc/<pid>/maps that the driver's device file would."""
        with open(self.folder / "dev" / name, "a+b") as file:
            file.truncate(mmap.PAGESIZE)
            self._mappings.append(mmap.mmap(file.fileno(), mmap.PAGESIZE))

    @contextlib.contextmanager
    def _editing(self):
        import fcntl  # Not on Windows, where this module is imported and its tests are skipped.

        with open(self.folder / "state", "a+b") as state:
            fcntl.flock(state, fcntl.LOCK_EX)
            state.seek(0)
            saved = state.read()
            nodes = pickle.loads(saved) if saved else {}
            yield nodes
            state.truncate(0)
            state.write(pickle.dumps(nodes))
            lines = [
                b"%d.%s=%s\n" % (number, key.encode(), _encode(node, key))
                for number, node in nodes.items()
                for key in node
                if node[key] is not None and not key.startswith("_")
            ]
            (self.folder / "next").write_bytes(b"".join(lines))
            os.replace(self.folder / "next", self.folder / "scenario")


def _in_front(variable, *paths):
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def _is_number(value):
    return isinstance(value, int | float)


def _rate(node):
    return node["power"] if _is_number(node.get("power")) else 0


def _drawn(node, moment):
    since, watts, joules = next((each for each in reversed(node.get("history", ())) if each[0] <= moment), (0, 0, 0))
    return joules + watts * (moment - since)


def _draw(node, since, watts):
    """From this time on, the device draws this much."""
    earlier = [each for each in node.get("history", ()) if each[0] < since]
    node["history"] = [*earlier[-_LONGEST_HISTORY:], (since, watts, _drawn(node, since))]


def _encode(node, key):
    value = node[key]
    if isinstance(value, Error):
        value = f"!{value.code}"
    elif isinstance(value, dict):
        value = " ".join(f"{pid}:{2**64 - 1 if size is None else size}" for pid, size in value.items())
    elif key == "history":
        value = " ".join(f"{since:.6f}:{watts * 1000}:{joules * 1000:.2f}" for since, watts, joules in value)
    elif key in _SCALE:
        value = round(value * _SCALE[key])
    return value if isinstance(value, bytes) else str(value).encode()
