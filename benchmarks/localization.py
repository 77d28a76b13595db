"""The PCA box beside scikit-learn's fastest solver, on the same 30,000 augmented images of one class.

python benchmarks/localization.py FOLDER_OF_ONE_CLASS [RESOLUTION]
"""

import sys
import time

import numpy as np
import torch
from sklearn.decomposition import PCA

import advdim
from advdim.data import augmentation


def main(folder: str, resolution: str = "32") -> None:
    originals = (advdim.load_images(folder, int(resolution)).images * 255).round().byte().numpy()
    start = time.perf_counter()
    images = torch.cat(
        list(
            augmentation.augmented(
                originals.__getitem__, augmentation.quota(np.arange(len(originals)), 30_000)
            )
        )
    )
    print(f"augmenting to {len(images)} images: {time.perf_counter() - start:.1f} s")

    start = time.perf_counter()
    rate = advdim.localize(images, method="pca-box").rate
    ours = time.perf_counter() - start
    print(f"advdim: lambda {rate:.5f}, {ours:.1f} s")
    for dtype in (np.float64, np.float32):
        samples = images.flatten(1).numpy().astype(dtype) / 255
        start = time.perf_counter()
        theirs = -np.log(np.ptp(PCA(svd_solver="covariance_eigh").fit_transform(samples), axis=0)).mean()
        spent = time.perf_counter() - start
        print(
            f"scikit-learn, {dtype.__name__}: lambda {theirs:.5f} (off by {theirs - rate:.1e}), {spent:.1f} "
            f"s ({spent / ours:.1f}x)"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
