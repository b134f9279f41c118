"""Reads back the stacks that `instrument._stacks` wrote.

`reader` turns a journal into samples, which the scan joins to spans. `lookup` answers questions about one thread or
moment without reading the whole run. `places` says which line one stack is charged to, and `profile` adds those up.
"""
