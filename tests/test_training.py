"""Fine-tuning: what every backbone must get from it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from advdim.models.contract import Classifier
from advdim.training.adversarial import Recipe
from advdim.training.examples import Examples, shifted
from advdim.training.finetune import finetune, weighted_loss

CPU = torch.device("cpu")


class Pretrained(nn.Module):
    """Its statistics come from other photos and move slowly, and it calls `view`, as users' networks do."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=0.01)
        self.out = nn.Linear(32, 3)
        self.norm.running_mean += 3

    def get_classifier(self):
        return self.out

    def forward(self, x):
        x = nn.functional.adaptive_avg_pool2d(self.norm(self.conv(x)).relu(), 2)
        return self.out(x.view(len(x), -1))


def colors(count):
    labels = np.arange(count) % 3
    pixels = np.random.default_rng(count).integers(0, 128, (count, 3, 12, 12), np.uint8)
    pixels[np.arange(count), labels] += 100
    return Examples(pixels.__getitem__, labels, CPU)


def tuned(folder, epochs, recipe=None):
    torch.manual_seed(0)
    model = Classifier(Pretrained(), classes="rgb")
    options = {"further": False, "recipe": recipe, "rate": None, "seed": 0, "progress_file": folder / "p"}
    finetune(model, colors(96), colors(30), epochs=epochs, **options)
    return model


def test_statistics_are_those_of_the_final_weights_on_the_training_photos(tmp_path):
    network = tuned(tmp_path, 2).network
    features = network.conv(colors(96).batch(np.arange(96))[0]).detach()
    torch.testing.assert_close(network.norm.running_mean, features.mean((0, 2, 3)), atol=1e-4, rtol=0)
    torch.testing.assert_close(network.norm.running_var, features.var((0, 2, 3)), atol=0, rtol=0.1)
    assert network.norm.momentum == 0.01 and not network.norm.training


@pytest.mark.parametrize("recipe", [None, Recipe()])
def test_a_short_fine_tune_learns_an_easy_task(tmp_path, recipe):
    images, labels = colors(60).batch(np.arange(60))
    assert (tuned(tmp_path, 20, recipe)(images).argmax(1) == labels).all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_each_image_is_shifted_by_its_own_whole_pixels(layout):
    torch.manual_seed(0)
    images = torch.rand(40, 2, 16, 32).contiguous(memory_format=layout)
    before, moved = copy.deepcopy(images), shifted(images)
    padded = nn.functional.pad(images, (2, 2, 1, 1), "reflect")
    views = torch.stack([padded[..., y : y + 16, x : x + 32] for y in range(3) for x in range(5)])
    matches = (views == moved).flatten(2).all(2)
    assert matches.any(0).all() and matches.any(1).sum() > 10
    assert moved.is_contiguous(memory_format=layout) and torch.equal(images, before)


def test_smoothing_does_not_pull_images_toward_a_rare_class():
    logits, labels = torch.zeros(1, 3, requires_grad=True), torch.tensor([0])
    weighted_loss(logits, labels, torch.tensor([0.4, 0.4, 100.0]), 0.1).backward()
    assert logits.grad[0].tolist() == pytest.approx([-0.6, 0.3, 0.3])
