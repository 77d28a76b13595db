"""A model must score a photo as the library that owns it does."""

import argparse
import pickle
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms._presets import ImageClassification

import advdim
from advdim.models.contract import size_of

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
PHOTOS = [
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
    for shape in ((75, 101), (131, 64))
]


def ours(model):
    recipe = pickle.loads(pickle.dumps(model.recipe))
    pixels = np.stack([recipe(photo, size_of(model.resolution)) for photo in PHOTOS])
    assert pixels.dtype == np.uint8 and repr(recipe) == repr(model.recipe)
    for size in ((24, 24), (20, 36), (36, 20)):
        assert all(recipe(photo, size).shape == (model.channels, *size) for photo in PHOTOS)
    return model(torch.from_numpy(pixels) / 255)


def same_scores(model, expected):
    torch.testing.assert_close(
        ours(model), expected, rtol=0, atol=2e-5 * float(expected.detach().abs().max())
    )


def through(transform, network, mode="RGB"):
    return network.eval()(torch.stack([transform(photo.convert(mode)) for photo in PHOTOS]))


def timms_own(network, arguments=None, mode="RGB"):
    config = timm.data.resolve_data_config(arguments, model=network)
    return through(timm.data.create_transform(**config), network, mode)


def lively(network):
    """Initializations that start from zeros would hide a wrong input."""
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return network.eval()


@pytest.mark.parametrize("name", ["timm:test_resnet.r160_in1k", "hf:timm/test_resnet.r160_in1k"])
def test_a_pretrained_timm_model(name):
    same_scores(
        advdim.load_model(name), timms_own(timm.create_model("test_resnet.r160_in1k", pretrained=True))
    )


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_fine_tune_with_its_own_size_and_normalization(tmp_path, name):
    network = lively(timm.create_model(name, num_classes=3, **({"img_size": 32} if "vit" in name else {})))
    torch.save(network.state_dict(), tmp_path / "w.pth")
    own = {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.3, 0.2)}
    model = advdim.load_model(f"timm:{name}", weights=tmp_path / "w.pth", resolution=32, **own)
    same_scores(model, timms_own(network, own | {"img_size": 32}))


@pytest.mark.parametrize(
    "trained",
    [
        {"input_size": [3, 32, 48], "crop_pct": 0.8, "interpolation": "bilinear", "gp": "max"},
        {"img_size": 32, "crop_pct": None, "crop_mode": "squash", "mean": [0.3], "std": [0.2], "in_chans": 1},
    ],
)
def test_a_checkpoint_of_timms_training_script(tmp_path, trained):
    options = {"num_classes": 4, "in_chans": trained.get("in_chans", 3), "global_pool": trained.get("gp")}
    network, average = (lively(timm.create_model("test_resnet", **options)) for _ in range(2))
    timm.utils.CheckpointSaver(
        network,
        torch.optim.SGD(network.parameters(), 0.1),
        argparse.Namespace(model="test_resnet", output=Path("runs"), **trained),
        timm.utils.ModelEmaV3(average),
        checkpoint_dir=tmp_path,
    ).save_checkpoint(0, metric=np.float64(0.9))
    model = advdim.load_model("timm:test_resnet", weights=tmp_path / "model_best.pth.tar")
    same_scores(model, timms_own(average, trained, "L" if "in_chans" in trained else "RGB"))
    assert "(EMA)" in model.notes[0] and "state_dict_ema" in model.notes[0]


def lightning_checkpoint(path, **modules):
    settings = {"rate": np.float32(0.1), "folder": Path("data"), "counts": defaultdict(list, a=[1])}
    torch.save({"state_dict": nn.ModuleDict(modules).state_dict(), "hyper_parameters": settings}, path)
    return path


