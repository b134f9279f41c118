"""The sampler: one small child for each run and host, which does the slow work.

It has its own interpreter and so its own GIL: it goes on sampling while native code holds the program's, and it
is still there when the program is killed. It has one thread, so that it can fork a child for a single task.

`loop` is its life. At each tick it lists the run's `processes`, samples each one that records (`watched`) within a
`budget`, and writes a `heartbeat`. What may block or crash is a `child.Child`: `stacks`, `gpu_loop`, `folding`,
`exporter`, and `single` for a task with a sampler of its own.
"""
