"""A round trip through the real JPEG codec, with 4:2:0 chroma."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def compressed(pixels: np.ndarray, quality: int) -> Image.Image:
    """`pixels` are (H, W, 3) or (H, W, 1) uint8."""
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "JPEG", quality=quality)
    return Image.open(file, formats=["JPEG"])


def through_jpeg(images: Tensor, quality: int) -> Tensor:
    """(N, C, H, W) uint8, before and after."""

    def round_trip(part: np.ndarray) -> list[np.ndarray]:
        return [np.atleast_3d(np.asarray(compressed(image, quality))) for image in part]

    pixels, workers = images.permute(0, 2, 3, 1).contiguous().cpu().numpy(), torch.get_num_threads()
    with ThreadPoolExecutor(workers) as pool:
        decoded = [image for part in pool.map(round_trip, np.array_split(pixels, workers)) for image in part]
    return torch.from_numpy(np.stack(decoded)).to(images.device).permute(0, 3, 1, 2)
