"""What `instrument run` needs from inside a script that never imports us. `injection.py` sets the variables.

The script may run on any Python 3, with or without instrument.
"""

import atexit
import os
import sys

_uncaught = __import__("_instrument_uncaught").uncaught
del sys.modules["_instrument_uncaught"]

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
sys.path_importer_cache.pop(_HERE, None)


def _note_failure(path: str, pid: int, rank: str) -> None:
    failure = _uncaught() if os.getpid() == pid else None
    if failure:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.write(descriptor, ascii(dict(failure, rank=rank)).encode() + b"\n")
            os.close(descriptor)
        except OSError:
            return


# A launcher leaves the variables for its ranks.
_take = os.environ.get if os.environ.pop("_INSTRUMENT_LAUNCHER", "") else os.environ.pop
_path, _callers = _take("_INSTRUMENT_FAILURE_FILE", ""), _take("_INSTRUMENT_CALLERS_PATH", "")
if _path:
    atexit.register(_note_failure, _path, os.getpid(), os.environ.get("RANK", ""))
if not _callers:
    try:
        from instrument._capture.session import stacks
    except ImportError:
        pass
    else:
        stacks.join_from_above()
elif "_INSTRUMENT_CALLERS_PATH" not in os.environ:
    os.environ.pop("PYTHONPATH", None)
    os.environ.update({"PYTHONPATH": _callers[1:]} if _callers.startswith("=") else {})

# The one that this file hides. If there is none, `site` expects just this ImportError.
del sys.modules[__name__]
__import__(__name__)
