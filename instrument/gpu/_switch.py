"""The setting that turns GPU readings off."""

from instrument import _settings


def enabled() -> bool:
    return _settings.current().gpu
