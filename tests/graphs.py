"""A small network to export, and what its graphs are compared by."""

import torch
from torch import nn


class Net(nn.Module):
    """`enter` makes (N, C, H, W) of the input, and `leave` makes the outputs of features and logits."""

    def __init__(self, enter=lambda x: x, leave=lambda features, logits: logits, channels=3):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
        self.pool, self.head = nn.MaxPool2d(4), nn.Linear(32, 4)
        self.enter, self.leave = enter, leave
        self.eval()

    def features(self, images):
        stem = self.stem(images)
        return self.pool(stem + self.block(stem)).reshape(images.shape[0], -1)

    def scores(self, images):
        return self.head(self.features(images))

    def forward(self, given):
        features = self.features(self.enter(given))
        return self.leave(features, self.head(features))


def photos(count=5, channels=3):
    smooth = nn.functional.interpolate(torch.rand(count, channels, 3, 3), 8, mode="bilinear")
    smooth[:, :, 0, 0], smooth[:, :, -1, -1] = 0, 1  # pixels on the bounds must get a gradient too
    return (smooth * 255).round() / 255


def clear_photos(net, count):
    """Far from a tie, where a distance would be little more than the allowance for rounding."""
    images = photos(8 * count)
    first, second = net.scores(images).topk(2).values.T
    return images[(first - second).topk(count).indices]


def gradient(model, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(model(images)[:, 1].sum(), images)[0]


def assert_same(model, truth, images):
    with torch.no_grad():
        torch.testing.assert_close(model(images), truth(images))
    torch.testing.assert_close(gradient(model, images), gradient(truth, images))
