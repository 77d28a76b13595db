"""Images as a model sees them."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advdim.plots import style


def show(axes: Axes, pixels: np.ndarray, title: str) -> None:
    """`pixels` are (C, H, W) in [0,1]. Channels that are not red, green and blue show as their mean."""
    if len(pixels) != 3:
        pixels = pixels.mean(0, keepdims=True)
    axes.imshow(pixels.transpose(1, 2, 0).clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="none")
    axes.set_title(title, fontsize=8, y=1)  # to find a place itself, a title would lay out the hidden ticks
    axes.set_axis_off()


def photos_figure(images: Sequence[np.ndarray], titles: Sequence[str]) -> Figure:
    with style.applied():
        figure, axes = style.panels(len(images), columns=style.MOST_COLUMNS, height=2.0)
        for panel, pixels, title in zip(axes, images, titles, strict=True):
            show(panel, pixels, style.literal(title, 24))
    return figure
