"""Draws the report's findings in the report's order. What they say, and which open the page, is decided elsewhere."""

from __future__ import annotations

from collections.abc import Iterable

from instrument._analysis.source_text import SourceText
from instrument._findings.finding import Finding, Kind
from instrument._findings.labels import location
from instrument._findings.report import Report
from instrument._views.html.text import section, source, text

_MOST_FINDINGS, _MOST_LINES, _LONGEST_LINE = 60, 30, 1000
_WARNINGS = Kind.ENDING, Kind.STALL, Kind.UNUSUAL, Kind.RISK, Kind.CAVEAT


def opening(report: Report, sources: SourceText) -> str:
    drawn = _draw(report.opening, sources)
    return f'<div id="findings">{drawn}</div>' if drawn else ""


def others(report: Report, sources: SourceText) -> str:
    drawn = _draw(report.others, sources)
    return section("others", "Also found" if report.opening else "Findings", "", drawn) if drawn else ""


def _draw(findings: list[Finding], sources: SourceText) -> str:
    drawn = "".join(_finding(finding, sources) for finding in findings[:_MOST_FINDINGS])
    if len(findings) > _MOST_FINDINGS:
        drawn += f'<p class="hint">… and {len(findings) - _MOST_FINDINGS:,} more; report --full lists them</p>'
    return drawn


def _finding(finding: Finding, sources: SourceText) -> str:
    tone = "fatal" if finding.fatal else "warning" if finding.kind in _WARNINGS else "plain"
    parts = [f'<p class="title">{text(finding.title, _LONGEST_LINE)}</p>', _paragraphs(finding.evidence, "evidence")]
    for line in finding.lines:
        if code := source(sources.line(*line)):
            parts.append(f'<p class="quote"><small>{text(location(line.file, line.line))}</small>{code}</p>')
    if finding.remedy:
        parts.append(f'<p class="remedy">{_with_its_command(finding.remedy)}</p>')
    if finding.spelling:
        parts.append(_spellings([(finding.scheduler, finding.spelling)]))
    parts.append(_on_request(finding))
    return f'<div class="finding {tone}" data-kind="{finding.kind.name.lower()}">{"".join(parts)}</div>'


def _paragraphs(lines: Iterable[str], style: str) -> str:
    return "".join(f'<p class="{style}">{text(line, _LONGEST_LINE)}</p>' for line in list(lines)[:_MOST_LINES])


def _with_its_command(remedy: str) -> str:
    """A command that ends a remedy is set apart, so that one click selects it."""
    words, found, rest = remedy.partition(": instrument ")
    if not found or ". " in rest or rest.endswith("."):
        return text(remedy, _LONGEST_LINE)
    return f"{text(words, _LONGEST_LINE)}: <code>instrument {text(rest, _LONGEST_LINE)}</code>"


def _spellings(spellings: Iterable[tuple[str, str]]) -> str:
    terms = []
    for name, flags in spellings:
        # On a narrow screen the line breaks between flags, and not at a dash inside one.
        words = " ".join(f"<span>{text(word)}</span>" for word in flags.split(" "))
        terms.append(f"<dt>{text(name)}</dt><dd><code>{words}</code></dd>")
    return f"<dl>{''.join(terms)}</dl>"


def _on_request(finding: Finding) -> str:
    """What the terminal keeps for `--full`."""
    spellings = [(name, flags) for name, flags in finding.spellings if name != finding.scheduler]
    if not spellings and not finding.background:
        return ""
    title = "More evidence"
    if spellings:
        title = f"For {', '.join(name for name, _ in spellings)}"
        if finding.background:
            title += ", and more evidence"
    content = (_spellings(spellings) if spellings else "") + _paragraphs(finding.background, "background")
    return f"<details><summary>{text(title)}</summary>{content}</details>"
