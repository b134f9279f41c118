"""What one check saw. It is saved as it grows, so a check that crashes or hangs leaves what it had."""

import json
import os
from pathlib import Path


class Unavailable(Exception):
    """The machine lacks what the rest of the check needs."""


class Findings:
    def __init__(self, scale):
        self.scale = scale
        self._found = {"comparisons": {}, "saw": {}}

    def saw(self, **values):
        self._found["saw"].update(values)
        self._save()

    def close(self, name, ours, reference, *, share=0.0, margin=0.0):
        allowed = None if reference is None else share * reference + margin
        self._add(name, ours, reference, lambda: abs(ours - reference) <= allowed, allowed=allowed)

    def equal(self, name, ours, reference):
        self._add(name, ours, reference, lambda: ours == reference)

    def at_most(self, name, ours, limit):
        self._add(name, ours, limit, lambda: ours <= limit)

    def _add(self, name, ours, reference, holds, **more):
        """With no reference `ok` is None: nothing was shown either way."""
        ok = None if reference is None else ours is not None and holds()
        self._found["comparisons"][name] = {"ok": ok, "ours": ours, "reference": reference, **more}
        self._save()

    def conclude(self, status=None, reason=None):
        outcomes = {name: each["ok"] for name, each in self._found["comparisons"].items()}
        wrong, open_ = ([name for name, ok in outcomes.items() if ok is value] for value in (False, None))
        if wrong and status != "error":
            status, reason = "failed", "; ".join(wrong)
        elif status is None:
            status = "passed" if any(outcomes.values()) else "skipped"
            reason = "no reference for: " + "; ".join(open_) if open_ else None
        self._found |= {"status": status, "reason": reason}
        self._save()

    def _save(self):
        Path("findings.new").write_text(json.dumps(self._found))
        os.replace("findings.new", "findings.json")
