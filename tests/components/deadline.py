"""Waiting for another process to get somewhere."""

import time


def wait_until(condition, what, timeout=60):
    """Return the first true result of `condition()`. `what` is text, or a function that gives it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(0.1)
    return result
