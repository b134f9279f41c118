import signal

import pytest


@pytest.fixture(autouse=True)
def _default_signals():
    """Under `nohup` or `&` these are ignored, and programs would inherit that. They do not inherit a handler."""
    ignored = [n for n in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *arguments: None)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
