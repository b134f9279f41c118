"""A flight recorder for Python jobs."""
