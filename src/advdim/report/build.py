"""From a run's rows to its page, figures and tables on disk."""

import base64
import warnings
from dataclasses import replace
from pathlib import Path

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from advdim import storage
from advdim.errors import InputError, suggestion
from advdim.plots import style
from advdim.progress import bar
from advdim.report import comparison, formats, hardening, localization, robustness, subspace
from advdim.report.blocks import Plot, Report, Table
from advdim.runs.run import Run, plain, replace_outputs, write_summary

REPORTS = {
    "measure": robustness.report,
    "study": robustness.report,
    "harden": hardening.report,
    "subspace": subspace.report,
    "localize": localization.report,
    "comparison": comparison.report,
}
SHOWN_ROWS = 400  # of a table, on the page and in LaTeX; its CSV has them all


def report_of(run: Run) -> Report:
    return REPORTS[run.summary["kind"]](run)


def figure_of(run: Run, name: str | None) -> Figure:
    blocks = (block for section in report_of(run).sections for block in section.blocks)
    plots = {block.name: block for block in blocks if isinstance(block, Plot)}
    if not plots:
        raise InputError(f"{run.folder} has no results to draw.")
    if name is not None and name not in plots:
        raise InputError(f"Unknown figure {name!r}. {suggestion(name, plots)}")
    with style.applied():
        return plots[name or next(iter(plots))].draw()


def write_report(run: Run) -> Run:
    """Also adds the answer and the main results to the run's summary."""
    report, written, pictures = report_of(run), [], {}
    blocks = [block for section in report.sections for block in section.blocks]
    with bar("Writing the report", len(blocks)) as advance:
        for block in blocks:
            if isinstance(block, Table):
                for suffix, content in (
                    ("csv", formats.to_csv(block)),
                    ("tex", formats.to_latex(block, SHOWN_ROWS)),
                ):
                    written.append(run.folder / "tables" / f"{block.name}.{suffix}")
                    storage.write_text(written[-1], content)
            elif isinstance(block, Plot):
                written += _draw(block, run.folder / "figures")
                pictures[block.name] = base64.b64encode(written[-1].read_bytes()).decode()
            advance(1)
    replace_outputs(run.folder, "report", written)
    templates = Environment(loader=PackageLoader("advdim.report", "."), autoescape=True, trim_blocks=True)
    page = templates.get_template("page.html").render(report=report, pictures=pictures, most=SHOWN_ROWS)
    storage.write_text(run.report, page)

    results = {"answer": " ".join([report.answer, *report.details])} | report.results
    if report.notes:
        results["plain_words"] = {n.question: "\n  ".join([n.words, *n.commands]) for n in report.notes}
    if report.terminal:
        results["short_table"] = [list(report.terminal.columns), *report.terminal.cells()]
    run = replace(run, summary=run.summary | plain(results))
    write_summary(run.folder, run.summary)
    return run


def _draw(plot: Plot, folder: Path) -> list[Path]:
    paths = [folder / f"{plot.name}.{suffix}" for suffix in ("pdf", "png")]
    with style.applied(), warnings.catch_warnings():
        # A glyph that the font lacks, or a panel with nothing to show, is no reason to alarm the user.
        warnings.simplefilter("ignore", UserWarning)
        figure = plot.draw()
        for path in paths:
            with storage.atomic(path) as scratch:
                figure.savefig(scratch, dpi=200)
            figure.set_layout_engine("none")  # the second format keeps the first one's layout
    return paths
