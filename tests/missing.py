"""What a test does when the outside program that it needs is not installed."""

import importlib.util
import os
import platform
import sysconfig

import pytest


def missing(reason):
    """Skip on a user's machine. Fail in CI, where a skip would hide a broken set-up."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def need_module(name):
    if "grpc" in name and sysconfig.get_config_var("Py_GIL_DISABLED"):
        pytest.skip("grpcio has no wheel for free-threaded Python")
    if importlib.util.find_spec(name) is None:
        missing(f"the Python package {name} is not installed")


def linux_is_at_least(major, minor):
    return tuple(int(part) for part in platform.release().split(".")[:2]) >= (major, minor)
