"""advdim's pixels are those of the user's own evaluation code."""

import struct

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image, ImageCms, ImageOps
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import advdim
from advdim.data.decoding import inspected
from advdim.data.ladder import build_ladder
from advdim.data.listing import list_images


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Photos on which a viewer and an evaluation script disagree, in several shapes."""
    root, rng, turned = tmp_path_factory.mktemp("awkward"), np.random.default_rng(0), Image.Exif()
    turned[0x0112] = 6
    lab = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    cases = [
        ("a/turned.jpg", (90, 70, 3), {"exif": turned}),
        ("a/clear.png", (61, 83, 4), {}),
        ("b/gray.jpg", (75, 75), {}),
        ("b/large.jpg", (1600, 1700, 3), {"icc_profile": lab}),
    ]
    for name, shape, options in cases:
        (root / name).parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)).save(root / name, **options)
    return root


def theirs(root, transform):
    """But upright, as a rotated phone photo must be read."""

    def upright(path):
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")

    return torch.stack([image for image, _ in ImageFolder(root, transform, loader=upright)])


def test_a_timm_model_gets_timms_pixels(awkward, tmp_path):
    network = timm.create_model("test_resnet", num_classes=2).eval()
    torch.save(network.state_dict(), tmp_path / "w.pth")
    model = advdim.load_model("timm:test_resnet", weights=tmp_path / "w.pth")
    data = advdim.load_images(awkward, model=model)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert data.images.equal(theirs(awkward, T.Compose(transform.transforms[:-1])))
    torch.testing.assert_close(model(data.images), network(theirs(awkward, transform)))
    assert data.labels.tolist() == [0, 0, 1, 1] and "timm's own" in data.preprocessing
    squashed = advdim.load_images(awkward, 32, model=model, fit="squash").images
    assert squashed[2].equal(theirs(awkward, T.Compose([T.Resize((32, 32)), T.ToTensor()]))[2])


def test_a_torchvision_model_gets_torchvisions_pixels(awkward, tmp_path):
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=2)
    torch.save(network.state_dict(), tmp_path / "w.pth")
    model = advdim.load_model("torchvision:shufflenet_v2_x0_5", weights=tmp_path / "w.pth")
    own = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    assert model.before(advdim.load_images(awkward, model=model).images).equal(theirs(awkward, own))


@pytest.mark.parametrize(
    "transform",
    [
        T.Compose([T.Resize(20), T.CenterCrop((12, 18)), T.ToTensor()]),
        T.Compose([T.ToTensor(), T.Resize((9, 9))]),  # off the 8-bit grid
        T.Compose([T.Grayscale(), T.Resize((9, 9)), T.ToTensor()]),
    ],
)
def test_a_transform_gives_its_own_pixels(awkward, transform):
    assert advdim.load_images(awkward, transform=transform).images.equal(
        theirs(awkward, transform).clamp(0, 1)
    )


def test_a_transform_may_return_a_pil_image_or_an_array(awkward):
    expected = theirs(awkward, T.Compose([T.Resize((6, 9)), T.ToTensor()]))
    for transform in (T.Resize((6, 9)), lambda image: np.asarray(T.Resize((6, 9))(image))[::-1][::-1]):
        assert advdim.load_images(awkward, transform=transform).images.equal(expected)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (T.Compose([T.Resize((8, 8)), T.ToTensor(), T.Normalize(0.5, 0.1)]), "Remove Normalize"),
        (T.ToTensor(), "differ in shape"),
        (lambda image: int("x"), "transform failed: ValueError"),
    ],
)
def test_a_faulty_transform_is_named(awkward, transform, message):
    with pytest.raises(advdim.InputError, match=message):
        advdim.load_images(awkward, transform=transform)


def test_one_channel_and_a_size_that_is_not_square(few_photos):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(6 * 10, 3))
    model.channels, model.resolution = 1, (6, 10)
    expected = theirs(few_photos, T.Compose([T.Grayscale(), T.Resize((6, 10)), T.ToTensor()]))
    assert advdim.load_images(few_photos, model=model).images.equal(expected)
    expected = theirs(few_photos, T.Compose([T.Resize((6, 10)), T.ToTensor()]))
    assert advdim.load_images(few_photos, resolution=(6, 10)).images.equal(expected)


def test_malformed_exif_does_not_lose_the_photo(tmp_path):
    """The second tag, a resolution, holds text where a fraction belongs."""
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    blocks = {
        "tag": b"II*\0\x08\0\0\0\x02\0" + tags + bytes(4),
        "noise": b"not a TIFF header",
        "cut": b"II*\0\x08",
    }
    picture = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    for name, block in blocks.items():
        Image.fromarray(picture).save(tmp_path / f"{name}.png", exif=b"Exif\0\0" + block)
    data = advdim.load_images(tmp_path, 8)
    read = dict(zip(data.files, (data.images * 255).round().permute(0, 2, 3, 1).numpy(), strict=True))
    assert np.array_equal(read["tag.png"], np.rot90(picture, -1))
    assert np.array_equal(read["noise.png"], picture) and np.array_equal(read["cut.png"], picture)


def test_a_32_bit_tiff_is_read_in_its_range_or_named(tmp_path):
    levels = np.arange(256, dtype=np.float32).reshape(16, 16)
    good = {"unit": levels / 255, "levels": levels, "whole": levels.astype(np.int32)}
    for name, values in (good | {"kelvin": levels + 273, "signed": levels / 128 - 1}).items():
        Image.fromarray(values).save(tmp_path / f"{name}.tif")
    with pytest.warns(UserWarning, match="range is unknown"):
        data = advdim.load_images(tmp_path, 16)
    assert set(data.skipped) == {"kelvin.tif", "signed.tif"}
    assert data.images.equal(torch.from_numpy(levels / 255).expand(3, 3, 16, 16))


def test_a_damaged_ladder_is_built_again(few_photos, tmp_path):
    def built():
        ladder = build_ladder(
            inspected(list_images(few_photos)), [4, 8], tmp_path / "w", fit="squash", seed=0
        )
        return ladder.rungs[8][range(12)], ladder.collection

    pixels, collection = built()
    for pattern in ("*-8.u8", "*.json"):
        (path,) = (tmp_path / "w").glob(pattern)
        path.write_bytes(path.read_bytes()[:100])
        again = built()
        assert np.array_equal(again[0], pixels) and again[1] == collection


def test_a_rotated_phone_photo_is_upright_under_the_models_own_recipe(tmp_path):
    upright = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "a.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.png", exif=exif)
    first, second = advdim.load_images(tmp_path, model=advdim.load_model("timm:test_resnet.r160_in1k")).images
    assert first.equal(second)
