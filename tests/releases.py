"""Models and shortcuts for the tests of the gate and of the run folder."""

import pytest
import torch

import advdim
from advdim.report import build

QUICK = ("--no-8bit", "--resolutions", "4")


class Colors(torch.nn.Module):
    """Names the strongest channel, after `bias` is added to the logits of blue, green and red."""

    def __init__(self, bias=(0.0, 0.0, 0.0)):
        super().__init__()
        self.register_buffer("bias", torch.tensor(bias))

    def forward(self, x):
        return 10 * x.mean((2, 3)).flip(1) + self.bias


def exported(path, bias=(0.0, 0.0, 0.0)):
    """The same as a file, whose rows may be reused."""
    path.parent.mkdir(parents=True, exist_ok=True)
    program = torch.export.export(
        Colors(bias).eval(), (torch.rand(2, 3, 4, 4),), dynamic_shapes=({0: torch.export.Dim("batch")},)
    )
    torch.export.save(program, path)
    return path


def measure(model, photos, out, **options):
    return advdim.measure(model, photos, out=out, **{"resolutions": 4, "eight_bit": False} | options)


def unmet(run):
    return [c["name"] for c in run.summary["gate"]["conditions"] if not c["passed"]]


def value(run, name):
    return next(c["value"] for c in run.summary["gate"]["conditions"] if c["name"] == name)


def contents(folder):
    """All that a user would call the results."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        name.as_posix(): (folder / name).read_bytes()
        for name in (path.relative_to(folder) for path in files)
        if name.parts[0] not in ("work", ".advdim", "incomplete")
    }


def draw_blank(plot, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{plot.name}.png").touch()
    return [folder / f"{plot.name}.png"]


@pytest.fixture(scope="module", autouse=True)
def blank_figures():
    """Drawing takes most of a small run's time, and test_measure.py covers it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_draw", draw_blank)
        yield
