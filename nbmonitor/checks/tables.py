"""Lines and tables, laid out for a terminal or a notebook. The first line is the headline."""

import html
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Cells as text. Columns other than `text_columns` hold numbers, and align right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Collection[int]


Block = str | Table


def as_text(blocks: Sequence[Block]) -> str:
    """Plain ASCII layout, with a blank line around each table."""
    parts = [block if isinstance(block, str) else f"\n{_text_table(block)}\n" for block in blocks]
    return "\n".join(parts).replace("\n\n\n", "\n\n").rstrip()


def as_html(blocks: Sequence[Block]) -> str:
    """Markup with no colours of its own, so that it suits any theme."""
    parts = [
        f"<p>{html.escape(block)}</p>" if isinstance(block, str) else _html_table(block)
        for block in blocks
    ]
    parts[0] = parts[0].replace("<p>", '<p style="font-weight:bold">')
    # The classes keep MathJax from reading dollar signs in names.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text_table(table: Table) -> str:
    lines = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column in table.text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


def _html_table(table: Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        sides = ["left" if n in table.text_columns else "right" for n in range(len(cells))]
        marked = (
            f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )
        return f"<tr>{''.join(marked)}</tr>"

    body = "".join(row(cells, "td") for cells in table.rows)
    return f"<table><thead>{row(table.header, 'th')}</thead><tbody>{body}</tbody></table>"
