"""Notes when the run moves on this host. It is part of the reader of stacks, which alone knows what each thread does.

The evidence is too bulky and too brief to store: each thread's bytes and wake-ups, several times a second. So what is
stored is when there was none, and a snapshot of that time. Whether such a pause is a stall is decided on reading.

| module | job |
| --- | --- |
| `watch` | asks the others at each step, and keeps the log |
| `threads` | whether a thread has reached other code, and whether it only does chores |
| `wakes` | whether a thread was given what it waited for |
| `processes` | whether a process has moved: by its threads, its bytes or its children |
| `spans` | when a process last began or ended a span |
| `snapshot` | where everything stands in a pause |
"""
