"""The networks that a study trains: the paper's four, any other that timm names, and a small one.

timm takes as long to import as PyTorch, so only the functions that call it import it.
"""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from advdim.errors import InputError, first_line, suggestion
from advdim.limits import bound_hub_wait
from advdim.models.contract import Classifier, Normalize, Resize

BACKBONES = {
    "mobilenet": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet": "tf_efficientnetv2_s.in21k_ft_in1k",
    "resnet50": "resnet50.a1_in1k",
    "clip": "vit_base_patch32_clip_quickgelu_224.openai",
}
FROZEN = ("clip",)
SMALL = "smallnet"  # our own, which needs no download
SMALL_WIDTHS = (16, 32)
HIDDEN = 512


class Probe(nn.Module):
    """A frozen encoder under a small trained network."""

    def __init__(self, encoder: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.encoder = encoder.requires_grad_(False)
        self.head = nn.Sequential(
            nn.LayerNorm(features), nn.Linear(features, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images))


class SmallNetwork(nn.Sequential):
    """Two strided convolutions, trained from scratch."""

    def __init__(self, bands: int, classes: int) -> None:
        layers: list[nn.Module] = []
        for before, width in pairwise((bands, *SMALL_WIDTHS)):
            layers += [nn.Conv2d(before, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.SiLU()]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))

    def get_classifier(self) -> nn.Module:
        """The layers that start at random, by timm's name for them."""
        return self


def checked_backbone(name: str) -> str:
    name = name.strip().removeprefix("timm:")
    if name.lower() in (*BACKBONES, SMALL):
        return name.lower()
    import timm

    if not timm.is_model(name):
        raise InputError(
            f"Unknown backbone {name!r}. {suggestion(name, [*BACKBONES, SMALL, *timm.list_models()])}"
        )
    if "." in name and name not in (
        tagged := timm.list_models(f"{name.partition('.')[0]}.*", include_tags=True)
    ):
        raise InputError(f"timm has no pretrained weights {name!r}. {suggestion(name, tagged)}")
    return name


def create_timm(name: str, *, pretrained: bool, **options: Any) -> Any:
    import timm

    if not (timm.is_model(name) or name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))):
        raise InputError(f"timm has no model {name!r}. {suggestion(name, timm.list_models())}")
    if name.endswith(".openai"):  # of that repository's files, only this one is in safetensors
        options["pretrained_cfg_overlay"] = {"hf_hub_filename": "open_clip_model.safetensors"}
    bound_hub_wait()
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # an unknown tag, no network, no such weights
        raise InputError(f"Cannot load {name}: {first_line(error)}") from error


def preprocessing(network: Any, bands: int = 3) -> list[nn.Module]:
    """What a timm network's own configuration asks for."""
    config = network.pretrained_cfg
    resize = [Resize(config["input_size"][1:])] if config.get("fixed_input_size") else []
    mean, std = (config[name] if bands == 3 else [fmean(config[name])] for name in ("mean", "std"))
    return [*resize, Normalize(mean, std)]


def build(
    backbone: str, classes: Sequence[str], resolution: int, bands: int = 3, *, frozen: bool, pretrained: bool
) -> Classifier:
    """A frozen encoder always comes with its pretrained weights, since checkpoints leave it out."""
    if backbone == SMALL:
        small, centered = SmallNetwork(bands, len(classes)), Normalize([0.5], [0.25])
        return Classifier(small, [centered], classes=classes, resolution=resolution, channels=bands)
    name = BACKBONES.get(backbone, backbone)
    stem = {} if bands == 3 else {"in_chans": bands}  # timm spreads the pretrained filters over the bands
    if frozen:
        encoder = create_timm(name, pretrained=True, num_classes=0, **stem)
        network, before = Probe(encoder, encoder.num_features, len(classes)), preprocessing(encoder, bands)
    else:
        network = create_timm(name, pretrained=pretrained, num_classes=len(classes), **stem)
        before = preprocessing(network, bands)
        # A random head would send noise into the pretrained layers during the first steps.
        # Only its last layer is zeroed: two layers of zeros in a row give each other no gradient.
        for layer in _heads(network).modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == len(classes):
                for parameter in layer.parameters():
                    nn.init.zeros_(parameter)
    architecture = None if frozen else f"timm:{name}"
    return Classifier(
        network, before, classes=classes, resolution=resolution, channels=bands, architecture=architecture
    )


def _heads(network: Any) -> nn.Module:
    head = network.get_classifier()
    return nn.ModuleList(head if isinstance(head, tuple) else [head])


def head_of(network: Any) -> list[nn.Parameter]:
    return list(_heads(network).parameters())
