"""What `instrument run` needs from inside a script that never imports us. `injection.py` sets the variables."""

import atexit
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
sys.path_importer_cache.pop(_HERE, None)


def _note_failure(path: str, pid: int) -> None:
    """A script that ends well imports nothing for this."""
    if hasattr(sys, "last_value") and os.getpid() == pid:
        try:
            from instrument._capture.session import injection
        except Exception:  # This Python lacks instrument, or the script's own modules hide one that it needs.
            return
        injection.note_failure(path)


if _path := os.environ.pop("_INSTRUMENT_FAILURE_FILE", None):
    atexit.register(_note_failure, _path, os.getpid())

if (_callers := os.environ.pop("_INSTRUMENT_CALLERS_PATH", None)) is None:
    try:
        from instrument._capture.session import stacks
    except ImportError:
        pass
    else:
        stacks.join_from_above()
elif _callers.startswith("="):
    os.environ["PYTHONPATH"] = _callers[1:]
else:
    os.environ.pop("PYTHONPATH", None)

# The one that this file hides. If there is none, `site` expects just this ImportError.
del sys.modules[__name__]
__import__(__name__)
