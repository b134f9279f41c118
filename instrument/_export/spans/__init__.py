"""Sends a journal's spans: their shape in OpenTelemetry, the two encoders, and how far the backend has got."""
