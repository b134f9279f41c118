"""Reads all the journals of a run together, in order of time, and adds their spans to totals.

Only open spans are held, so memory does not grow with the run. The state of a walk can be saved and resumed, which
is how totals outlive the size cap: see `checkpoint.py`. `scanner.py` and `totals.py` are compiled where possible.
"""
