"""How some values differ from each other. For the calls of one path, see `Node.spread`."""

from instrument._recording.scan.totals import Spread, spread

__all__ = ["Spread", "spread"]
