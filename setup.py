"""Compiles the hot path where it can. The same files run as plain Python where it cannot."""

import os
import sys
import sysconfig

from setuptools import Extension, setup

COMPILED = [
    "instrument._capture.hot",
    "instrument._capture.task",
    "instrument._capture.ledger",
    "instrument._capture.account",
    "instrument._capture.lanes",
    "instrument._kernel.own",
]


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
            include_dirs=["instrument/_capture", "instrument/_kernel"],
            extra_compile_args=[] if sys.platform == "win32" else ["-O2", "-g0"],
        )
        # The rest call Linux itself.
        for name in (COMPILED if sys.platform == "linux" else COMPILED[:1])
    ]
    # Annotations are for mypy. The C types are in the .pxd files.
    directives = {
        "annotation_typing": False,
        "binding": False,
        "embedsignature": True,
        "embedsignature.format": "clinic",
    }
    built = cythonize(modules, build_dir="build", compiler_directives=directives, quiet=True)
    for module in built:
        module.optional = True  # With no compiler the install goes on.
    return built


setup(ext_modules=extensions())
