import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from advdim.cli import options as o
from advdim.cli.declared import options_of
from advdim.cli.output import print_json, print_table, quietly, run_workflow
from advdim.workflows.study.settings import StudySettings

if TYPE_CHECKING:
    import pandas as pd

MARGIN = 3  # a network that resists the first search takes several times the usual passes


@options_of(StudySettings)
def study(
    source: Annotated[str, Argument(metavar="IMAGES", help="Labelled images, or a TOML file of settings.")],
    *,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate time, memory and disk, and stop. Needs no GPU.")
    ] = False,
    json: o.Json = False,
    verbose: o.Verbose = None,
    **options: Any,
) -> None:
    """Train and attack networks at each resolution."""
    if not dry_run:
        run_workflow("run_study", source, as_json=json, **options)
        return
    jobs = quietly("plan_study", source, **options)
    if json:
        print_json(jobs.astype(object).where(jobs.notna(), None).to_dict("records"))
    else:
        _print_subtotals(jobs, on_a_gpu=jobs["seconds"].equals(jobs["gpu_seconds"]))


def _print_subtotals(jobs: "pd.DataFrame", *, on_a_gpu: bool) -> None:
    def line(backbone: str, work: str, own: "pd.DataFrame") -> list[str]:
        times = [_duration(own[column].sum()) for column in clocks]
        sizes = (f"{size / 2**30:.1f} GiB" for size in (own["memory"].max(), own["disk"].sum()))
        return [backbone, work, f"{(~own['done']).sum()} of {len(own)}", *times, *sizes]

    clocks = ({} if on_a_gpu else {"seconds": "On this CPU"}) | {"gpu_seconds": "On one GPU"}
    work = jobs["job"].str.partition(":")[0]
    groups = jobs.groupby([jobs["backbone"].fillna(""), work], sort=False)
    lines = [line(str(backbone), str(kind), own) for (backbone, kind), own in groups]
    lines.sort(key=lambda cells: (not cells[0], cells[0]))
    print_table(
        [
            ["Backbone", "Work", "Jobs to run", *clocks.values(), "Memory", "Disk"],
            *lines,
            line("All", "", jobs),
        ]
    )
    hours, memory, disk = jobs["gpu_seconds"].sum() / 3600, jobs["memory"].max(), jobs["disk"].sum()
    print(
        f"On a cluster, ask for {MARGIN * hours:.1f} GPU-hours, which is {MARGIN} times the estimate; for "
        f"{math.ceil(memory / 2**30)} GiB of memory on each GPU; and for "
        f"{math.ceil(disk / 2**30)} GiB of disk.\n"
        "These are rough. Without a GPU at hand, its times are foretold for an H200. --json lists every job."
    )


def _duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 60 else f"{seconds:.0f} s"
