"""`advdim.run_localize`."""

from typing import Any

from advdim.report.build import write_report
from advdim.runs.folder import claimed
from advdim.runs.run import Run
from advdim.settings.declaring import validated
from advdim.startup import loading_libraries
from advdim.workflows.arguments import from_memory, name_of_images
from advdim.workflows.localize.settings import LocalizeSettings
from advdim.workflows.place import photo_paths, run_folder


def run_localize(images: Any, **options: Any) -> Run:
    """Estimate how localized and how separated the classes of `images` are, at each resolution."""
    settings = validated(LocalizeSettings, options | {"images": name_of_images(images)})
    folder = run_folder("localize", settings.out, settings.images)

    with loading_libraries():
        from advdim import devices
        from advdim.workflows.localize import work as localizing
        from advdim.workflows.record import record_of

    with from_memory(images, settings) as given:
        collection, resolutions = localizing.checked(settings, given)
        record = record_of(settings, devices.resolve(settings.device), images=images)
        with claimed(folder, "localize", photo_paths(collection)) as claim:
            run = localizing.localize_into(claim.draft, claim.work, settings, collection, resolutions)
            return claim.publish(write_report(record.added_to(run)))
