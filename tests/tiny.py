"""A backbone that needs no download and trains in a moment. Importing this registers it with timm."""

from timm.models import register_model
from torch import nn


class Tiny(nn.Sequential):
    num_features = 8

    def __init__(self, num_classes, in_chans=3):
        super().__init__(
            nn.Conv2d(in_chans, 8, 3, 2),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8, num_classes) if num_classes else nn.Identity(),
        )
        self.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "input_size": (3, 16, 16)}
        # The same start each time, as pretrained weights would give.
        weight = self[0].weight.data
        weight.copy_((weight.new_tensor(range(weight.numel())) ** 2).sin().view_as(weight) / 5)
        self[0].bias.data.zero_()

    def get_classifier(self):
        return self[-1]


@register_model
def tiny_backbone(pretrained=False, num_classes=3, in_chans=3, **_):
    return Tiny(num_classes, in_chans)
