"""Models that come as a .pt2 program."""

import copy
import io
import zipfile

import pytest
import torch
from graphs import Net, assert_same, clear_photos, photos
from torch import nn

import advdim

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def as_pt2(path, net, batch=None):
    shapes = None if batch is None else ({0: batch},)
    torch.export.save(torch.export.export(net, (photos(4),), dynamic_shapes=shapes), path / "m.pt2")
    return path / "m.pt2"


@pytest.mark.parametrize("batch", [None, torch.export.Dim("n"), torch.export.Dim("n", min=3, max=6)])
def test_a_program_takes_any_number_of_images(tmp_path, batch):
    net = Net()
    model = advdim.load_model(as_pt2(tmp_path, net, batch))
    assert model.resolution == 8
    for count in (1, 13):
        assert_same(model, net, photos(count))


@pytest.mark.parametrize(
    "leave", [lambda features, logits: (features, logits), lambda _, logits: (300 * logits).softmax(1)]
)
def test_a_program_is_attacked_like_its_source(tmp_path, leave):
    net = Net(leave=leave)
    images = clear_photos(net, 5)
    distance = advdim.attack(advdim.load_model(as_pt2(tmp_path, net)), images).distance
    torch.testing.assert_close(distance, advdim.attack(net.scores, images).distance, rtol=0.03, atol=0)


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout()])
def test_a_program_in_training_mode_is_refused(tmp_path, layer):
    with pytest.raises(advdim.InputError, match=r"training mode.*model\.eval\(\)"):
        advdim.load_model(as_pt2(tmp_path, nn.Sequential(layer, Net())))


def test_a_program_that_takes_uint8(tmp_path):
    net = Net(lambda x: x.permute(0, 3, 1, 2).float() / 255)
    example = torch.ones(2, 8, 8, 3, dtype=torch.uint8)
    torch.export.save(torch.export.export(net, (example,)), tmp_path / "m.pt2")
    assert_same(advdim.load_model(tmp_path / "m.pt2"), net.scores, photos())
    with pytest.raises(advdim.InputError, match="takes uint8"):
        advdim.load_model(tmp_path / "m.pt2", mean=0.5)


def test_a_program_from_another_device(tmp_path):
    net = Net(leave=lambda _, logits: logits.float() + torch.arange(4, device=logits.device))
    with (
        zipfile.ZipFile(as_pt2(tmp_path, net)) as source,
        zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as moved,
    ):
        for name in source.namelist():
            on_gpu = source.read(name).replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 7')
            moved.writestr(name, on_gpu)
    assert b'"cuda"' in (tmp_path / "gpu.pt2").read_bytes()
    model = advdim.load_model(tmp_path / "gpu.pt2")
    assert_same(model, net, photos())
    assert copy.deepcopy(model).to("meta")(photos().to("meta")).shape == (5, 4)


def test_a_program_with_a_pickled_object_is_refused(tmp_path):
    part = io.BytesIO()
    torch.save(((nn.Identity(),), {}), part)
    with (
        zipfile.ZipFile(as_pt2(tmp_path, Net())) as source,
        zipfile.ZipFile(tmp_path / "o.pt2", "w") as other,
    ):
        for name in source.namelist():
            other.writestr(name, part.getvalue() if name.endswith(".pt") else source.read(name))
    with pytest.raises(advdim.InputError, match="could run code"):
        advdim.load_model(tmp_path / "o.pt2")
