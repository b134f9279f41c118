"""The markup of a table that table.js sorts. All arguments are markup."""

from __future__ import annotations

from collections.abc import Iterable


def heading(name: str, *, of_text: bool = False) -> str:
    """A column of text is sorted by the text of its cells, and any other by their values."""
    return f"<th{' data-text' if of_text else ''}><button>{name}</button></th>"


def cell(content: str, value: float | None, style: str = "") -> str:
    attributes = "" if value is None else f' data-v="{value:.14g}"'
    if style:
        attributes += f' class="{style}"'
    return f"<td{attributes}>{content}</td>"


def table(name: str, headings: Iterable[str], rows: Iterable[str]) -> str:
    return (
        f'<div class="scroll"><table id="{name}" class="sortable"><thead><tr>{"".join(headings)}</tr></thead>'
        f"<tbody>{''.join(rows)}</tbody></table></div>"
    )
