def cancel(thread: int, call: int, first_argument: int, stack: int, instruction: int, /) -> None:
    """Make the thread's system call fail with ECANCELED, if it is still the one that /proc described by these."""
