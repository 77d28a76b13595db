"""Tables as LaTeX that is ready to paste into a paper of one or two columns."""

import re

from advdim.report.blocks import Table
from advdim.report.formats import BEST

LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "\n": " ",
    BEST: r"$\star$",
    "λ": r"$\lambda$",
    "±": r"$\pm$",
    "∞": r"$\infty$",
} | {sign: "\\" + sign for sign in "&%$#_{}"}
NUMBER = re.compile(r"(?<![^\s(])(-?)(\d+(?:\.\d+)?)(?:e([-+]\d\d))?(?![^\s),%\\])")  # a word of its own
# Letters in a row of \small type: of one column of a two-column page, and of the whole page.
COLUMN_LETTERS, PAGE_LETTERS = 55, 110
GAP_LETTERS = 3  # between two columns of a table


def escape_latex(words: str) -> str:
    """A control character is spelled out, since TeX rejects it."""
    words = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], words)
    return re.sub("|".join(map(re.escape, LATEX)), lambda match: LATEX[match[0]], words)


def _typeset(number: re.Match[str]) -> str:
    sign, digits, exponent = number.groups()
    if exponent:
        return rf"${sign}{digits}\times10^{{{int(exponent)}}}$"
    return f"${sign}{digits}$" if sign else digits


def _line(cells: list[str]) -> str:
    return " & ".join(NUMBER.sub(_typeset, escape_latex(cell)) for cell in cells) + r" \\"


def to_latex(table: Table, most: int) -> str:
    """A booktabs table. One that is wider than a column spans both, and one wider than the page is scaled."""
    rows = [list(table.columns), *table.cells(most)]
    width = sum(max(map(len, column)) + GAP_LETTERS for column in zip(*rows, strict=True))
    environment = "table" if width <= COLUMN_LETTERS else "table*"
    tabular = [
        rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}",
        r"\toprule",
        _line(rows[0]),
        r"\midrule",
        *map(_line, rows[1:]),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if width > PAGE_LETTERS:
        tabular = [r"\resizebox{\textwidth}{!}{%", *tabular, "}"]
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}",
            rf"\begin{{{environment}}}",
            r"\centering\small",
            rf"\caption{{{escape_latex(table.caption)}}}",
            rf"\label{{tab:{table.name.replace('_', '-')}}}",
            *tabular,
            f"\\end{{{environment}}}\n",
        ]
    )
