"""What spans and metrics share: the OTLP connection, its retries, the resource, and what was acknowledged."""
