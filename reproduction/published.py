"""What Malekzadeh Goradel et al. (arXiv:2606.26207) report for Food-30, in advdim's names."""

RESOLUTIONS = (64, 128, 256, 400)
MSE90 = {  # Table IV
    ("mobilenet", "standard"): (1.25e-5, 3.01e-6, 9.45e-7, 4.49e-7),
    ("mobilenet", "adversarial"): (4.71e-5, 1.76e-5, 9.17e-6, 3.33e-6),
    ("mobilenet", "jpeg"): (1.68e-5, 5.63e-6, 1.44e-6, 7.41e-7),
    ("mobilenet", "denoise"): (1.83e-5, 5.79e-6, 2.01e-6, 1.05e-6),
    ("efficientnet", "standard"): (1.15e-5, 4.08e-6, 1.07e-6, 8.45e-7),
    ("efficientnet", "adversarial"): (3.90e-5, 1.74e-5, 4.04e-6, 2.89e-6),
    ("efficientnet", "jpeg"): (1.05e-5, 3.69e-6, 1.14e-6, 6.37e-7),
    ("efficientnet", "denoise"): (1.53e-5, 6.92e-6, 2.06e-6, 1.27e-6),
    ("resnet50", "standard"): (1.35e-5, 4.86e-6, 2.08e-6, 1.72e-6),
    ("resnet50", "adversarial"): (3.16e-4, 1.49e-4, 8.65e-5, 5.68e-5),
    ("resnet50", "jpeg"): (1.86e-5, 7.83e-6, 2.61e-6, 1.21e-6),
    ("resnet50", "denoise"): (1.92e-5, 8.26e-6, 3.91e-6, 2.63e-6),
    ("clip", "standard"): (3.99e-6, 2.01e-6, 1.11e-6, 6.12e-7),
    ("clip", "adversarial"): (6.58e-6, 4.49e-6, 2.30e-6, 1.33e-6),
    ("clip", "jpeg"): (2.00e-6, 8.83e-7, 6.23e-7, 4.05e-7),
    ("clip", "denoise"): (6.04e-5, 3.19e-5, 1.84e-5, 1.12e-5),
}
# Table VI, on its adversarially trained ResNet-50.
UNTARGETED = (3.15e-4, 1.49e-4, 8.65e-5, 5.66e-5)
TARGETED = {"average": (1.12e-3, 4.72e-4, 2.53e-4, 1.49e-4), "worst": (1.72e-3, 7.46e-4, 3.59e-4, 2.50e-4)}
# Table II, by resolution.
RATES = {
    "beignets": {32: 1.01, 48: 1.40, 64: 1.75, 96: 2.44},
    "classes": {32: 0.82, 48: 1.17, 64: 1.53, 96: 2.27},
    "whole": {32: 0.65, 48: 0.96, 64: 1.26, 96: 1.86},
}


def at(values: tuple[float, ...], resolution: int) -> float:
    return values[RESOLUTIONS.index(resolution)]
