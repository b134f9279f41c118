"""The one place that reads the operating system. What it does not offer comes back as `None`.

On Linux this reads `/proc` directly, which costs a tenth of the same figures through psutil and spares the
user's process the import. Elsewhere psutil gives what it can.
"""
