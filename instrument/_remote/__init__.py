"""Reads another Python process from outside, without pausing it or running anything in it.

`access` says whether the system allows that, `runtime` finds the interpreter in the process's memory, `frames.c` walks
a thread's frames, and `activity` tells from `/proc` which threads have run. `process.RemoteProcess` puts them together.
Nothing here knows of runs, journals or the sampler.
"""
