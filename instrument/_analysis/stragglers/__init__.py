"""Who held the others up: a rank that the rest wait for, or a pool's worker that ran alone.

| module | job |
| --- | --- |
| `tracks` | reads what each thread did, in order of time |
| `rank`, `ranks` | add that up for one rank, and find where two ranks part |
| `direction` | says which of those two waits for the other |
| `pools` | finds a pool's worker that ran alone |
| `spans` | compares spans, which is all there is for an engine's tasks or a run without stacks |
| `straggler` | what any of them finds |
| `stacks` | runs `ranks` and `pools` on a summary |
"""
