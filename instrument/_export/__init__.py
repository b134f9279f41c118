"""Sends a recording to OpenTelemetry backends, as the sampler's child or as `instrument export`.

The journal is the queue. A cursor beside each journal says how far the backend has acknowledged it, so an
outage or a crash loses nothing, and what is acknowledged is not sent again.
"""
