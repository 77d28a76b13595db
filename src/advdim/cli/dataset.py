from typing import Any

from advdim.cli import options as o
from advdim.cli.declared import options_of
from advdim.cli.output import print_json, print_table, quietly
from advdim.settings.common import Selecting


@options_of(Selecting)
def dataset(images: o.Images, *, json: o.Json = False, verbose: o.Verbose = None, **options: Any) -> None:
    """Export the same photos at each resolution, with one split."""
    about = quietly("export_dataset", images, **options)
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
