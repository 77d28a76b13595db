from datetime import timedelta
from typing import Annotated, Any

from typer import Argument, Option

from advdim.cli import options as o
from advdim.cli.declared import options_of
from advdim.cli.output import print_json, print_table, quietly, run_workflow
from advdim.workflows.study.settings import StudySettings


@options_of(StudySettings)
def study(
    source: Annotated[str, Argument(metavar="IMAGES", help="Labelled images, or a TOML file of settings.")],
    *,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the jobs with an estimate of time, and stop.")
    ] = False,
    json: o.Json = False,
    verbose: o.Verbose = None,
    **options: Any,
) -> None:
    """Train and attack networks at each resolution."""
    if not dry_run:
        run_workflow("run_study", source, as_json=json, **options)
        return
    jobs = quietly("plan_study", source, **options).to_dict("records")
    if json:
        print_json(jobs)
        return
    rows = [
        (job["job"], "done" if job["done"] else str(timedelta(seconds=round(job["seconds"])))) for job in jobs
    ]
    print_table([("Job", "Estimate"), *rows])
    total = timedelta(seconds=round(sum(job["seconds"] for job in jobs)))
    print(f"{sum(not job['done'] for job in jobs)} of {len(jobs)} jobs to run, in roughly {total}.")
