import json
import os
import sys

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

from advdim import cli

settings.register_profile("quick", max_examples=20, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

DAY = 86_400  # seconds
# The files that take half a minute or more.
LONGEST = {"audit", "awkward_models", "challenge", "cuda", "cuda_commands", "docs", "gate", "loose"}
LONGEST |= {"measure", "obstacles", "own_data", "ray", "rerun", "robust_accuracy", "run_folder", "seeds"}
LONGEST |= {"study", "subspaces", "tightness", "tutorial", "worse_models"}
TACTICS = "advdim.attacks.strategy.challenge.TACTICS"
COLOR_MODEL = """
import torch

class Colors(torch.nn.Module):
    classes = ["blue", "green", "red"]

    def forward(self, x):
        return 10 * x.mean((2, 3)).flip(1)

def build():
    return Colors()

def truth(x):
    return x.mean((2, 3)).flip(1).argmax(1)
"""


def pytest_configure(config):
    """Workers, and the processes that tests start, inherit this environment."""
    # Without bytecode, each new process spends many seconds on compiling PyTorch.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # The Hub's client overflows on a timeout of over 24 days, whenever a connection is slow to open.
    if int(os.getenv("HF_HUB_ETAG_TIMEOUT", "0")) > DAY:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(DAY)
    if config.getoption("numprocesses"):  # the workers fill the cores already
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left to finish one alone."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONGEST)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVDIM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    import torch  # here, or the process that only starts the workers would compile it too

    torch.manual_seed(0)


@pytest.fixture
def unchallenged(monkeypatch):
    """The first search alone. The challenge takes most of a small job's time, and has its own tests."""
    monkeypatch.setattr(TACTICS, [])


@pytest.fixture(scope="module")
def all_unchallenged():
    """The same for a whole file whose subject is not the attack, with the runs that its tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TACTICS, [])
        yield


def write_photos(root, per_class, side=48):
    """Noisy gray squares, tinted by their class."""
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (root / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = rng.normal(110, 12, (side, side, 3))
            pixels[..., channel] += rng.uniform(15, 50)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 30)


@pytest.fixture
def few_photos(tmp_path):
    return write_photos(tmp_path / "photos", 4)


@pytest.fixture(scope="session")
def color_model(tmp_path_factory):
    """A linear model of the mean color, named as the command line takes it."""
    path = tmp_path_factory.mktemp("model") / "colors.py"
    path.write_text(COLOR_MODEL)
    return f"{path}:build"


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line in this process, and returns its status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["advdim", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        return stop.value.code, json.loads(out) if "--json" in arguments and out else out, err.strip()

    return run
