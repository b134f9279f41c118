"""What `instrument run` needs from inside a script that never imports us. `injection.py` sets the variables.

A shell script may start any Python at all with this folder on its path, so this file keeps to what Python 2 can read.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

if sys.version_info >= (3, 6):  # noqa: UP036
    _step = __import__("_instrument_step")
    del sys.modules["_instrument_step"], sys.modules["_instrument_exits"]
    _step.begin(_HERE)
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
sys.path_importer_cache.pop(_HERE, None)

if "_step" in globals() and _step.takes_its_own_stacks:
    try:
        from instrument._capture.session import stacks
    except ImportError:
        pass
    else:
        stacks.join_from_above()

# The one that this file hides. If there is none, `site` expects just this ImportError.
_itself = sys.modules.pop(__name__)
__import__(__name__)
