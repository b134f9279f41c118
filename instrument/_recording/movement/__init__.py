"""Says when a run moved, and so when it stalled, from what `instrument._stacks.movement` wrote on each host.

| module | job |
| --- | --- |
| `pauses` | what a pause is, and the rule that makes one a stall |
| `timeline` | joins the hosts' logs: the run stood still only while all of them did |

`Summary.movement` has the answer for a whole run, and `timeline.look` for one that is still going.
"""
