"""HTML components of the report's sections. htpy escapes every string, so input text cannot become markup."""

from collections.abc import Iterable, Sequence
from datetime import datetime

import htpy as h
from htpy import Node

from sensord.util.text import escape_unprintable


def render_section(anchor: str, title: str, *content: Node, note: str = "") -> Node:
    return h.section(id=anchor)[h.h2[title], note and h.p(".note")[note], content]


def render_table(headings: Sequence[str], bodies: Node, css_class: str = "") -> Node:
    """Return a sortable table. A `#` prefix in `headings` marks a numeric column."""
    cells = [h.th(class_={"number": text[0] == "#"})[h.button[text.lstrip("#")]] for text in headings]
    return h.div(class_=["scroll", css_class])[h.table[h.thead[h.tr[cells]], bodies]]


def render_rows(cells: Iterable[Iterable[Node]]) -> Node:
    return h.tbody[[h.tr(".item")[list(row)] for row in cells]]


def render_number_cell(value: float, text: str = "", fraction: float | None = None, label: str | None = None) -> Node:
    """Return a cell that sorts by `value`, with a background bar of width `fraction` if that is given.

    `label` replaces the column's heading on a narrow screen.
    """
    style = None if fraction is None else f"--share:{fraction:.1%}"
    return h.td(class_="number", data_sort=str(value), data_label=label, style=style)[text or f"{value:,}"]


def render_text(text: str) -> Node:
    """Return a value from a capture, without bidirectional controls or other unprintable characters."""
    return h.code[escape_unprintable(text, None)]


def render_clipped(text: str) -> Node:
    """Like `render_text`, but clip a long `text` to one line, unless it has the focus or is printed."""
    return h.code(".clipped", tabindex=0)[escape_unprintable(text, None)] if len(text) > 110 else render_text(text)


def render_copyable(text: str) -> Node:
    return h.div(".copyable")[h.code[text], h.button(".copy")["Copy"]]


def format_si(value: float, unit: str = "B") -> str:
    for prefix in "", "k", "M", "G", "T":
        if value < 999.5 or prefix == "T":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".strip()


def format_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"
