"""Reads another Python process from outside, without pausing it or running anything in it.

- Meeting a process: `access` says whether the system allows it, `symbols` and `elf` find the interpreter in its memory,
  and `layout` chooses one of the generated `layouts` and checks it. `runtime.Interpreter` is the result.
- Stacks: the C files that `reader.h` lists, which with those of `sampling.h` make the module `frames`.
- Sampling: the C files that `sampling.h` lists take the rounds. `ledger` and `native` charge CPU to their `rows`.
- States: `waits` tells what a blocked thread waits on, and `tasks` where an idle event loop's tasks are suspended.

`process.RemoteProcess` puts them together. Nothing here knows of runs, journals or the sampler.
"""
