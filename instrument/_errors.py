"""The error that a user can act on."""


class InstrumentError(Exception):
    """Its message names the thing, the cause and the way out. The command line prints it as one line."""
