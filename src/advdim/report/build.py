"""From a run's rows to its page, figures and tables on disk."""

import base64
import logging
import warnings
from dataclasses import replace
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from advdim import storage
from advdim.errors import InputError, first_line, suggestion
from advdim.plots import style
from advdim.plots.notebook import as_html
from advdim.progress import bar, say
from advdim.report import account, comparison, formats, hardening, localization, methods, robustness, subspace
from advdim.report.blocks import Plot, Report, Table
from advdim.runs import run as stored
from advdim.runs.run import Run, plain, replace_outputs, write_summary
from advdim.runs.verdict import sentence

REPORTS = {
    "measure": robustness.report,
    "study": robustness.report,
    "harden": hardening.report,
    "subspace": subspace.report,
    "localize": localization.report,
    "comparison": comparison.report,
}
SHOWN_ROWS = 400  # of a table, on the page and in LaTeX; its CSV has them all
REPORT_JOB = "Report"  # its name among the failures
WHAT_LOOSE_MEANS = (
    'Where a figure is marked "(loose)", the attack was still finding smaller changes when its effort ran '
    "out, or had no usable gradient, so the model may be far less robust: try --effort thorough."
)
log = logging.getLogger(__name__)


def report_of(run: Run) -> Report:
    report = REPORTS[run.summary["kind"]](run)
    report = replace(report, sections=report.sections + methods.sections(run))
    shown = (rows for name, rows in run.tables.items() if name != "validation")
    if any(rows.filter(like="loose").any(axis=None) for rows in shown):
        return replace(report, details=[WHAT_LOOSE_MEANS, *report.details])
    return report


class Reported(Run):
    """A run as its user gets it, which can show itself."""

    def to_frame(self) -> pd.DataFrame:
        """The main results, a row for each network. `samples` has a row for each image."""
        return pd.DataFrame(report_of(self).results.get("results", []))

    def plot(self, name: str | None = None) -> Figure:
        """The report's first figure, or the one that is saved as figures/`name`.png."""
        blocks = (block for section in report_of(self).sections for block in section.blocks)
        plots = {block.name: block for block in blocks if isinstance(block, Plot)}
        if not plots:
            raise InputError(f"{self.folder} has no results to draw.")
        if name is not None and name not in plots:
            raise InputError(f"Unknown figure {name!r}. {suggestion(name, plots)}")
        with style.applied():
            return plots[name or next(iter(plots))].draw()

    def _repr_html_(self) -> str:
        heading, *rows = self.summary.get("short_table") or [[]]
        notes = map(" ".join, self.summary.get("plain_words", {}).items())
        lines = [sentence(self.summary), self.summary.get("answer"), *notes, f"Report: {self.report}"]
        return as_html("\n".join(filter(None, lines)), pd.DataFrame(rows, columns=heading))


def open_run(folder: str | Path) -> Reported:
    """Read a run folder of any release."""
    return Reported(**vars(stored.open_run(folder)))


def write_report(run: Run) -> Run:
    """For a new run, which must keep its rows even if no report can be made of them."""
    try:
        return rewrite_report(run)
    except OSError:
        raise
    except Exception as error:  # rows can be degenerate in more ways than any test foresees
        log.info("The report failed.", exc_info=True)
        failures = run.summary.get("failures", {}) | {REPORT_JOB: first_line(error)}
        run = replace(run, summary=run.summary | {"failures": failures})
        answer = f"The rows are saved, but no report could be made of them: {first_line(error)}"
        return _write(run, Report("No report", answer, account.failures(run)))


def rewrite_report(run: Run) -> Run:
    """Also adds the answer and the main results to the run's summary."""
    if REPORT_JOB in run.summary.get("failures", {}):
        failures = {job: why for job, why in run.summary["failures"].items() if job != REPORT_JOB}
        run = replace(run, summary=run.summary | {"failures": failures})
    return _write(run, report_of(run))


def _write(run: Run, report: Report) -> Run:
    blocks = [block for section in report.sections for block in section.blocks]
    tables = {}
    for table in (block for block in blocks if isinstance(block, Table)):
        tables[run.folder / "tables" / f"{table.name}.csv"] = formats.to_csv(table)
        tables[run.folder / "tables" / f"{table.name}.tex"] = formats.to_latex(table, SHOWN_ROWS)
    for path, content in tables.items():
        storage.write_text(path, content)
    drawn, undrawn = _draw_all([block for block in blocks if isinstance(block, Plot)], run.folder / "figures")
    replace_outputs(run.folder, "report", [*tables, *(path for paths in drawn.values() for path in paths)])

    _render(run, report, undrawn)

    results = {"answer": " ".join([report.answer, *report.details]), "undrawn": undrawn} | report.results
    if report.notes:
        results["plain_words"] = {n.question: "\n  ".join([n.words, *n.commands]) for n in report.notes}
    if report.terminal:
        results["short_table"] = [list(report.terminal.columns), *report.terminal.cells()]
    run = Reported(run.folder, run.summary | plain(results), run.tables)
    write_summary(run.folder, run.summary)
    return run


def write_page(run: Run) -> None:
    """The page alone, from the figures that the run has drawn."""
    if REPORT_JOB in run.summary.get("failures", {}):
        _render(run, Report("No report", run.summary["answer"], account.failures(run)), {})
    else:
        _render(run, report_of(run), run.summary.get("undrawn", {}))


def _render(run: Run, report: Report, undrawn: dict[str, str]) -> None:
    names = [block.name for section in report.sections for block in section.blocks if isinstance(block, Plot)]
    files = {name: run.folder / "figures" / f"{name}.png" for name in names if name not in undrawn}
    pictures = {
        name: base64.b64encode(file.read_bytes()).decode() for name, file in files.items() if file.exists()
    }
    templates = Environment(loader=PackageLoader("advdim.report", "."), autoescape=True, trim_blocks=True)
    page = templates.get_template("page.html").render(
        report=report,
        verdict=sentence(run.summary),
        passed=run.summary.get("gate", {}).get("passed"),
        pictures=pictures,
        undrawn=undrawn,
        most=SHOWN_ROWS,
    )
    storage.write_text(run.report, page)


def _draw_all(plots: list[Plot], folder: Path) -> tuple[dict[str, list[Path]], dict[str, str]]:
    """By name: the files of each plot that was drawn, and why each other one was not."""
    drawn, undrawn = {}, {}
    with bar("Writing the report", len(plots)) as advance:
        for plot in plots:
            try:
                drawn[plot.name] = _draw(plot, folder)
            except OSError:
                raise
            except Exception as error:  # the rest of the page is worth more than any one plot
                log.info("The figure %s failed.", plot.name, exc_info=True)
                undrawn[plot.name] = first_line(error)
                say(f"The figure {plot.name} could not be drawn: {undrawn[plot.name]}")
            advance(1)
    return drawn, undrawn


def _draw(plot: Plot, folder: Path) -> list[Path]:
    paths = [folder / f"{plot.name}.{suffix}" for suffix in ("pdf", "png")]
    with style.applied(), warnings.catch_warnings():
        # A glyph that the font lacks, or a panel with nothing to show, is no reason to alarm the user.
        warnings.simplefilter("ignore", UserWarning)
        figure = plot.draw()
        for path in paths:
            with storage.atomic(path) as scratch:
                figure.savefig(scratch, dpi=200)
            # The second format keeps the first one's layout. The engine "none" would cost a trial drawing.
            figure.set_layout_engine(None)
    return paths
