"""Starts, in a script that never imports us, what must run inside it: the sampling thread, or `faulthandler`.

`instrument run` puts this folder on `PYTHONPATH` only when the user has asked for one of those.
"""

import contextlib
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]

# A Python that lacks instrument runs as it would have.
with contextlib.suppress(ImportError):
    from instrument._capture.session import stacks

    stacks.join_from_above()

# The one that this file hides. If there is none, `site` expects just this ImportError.
del sys.modules[__name__]
__import__(__name__)
