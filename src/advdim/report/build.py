"""From a run's rows to its page, figures and tables on disk."""

import base64
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advdim import storage
from advdim.errors import InputError, first_line, suggestion
from advdim.plots import style
from advdim.plots.borrowed import lending
from advdim.plots.notebook import as_html
from advdim.progress import bar, say
from advdim.report import (
    account,
    comparison,
    data_sets,
    formats,
    hardening,
    localization,
    methods,
    robustness,
    subspace,
)
from advdim.report.blocks import Plot, Report, Table
from advdim.report.latex import to_latex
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
    "data_sets": data_sets.report,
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


class Tables(dict[str, pd.DataFrame]):
    """A run's rows by name. Any other name is looked for among the tables of its report."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.tables)
        self.run = Run(run.folder, run.summary, dict(run.tables))

    def __missing__(self, name: str) -> pd.DataFrame:
        shown = report_of(self.run).all_of(Table)
        if name not in shown:
            raise KeyError(f"No table {name!r}. {suggestion(name, [*self, *shown])}")
        return shown[name].data


class Reported(Run):
    """A run that can also show itself, as every function above returns it."""

    @classmethod
    def of(cls, run: Run) -> "Reported":
        return cls(run.folder, run.summary, Tables(run))

    def to_frame(self) -> pd.DataFrame:
        """The main results, a row for each network. `samples` has a row for each image."""
        return pd.DataFrame(report_of(self).results.get("results", []))

    def plot(self, name: str | None = None, ax: Axes | Sequence[Axes] | None = None) -> Figure:
        """The report's first figure, or the one that is saved as figures/`name`.png.

        It is drawn on `ax`, if given: one for each of its panels, or one whose place they share.
        """
        plots = report_of(self).all_of(Plot)
        if not plots:
            raise InputError(f"{self.folder} has no results to draw.")
        if name is not None and name not in plots:
            raise InputError(f"Unknown figure {name!r}. {suggestion(name, plots)}")
        draw = plots[name or next(iter(plots))].draw
        with style.applied():
            if ax is None:
                return draw()
            with lending(ax) as figure:
                draw()
                return figure

    def _repr_html_(self) -> str:
        heading, *rows = self.summary.get("short_table") or [[]]
        notes = map(" ".join, self.summary.get("plain_words", {}).items())
        lines = [sentence(self.summary), self.summary.get("answer"), *notes, f"Report: {self.report}"]
        return as_html("\n".join(filter(None, lines)), pd.DataFrame(rows, columns=heading))


def open_run(folder: str | Path) -> Reported:
    """Read a run folder of any release."""
    return Reported.of(stored.open_run(folder))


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
    tables = {}
    for table in report.all_of(Table).values():
        tables[run.folder / "tables" / f"{table.name}.csv"] = formats.to_csv(table)
        tables[run.folder / "tables" / f"{table.name}.tex"] = to_latex(table, SHOWN_ROWS)
    for path, content in tables.items():
        storage.write_text(path, content)
    drawn, undrawn = _draw_all(list(report.all_of(Plot).values()), run.folder / "figures")
    replace_outputs(run.folder, "report", [*tables, *(path for paths in drawn.values() for path in paths)])

    _render(run, report, undrawn)

    results = {"answer": " ".join([report.answer, *report.details]), "undrawn": undrawn} | report.results
    if report.notes:
        results["plain_words"] = {n.question: "\n  ".join([n.words, *n.commands]) for n in report.notes}
    if report.terminal:
        results["short_table"] = [list(report.terminal.columns), *report.terminal.cells()]
    run = Reported.of(replace(run, summary=run.summary | plain(results)))
    write_summary(run.folder, run.summary)
    return run


def write_page(run: Run) -> None:
    """The page alone, from the figures that the run has drawn."""
    if REPORT_JOB in run.summary.get("failures", {}):
        _render(run, Report("No report", run.summary["answer"], account.failures(run)), {})
    else:
        _render(run, report_of(run), run.summary.get("undrawn", {}))


def _render(run: Run, report: Report, undrawn: dict[str, str]) -> None:
    names = report.all_of(Plot)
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
