"""Hugging Face classifiers, and CLIP and SigLIP as zero-shot ones."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor, nn

from advdim.errors import InputError, first_line, import_extra
from advdim.limits import bound_hub_wait
from advdim.models.contract import Classifier, FlipChannels, Normalize, Resize, Resolution, resolution_of
from advdim.models.recipes import ProcessorRecipe, processed

PROMPT = "This is a photo of {}."  # that of transformers' zero-shot-image-classification pipeline
SIGLIP_TOKENS = 64  # it was trained on texts padded to this length
PROBE_SIZE = (96, 64)  # not square, to show a processor that keeps a photo's shape


class ZeroShot(nn.Module):
    """An image encoder under the fixed embeddings of the prompts."""

    def __init__(self, network: Any, prompts: Tensor) -> None:
        super().__init__()
        self.encoder = network.vision_model
        self.projection = getattr(network, "visual_projection", nn.Identity())
        self.head = nn.Linear(prompts.shape[1], len(prompts))
        bias = getattr(network, "logit_bias", torch.zeros(1)).expand(len(prompts))
        self.head.load_state_dict({"weight": prompts * network.logit_scale.exp(), "bias": bias})

    def forward(self, images: Tensor) -> Tensor:
        features = self.projection(self.encoder(pixel_values=images).pooler_output)
        return self.head(features / features.norm(dim=1, keepdim=True))


def load_huggingface(name: str, classes: Sequence[str] | None, resolution: Resolution | None) -> Classifier:
    transformers = import_extra("transformers", "hf")
    folder = Path(name).expanduser()
    name = str(folder) if folder.is_dir() else name
    config = _fetched(transformers.AutoConfig, name)
    if config.model_type == "timm_wrapper":
        return _timm_repository(transformers, name, config, resolution)
    architecture = "".join(config.architectures or ())
    zero_shot = type(config) in transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING
    if not zero_shot and type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{name} has no classifier head: it is a {architecture or config.model_type}. For zero-shot, "
            "name a whole CLIP or SigLIP model, with its text encoder, and give --classes."
        )
    processor = _fetched(transformers.AutoImageProcessor, name)
    if zero_shot and "ForImageClassification" not in architecture:
        network = _zero_shot(transformers, name, classes)
        notes = [f"{name} classifies zero-shot, with the prompt {PROMPT.format('CLASS')!r}"]
    else:
        network, classes = _trained(transformers.AutoModelForImageClassification, name), _labels(config)
        notes = [f"The weights are those of {name}."]
    vision = getattr(config, "vision_config", config)
    recipe = _recipe(processor, name, getattr(vision, "num_channels", 3))
    before: list[nn.Module] = [Resize(recipe.size)] if _takes_one_size(vision) else []
    before.append(Normalize(recipe.mean, recipe.std))
    if recipe.bgr:
        before.append(FlipChannels())
        notes.append("The model turns RGB into BGR, as its processor does.")
    return Classifier(
        network,
        before,
        classes=classes,
        resolution=resolution_of(recipe.size),
        channels=len(recipe.mean),
        recipe=recipe,
        notes=notes,
    )


def _fetched(auto: Any, name: str, **options: Any) -> Any:
    bound_hub_wait()
    try:
        return auto.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the Hub, the configuration and the weights each fail in their own way
        raise InputError(f"Cannot load {name} from Hugging Face: {first_line(error)}") from error


def _trained(auto: Any, name: str) -> Any:
    """transformers fills in what a repository lacks with random numbers."""
    network, loading = _fetched(auto, name, output_loading_info=True, use_kernels=False)
    if missing := sorted(key for key in loading["missing_keys"] if "num_batches_tracked" not in key):
        raise InputError(f"{name} has no trained classifier head: its weights lack {missing[0]}.")
    return network.float().eval()


def switch_off_hub_kernels(model: nn.Module) -> None:
    """On a GPU, a transformers model fetches code from the Hub at each switch between train and eval."""
    for module in model.modules():
        if getattr(module, "use_kernels", False) and hasattr(module, "reset_kernels"):
            cast(Any, module).reset_kernels()


def _labels(config: Any) -> list[str] | None:
    names = [config.id2label[index] for index in range(config.num_labels)]
    return None if names[0] == "LABEL_0" else names


def _takes_one_size(config: Any) -> bool:
    return any(hasattr(config, key) for key in ("num_attention_heads", "num_heads"))


def _timm_repository(transformers: Any, name: str, config: Any, resolution: Resolution | None) -> Classifier:
    """timm saves its own repositories. transformers saves a fine-tune of one with other names inside."""
    from timm.data import resolve_data_config

    from advdim.models.loaders.timm import load_timm, timm_classifier

    if not config.architectures:
        return load_timm(f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}", None, resolution)
    network = _trained(transformers.AutoModelForImageClassification, name).timm_model
    network.pretrained_cfg = config.pretrained_cfg
    return timm_classifier(
        network, resolve_data_config(model=network), _labels(config), [f"The weights are those of {name}."]
    )


def _recipe(processor: Any, name: str, channels: int) -> ProcessorRecipe:
    """After its resize and crop a processor is affine, so plain colors reveal the rest of it."""

    def response(color: str) -> Tensor:
        return processed(processor, Image.new("L" if channels == 1 else "RGB", PROBE_SIZE, color))

    outputs = [response(color) for color in ("black", "white", "red")]
    if outputs[0].ndim != 3 or len(outputs[0]) != channels:
        raise InputError(f"The processor of {name} does not return images. Wrap both in a file.py:factory.")
    height, width = outputs[0].shape[1:]
    black, white, red = (output[:, height // 2, width // 2].double() for output in outputs)
    bgr = int(((red - black) / (white - black)).argmax()) == 2
    std = 1 / (white - black)
    mean, std = ((v.flip(0) if bgr else v).round(decimals=8) + 0.0 for v in (-black * std, std))
    if height * PROBE_SIZE[0] == width * PROBE_SIZE[1]:
        width = height
    return ProcessorRecipe(
        processor,
        type(processor).__name__,
        " ".join(processor.to_json_string().split()),
        (height, width),
        tuple(mean.tolist()),
        tuple(std.tolist()),
        bgr,
    )


def _zero_shot(transformers: Any, name: str, classes: Sequence[str] | None) -> ZeroShot:
    if not classes or len(classes) < 2:
        raise InputError(
            f"{name} has no classifier head. Name two or more --classes, and it classifies zero-shot."
        )
    network = _trained(transformers.AutoModelForZeroShotImageClassification, name)
    if not hasattr(network, "logit_scale") or not hasattr(network, "vision_model"):
        raise InputError(f"{name} is neither CLIP nor SigLIP. Wrap it in a file.py:factory.")
    padding: dict[str, Any] = {"padding": True}
    if "siglip" in network.config.model_type:
        padding = {"padding": "max_length", "max_length": SIGLIP_TOKENS}
    tokens = _fetched(transformers.AutoTokenizer, name)(
        [PROMPT.format(label) for label in classes], truncation=True, return_tensors="pt", **padding
    )
    accepted = inspect.signature(network.get_text_features).parameters
    with torch.no_grad():
        texts = network.get_text_features(**{key: tokens[key] for key in tokens if key in accepted})
        return ZeroShot(network, nn.functional.normalize(getattr(texts, "pooler_output", texts)))
