"""Which folders are mapped on macOS. No Mac is at hand, so its mount table is given to psutil's caller."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from instrument._kernel import mounts

MACOS = {
    "/": "apfs",
    "/System/Volumes/Data": "apfs",
    "/System/Volumes/Data/home": "autofs",
    "/System/Volumes/Data/cluster": "nfs",
    "/Volumes/team": "smbfs",
    "/Volumes/backup": "hfs",
    "/Users/me/remote": "macfuse",
}


@pytest.mark.parametrize(
    ("table", "folder", "safe"),
    [
        *((MACOS, folder, True) for folder in ("/Users/me/job", "/Volumes/backup/job", "/Volumes/teammate")),
        *((MACOS, folder, False) for folder in ("/Volumes/team/job", "/Users/me/remote", "/cluster/job")),
        (MACOS, "/System/Volumes/Data/cluster/job", False),
        ({}, "/Users/me/job", False),
    ],
)
def test_on_macos_only_a_file_system_known_to_be_safe_is_mapped(monkeypatch, table, folder, safe):
    listed = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in table.items()]
    with monkeypatch.context() as patch:
        patch.setattr(psutil, "disk_partitions", lambda all: listed)
        patch.setattr(sys, "platform", "darwin")
        found = mounts.safe_to_map(folder)
    assert found is safe
