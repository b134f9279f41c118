"""Debian's own kernel under QEMU, for what the host may lack: cgroup v2, an OOM kill of a whole container, and Yama.

The guest sees the host's files read-only, at the same paths, so it runs the same interpreter and package. It boots
once and then takes commands over a serial line. It is emulated and some ten times slower. While it computes, its clock
counts 4 ns for each instruction, so what happens inside does not depend on how crowded the host is.
"""

import compileall
import contextlib
import itertools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.components.location import need, need_program
from tests.jobs import ROOT, Job

_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(cat /modules/order); do insmod /modules/$module; done
set -e
mkdir /host
mount -t 9p -o trans=virtio,msize=512000,cache=loose,ro host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
mount -t devtmpfs dev /host/dev
ln -s /proc/self/fd /host/dev/fd
mkdir /host/dev/shm
mount -t tmpfs shm /host/dev/shm
mount -t tmpfs run /host/run
mount -t ext4 /host/dev/vda /host/mnt
mkdir -m 1777 /host/mnt/tmp /host/run/share
mount -t 9p -o trans=virtio,msize=512000 share /host/run/share
echo "+memory +cpu +pids" >/host/sys/fs/cgroup/cgroup.subtree_control
hostname guest
ip link set lo up
exec 3<>/host/dev/ttyS1
stty raw -echo <&3
echo ready >&3
set +e
exec switch_root /host /bin/sh -c '
while read -r script <&3; do sh "$script" </dev/null 3>&-; echo done >&3; done'
"""

# As Kubernetes makes one: a cgroup that the container sees as the root, and its own pids, host name and /dev/shm.
_CONTAINER = """
memory=$1 oom_group=$2 group=/sys/fs/cgroup/container-$$
shift 2
mkdir $group
echo $memory >$group/memory.max
echo $oom_group >$group/memory.oom.group
inside='umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup && mount -t tmpfs shm /dev/shm &&
    echo pod-$0 >/proc/sys/kernel/hostname && exec "$@"'
sh -c 'echo $$ >$0/cgroup.procs && exec "$@"' $group \\
    unshare --pid --fork --mount-proc --cgroup --uts --ipc sh -c "$inside" $$ "$@"
status=$?
until grep -q "populated 0" $group/cgroup.events; do sleep 0.1; done
cat $group/memory.peak >memory.peak
cat $group/memory.events >memory.events
rmdir $group
exit $status
"""

# What a program, its sampler and the command line import.
_WARM_UP = "import concurrent.futures.process, instrument\nwith instrument.monitored('task'): pass"


class Guest:
    def __init__(self, line, share, console):
        self._line, self._share, self._console = line, share, console
        self._replies = line.makefile()
        self._numbers = itertools.count()

    def _wait(self, timeout):
        self._line.settimeout(timeout)
        try:
            reply = self._replies.readline()
        except OSError:
            reply = ""
        assert reply, f"the guest did not answer:\n{self._console.read_text(errors='replace')[-4000:]}"

    @staticmethod
    def container(memory="max", *, oom_group=True):
        """A prefix that makes a command the first process of a container. `memory` is bytes, or text such as 256M.

        The cgroup's `memory.peak` and `memory.events` are left in the job's folder, and the cgroup is removed.
        """
        return ["sh", "-c", _CONTAINER, "container", memory, int(oom_group)]

    def command(self, job, argv, env=None, status=0, timeout=300):
        """As `Job.command`, as root in the guest. A signal shows as 128 plus its number.

        The job's folder is copied to the guest's disk and is the working directory, and comes back afterwards with
        the recording in it. An argument that is a `Path` in that folder is translated.
        """
        box = self._share / str(next(self._numbers))
        shutil.copytree(job.folder, box / "in", symlinks=True)
        there, folder = f"/run/share/{box.name}", Path("/mnt", box.name)
        words = [
            folder / word.relative_to(job.folder) if isinstance(word, Path) and job.folder in word.parents else word
            for word in argv
        ]
        variables = {"PATH": os.environ["PATH"], "HOME": folder, "TMPDIR": "/mnt/tmp", "_INSTRUMENT_STRICT": 1}
        settings = [f"{name}={value}" for name, value in (variables | (env or {})).items() if value is not None]
        (box / "script").write_text(f"""
            cp -a {there}/in {folder} && chmod 777 {folder} && cd {folder} || exit
            (exec env -i {shlex.join(map(str, [*settings, *words]))} >{folder}.stdout 2>{folder}.stderr)
            echo $? >{there}/status
            # The sampler and the exporter outlive a job for a moment.
            for _ in $(seq 300); do grep -qs 'instrument[.]_' /proc/[0-9]*/cmdline || break; sleep 0.1; done
            cp {folder}.stdout {there}/stdout; cp {folder}.stderr {there}/stderr; cp -a {folder} {there}/out
            rm -rf {folder}
        """)
        self._line.sendall(f"{there}/script\n".encode())
        self._wait(timeout)
        shutil.copytree(box / "out", job.folder, dirs_exist_ok=True)
        code, out, err = ((box / name).read_text(errors="replace") for name in ("status", "stdout", "stderr"))
        shutil.rmtree(box)
        assert status is None or int(code) == status, f"status {code}{out}\n{err}"
        return subprocess.CompletedProcess(argv, int(code), out, err)

    def run(self, job, code, env=None, status=0, prefix=(), **options):
        """As `Job.run`."""
        return self.command(job, [*prefix, sys.executable, job.script(code)], env, status, **options)


def _compile_bytecode(folder):
    """The guest cannot keep any, and would compile every module for every process."""
    compileall.compile_dir(ROOT / "instrument", quiet=1)
    with Job(folder) as job:
        job.cli("run", job.script(_WARM_UP))


@contextlib.contextmanager
def boot():
    """A running `Guest`, with 2 GiB of memory, no swap, and no network beyond its loopback."""
    qemu, kernel, base = need_program("qemu-system-x86_64"), need("guest/kernel"), need("guest/initramfs")
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as cleanup:
        folder = Path(temporary)
        (share := folder / "share").mkdir()
        _compile_bytecode(folder)
        (folder / "init").write_text(_INIT)
        (folder / "init").chmod(0o755)
        # The kernel unpacks one archive after another.
        packing = [need_program("cpio"), "--create", "--format=newc", "--quiet"]
        init = subprocess.run(packing, input=b"init\n", cwd=folder, stdout=subprocess.PIPE, check=True).stdout
        (folder / "initramfs").write_bytes(base.read_bytes() + init)
        disk = [need_program("mkfs.ext4"), "-q", "-O", "^has_journal", folder / "disk", "8G"]
        subprocess.run(disk, stdout=subprocess.DEVNULL, check=True)
        ours, theirs = map(cleanup.enter_context, socket.socketpair())
        options = f"""
            -accel tcg -icount shift=2 -m 2048 -nodefaults -display none -nic none -no-reboot
            -kernel {kernel} -initrd initramfs
            -serial file:console -chardev socket,id=line,fd={theirs.fileno()} -serial chardev:line
            -drive file=disk,format=raw,if=virtio,cache=unsafe
            -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap
            -virtfs local,path=share,mount_tag=share,security_model=none
        """
        arguments = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check tsc=reliable"
        argv = [need_program("setpriv"), "--pdeathsig", "KILL", qemu, *options.split(), "-append", arguments]
        machine = cleanup.enter_context(subprocess.Popen(argv, cwd=folder, pass_fds=[theirs.fileno()]))
        cleanup.callback(machine.kill)
        theirs.close()
        guest = Guest(ours, share, folder / "console")
        guest._wait(300)
        yield guest
