import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import Conv2dSame
from torch import nn

from advdim.attacks import kernels, winograd

counts, sides = st.integers(1, 3), st.integers(7, 21)
onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="built without oneDNN")


def assert_same(amend, layer, shape, dtype=torch.float32, tolerance=1e-4):
    plain = nn.Sequential(layer, nn.SiLU(inplace=True)).requires_grad_(False)
    quick = amend(copy.deepcopy(plain).to(dtype))
    assert "forward" in vars(quick[0])
    for size in (shape[0], shape[0] + 1):
        values = torch.rand(size, *shape[1:], requires_grad=True)
        expected, found = plain(values), quick(values).float()
        weights = torch.randn_like(expected)
        gradients = [torch.autograd.grad(output, values, weights) for output in (found, expected)]
        torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), atol=tolerance, rtol=0)


@given(counts, st.integers(1, 21), st.integers(1, 21), st.booleans())
def test_winograd_equals_a_plain_convolution(count, height, width, bias):
    assert_same(winograd.transform, nn.Conv2d(48, 56, 3, padding=1, bias=bias), (count, 48, height, width))


@onednn
@given(
    counts,
    sides,
    sides,
    st.sampled_from([(3, 1), (1, 1), (8, 1), (8, 2), (8, 8)]),
    st.sampled_from([1, 2, 3, 7, (3, 5)]),
    st.sampled_from([2, 3, (1, 2)]),
    st.sampled_from([0, 1, (2, 0), "same"]),
)
def test_a_packed_convolution_equals_a_plain_one(count, height, width, grouping, kernel, stride, padding):
    channels, groups = grouping
    kind, padding = (Conv2dSame, 0) if padding == "same" else (nn.Conv2d, padding)
    layer = kind(channels, 16, kernel, stride, padding, groups=groups, bias=count > 1)
    assert_same(kernels.pack, layer, (count, channels, height, width))


@onednn
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(200, 180), (2, 200)),
        (lambda: nn.Linear(200, 180, bias=False), (2, 5, 200)),
        (lambda: nn.Conv2d(64, 64, 3, padding=1), (2, 64, 5, 6)),
        (lambda: nn.Conv2d(16, 16, 3, 2, 1, groups=16), (2, 16, 9, 8)),
    ],
)
def test_packed_layers_equal_plain_ones_in_either_precision(build, shape, dtype):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU has no bfloat16")
    assert_same(kernels.pack, build(), shape, dtype, 1e-4 if dtype == torch.float32 else 0.05)
