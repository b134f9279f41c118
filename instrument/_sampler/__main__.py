import os
import sys

from instrument._control.rendezvous import Control
from instrument._kernel import programs, tree
from instrument._sampler.loop import serve

programs.rename(tree.SAMPLER_NAME)
control = Control(sys.argv[1])
first = next(filter(None, map(control.member, control.member_names())), None)
try:
    serve(control)
except Exception as error:
    control.leave_warning("sampler", f"the sampler failed ({type(error).__name__}: {error}) and is being replaced.")
    raise
try:
    # Last, when nobody waits for us any more. A summary that is not made here is made by the first reader.
    if first is not None and not os.path.isdir(control.path):
        from instrument._analysis.history.store import leave_summaries

        os.nice(10)
        leave_summaries(first.folder)
finally:
    os._exit(0)
