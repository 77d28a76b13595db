import numpy as np
import pytest
import scipy.fft
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from truth import assert_near, convnet, linear, on_grid, optimum

import advdim
from advdim import subspaces

SHAPE = (3, 6, 6)
FAMILIES = {
    "random": lambda shape, k: subspaces.random(shape, k),
    "fast": lambda shape, k: subspaces.random(shape, k, exact=False),
    "pixels": subspaces.pixels,
    "dct": subspaces.dct,
    "patch": lambda shape, k: subspaces.patch(shape, 3),
    "nearest": lambda shape, k: subspaces.upsampled(shape, 3),
    "bilinear": lambda shape, k: subspaces.upsampled(shape, 3, mode="bilinear"),
}


def matrix(space):
    return space.expand(torch.eye(space.k)).T


@given(
    st.sampled_from(list(FAMILIES)),
    st.sampled_from([1, 3]),
    st.integers(3, 8),
    st.integers(3, 8),
    st.floats(0, 1),
)
def test_every_family_is_orthonormal(family, channels, height, width, share):
    k = max(1, round(share * channels * height * width))
    space = FAMILIES[family]((channels, height, width), k)
    columns, vectors = matrix(space), torch.randn(2, space.dimension)
    assert space.k == k or family in ("patch", "nearest", "bilinear")
    torch.testing.assert_close(columns.T @ columns, torch.eye(space.k), atol=1e-5, rtol=0)
    torch.testing.assert_close(space.reduce(vectors), vectors @ columns, atol=1e-5, rtol=0)


def test_dct_and_upsampling_span_what_they_say():
    image = torch.randn(1, *SHAPE)
    spectrum = scipy.fft.dctn(subspaces.dct(SHAPE, 12).project(image).numpy(), axes=(2, 3), norm="ortho")
    expected = np.zeros_like(spectrum)
    expected[..., :2, :2] = scipy.fft.dctn(image.numpy(), axes=(2, 3), norm="ortho")[..., :2, :2]
    np.testing.assert_allclose(spectrum, expected, atol=1e-5)
    for mode in ("nearest", "bilinear"):
        enlarged = torch.nn.functional.interpolate(torch.randn(1, 3, 3, 3), 6, mode=mode)
        torch.testing.assert_close(subspaces.upsampled(SHAPE, 3, mode=mode).project(enlarged), enlarged)


@pytest.mark.parametrize("family", FAMILIES)
def test_unbounded_distances_match_the_closed_form(family):
    model, images, space = linear(SHAPE, 4), torch.rand(6, *SHAPE), FAMILIES[family](SHAPE, 9)
    logits, weight = model(images).detach(), model[1].weight.detach()
    top, own = logits.max(1)
    exact = (
        ((top[:, None] - logits) / ((weight[own, None] - weight) @ matrix(space)).norm(dim=2))
        .nan_to_num(torch.inf)
        .amin(1)
    )
    assert_near(advdim.attack(model, images, subspace=space, box=False).distance, exact, 0.01)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("targeted", [False, True])
def test_distances_match_scipy_where_the_box_binds(family, targeted, unchallenged):
    model, space = linear(SHAPE, 3, spread=4), FAMILIES[family](SHAPE, 27)
    images = (torch.rand(6, *SHAPE) * 1.1 - 0.05).clamp(0, 1)
    target = model(images).argsort(1)[:, 1] if targeted else None
    result = advdim.attack(model, images, target=target, subspace=space)
    assert_near(result.distance, optimum(model, images, target, basis=matrix(space)), 0.01)
    change = result.adversarial - images
    assert (change - space.project(change)).abs().max() < 1e-4
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1


def test_the_search_alone_reaches_the_optimum_where_the_box_bends_the_way(unchallenged):
    """In a large job, most images get no second search."""
    torch.manual_seed(7)
    model, space = linear(SHAPE, 3, spread=4), FAMILIES["bilinear"](SHAPE, 27)
    images = (torch.rand(6, *SHAPE) * 1.1 - 0.05).clamp(0, 1)[4:]
    target = model(images).argsort(1)[:, 1]
    result = advdim.attack(model, images, target=target, subspace=space)
    assert_near(result.distance, optimum(model, images, target, basis=matrix(space)), 0.005)


def test_a_subspace_with_no_example_gives_infinity(unchallenged):
    model, images = linear(SHAPE, 2), torch.rand(3, *SHAPE)
    normal = model[1].weight.diff(dim=0).detach().T
    blind = torch.linalg.qr(torch.cat([normal, torch.randn(108, 5)], 1)).Q[:, 1:]
    assert advdim.attack(model, images, subspace=blind).distance.isinf().all()
    assert (
        advdim.attack(model, images[:1].round(), subspace=subspaces.random(SHAPE, 3)).distance.isinf().all()
    )


@pytest.mark.parametrize(("norm", "quantize"), [("l2", True), ("linf", False), ("l1", False), ("l0", True)])
def test_norms_and_the_grid_compose_with_a_mask(norm, quantize):
    model, images = convnet(), on_grid(4, 3, 12, 12)
    result = advdim.attack(
        model, images, norm=norm, quantize=quantize, subspace=subspaces.patch((3, 12, 12), 6)
    )
    change = result.adversarial - images
    change[..., 3:9, 3:9] = 0
    assert result.success.all() and not change.any()


@pytest.mark.parametrize("norm", ["linf", "l1"])
def test_other_norms_inside_a_dense_subspace(norm):
    model, images, space = linear(SHAPE, 2), 0.3 + 0.4 * torch.rand(4, *SHAPE), subspaces.dct(SHAPE, 27)
    assert_near(
        advdim.attack(model, images, norm=norm, subspace=space).distance,
        optimum(model, images, norm=norm, basis=matrix(space)),
        0.1,
    )


@pytest.mark.parametrize("exact", [True, False])
def test_alignment_obeys_the_beta_law(exact):
    direction = torch.nn.functional.normalize(torch.randn(1, 768))
    squares = [
        float(subspaces.random((3, 16, 16), 10, seed=s, exact=exact).reduce(direction).square().sum())
        for s in range(500)
    ]
    assert scipy.stats.kstest(squares, scipy.stats.beta(5, 379).cdf).pvalue > 0.01


def test_eigenvectors_are_not_centered():
    shared = torch.randn(1, *SHAPE)
    space = subspaces.eigen(shared + 0.1 * torch.randn(50, *SHAPE), 1)
    assert space.project(shared).norm() > 0.99 * shared.norm()
