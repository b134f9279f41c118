"""The limits of a process's control group, v1 or v2, and what the kernel counts for it."""

from typing import NamedTuple

from instrument._kernel import mounts
from instrument._kernel.files import field, number, read
from instrument._kernel.refusals import tolerated
from instrument._real import os

# cgroup v1 writes "no limit" as a number near 2**63.
_NO_LIMIT = 1 << 60
_MOST_GROUPS = 300
FIRST_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO, a constant of the kernel
# Page cache fills any cgroup that reads files, and the kernel drops it before it kills.
_RECLAIMABLE = {
    "memory.current": (b"active_file ", b"inactive_file ", b"slab_reclaimable "),
    "memory.usage_in_bytes": (b"total_active_file ", b"total_inactive_file "),
}


class Cgroup(NamedTuple):
    """For each controller, the group's folder and then its ancestors: the tightest limit may be on any."""

    memory: tuple[str, ...] = ()
    cpu: tuple[str, ...] = ()

    def memory_limit(self) -> int | None:
        """The most that it can use unhindered. Past `memory.high` it is throttled, and past `memory.max` killed."""
        high = self.memory_high()
        return high[0] if high else self.memory_max()

    def memory_high(self) -> tuple[int, str] | None:
        """The tightest `memory.high` and the folder that sets it, if that is below `memory.max`."""
        most = self.memory_max() or _NO_LIMIT
        limits = [(number(f"{folder}/memory.high"), folder) for folder in self.memory]
        return min(((limit, folder) for limit, folder in limits if limit and limit < most), default=None)

    def memory_max(self) -> int | None:
        limits = [number(f"{f}/{name}") for f in self.memory for name in ("memory.max", "memory.limit_in_bytes")]
        # Under v1 a container cannot see its ancestors, but is told the tightest of their limits.
        limits += [field(read(f"{f}/memory.stat"), b"hierarchical_memory_limit ") for f in self.memory[:1]]
        return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)

    def cpu_quota(self) -> tuple[float, str] | None:
        """The tightest quota in cores, and the folder that sets it."""
        quotas = []
        for folder in self.cpu:
            words = (read(f"{folder}/cpu.max") or b"").split()
            quota = int(words[0]) if words and words[0].isdigit() else number(f"{folder}/cpu.cfs_quota_us")
            period = int(words[1]) if len(words) > 1 else number(f"{folder}/cpu.cfs_period_us")
            if quota and period and quota > 0:
                quotas.append((quota / period, folder))
        return min(quotas, default=None)


def of_this_process() -> Cgroup:
    return of_process("self")


def of_process(pid: int | str) -> Cgroup:
    paths = {}
    for line in os.fsdecode(read(f"/proc/{pid}/cgroup") or b"").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    table = mounts.table()
    return Cgroup(_folders("memory", paths, table), _folders("cpu", paths, table))


def at(folder: str) -> Cgroup:
    """The memory group that has this folder."""
    folders = [folder]
    while (parent := os.path.dirname(folders[-1])) != folders[-1]:
        folders.append(parent)
    return Cgroup(tuple(folders))


def _folders(controller: str, paths: dict[str, str], table: list[mounts.Mount]) -> tuple[str, ...]:
    if controller in paths:
        path, found = paths[controller], [m for m in table if m.kind == "cgroup" and controller in m.options]
    else:
        path, found = paths.get("", "/"), [m for m in table if m.kind == "cgroup2"]
    if not found:
        return ()
    # Part of the hierarchy may be mounted a second time. Take the latest mount that holds our group.
    holding = [m for m in reversed(found) if f"{path}/".startswith(m.root.rstrip("/") + "/")]
    mount = holding[0] if holding else found[-1]
    # A container sees its own group mounted as the root, whatever the path says.
    below = os.path.relpath(path, mount.root)
    parts = [] if below == "." or below.startswith("..") else below.split("/")
    return tuple(os.path.join(mount.point, *parts[:depth]) for depth in range(len(parts), -1, -1))


def limiting_folder(folder: str, limit: int) -> str:
    """The outermost of a group and its ancestors with this `memory.max`. Slurm sets it above the task's own group."""
    return next((each for each in reversed(at(folder).memory) if Cgroup((each,)).memory_max() == limit), folder)


def unreclaimable(folder: str) -> int | None:
    """The bytes that the kernel could not take back from this memory group without killing."""
    for name, labels in _RECLAIMABLE.items():
        if (charged := number(f"{folder}/{name}")) is not None:
            parts = read(f"{folder}/memory.stat")
            return max(0, charged - sum(field(parts, label) or 0 for label in labels)) if parts else None
    return None


def memory_throttling(folder: str) -> tuple[int, float | None]:
    """How often this group has passed its `memory.high`, and for how many seconds it has waited for memory.

    The seconds are None on a kernel that keeps no figures of pressure.
    """
    count = field(read(f"{folder}/memory.events"), b"high ") or 0
    some_waited = (read(f"{folder}/memory.pressure") or b"").partition(b"\n")[0]
    microseconds = some_waited.partition(b"total=")[2]
    return count, int(microseconds) / 1e6 if microseconds.isdigit() else None


def oom_kills(folder: str | None) -> int | None:
    """How many processes of this memory group the OOM killer has ended."""
    if not folder:
        return None
    return field(read(f"{folder}/memory.events") or read(f"{folder}/memory.oom_control"), b"oom_kill ")


def shared_memory(folder: str) -> int | None:
    """The shared memory and tmpfs files that this memory group is charged for. None if some may be in swap."""
    text = read(f"{folder}/memory.stat")
    if field(text, b"total_swap ") or number(f"{folder}/memory.swap.current"):
        return None
    return field(text, b"total_shmem ") or field(text, b"shmem ")


def processes(folder: str) -> list[int] | None:
    """The pids in this group and in those below it. None if they are not all known.

    From inside a pid namespace, v1 omits the processes outside it and v2 lists each as 0. So there the list is trusted
    only for a container's own group, where one such process is what started the container.
    """
    if not (_is_in_first_pid_namespace() or _is_a_containers(folder)):
        return None
    pids, folders = list[int](), [folder]
    for group in folders:  # It grows as we go.
        text = read(f"{group}/cgroup.procs")
        if text is None or len(folders) > _MOST_GROUPS:
            return None
        pids += map(int, text.split())
        with tolerated(), os.scandir(group) as entries:
            folders += [entry.path for entry in entries if entry.is_dir()]
    return [pid for pid in pids if pid] if pids.count(0) <= 1 else None


def _is_in_first_pid_namespace() -> bool:
    with tolerated():
        return os.readlink("/proc/self/ns/pid") == FIRST_PID_NAMESPACE
    return False


def _is_a_containers(folder: str) -> bool:
    """It is the top of what is mounted here, but is not the host's root group."""
    if os.path.exists(f"{os.path.dirname(folder)}/cgroup.procs"):
        return False
    is_v1 = os.path.exists(f"{folder}/tasks")
    return not os.path.exists(f"{folder}/release_agent") if is_v1 else os.path.exists(f"{folder}/memory.max")


def throttled_time(folder: str | None) -> float | None:
    """Seconds for which the quota has held this CPU group back."""
    text = read(f"{folder}/cpu.stat") if folder else None
    if (microseconds := field(text, b"throttled_usec ")) is not None:
        return microseconds / 1e6
    nanoseconds = field(text, b"throttled_time ")
    return None if nanoseconds is None else nanoseconds / 1e9
