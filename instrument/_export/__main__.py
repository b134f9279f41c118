import contextlib
import gc
import sys

from instrument._control import launch
from instrument._control.rendezvous import Control
from instrument._export.follow import Follower

# A batch is thousands of small objects with no cycles, which the collector would go over again and again.
gc.set_threshold(50_000)
control = Control(sys.argv[1])
try:
    Follower(control, sys.argv[2]).run(sampler=int(sys.argv[3]))
except Exception as error:
    control.leave_warning("exporter", f"the exporter failed ({type(error).__name__}) and is being replaced.")
    raise
# The sampler ends us when it is done, so it must have been killed. Its replacement starts a new exporter.
with contextlib.suppress(OSError):
    launch.ensure_sampler(control)