def test_a_lightning_checkpoint(tmp_path):
    network, other = (lively(timm.create_model("test_resnet", num_classes=3)) for _ in range(2))

    def load(**modules):
        return advdim.load_model(
            "timm:test_resnet", weights=lightning_checkpoint(tmp_path / "a.ckpt", **modules)
        )

    same_scores(load(model=network, criterion=nn.CrossEntropyLoss(torch.ones(3))), timms_own(network))
    same_scores(load(net=other, ema=torch.optim.swa_utils.AveragedModel(network)), timms_own(network))
    with pytest.raises(advdim.InputError, match=r"several networks.*teacher.*student"):
        load(teacher=network, student=other)
    with pytest.raises(advdim.InputError, match=r"'head\.weight' beside the network"):
        load(backbone=network, head=nn.Linear(3, 3))


def test_a_checkpoint_under_names_of_its_own(tmp_path):
    network = lively(timm.create_model("test_resnet", num_classes=3))
    state = {f"_orig_mod.module.{name}": tensor for name, tensor in network.state_dict().items()}
    average = {"decay": 0.99, "shadow_params": list(network.parameters())}
    torch.save({"best": state, "epoch": 3, "ema": average}, tmp_path / "w.pt")
    model = advdim.load_model("timm:test_resnet", weights=tmp_path / "w.pt")
    same_scores(model, timms_own(network))
    assert model.notes[0] == "The weights are those of w.pt, under 'best'. Its entry 'ema' is not used."


def test_a_whole_pickled_model_is_refused(tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "m.pt")
    with pytest.raises(advdim.InputError, match=r"Save model\.state_dict"):
        advdim.load_model("timm:test_resnet", weights=tmp_path / "m.pt")


def test_a_checkpoint_of_torchvisions_training_script(tmp_path):
    network, average = (lively(torchvision.models.shufflenet_v2_x0_5(num_classes=3)) for _ in range(2))
    checkpoint = {
        "model": network.state_dict(),
        "model_ema": torch.optim.swa_utils.AveragedModel(average).state_dict(),
        "args": argparse.Namespace(interpolation="bicubic", val_resize_size=40, val_crop_size=32),
    }
    torch.save(checkpoint, tmp_path / "checkpoint.pth")
    preset = ImageClassification(crop_size=32, resize_size=40, interpolation=InterpolationMode.BICUBIC)
    model = advdim.load_model("torchvision:shufflenet_v2_x0_5", weights=tmp_path / "checkpoint.pth")
    same_scores(model, through(preset, average))


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_torchvisions_inceptions(tmp_path, monkeypatch, name):
    """Built as torchvision builds them from published weights: GoogLeNet then drops its auxiliary heads."""
    published = torchvision.models.get_model_weights(name).DEFAULT
    state = torchvision.models.get_model(name, init_weights=False).state_dict()
    for tensor in state.values():
        tensor.mul_(2.4 if tensor.ndim == 4 else 1)  # which carries the input through to the scores
    monkeypatch.setattr(type(published), "get_state_dict", lambda *_, **__: state)
    network = torchvision.models.get_model(name, weights=published)
    torch.save(network.state_dict(), tmp_path / "w.pth")
    with torch.no_grad():
        expected = through(published.transforms(), network)
        same_scores(advdim.load_model(f"torchvision:{name}", weights=tmp_path / "w.pth"), expected)
        same_scores(advdim.load_model(f"torchvision:{name}"), expected)


def hugging_face_models():
    t, square = transformers, {"height": 32, "width": 32}
    return {
        "dinov2": (
            t.Dinov2Config(image_size=64, patch_size=8, **TINY),
            t.BitImageProcessor(size={"shortest_edge": 40}, crop_size=square),
        ),
        "convnext": (
            t.ConvNextConfig(num_stages=1, hidden_sizes=[8], depths=[1]),
            t.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
        ),
        "siglip": (
            t.SiglipConfig(text_config=TINY, vision_config={"image_size": 32, "patch_size": 8, **TINY}),
            t.SiglipImageProcessor(size=square),
        ),
        "mobilevit": (
            t.MobileViTConfig(hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7),
            t.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=square),
        ),
        "efficientnet": (
            t.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1]),
            t.EfficientNetImageProcessor(size={"height": 24, "width": 32}, rescale_offset=True),
        ),
    }


