"""Stops a task that passes its limit. Nothing here is imported until a task has one.

The sampler measures, from outside. A thread of ours (`watcher`) hears of it, and has `LimitExceeded` raised in the
task (`enforcement`). What that thread cannot stop, the sampler kills.
"""
