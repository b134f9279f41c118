"""The usage of several calls of one task."""

from __future__ import annotations

from collections.abc import Iterable

from instrument._journal.usage import Usage
from instrument._recording.scan.totals import UsageTotals, usage_record


def combine(usages: Iterable[Usage]) -> Usage:
    """By the same rules as a node's `usage`."""
    totals = UsageTotals()
    for usage in usages:
        totals.add(usage_record(usage), "", 0)
    return totals.usage()
