"""The arguments of several commands, and the options that are no settings."""

from typing import Annotated

from typer import Argument, Option

from advdim.cli.errors import start_log

MODEL_FORMS = (
    "timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, or a .pt2, .onnx or study .safetensors file."
)
IMAGE_FORMS = "Class folders, a file of labels, plain photos, an .npz or .npy file, Parquet files or hf:NAME."
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_FORMS)]
Images = Annotated[str, Argument(metavar="IMAGES", help=IMAGE_FORMS)]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON.")]
Verbose = Annotated[
    bool | None,
    Option("--verbose", "-v", callback=start_log, help="Show the log, and the traceback of any error."),
]
