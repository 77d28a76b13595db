"""Models whose gradient is not PyTorch's own: int8, Keras and JAX."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx

import advdim
from advdim.models.adapters import adapted
from advdim.models.loaders.jax import from_jax
from advdim.models.twins import with_twin

os.environ["KERAS_BACKEND"] = "torch"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def photos(count=4):
    return 0.3 + 0.4 * nn.functional.interpolate(torch.rand(count, 3, 3, 3), 8, mode="bilinear")


def gradient(model, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(model(images)[:, 1].sum(), images)[0]


class Quantizable(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.Hardswish(), nn.BatchNorm2d(8), nn.LeakyReLU(0.2)
        )
        self.sum, self.join = FloatFunctional(), FloatFunctional()
        self.head = nn.Sequential(
            nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 16), nn.ReLU6(), nn.Linear(16, 4)
        )

    def forward(self, images):
        stem = self.stem(self.enter(images))
        return self.leave(self.head(self.join.cat([self.sum.add_relu(stem, self.block(stem)), stem], 1)))


def quantized(net, kind):
    net, calibration = copy.deepcopy(net), photos(256)
    if kind == "dynamic":
        return quantization.quantize_dynamic(net)
    if kind == "fx":
        net = quantize_fx.prepare_fx(net, quantization.get_default_qconfig_mapping(), (calibration,))
        net(calibration)
        return quantize_fx.convert_fx(net)
    net.qconfig = quantization.get_default_qconfig()
    net = quantization.prepare(quantization.fuse_modules(net, [["stem.0", "stem.1", "stem.2"]]))
    net(calibration)
    return quantization.convert(net)


@pytest.mark.parametrize("kind", ["eager", "fx", "dynamic"])
@pytest.mark.parametrize("held", [lambda m: m, lambda m: lambda x: m(x)], ids=["module", "function"])
def test_an_int8_model_keeps_its_scores_and_gains_its_float_gradient(kind, held):
    net, images = Quantizable().eval(), photos(16)
    int8 = quantized(net, kind)
    model, truth = copy.deepcopy(with_twin(held(int8))), torch.cat([int8(x[None]) for x in images])
    with torch.no_grad():
        assert model(images).equal(truth)
    assert (model(images) - truth).norm() < 0.03 * truth.norm()
    assert (
        torch.cosine_similarity(gradient(model, images).flatten(), gradient(net, images).flatten(), 0) > 0.95
    )
    assert with_twin(model) is model


def test_the_twin_of_an_int8_model_rounds_where_rounding_decides_the_scores():
    layer, images = nn.Linear(192, 4, bias=False), photos()
    layer.qconfig = quantization.default_qconfig
    stubs = quantization.prepare(quantization.QuantWrapper(layer))
    stubs.quant(60 * photos())  # calibrated on a range that leaves these photos two levels
    stubs.module(photos(64).flatten(1) * 2)
    int8 = nn.Sequential(nn.Flatten(), quantization.convert(stubs))
    truth = int8(images)
    assert (with_twin(int8)(images) - truth).norm() > 0.1 * truth.norm()
    model = adapted(int8, images)
    assert (model(images) - truth).norm() < 0.03 * truth.norm() and gradient(model, images).any()


def test_a_dynamic_int8_model_that_ends_in_a_softmax_is_fooled():
    int8 = quantization.quantize_dynamic(nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.Softmax(1)))
    result = advdim.attack(int8, photos(2), effort="quick")
    for example, prediction in zip(result.adversarial, result.prediction, strict=True):
        assert int8(example[None]).argmax() != prediction


def test_an_ordinary_model_is_left_as_it_is():
    net = Quantizable()
    for model in (net, lambda x: net(x), lambda x: (net(x), x.flatten(1)), advdim.defend(net, "jpeg")):
        assert adapted(model, photos()) is model


def test_features_before_the_scores_are_passed_over():
    body, head, images = nn.Sequential(nn.Flatten(), nn.Linear(192, 8)), nn.Linear(8, 3), photos()
    model = adapted(lambda x: ((features := body(x)), head(features)), images)
    assert model(images).equal(head(body(images)))


def to_the_boundary(images, weight):
    """Exact, for the two classes of images.flatten(1) @ weight."""
    return (images.flatten(1) @ weight.diff()).abs()[:, 0] / weight.diff().norm()


def centered_weight():
    weight = torch.randn(192, 2)
    return weight - weight.mean(0)


def test_a_jax_function_has_its_own_scores_and_gradient():
    import jax

    kernel, images = np.random.default_rng(0).normal(size=(3, 3, 3, 4)).astype("float32"), photos(3)

    def function(x):
        numbers = ("NHWC", "HWIO", "NHWC")
        return jax.numpy.tanh(
            jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers)
        ).mean((1, 2))

    pixels = images.permute(0, 2, 3, 1).numpy()
    slope = np.array(jax.grad(lambda x: function(x)[:, 1].sum())(pixels)).transpose(0, 3, 1, 2)
    for model in (from_jax(function), adapted(function, images)):
        np.testing.assert_allclose(model(images), function(pixels), atol=1e-5)
        np.testing.assert_allclose(gradient(model, images), slope, atol=1e-5)


def test_a_jax_function_is_attacked_exactly():
    import jax.numpy as jnp

    weight, images = centered_weight(), photos()
    result = advdim.attack(lambda x: jnp.reshape(x, (len(x), -1)) @ jnp.asarray(weight.numpy()), images)
    torch.testing.assert_close(result.distance, to_the_boundary(images, weight), rtol=0.01, atol=0)


KERAS_CHECK = """
import sys, keras, torch, advdim
model, (images, scores, slope) = advdim.load_model(sys.argv[1]), torch.load(sys.argv[2])
torch.testing.assert_close(model(images), scores)
torch.testing.assert_close(torch.autograd.grad(model(images.requires_grad_())[:, 1].sum(), images)[0], slope)
print(model.notes[0])
"""


def test_a_keras_file_on_two_backends(tmp_path):
    keras = pytest.importorskip("keras")

    layers, images = keras.layers, photos()
    stack = [
        layers.Rescaling(1 / 127.5, -1),
        layers.Conv2D(4, 3),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
    ]
    net = keras.Sequential([keras.Input((8, 8, 3)), *stack, layers.Flatten(), layers.Dense(3, "softmax")])
    net.save(tmp_path / "m.keras")
    model = advdim.load_model(tmp_path / "m.keras")
    scores = torch.from_numpy(net.predict(images.permute(0, 2, 3, 1).numpy() * 255, verbose=0))
    torch.testing.assert_close(model(images), scores)
    assert model.resolution == 8
    torch.save((images, scores, gradient(model, images)), tmp_path / "truth.pt")
    command = [sys.executable, "-c", KERAS_CHECK, tmp_path / "m.keras", tmp_path / "truth.pt"]
    done = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax"}, capture_output=True, text=True)
    assert "Keras on jax" in done.stdout, done.stderr


def test_a_keras_model_is_attacked_exactly():
    keras = pytest.importorskip("keras")

    weight, images = centered_weight(), photos()
    net = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")])
    net.set_weights([weight.view(3, 64, 2).transpose(0, 1).reshape(192, 2).numpy(), np.zeros(2)])
    distance = advdim.attack(net, images).distance
    torch.testing.assert_close(distance, to_the_boundary(images, weight), rtol=0.01, atol=0)
