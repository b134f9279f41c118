"""The folder that `instrument run` puts on a script's `PYTHONPATH`."""
