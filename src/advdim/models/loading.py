"""`advdim.load_model`: from a model's name to pixels in and logits out."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import torchvision
from torch import nn

from advdim.data.class_names import imagenet
from advdim.errors import InputError, first_line, import_extra, suggestion
from advdim.models.backbones import create_timm, preprocessing
from advdim.models.checkpoint import load_checkpoint
from advdim.models.contract import Classifier, Normalize, Resize
from advdim.models.exported import load_onnx, load_pt2
from advdim.models.weights import load_into, read_weights, without_architecture

FORMS = "timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, or a .pt2, .onnx or study .safetensors file"


def load_model(name: str | Path, *, weights: str | Path | None = None) -> nn.Module:
    """Load a classifier in eval mode, with its own normalization inside.

    `name` is "timm:NAME", "torchvision:NAME", "hf:NAME", "file.py:factory", or the path of a .pt2 file, an
    .onnx file or a study's checkpoint. `weights` is a local state dict for timm, torchvision or a factory.
    """
    name, weights = str(name), weights and Path(weights).expanduser()
    hub, _, rest = name.partition(":")
    path = Path(name).expanduser()
    if hub.lower() == "timm":
        return _timm(rest, weights or None).eval()
    if hub.lower() == "torchvision":
        return _torchvision(rest, weights or None).eval()
    if ".py:" in name or path.suffix == ".py":
        return _from_factory(name, weights or None)
    if weights:
        raise InputError("Local weights go with timm:NAME, torchvision:NAME or file.py:factory.")
    if hub.lower() == "hf":
        return _transformers(rest).eval()
    loaders = {".pt2": load_pt2, ".onnx": load_onnx, ".safetensors": load_checkpoint}
    if path.suffix.lower() in loaders:
        return loaders[path.suffix.lower()](path).eval()
    if path.is_file():
        read_weights(path)
        raise without_architecture(path)
    raise InputError(f"Cannot find the model {name!r}. Expected {FORMS}.")


def _outputs(state: dict[str, Any], layer: str, path: Path) -> int:
    if f"{layer}.weight" not in state:
        raise InputError(f"{path} does not fit this architecture: it has no {layer}.weight.")
    return len(state[f"{layer}.weight"])


def _timm(name: str, weights: Path | None) -> Classifier:
    network = create_timm(name, pretrained=weights is None)
    config, classes = network.pretrained_cfg, None
    if weights:
        state, head = read_weights(weights), config["classifier"]
        outputs = _outputs(state, head if isinstance(head, str) else head[0], weights)
        if outputs != network.num_classes:
            network.reset_classifier(outputs)
        load_into(network, state, weights)
    elif not network.num_classes:
        raise InputError(f"{name} has no classifier head. Use it as a backbone in a study.")
    else:
        classes = config.get("label_names") or (imagenet()[1] if network.num_classes == 1000 else None)
    channels, resolution, _ = config["input_size"]
    return Classifier(
        network, preprocessing(network), classes=classes, resolution=resolution, channels=channels
    )


def _torchvision(name: str, weights: Path | None) -> Classifier:
    name, _, tag = name.partition(".")
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise InputError(f"torchvision has no classifier {name!r}. {suggestion(name, known)}")
    try:
        published = torchvision.models.get_model_weights(name)[tag.upper() or "DEFAULT"]
        network: Any = None if weights else torchvision.models.get_model(name, weights=published)
    except (KeyError, OSError, RuntimeError) as error:
        raise InputError(f"Cannot load torchvision's {name}: {first_line(error)}") from error
    if weights:
        state = read_weights(weights)
        blank = torchvision.models.get_model(name).state_dict()
        head = [key for key in blank if key.endswith(".weight")][-1].removesuffix(".weight")
        network = torchvision.models.get_model(name, num_classes=_outputs(state, head, weights))
        load_into(network, state, weights)
    transform = published.transforms()
    side = transform.crop_size[0]
    before = [Resize((side, side))] if name.startswith(("vit_", "maxvit")) else []
    classes = None if weights else imagenet()[1]
    return Classifier(
        network, [*before, Normalize(transform.mean, transform.std)], classes=classes, resolution=side
    )


def _transformers(name: str) -> Classifier:
    transformers = import_extra("transformers", "hf")
    try:
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"Cannot load {name} from Hugging Face: {first_line(error)}") from error
    if any("classifier" in key for key in loading["missing_keys"]):
        raise InputError(f"{name} has no trained classifier head.")
    # Each step of the processor is affine, so together they are one shift and one scale.
    mean, std = (
        (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0] * 3, [1.0] * 3)
    )
    scale = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", True) else 1)
    shift = float(getattr(processor, "rescale_offset", False))
    again = std if getattr(processor, "include_top", False) else [1.0] * len(std)
    normalize = Normalize(
        [(m + shift) / scale for m in mean], [s * a / scale for s, a in zip(std, again, strict=True)]
    )
    config = network.config
    side = getattr(config, "image_size", None)
    side = side if isinstance(side, int) else None
    before = [Resize((side, side))] if side and hasattr(config, "num_attention_heads") else []
    names = [config.id2label[index] for index in range(config.num_labels)]
    return Classifier(
        network, [*before, normalize], classes=None if names[0] == "LABEL_0" else names, resolution=side
    )


def load_function(name: str) -> Any:
    """The object that "file.py:name" names. The file runs as any script of the user's would."""
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser()
    if not file.endswith(".py"):
        raise InputError(f"Name the function in the file, as in {name}:build.")
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    spec = importlib.util.spec_from_file_location(f"advdim_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent.resolve()))  # for its own imports, which may come late
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # not from a stale .pyc
    except Exception as error:
        raise InputError(f"{path} failed: {type(error).__name__}: {first_line(error)}") from error
    if not callable(getattr(module, attribute, None)):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{path} has no function {attribute!r}. {suggestion(attribute, names)}")
    return getattr(module, attribute)


def _from_factory(name: str, weights: Path | None) -> Classifier:
    factory = load_function(name)
    try:
        network = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise InputError(f"{name} failed: {type(error).__name__}: {first_line(error)}") from error
    if not callable(network):
        raise InputError(f"Expected {name} to return a model, got {type(network).__name__}.")
    if weights:
        load_into(network, read_weights(weights), weights)
    return as_classifier(network).eval()


def as_classifier(model: Any) -> Classifier:
    """A model may describe itself through the attributes `classes`, `resolution` and `channels`."""
    if isinstance(model, Classifier):
        return model
    classes, resolution, channels = (
        getattr(model, name, None) for name in ("classes", "resolution", "channels")
    )
    return Classifier(
        model,
        classes=[str(name) for name in classes] if isinstance(classes, list | tuple) else None,
        resolution=resolution if isinstance(resolution, int) else None,
        channels=1 if channels == 1 else 3,
    )
