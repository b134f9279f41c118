"""Real small file systems, in a mount namespace that lasts as long as one command."""

import os
import shutil
import subprocess

from tests.missing import missing

_RECIPES = {
    "tmpfs": ((), "mount -t tmpfs -o size={size} tmpfs disk"),
    "ext4": (("mkfs.ext4",), "truncate -s {size} image && mkfs.ext4 -q -m0 image && mount -o loop image disk"),
    "btrfs": (
        ("mkfs.btrfs",),
        "truncate -s {size} image && mkfs.btrfs -q -M image >/dev/null && mount -o loop image disk",
    ),
    # The daemon would outlive the command, so the namespace's first shell unmounts it.
    "fuse": (("bindfs",), "mkdir -p behind && bindfs behind disk && trap 'umount -l disk' EXIT"),
}


def on_disk(job, kind="tmpfs", size="4M", then="true"):
    """A command prefix under which the job's folder `disk` is such a file system."""
    programs, recipe = _RECIPES[kind]
    for program in ("unshare", *programs):
        if not shutil.which(program):
            missing(f"{program} is not installed")
    if programs and os.geteuid():
        missing(f"mounting {kind} needs root")
    unshare = ["unshare", "-rm" if os.geteuid() else "-m"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("mount namespaces are not allowed here")
    (job.folder / "disk").mkdir(exist_ok=True)
    return [*unshare, "sh", "-c", f'{recipe.format(size=size)} && {then} && "$@"', "sh"]
