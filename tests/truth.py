"""Small models, and their true distances from SciPy."""

import numpy as np
import torch
from scipy.optimize import linprog, minimize
from torch import nn


def linear(shape=(3, 4, 4), classes=5, spread=0.0):
    """`spread` moves the classes apart, until the box binds. Their weights differ in length."""
    layer = nn.Linear(int(np.prod(shape)), classes)
    with torch.no_grad():
        layer.weight.normal_().mul_(torch.rand(classes, 1) * 2 + 0.3)
        layer.bias.copy_(-layer.weight.sum(1) / 2)
        layer.bias[0] += spread
    return nn.Sequential(nn.Flatten(), layer).eval()


def convnet(classes=4, channels=3):
    model = nn.Sequential(
        nn.Conv2d(channels, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, 2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(72, classes),
    )
    with torch.no_grad():
        model[1].running_var.uniform_(0.02, 0.05)
        model[-1].weight.mul_(10)
        model[-1].bias.sub_(model.eval()(torch.rand(32, channels, 12, 12)).mean(0))
    return model


def on_grid(*shape):
    return torch.randint(256, shape) / 255


def _least(a, b, x, norm, basis):
    """min |d| with a d >= b, 0 <= x + d <= 1, and d in the span of `basis`."""
    n, k = basis.shape
    rows, limits = np.vstack([a @ basis, basis, -basis]), np.concatenate([b, -x, x - 1])
    extra = np.eye(n) if norm == "l1" else np.ones((n, 1))
    sized = np.block([[-rows, np.zeros((len(rows), extra.shape[1]))], [basis, -extra], [-basis, -extra]])
    cost = np.r_[np.zeros(k), np.ones(extra.shape[1])]
    program = linprog(cost, sized, np.r_[-limits, np.zeros(2 * n)], bounds=(None, None))
    if program.status != 0 or norm != "l2":
        return program.fun if program.status == 0 else np.inf
    constraint = {"type": "ineq", "fun": lambda c: rows @ c - limits, "jac": lambda c: rows}
    found = minimize(
        lambda c: c @ c,
        program.x[:k],
        jac=lambda c: 2 * c,
        constraints=constraint,
        method="SLSQP",
        options={"ftol": 1e-12, "maxiter": 500},
    )
    return np.sqrt(found.fun)


def optimum(model, images, target=None, norm="l2", basis=None):
    w, bias = (p.detach().double().numpy() for p in model[1].parameters())
    basis = np.eye(w.shape[1]) if basis is None else basis.double().numpy()
    distances = []
    for index, x in enumerate(images.flatten(1).double().numpy()):
        z = w @ x + bias
        if target is None:
            own = z.argmax()
            programs = [(w[[j]] - w[own], z[own] - z[[j]]) for j in range(len(z)) if j != own]
        else:
            j = int(target[index])
            programs = [(np.delete(w[j] - w, j, 0), np.delete(z - z[j], j))]
        distances.append(min(_least(a, b, x, norm, basis) for a, b in programs))
    return torch.tensor(distances).float()


def assert_near(found, truth, tolerance):
    """A verified distance cannot be under the optimum, and must be close above it."""
    assert found.isinf().equal(truth.isinf()), (found, truth)
    ratio = (found / truth)[truth.isfinite()]
    assert ratio.min() > 1 - 1e-3 and ratio.max() < 1 + tolerance, ratio
