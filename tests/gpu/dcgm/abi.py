"""Figures of DCGM's binary interface: from ctypes, from a C compiler, and from the table in abi.json.

DCGM's headers are in no package registry, so the table keeps what the compiler said about them on
x86-64 Linux, and for which releases. To write it again, give one folder of headers per release, oldest
first, each named for its release and holding dcgmlib/*.h and sdk/nvidia/nvml/*.h of NVIDIA/DCGM:

    python -m tests.gpu.dcgm.abi HEADERS/3.0.4 ... HEADERS/4.6.0

A type is a letter and a size in bytes: `i` signed, `u` unsigned, `f` real, `c` char, `s` an array,
structure or union, and `*` before what it points to.
"""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from instrument.gpu.dcgm import _abi

TABLE = Path(__file__).with_name("abi.json")
HEADERS = '#include <stdbool.h>\n#include "dcgm_agent.h"\n#include "dcgm_fields.h"\n#include "dcgm_test_apis.h"\n'

STRUCTS = {
    struct.__name__: struct
    for name, value in vars(_abi).items()
    for struct in (value if isinstance(value, tuple) else (value,))
    if not name.startswith("_") and isinstance(struct, type) and struct.__name__.startswith("dcgm")
}

# Each of our names for an enumeration's members, with the C name that it stands for.
ENUMERATIONS = {
    "ENTITY_KINDS": ("DCGM_FE_", "NONE GPU VGPU SWITCH GPU_I GPU_CI LINK CPU CPU_CORE CONNECTX"),
    "GPU_STATUSES": ("DcgmEntityStatus", "Unknown Ok Unsupported Inaccessible Lost Fake Disabled Detached"),
    "LINK_STATES": ("DcgmNvLinkLinkState", "NotSupported Disabled Down Up"),
    "PEER_STATUSES": (
        "DcgmNvLinkP2pStatus",
        "OK ChipsetNotSupported GpuNotSupported TopologyNotSupported DisabledByRegKey NotSupported Unknown",
    ),
    "MODULES": (
        "DcgmModuleId",
        "Core NvSwitch VGPU Introspect Health Policy Config Diag Profiling Sysmon MnDiag",
    ),
    "MODULE_STATUSES": ("DcgmModuleStatus", "NotLoaded Denylisted Failed Loaded Unloaded Paused Reloadable"),
    "PCI_PATHS": ("DCGM_TOPOLOGY_", "BOARD SINGLE MULTIPLE HOSTBRIDGE CPU SYSTEM"),
}


def _type(ctype):
    if ctype is ctypes.c_void_p:
        return "*s"
    if ctype is ctypes.c_char_p:
        return "*c1"
    if issubclass(ctype, ctypes._Pointer):
        target = _type(ctype._type_)
        return "*s" if target[0] == "s" else "*" + target
    if not issubclass(ctype, ctypes._SimpleCData):
        letter = "s"
    else:
        letter = {"c": "c", "d": "f"}.get(ctype._type_, "u" if ctype._type_.isupper() else "i")
    return f"{letter}{ctypes.sizeof(ctype)}"


def _members(ctype, path="", offset=0):
    if path:
        yield path, f"{_type(ctype)} at {offset}"
    if issubclass(ctype, ctypes.Array) and ctype._type_ is not ctypes.c_char:
        yield from _members(ctype._type_, f"{path}[0]", offset)
    for name, member in getattr(ctype, "_fields_", ()):
        yield from _members(member, f"{path}.{name}".lstrip("."), offset + getattr(ctype, name).offset)


def ours():
    """What instrument.gpu.dcgm believes, by C name."""
    figures = {}
    for name, struct in STRUCTS.items():
        figures[name] = {"size": ctypes.sizeof(struct), "members": dict(_members(struct))}
        if hasattr(struct, "VERSION"):
            figures[name]["version"] = struct.VERSION
    for name, types in _abi.FUNCTIONS.items():
        figures[name] = {"signature": " ".join(map(_type, types))}
    for name, value in vars(_abi).items():
        if name.isupper() and isinstance(value, int):
            figures[f"DCGM_{name}"] = {"value": value}
    for name, (prefix, members) in ENUMERATIONS.items():
        for index, (_, member) in enumerate(zip(getattr(_abi, name), members.split(), strict=True)):
            figures[prefix + member] = {"value": 1 << index if name == "PCI_PATHS" else index}
    for links in (1, 2, 18, 19, 36):
        figures[f"DCGM_TOPOLOGY_NVLINK{links}"] = {"value": 1 << (7 + links)}
    return figures


