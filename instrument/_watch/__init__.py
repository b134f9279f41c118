"""`instrument watch`: sources read the host and its GPUs at an interval, and publishers pass that on.

The metrics and the OTLP connection are export's. A figure that is unknown has no point. Nothing is recorded.
"""
