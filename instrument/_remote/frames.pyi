BUILT_FOR: int
"""The `sys.hexversion` of the headers that it was compiled against."""
RUNTIME: int
"""The address of `_PyRuntime` in this process."""

class Process:
    def __init__(self, pid: int, runtime: int, memory: int, /) -> None:
        """`runtime` is its address of `_PyRuntime`. `memory` is a descriptor of its `/proc/PID/mem`, or -1."""

    def threads(self) -> list[tuple[int, int]] | None:
        """Each thread state's address and `threading.get_ident()`. None if the list changed under us.

        Raises OSError if the process cannot be read, or has no such interpreter now.
        """

    def has_new_threads(self) -> bool:
        """Since `threads` was called, or it cannot be read. This is cheaper."""

    def native_id(self, ident: int, /) -> int: ...
    def stack(self, address: int, running: bool, /) -> tuple[tuple[str, str, int, int], ...] | None:
        """Outermost first, each frame's name, file, line and first line. None if no try gave a whole one."""

def allow_reader(pid: int, /) -> bool:
    """Tell Yama that this process may be read by that one and its descendants."""
