"""The setting that turns GPU readings off."""

import os


def enabled() -> bool:
    return os.environ.get("INSTRUMENT_GPU", "").strip().lower() not in ("0", "false", "no", "off")
