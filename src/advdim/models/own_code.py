"""A backbone or a defense that the user's own code builds, for a study to train."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advdim import devices
from advdim.errors import InputError, first_line
from advdim.models.contract import Classifier, evaluating
from advdim.models.loaders.factory import load_function
from advdim.models.loaders.huggingface import switch_off_hub_kernels

CPU = torch.device("cpu")
SKETCH = 8  # numbers that stand for a module's outputs


def names_code(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


@dataclass(frozen=True)
class Code:
    name: str  # "file.py:function", or the name of `given`
    given: Callable[..., Any] | None = None

    @classmethod
    def of(cls, source: str | Callable[..., Any]) -> "Code":
        if isinstance(source, str):
            return cls(source.strip())
        return cls(getattr(source, "__name__", type(source).__name__), source)

    @property
    def label(self) -> str:
        """For rows and file names, which must not depend on where the file lies."""
        return Path(self.name).name

    @cached_property
    def function(self) -> Callable[..., Any]:
        return load_function(self.name) if self.given is None else self.given

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.name, self.given)  # a worker reads the file for itself


@contextmanager
def _blaming(code: Code, doing: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"{code.name} failed {doing}: {type(error).__name__}: {first_line(error)}"
        ) from error


def probe_images(resolution: int, bands: int) -> Tensor:
    return torch.rand(2, bands, resolution, resolution, generator=torch.Generator().manual_seed(0))


def sketch(module: nn.Module, resolution: int, bands: int) -> Tensor:
    """A few random projections of what a module on the CPU makes of the probe images."""
    with torch.no_grad(), evaluating(module):
        outputs = module(probe_images(resolution, bands)).flatten().float()
    return torch.randn(SKETCH, len(outputs), generator=torch.Generator().manual_seed(0)) @ outputs


class OwnNetwork(nn.Module):
    """`fresh` names the parameters that start at random. They learn as fast as a timm network's head."""

    def __init__(self, module: nn.Module, fresh: Sequence[str]) -> None:
        super().__init__()
        self.built, self.fresh = module, list(fresh)

    def get_classifier(self) -> nn.Module:
        return nn.ParameterList(self.built.get_parameter(name) for name in self.fresh)

    def forward(self, images: Tensor) -> Any:
        return self.built(images)


def _built(code: Code, classes: int, resolution: int, bands: int) -> nn.Module:
    with _blaming(code, f"when called with the number of classes, {classes}"):
        sized = "resolution" in _signature(code.function).parameters
        module = code.function(classes, **{"resolution": resolution} if sized else {})
    if not isinstance(module, nn.Module) or not any(p.requires_grad for p in module.parameters()):
        raise InputError(
            f"Expected {code.name} to return a PyTorch module with parameters to train, got "
            f"{type(module).__name__}."
        )
    switch_off_hub_kernels(module)
    with _blaming(code, f"on images of {resolution} px"), torch.no_grad(), evaluating(module):
        shape = tuple(Classifier(module.to(CPU))(probe_images(resolution, bands)).shape)
    if shape != (2, classes):
        raise InputError(
            f"Expected scores of shape (2, {classes}) from {code.name} for 2 images, got {shape}."
        )
    return module


def own_backbone(code: Code, classes: Sequence[str], resolution: int, bands: int = 3) -> Classifier:
    """It is built twice: what comes out the same both times is pretrained, or constant."""
    module, other = (_built(code, len(classes), resolution, bands) for _ in range(2))
    pairs = [(name, p, other.get_parameter(name)) for name, p in module.named_parameters() if p.requires_grad]
    random = {name.rpartition(".")[0] for name, p, q in pairs if not torch.equal(p, q)}
    layers = random or {pairs[-1][0].rpartition(".")[0]}
    if any(p is q for p, q in zip(module.parameters(), other.parameters(), strict=True)):
        module = copy.deepcopy(module)  # or one network would start from where the last one's training ended
    fresh = [name for name, *_ in pairs if name.rpartition(".")[0] in layers]
    return Classifier(OwnNetwork(module, fresh), classes=classes, resolution=resolution, channels=bands)


class OwnDefense(nn.Module):
    def __init__(self, layer: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, images: Tensor) -> Tensor:
        return self.layer(images.contiguous())  # training's own layout would break a `view`


def own_defense(code: Code, resolution: int, bands: int = 3) -> OwnDefense:
    """`code` is a module or a function from images to images, or makes one when called with nothing."""
    layer = code.function
    with _blaming(code, "as a defense"):
        if not isinstance(layer, nn.Module) and not _needs_arguments(layer):
            layer = layer()
        defense = OwnDefense(copy.deepcopy(layer) if isinstance(layer, nn.Module) else layer).to(CPU).eval()
    with _blaming(code, f"on images of {resolution} px"), torch.no_grad(), devices.seeded(0, CPU):
        output = defense(probe_images(resolution, bands))
    if not (torch.is_tensor(output) and output.is_floating_point() and output.ndim == 4):
        got = (
            f"{output.dtype} of shape {tuple(output.shape)}"
            if torch.is_tensor(output)
            else type(output).__name__
        )
        raise InputError(f"Expected the defense {code.name} to turn images into float images, got {got}.")
    return defense


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        _signature(function).bind()
    except (TypeError, ValueError):
        return True
    return False


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (NameError, AttributeError):  # an annotation names what is imported only under TYPE_CHECKING
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING)
