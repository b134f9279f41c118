import contextlib
import gc
import os
import sys

from instrument._control import launch, routes
from instrument._control.rendezvous import Control
from instrument._export.follow import Follower
from instrument._guard import relay_warnings

# A batch is thousands of small objects with no cycles, which the collector would go over again and again.
gc.set_threshold(50_000)
control, offer = Control(sys.argv[1]), routes.inherited()
assert offer is not None
relay_warnings(control.leave_warning)
# The variables may name files from there. Had we started there, its modules would come before the standard ones.
with contextlib.suppress(OSError):
    os.chdir(offer.directory)
try:
    Follower(control, sys.argv[2], offer.route).run(sampler=int(sys.argv[3]))
except Exception as error:
    control.leave_warning("exporter", f"the exporter failed ({type(error).__name__}) and is being replaced.")
    raise
# The sampler ends us when it is done, so it must have been killed. Its replacement starts a new exporter.
with contextlib.suppress(OSError):
    launch.ensure_sampler(control, offer)
