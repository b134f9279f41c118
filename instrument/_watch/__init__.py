"""`instrument watch`: sources read the host and its GPUs at an interval, and sinks publish what they read.

A reading is a list of points, and a figure that is unknown has no point. Nothing is recorded.
"""
