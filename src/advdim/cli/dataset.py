from advdim.cli import options as o
from advdim.cli.output import print_json, print_table


def dataset(
    images: o.Images,
    out: o.Out = None,
    resolutions: o.Resolutions = None,
    preset: o.Preset = None,
    classes: o.Classes = None,
    per_class: o.PerClass = None,
    download: o.Download = None,
    label_column: o.LabelColumn = None,
    fit: o.Fit = None,
    seed: o.Seed = None,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Export the same photos at each resolution, with one split."""
    options = {name: value for name, value in locals().items() if name not in ("json", "verbose")}

    from advdim import progress
    from advdim.workflows.dataset import export_dataset

    with progress.shown():
        about = export_dataset(**options)
    if json:
        print_json(about)
        return
    rows = [(name, *map(str, counts.values())) for name, counts in about["counts"].items()]
    print_table([("Class", "Train", "Validation", "Test"), *rows])
    sizes = ", ".join(map(str, about["resolutions"]))
    print(
        f"{about['images']} photos at {sizes} px in {about['folder']}. Left out: {len(about['skipped'])}; "
        "see dataset.json."
    )
