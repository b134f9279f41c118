"""The OTLP connection that spans and metrics share: its settings, one request, and when to try again."""
