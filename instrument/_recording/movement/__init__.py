"""Says when a run moved, and so when it stalled, from what `instrument._sampler.movement` wrote on each host.

| module | job |
| --- | --- |
| `pauses` | what a pause is, and the rule that makes one a stall |
| `timeline` | joins the hosts' logs: the run stood still only while all of them did |
| `stopping` | whether a run was stopped from outside, and from when on it was only dying |
| `snapshots` | reads where the threads stood in a pause |

`Summary.movement` has the answer for a whole run, and `timeline.look` for one that is still going.
"""
