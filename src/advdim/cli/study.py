from datetime import timedelta
from typing import Annotated, Any

from typer import Argument, Option

from advdim.cli import options as o
from advdim.cli.output import print_json, print_table, quietly, run_workflow


def study(
    source: Annotated[str, Argument(metavar="IMAGES", help="Labelled images, or a TOML file of settings.")],
    out: o.Out = None,
    resolutions: o.Resolutions = None,
    backbones: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="mobilenet (default), efficientnet, resnet50, clip, any timm name, or "
            " file.py:factory, which is called with the number of classes.",
        ),
    ] = None,
    regimes: Annotated[
        str | None,
        Option(metavar="A,B", help="standard (default), adversarial, jpeg, denoise, or file.py:defense."),
    ] = None,
    seeds: Annotated[
        int | None,
        Option(metavar="N", help="Train each network N times, so that intervals include training noise."),
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="For each network. By default it follows the amount of data.")
    ] = None,
    limit: o.Limit = None,
    targets: o.Targets = None,
    explain: Annotated[
        bool | None, Option("--explain", help="Add the controls that test why resolution matters.")
    ] = None,
    recipe: Annotated[
        str | None, Option(metavar="fast|paper", help="Of adversarial training. Default: fast.")
    ] = None,
    jpeg_quality: o.JpegQuality = None,
    denoiser: o.Denoiser = None,
    preset: o.Preset = None,
    classes: o.Classes = None,
    per_class: o.PerClass = None,
    download: o.Download = None,
    label_column: o.LabelColumn = None,
    fit: o.Fit = None,
    method: o.Method = None,
    norm: o.Norm = None,
    effort: o.Effort = None,
    step: o.Step = None,
    queries: o.Queries = None,
    compare_pgd: o.ComparePgd = None,
    eight_bit: o.EightBit = None,
    save_examples: o.SaveExamples = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the jobs with an estimate of time, and stop.")
    ] = False,
    device: o.Device = None,
    ray: o.Ray = None,
    seed: o.Seed = None,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Train and attack networks at each resolution."""
    options: dict[str, Any] = {
        name: value for name, value in locals().items() if name not in ("dry_run", "recipe", "verbose")
    }
    options["adversarial"] = recipe and {"recipe": recipe}
    options["denoiser"] = denoiser and {"weights": denoiser}
    if not dry_run:
        run_workflow("run_study", options)
        return
    del options["json"]
    jobs = quietly("plan_study", **options).to_dict("records")
    if json:
        print_json(jobs)
        return
    rows = [
        (job["job"], "done" if job["done"] else str(timedelta(seconds=round(job["seconds"])))) for job in jobs
    ]
    print_table([("Job", "Estimate"), *rows])
    total = timedelta(seconds=round(sum(job["seconds"] for job in jobs)))
    print(f"{sum(not job['done'] for job in jobs)} of {len(jobs)} jobs to run, in roughly {total}.")
