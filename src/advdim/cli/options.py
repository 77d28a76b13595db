"""Options that several commands share. None means the default of the settings."""

from typing import Annotated

from typer import Argument, Option

from advdim.cli.errors import start_log

MODEL_FORMS = (
    "timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, or a .pt2, .onnx or study .safetensors file."
)
IMAGE_FORMS = "Class folders, a file of labels, plain photos, Parquet files or hf:NAME."
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_FORMS)]
Images = Annotated[str, Argument(metavar="IMAGES", help=IMAGE_FORMS)]
Out = Annotated[str | None, Option(metavar="DIR", help="The run folder. By default a folder under runs/.")]
Resolutions = Annotated[str | None, Option(metavar="64,128", help="Image sizes in px.")]
Sizes = Annotated[
    str | None,
    Option(
        metavar="64,128", help="Image sizes in px, or height x width as in 48x64. By default the model's own."
    ),
]
LabelColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column of a label file that holds the class.")
]
MEAN = Option(metavar="R,G,B", help="The model's normalization, for pixels in [0,1]. By default its own.")
Mean = Annotated[str | None, MEAN]
STD = Option(metavar="R,G,B", help="See --mean. A fraction such as 1/255 works too.")
Std = Annotated[str | None, STD]
TRANSFORM = Option(metavar="file.py:function", help="Your own resize: from a PIL image to pixels in [0,1].")
Transform = Annotated[str | None, TRANSFORM]
MODEL_FIT = Option(
    metavar="squash|crop",
    help="Resize the whole photo, or its center. By default the model's own recipe, or else squash.",
)
ModelFit = Annotated[str | None, MODEL_FIT]
Limit = Annotated[int | None, Option(metavar="N", help="Attack a seeded sample of N images.")]
Targets = Annotated[
    str | None,
    Option(
        metavar="all|N", help="Also attack toward every class (at most 40), or toward a seeded sample of N."
    ),
]
Device = Annotated[
    str | None, Option(metavar="NAME", help="cpu, cuda, cuda:1 and so on. By default a GPU if there is one.")
]
Ray = Annotated[
    str | None,
    Option(
        metavar="[ADDRESS]",
        help="Run the jobs on Ray: on this machine, or on the cluster at HOST:PORT or auto.",
    ),
]
Seed = Annotated[int | None, Option(metavar="N", help="Decides samples, splits and training. Default: 0.")]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON.")]
Verbose = Annotated[
    bool | None,
    Option("--verbose", "-v", callback=start_log, help="Show the log, and the traceback of any error."),
]
Fit = Annotated[
    str | None, Option(metavar="squash|crop", help="Resize the whole photo (default), or its central square.")
]
Method = Annotated[
    str | None, Option(metavar="NAME", help="auto (default), pgd, simba, square or hopskipjump.")
]
Norm = Annotated[str | None, Option(metavar="NAME", help="l2 (default), linf, l1 or l0.")]
Effort = Annotated[str | None, Option(metavar="NAME", help="quick, default or thorough.")]
Step = Annotated[
    str | None, Option(metavar="SIZE|tune", help="PGD's step (default 0.01), or tune it on other images.")
]
Queries = Annotated[int | None, Option(metavar="N", help="Budget for each image, for a black-box method.")]
ComparePgd = Annotated[
    bool | None,
    Option("--compare-pgd", help="Also run the paper's PGD, and show how far it overstates robustness."),
]
EightBit = Annotated[
    bool | None, Option("--8bit/--no-8bit", help="Also search among 8-bit images. On by default in measure.")
]
SaveExamples = Annotated[
    bool | None, Option("--save-examples", help="Write verified 8-bit examples as PNG files.")
]
WEIGHTS = Option(metavar="FILE", help="Local weights for timm:NAME, torchvision:NAME or a factory.")
Weights = Annotated[str | None, WEIGHTS]
MODEL_CLASSES = Option(
    metavar="A,B|FILE", help="The model's classes in the order of its outputs; zero-shot for CLIP."
)
ModelClasses = Annotated[str | None, MODEL_CLASSES]
Split = Annotated[
    str | None,
    Option(metavar="NAME", help="train, validation, test or all. By default test, where IMAGES has splits."),
]
AllowChance = Annotated[bool | None, Option("--allow-chance", help="Go on even if accuracy is near chance.")]
JpegQuality = Annotated[int | None, Option(metavar="N", help="Of the JPEG defense. Default: 75.")]
Denoiser = Annotated[
    str | None, Option(metavar="FILE", help="DnCNN weights. Without them a denoiser is trained.")
]
Preset = Annotated[
    str | None,
    Option(metavar="NAME", help="The layout of one of the paper's sets: food30, vegseed or resynthdb."),
]
Classes = Annotated[str | None, Option(metavar="A,B", help="Use only these classes.")]
PerClass = Annotated[int | None, Option(metavar="N", help="Use a seeded sample of N photos from each class.")]
Download = Annotated[
    bool | None, Option("--download", help="With the preset food30, fetch Food-101 into IMAGES.")
]
