"""How a result shows itself in a notebook."""

import html

import pandas as pd


def as_html(words: str, table: pd.DataFrame | None = None) -> str:
    """A paragraph for each line of `words`, and then the table."""
    paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in words.splitlines())
    if table is None or table.empty:
        return paragraphs
    return paragraphs + table.to_html(index=False, float_format="{:.3g}".format, na_rep="n/a", border=0)
