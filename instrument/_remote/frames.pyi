class Process:
    """The memory of another process. Each method gives None where the bytes are not what they should be."""

    def __init__(self, pid: int, /) -> None: ...
    def copy(self, address: int, size: int, /) -> bytes | None:
        """Raises PermissionError if the kernel refuses. This is the one method that needs no layout."""

    def set_layout(
        self, layout: dict[str, int], runtime: int, type_type: int, code_type: int, text_type: int, bytes_type: int, /
    ) -> None:
        """The rest are its addresses of `_PyRuntime` and four types. Raises ValueError for a value out of range."""

    def threads(self) -> list[tuple[int, int]] | None:
        """For each thread, its outermost state's address and `threading.get_ident()`. None if the list was changing.

        Raises OSError if the process cannot be read, or has no such interpreter now.
        """

    def interpreters(self) -> list[int]:
        """Their addresses when `threads` was last called. The main one is the first."""

    def has_new_threads(self) -> bool:
        """Since `threads` was called, or it cannot be read. This is cheaper."""

    def stack(self, address: int, running: bool, /) -> tuple[tuple[str, str, int, int], ...] | None:
        """Of a thread that `threads` gave. Outermost first, each frame's name, file, line and first line."""

    def frame(self, address: int, /) -> tuple[str, str, int, int] | None:
        """One frame, such as a suspended coroutine's."""

    def words(self, addresses: list[int], offset: int, /) -> list[int]:
        """The word at that offset from each address, or 0. Hundreds cost one system call."""

    def linked(self, head: int, most: int, /) -> list[int]:
        """The nodes of a circular list, each of which begins with the address of the next."""

    def text(self, address: int, /) -> str | None:
        """The first 1,024 characters of a `str`. Any other object gives "?"."""

def allow_reader(pid: int, /) -> bool:
    """Tell Yama that this process may be read by that one and its descendants."""
