"""Reads all the journals of a run together, in order of time, and gives the totals and the rows of its spans.

| module | job |
| --- | --- |
| `walk` | sets up one pass over a run, and repeats it if spans were recorded out of order |
| `source` | feeds the scanner the bytes of one journal |
| `scanner` | the loop over records: opens a span at its begin, and adds it to the totals at its end |
| `open_spans` | what is held of a span until it ends |
| `totals`, `kept` | what is held afterwards: a `Node` for each path of names, with a few single calls |
| `stack_feed` | joins sampled stacks, with their shares of the wall clock, to the spans that were open |
| `slices` | for the page, adds those stacks up by thread and by slice of time as well |
| `bounds`, `retired` | keep the paths, stacks and processes to a stated number |
| `checkpoint` | saves a walk and resumes it, which is how totals outlive the size cap |
| `loss` | says what the walk could not see |

Only open spans are held, so memory does not grow with the run. A module with a `.pxd` file is compiled where possible.
"""
