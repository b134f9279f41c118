"""Compiles the hot path where it can. The same files run as plain Python where it cannot."""

import os
import platform
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

COMPILED = [
    "instrument._capture.core.hot",
    "instrument._recording.scan.open_spans",
    "instrument._recording.scan.scanner",
    "instrument._recording.scan.totals",
    "instrument._views.layout.lanes",
    "instrument._capture.task",
    "instrument._capture.usage.edges",
    "instrument._capture.usage.totals",
    "instrument._capture.usage.threads",
    "instrument._control.board",
    "instrument._kernel.own",
    "instrument.integrations.dask._try",
]
OPTIMIZE = [] if "-O0" in os.environ.get("CFLAGS", "").split() else ["-O2"]
STACK_READER = Extension(
    "instrument._remote.frames",
    sorted(map(str, Path("instrument/_remote").glob("*.c"))),
    depends=sorted(map(str, Path("instrument/_remote").glob("*.h"))),
    extra_compile_args=["-O2", "-g0"],
    optional=True,
)


def stack_reader():
    """It reads any CPython, whichever one it is built for, and needs none of the other compiled modules."""
    suitable = sys.implementation.name == "cpython" and sys.platform == "linux"
    return [STACK_READER] if suitable and not os.environ.get("INSTRUMENT_PURE_PYTHON") else []


def call_canceller():
    """It lets a limit stop a thread that is blocked, and reads that thread's registers by name."""
    suitable = sys.implementation.name == "cpython" and sys.platform == "linux" and platform.machine() == "x86_64"
    if not suitable or os.environ.get("INSTRUMENT_PURE_PYTHON"):
        return []
    source = "instrument/_kernel/blocked_calls.c"
    return [Extension("instrument._kernel.blocked_calls", [source], extra_compile_args=["-O2", "-g0"], optional=True)]


def extensions():
    # The compiled code counts on the GIL and on the byte order.
    suitable = sys.implementation.name == "cpython" and sys.byteorder == "little"
    if not suitable or sysconfig.get_config_var("Py_GIL_DISABLED") or os.environ.get("INSTRUMENT_PURE_PYTHON"):
        return []
    from Cython.Build import cythonize

    modules = [
        Extension(
            name,
            [name.replace(".", "/") + ".py"],
            include_dirs=["instrument/_capture/core", "instrument/_kernel", "instrument/_recording/scan"],
            extra_compile_args=[] if sys.platform == "win32" else [*OPTIMIZE, "-g0"],
        )
        # The rest call Linux itself, or use the C types of those that do.
        for name in (COMPILED if sys.platform == "linux" else COMPILED[:5])
    ]
    # Annotations are for mypy. The C types are in the .pxd files.
    directives = {
        "annotation_typing": False,
        "binding": False,
        "embedsignature": True,
        "embedsignature.format": "clinic",
    }
    return cythonize(modules, build_dir="build", compiler_directives=directives, quiet=True)


def needs_zig():
    """Most images have no compiler, and Zig's comes as a wheel. `CC=ziglang` asks for it where there is another."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    has_a_wheel = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    if os.environ.get("INSTRUMENT_PURE_PYTHON") or not (has_headers and has_a_wheel):
        return False
    if os.environ.get("CC"):
        return os.environ["CC"] == "ziglang"
    return not shutil.which(sysconfig.get_config_var("CC").split()[0])


def compile_with_zig():
    """The target is named, or Zig would use every instruction of this CPU, which a cluster's other nodes may lack.

    Its glibc is that of manylinux2014, whatever this machine has.
    """
    libc = "gnu.2.17" if platform.libc_ver()[0] == "glibc" else "musl"
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{platform.machine()}-linux-{libc}"]
    os.environ["CC"] = shlex.join([*compiler, "-fno-sanitize=undefined"])
    os.environ["LDSHARED"] = shlex.join([*compiler, "-shared", "-s"])
    # The interpreter's own flags are for the compiler that built it.
    os.environ.setdefault("CFLAGS", "-fwrapv -DNDEBUG")
    os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", os.path.abspath("build/zig"))


class AllOrNothing(build_ext):
    """If compiling fails the install goes on. The compiled modules use each other's C types, so none stays alone."""

    def build_extensions(self):
        self.parallel = os.cpu_count()
        try:
            super().build_extensions()
        except Exception as error:
            self.warn(f"instrument will run as plain Python: {error}")
            for module in self.extensions:
                Path(self.get_ext_fullpath(module.name)).unlink(missing_ok=True)
            self.extensions = []


build_requirements = []
if needs_zig():
    build_requirements.append("ziglang==0.17.1")
    compile_with_zig()

setup(
    ext_modules=extensions() + stack_reader() + call_canceller(),
    cmdclass={"build_ext": AllOrNothing},
    setup_requires=build_requirements,
)
