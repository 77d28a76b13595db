"""`advdim.build_report`."""

from dataclasses import replace
from pathlib import Path

from advdim import storage
from advdim.errors import InputError
from advdim.report.build import rewrite_report
from advdim.report.comparison import compare_runs
from advdim.report.data_sets import are_of_different_data, side_by_side
from advdim.runs.folder import claimed
from advdim.runs.run import SETTINGS, Run, open_run, replace_outputs, write_run
from advdim.workflows.place import run_folder


def build_report(*folders: str | Path, out: str | Path | None = None) -> Run:
    """Rebuild one run's report from its rows, or compare several runs with the first, image by image.

    Studies of different data sets are set side by side instead, in the paper's tables and figures.
    """
    runs = [open_run(folder) for folder in folders]
    if len(runs) > 1:
        summary, tables = side_by_side(runs) if are_of_different_data(runs) else compare_runs(runs)
        folder = run_folder(summary["kind"], (out and str(out)) or None, *map(str, folders))
    elif out and Path(out).resolve() != runs[0].folder.resolve():
        summary, tables = runs[0].summary, runs[0].tables
        folder = run_folder(summary["kind"], str(out))
        if (folder / "summary.json").exists():
            raise InputError(f"{folder} already holds a run. Choose another folder with --out.")
    else:
        with claimed(runs[0].folder, runs[0].summary["kind"], finished=True) as claim:
            run = rewrite_report(replace(open_run(claim.folder), folder=claim.draft))
            claim.commit()
            return replace(run, folder=claim.folder)
    with claimed(folder, summary["kind"]) as claim:
        if len(runs) == 1 and "record" in summary and (runs[0].folder / SETTINGS).exists():
            storage.write_bytes(claim.draft / SETTINGS, (runs[0].folder / SETTINGS).read_bytes())
            replace_outputs(claim.draft, "record", [claim.draft / SETTINGS])
        return claim.publish(rewrite_report(write_run(claim.draft, summary["kind"], summary, tables)))