@pytest.mark.parametrize("name", ["dinov2", "convnext", "siglip", "mobilevit", "efficientnet"])
def test_a_hugging_face_classifier(tmp_path, name):
    config, processor = hugging_face_models()[name]
    network = lively(transformers.AutoModelForImageClassification.from_config(config))
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model, inputs = advdim.load_model(f"hf:{tmp_path}"), processor(PHOTOS, return_tensors="pt")
    same_scores(model, network(**inputs).logits)
    pixels = torch.from_numpy(np.stack([model.recipe(p, size_of(model.resolution)) for p in PHOTOS]))
    torch.testing.assert_close(model.before(pixels / 255), inputs["pixel_values"])
    red = model.recipe(Image.new("RGB", (50, 40), "red"), (16, 16))
    assert red[:, 8, 8].tolist() == [255, 0, 0]


@pytest.mark.parametrize("loader", ["advdim", "transformers"])
def test_hardening_asks_the_hub_for_no_kernels(tmp_path, monkeypatch, loader):
    config = transformers.ViTConfig(image_size=8, patch_size=4, **TINY)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    if loader == "transformers":
        model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    asked = []  # on a GPU, each True is a download
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, wanted, *a, **k: asked.append(wanted)
    )
    if loader == "advdim":
        model = advdim.load_model(f"hf:{tmp_path}")
    advdim.harden(model, torch.rand(4, 3, 8, 8), [0] * 4, eps=0.5, norm="l2", epochs=1)
    assert not any(asked)


def test_a_timm_model_fine_tuned_through_transformers(tmp_path):
    network = transformers.AutoModelForImageClassification.from_pretrained(
        "timm/test_resnet.r160_in1k", num_labels=2, ignore_mismatched_sizes=True
    )
    network.config.label_names = ["cat", "dog"]
    lively(network).save_pretrained(tmp_path)
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(PHOTOS)
    model = advdim.load_model(f"hf:{tmp_path}")
    same_scores(model, network(**inputs).logits)
    assert model.classes == ["cat", "dog"]


def word_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = ["?", "_", "end", "photo", "cat", "dog", "sea", "lion", "."]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A end", special_tokens=[("end", 2)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="_").save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_zero_shot_equals_the_transformers_pipeline(tmp_path, family):
    tokenizer, classes = word_tokenizer(tmp_path), ["cat", "dog", "sea lion"]
    config = getattr(transformers, f"{family}Config")(
        text_config={"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, **TINY},
        vision_config={"image_size": 32, "patch_size": 8, **TINY},
    )
    network = lively(getattr(transformers, f"{family}Model")(config))
    sizes = {"size": 32, "crop_size": 32} if family == "CLIP" else {"size": {"height": 32, "width": 32}}
    processor = getattr(transformers, f"{family}ImageProcessor")(**sizes)
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    pipeline = transformers.pipeline(
        "zero-shot-image-classification", network, tokenizer=tokenizer, image_processor=processor
    )
    answers = [
        {a["label"]: a["score"] for a in pipeline(photo, candidate_labels=classes)} for photo in PHOTOS
    ]
    logits = ours(advdim.load_model(f"hf:{tmp_path}", classes=classes))
    scores = logits.softmax(1) if family == "CLIP" else logits.sigmoid()
    torch.testing.assert_close(scores, torch.tensor([[answer[c] for c in classes] for answer in answers]))
    with pytest.raises(advdim.InputError, match=r"no classifier head.*--classes"):
        advdim.load_model(f"hf:{tmp_path}")


@pytest.mark.parametrize("encoder", ["CLIPVisionModelWithProjection", "ViTModel"])
def test_an_encoder_with_no_head_is_refused(tmp_path, encoder):
    kind = getattr(transformers, encoder)
    kind(kind.config_class(image_size=32, patch_size=8, **TINY)).save_pretrained(tmp_path)
    transformers.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(tmp_path)
    with pytest.raises(advdim.InputError, match=r"no (trained )?classifier head"):
        advdim.load_model(f"hf:{tmp_path}")