_PRELUDE = r"""
#include <stddef.h>
#include <stdio.h>
#define LETTER(x) _Generic((x), char: "c", double: "f", short: "i", int: "i", long: "i", long long: "i", \
    unsigned char: "u", unsigned short: "u", unsigned: "u", unsigned long: "u", unsigned long long: "u", \
    default: "s")
#define TYPE(x) printf("%s%zu ", LETTER(x), sizeof(x))
#define POINTER(x) (*LETTER(*(x)) == 's' ? printf("*s ") : (printf("*"), TYPE(*(x))))
"""


def measure(source, include, wanted):
    """The compiler's figures for those of `wanted` that the C text `source` declares."""
    with tempfile.TemporaryDirectory() as folder:
        folder = Path(folder)
        (folder / "source.c").write_text(source)

        def gcc(*arguments):
            command = ["gcc", "-w", "-I", include, *arguments]
            return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

        words = set(re.findall(r"\w+", gcc("-E", "-dD", "source.c")))
        gcc("-fsyntax-only", "-aux-info", "prototypes", "source.c")
        prototypes = {
            name: [result, *(each for each in arguments.split(", ") if each != "void")]
            for result, name, arguments in re.findall(
                r"\*/ extern (.*?)(\w+) \((.*?)\);", (folder / "prototypes").read_text()
            )
        }
        questions = [
            (name, key, code)
            for name, figure in wanted.items()
            if name in words
            for key, code in _questions(name, figure, prototypes)
        ]
        body = "".join(f'{{ {code}; puts(""); }}\n' for _, _, code in questions)
        (folder / "probe.c").write_text(f"{source}{_PRELUDE}int main(void) {{\n{body}}}\n")
        gcc("probe.c", "-o", "probe")
        answers = subprocess.check_output([folder / "probe"], text=True).splitlines()
    figures = {}
    for (name, key, _), answer in zip(questions, answers, strict=True):
        figure = figures.setdefault(name, {})
        if key.startswith("."):
            figure.setdefault("members", {})[key[1:]] = answer
        else:
            figure[key] = answer.strip() if key == "signature" else int(answer)
    return figures


def _questions(name, figure, prototypes):
    if "value" in figure:
        yield "value", f'printf("%lld", (long long)({name}))'
    if "signature" in figure:
        steps = []
        for declaration in prototypes[name]:
            macro = "POINTER" if re.search(r"\*|_p\b", declaration) else "TYPE"
            # A definition names its parameters, and a prototype does not.
            named = re.fullmatch(r"(.*[ *])(?!int$|char$|long$)([a-z_]+)", declaration)
            steps.append(f"{{ {named[1] if named else declaration} x = 0; {macro}(x); }}")
        yield "signature", " ".join(steps)
    if "size" in figure:
        yield "size", f'printf("%zu", sizeof({name}))'
        for path, member in figure["members"].items():
            show = f"{'POINTER' if member[0] == '*' else 'TYPE'}((({name} *)0)->{path})"
            yield f".{path}", f'{show}; printf("at %zu", offsetof({name}, {path}))'
    if "version" in figure:
        yield "version", f'printf("%u", {re.sub(r"_v(?=[0-9]+$)", "_version", name)})'


def table():
    """The recorded figures, and beside them the first and last release that declared each."""
    recorded = json.loads(TABLE.read_text())["figures"]
    releases = {name: figure.pop("releases") for name, figure in recorded.items()}
    return recorded, releases


def _record(folders):
    figures, releases = {}, {}
    for folder in folders:
        for name, figure in measure(HEADERS, folder, ours()).items():
            if figures.setdefault(name, figure) != figure:
                sys.exit(f"{name} changed in {folder.name}: {figure}, was {figures[name]}")
            releases.setdefault(name, []).append(folder.name)
    dated = {name: {"releases": [seen[0], seen[-1]], **figures[name]} for name, seen in releases.items()}
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(dated[name])}" for name in sorted(dated))
    checked = json.dumps([folder.name for folder in folders])
    TABLE.write_text(f'{{"checked": {checked},\n "figures": {{\n{rows}\n}}}}\n')


def _check(folder):
    recorded, releases = table()
    measured = measure(HEADERS, folder, recorded)
    assert measured == {name: recorded[name] for name in measured}
    assert {name for name in recorded if releases[name] == releases["dcgmInit"]} <= set(measured)
    print(f"{len(measured)} figures agree")


if __name__ == "__main__":
    if sys.argv[1] == "--check":
        _check(Path(sys.argv[2]).resolve())
    else:
        _record([Path(argument).resolve() for argument in sys.argv[1:]])
