"""Figures made of images: the gallery of examples and the ladder."""

import io
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from advdim.analysis.curves import NETWORK, untargeted
from advdim.analysis.loose import marked
from advdim.analysis.seeds import first_seed
from advdim.plots import style
from advdim.plots.photos import show

ROWS = 6
FRAGILE_ACROSS, MOST_FRAGILE = 5, 20


def _image(content: bytes, dtype: type, size: Sequence[int]) -> np.ndarray:
    return np.frombuffer(content, dtype).reshape(-1, *size).astype(np.float32)


def gallery_figure(
    gallery: pd.DataFrame, rows: pd.DataFrame, names: Sequence[str], sizes: dict[str, list[int]]
) -> Figure:
    """`sizes` give the height and width of each resolution; one that they lack is square."""
    gallery = gallery.merge(untargeted(first_seed(rows))[[*NETWORK, "file", "prediction", "mse"]])
    shown = (
        gallery.groupby("resolution").head(max(1, ROWS // gallery["resolution"].nunique())).to_dict("records")
    )
    figure, axes = style.panels(3 * len(shown), columns=3, height=2.35)
    for place, row in enumerate(shown):
        size = sizes.get(str(row["resolution"]), [row["resolution"]] * 2)
        original, change = (
            _image(row["original"], np.uint8, size) / 255,
            _image(row["change"], np.int8, size) / 127,
        )
        gain = 0.5 / max(float(np.quantile(np.abs(change), 0.995)), 0.05)
        left, middle, right = axes[3 * place : 3 * place + 3]
        show(
            left,
            original,
            f"{style.literal(row['file'], 30)}, {row['resolution']} "
            f"px\n{style.literal(names[row['prediction']].split(',')[0], 30)}",
        )
        show(
            middle,
            0.5 + gain * change,
            f"Change, amplified {gain / row['peak']:,.0f} times\nMSE {row['mse']:.1e}",
        )
        show(
            right,
            original + row["brightened"] * row["peak"] * change,
            f"Adversarial\n{style.literal(names[row['fooled_as']].split(',')[0], 30)}",
        )
    return figure


def fragile_figure(table: pd.DataFrame) -> Figure:
    """`table` has a row for each photo of each model, with its `png`."""
    models = style.distinct(table["model"], 20)
    shown = table.groupby("model", sort=False).head(max(1, MOST_FRAGILE // len(models))).to_dict("records")
    figure, axes = style.panels(len(shown), columns=FRAGILE_ACROSS, height=1.9)
    for panel, row in zip(axes, shown, strict=True):
        lines = [models[row["model"]]] * (len(models) > 1)
        lines += [style.literal(row["file"], 20), style.literal(row["class"].split(",")[0], 20)]
        if pd.notna(becomes := row.get("fooled_as")):
            lines.append("→ " + style.literal(becomes.split(",")[0], 18))
        pixels = np.atleast_3d(np.asarray(Image.open(io.BytesIO(row["png"])))) / 255
        show(panel, pixels.transpose(2, 0, 1), marked("\n".join(lines), row["loose"]))
    return figure


def ladder_figure(ladder: pd.DataFrame) -> Figure:
    columns = ladder["label"].nunique()
    longest = 84 // columns  # letters: what the figure's width leaves for the classes, beside their sizes
    figure, axes = style.panels(len(ladder), columns=columns, height=min(2.4, 7.2 / columns + 0.2))
    for panel, row in zip(
        axes, ladder.sort_values("resolution", kind="stable").to_dict("records"), strict=True
    ):
        title = f"{style.literal(row['label'], longest)}, {row['resolution']} px"
        show(panel, _image(row["pixels"], np.uint8, [row["resolution"]] * 2) / 255, title)
    return figure
