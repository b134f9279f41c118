import os
import sys

from instrument._control.rendezvous import Control
from instrument._sampler.loop import serve

try:
    serve(control := Control(sys.argv[1]))
except Exception as error:
    control.leave_warning("sampler", f"the sampler failed ({type(error).__name__}: {error}) and is being replaced.")
    raise
os._exit(0)
