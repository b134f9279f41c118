"""Builds the stand-in libdcgm and writes its scenario.

The scenario's keys, where KIND is DCGM's number for a kind of entity:

    entities KIND, unsupported KIND, unhealthy    lists of ids
    attributes GPU MEMBER, topology GPU MEMBER    a member of that C structure, by its path
    nvlinks MEMBER, peers MEMBER, memory MEMBER, cpu MEMBER, meta FIELD MEMBER, format FIELD MEMBER
    field FIELD                                   its tag
    value KIND ENTITY FIELD                       its value; without one there is no data
    frozen                                        the time of every value, in microseconds
    generation                                    a change is a restart of the host engine
    down                                          no host engine
    fail FUNCTION, hang FUNCTION                  returns this status; blocks until the key is gone
"""

import json
import shutil
import subprocess
from pathlib import Path

from tests.gpu.dcgm import abi
from tests.missing import missing

SOURCE = Path(__file__).with_name("libdcgm.c")
INT32_BLANK, INT64_BLANK, FP64_BLANK = 0x7FFFFFF0, 0x7FFFFFFFFFFFFFF0, 2.0**47

# Id: tag, type, unit, and GPU 0's value.
FIELDS = {
    4: ("device_count", "i", "", 3),
    50: ("name", "s", "", "NVIDIA H100"),
    54: ("uuid", "s", "", "GPU-000"),
    100: ("sm_clock", "i", "", 1980),
    130: ("supported_clocks", "b", "", "blob"),
    140: ("memory_temp", "i", "C", 70),
    150: ("gpu_temp", "i", " C", 61),
    155: ("power_usage", "d", " W", 312.5),
    156: ("total_energy_consumption", "i", " mJ", 9_000_500),
    200: ("pcie_tx_throughput", "i", "KB/s", INT64_BLANK + 2),  # "Not supported", on every GPU.
    203: ("gpu_utilization", "i", "", 87),
    230: ("xid_errors", "i", "", 79),
    250: ("fb_total", "i", "", 81920),
    252: ("fb_used", "i", "", 1024),
    393: ("uncorrectable_remapped_rows", "i", "", 17),
    1002: ("sm_active", "d", "", 0.75),
}


def _scenario():
    keys = {
        "generation": 1,
        "entities 1": "0 1 2",
        "unsupported 1": "2",
        "entities 3": "7",
        "entities 4": "0 1",
    }
    for gpu in range(3):
        keys[f"attributes {gpu} identifiers.uuid"] = f"GPU-{gpu}{gpu}{gpu}"
        keys[f"attributes {gpu} identifiers.deviceName"] = "NVIDIA H100"
    for field, (tag, letter, unit, value) in FIELDS.items():
        keys[f"field {field}"] = tag
        keys[f"meta {field} fieldType"] = letter
        keys[f"meta {field} scope"] = keys[f"meta {field} entityLevel"] = int(field != 4)
        keys[f"format {field} unit"] = unit
        keys[f"value 1 0 {field}"] = value
    return keys | {
        "value 1 1 54": "GPU-111",
        "value 1 1 50": "NVIDIA H100",
        "value 1 1 150": 35,
        "value 1 1 155": 70.0,
    }


def write_layout(folder):
    rows = []
    for name, figure in abi.table()[0].items():
        if "size" in figure:
            rows.append((name, "", "s", figure["size"], figure.get("version", 0)))
            for path, member in figure["members"].items():
                kind, offset = member.split(" at ")
                kind = "u8" if kind.startswith("*") else kind
                rows.append((name, path, kind[0], kind[1:], offset))
    (folder / "layout.h").write_text(
        "".join(f"{{{json.dumps(a)}, {json.dumps(b)}, '{c}', {d}, {e}}},\n" for a, b, c, d, e in rows)
    )


def need_compiler():
    if not shutil.which("gcc"):
        missing("gcc is not installed")


def build(folder, release):
    need_compiler()
    write_layout(folder)
    library = folder / f"libdcgm-{release}.so"
    flags = [
        "-shared",
        "-fPIC",
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        f"-DRELEASE={release}",
    ]
    subprocess.run(["gcc", *flags, "-I", folder, SOURCE, "-o", library], check=True)
    return library


class StandIn:
    def __init__(self, library, folder):
        # A copy of its own is loaded apart from the others, so each test starts with a fresh engine.
        folder.mkdir()
        self.library = Path(shutil.copy(library, folder / "libdcgm.so.4"))
        self._scenario, self._calls = folder / "scenario", folder / "calls"
        self._calls.touch()
        self._keys = {}
        self.set(_scenario())
        self.environ = {
            "INSTRUMENT_DCGM_LIBRARY": str(self.library),
            "DCGM_STANDIN_SCENARIO": str(self._scenario),
            "DCGM_STANDIN_CALLS": str(self._calls),
        }

    def set(self, keys):
        """Changes the scenario at once, also under a running program. None takes a key away."""
        self._keys = {key: value for key, value in (self._keys | keys).items() if value is not None}
        draft = self._scenario.with_suffix(".new")
        text = "".join(f"{key}\t{value}\n" for key, value in self._keys.items())
        draft.write_bytes(text.encode(errors="surrogateescape"))
        draft.replace(self._scenario)

    def members(self, topic, members):
        self.set({f"{topic} {path}": value for path, value in members.items()})

    def restart(self):
        self.set({"generation": self._keys["generation"] + 1})

    def calls(self, prefix=""):
        return [line for line in self._calls.read_text().splitlines() if line.startswith(prefix)]
