"""All that `diff` finds between two sides."""

from __future__ import annotations

from functools import cached_property

from instrument._analysis import context, diff, function_changes, line_changes, tolerance
from instrument._analysis.context import Difference
from instrument._analysis.diff import Path
from instrument._analysis.function_changes import FunctionChange
from instrument._analysis.gate import Side
from instrument._analysis.tolerance import Judged, Limit, Outcome


class Comparison:
    def __init__(self, before: Side, after: Side, limit: Limit | None) -> None:
        self.before, self.after, self.limit = before, after, limit
        self.rows = diff.compare(before.spans, after.spans)
        self.judged = tolerance.judge(self.rows, limit, [run.spans for run in before.runs]) if limit else []
        """The figures that grew by more than the limit."""
        earlier = [run.lines for run in before.runs or [before] if run.lines is not None]
        self.lines, self.states, self.doubt = line_changes.compare(earlier, after.lines)

    @cached_property
    def regressions(self) -> list[Judged]:
        return [each for each in self.judged if each.outcome is Outcome.REGRESSION]

    @cached_property
    def unsampled_regressions(self) -> list[Path]:
        """The paths that regressed and were over before the sampler had started, in every run."""
        runs = [run.lines for run in (self.after, *(self.before.runs or [self.before])) if run.lines is not None]
        paths = dict.fromkeys(each.row.path for each in self.regressions if each.metric == "time")
        return [path for path in paths if line_changes.was_never_sampled(path, runs)]

    @cached_property
    def functions(self) -> list[FunctionChange]:
        return function_changes.grown(self.before.functions, self.after.functions, self.lines)

    @cached_property
    def differences(self) -> list[Difference]:
        """Around the code. For a median, from the latest of its runs that differs in each respect."""
        found: dict[tuple[str, str | None], Difference] = {}
        for run in self.before.runs or [self.before]:
            if run.context is not None and self.after.context is not None:
                for difference in context.differences(run.context, self.after.context):
                    found.setdefault((difference.kind, difference.name), difference)
        return list(found.values())
