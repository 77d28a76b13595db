"""Any depth and any number of bands, from each kind of file to the rows and the saved examples."""

import imagecodecs
import numpy as np
import pandas as pd
import pydicom
import pytest
import tifffile
import tiny  # noqa: F401
import torch
from PIL import Image
from releases import blank_figures  # noqa: F401

import advdim

pytestmark = pytest.mark.usefixtures("unchallenged")

SIDE, TWELVE_BIT, SIXTEEN_BIT = 20, 4095, 65535


def as_dicom(path, image):
    data = pydicom.Dataset()
    data.SOPClassUID, data.SOPInstanceUID = (
        pydicom.uid.SecondaryCaptureImageStorage,
        pydicom.uid.generate_uid(),
    )
    data.set_pixel_data(np.ascontiguousarray(image[0] if len(image) == 1 else image), "MONOCHROME2", 12)
    data.save_as(path, enforce_file_format=True)


def last(image):
    return np.ascontiguousarray(image.transpose(1, 2, 0))


# A file's ending, the bands that it holds, and how (C, H, W) values get into it.
WRITERS = {
    "gray PNG": (".png", 1, lambda path, x: Image.fromarray(x[0]).save(path)),
    "color PNG": (".png", 3, lambda path, x: path.write_bytes(imagecodecs.png_encode(last(x)))),
    "PGM": (".pgm", 1, lambda path, x: Image.fromarray(x[0]).save(path)),
    "color TIFF": (
        ".tif",
        3,
        lambda path, x: tifffile.imwrite(path, last(x), photometric="rgb", compression="lzw"),
    ),
    "TIFF with infrared": (".tif", 4, lambda path, x: tifffile.imwrite(path, last(x), photometric="rgb")),
    "interleaved TIFF": (
        ".tif",
        13,
        lambda path, x: tifffile.imwrite(path, last(x), photometric="minisblack", planarconfig="contig"),
    ),
    "TIFF of a bare array": (".tif", 13, lambda path, x: tifffile.imwrite(path, last(x))),
    "TIFF stack": (".tiff", 5, lambda path, x: tifffile.imwrite(path, x, metadata=None)),
    "DICOM": (".dcm", 1, as_dicom),
    "DICOM frames": (".DCM", 5, as_dicom),
    "NumPy": (".npy", 13, lambda path, x: np.save(path, last(x))),
}


def written(root, kind, per_class=3, dtype=np.uint16):
    """Two classes, of which the second is brighter. Returns the values, in the order of their names."""
    suffix, bands, write = WRITERS[kind]
    top = TWELVE_BIT if dtype == np.uint16 else 255
    values = np.random.default_rng(0).uniform(0.1, 0.6, (2, per_class, bands, SIDE, SIDE))
    values[1] += 0.3
    values = (values * top).astype(dtype)
    for name, images in zip("ab", values, strict=True):
        (root / name).mkdir(parents=True)
        for index, image in enumerate(images):
            write(root / name / f"{index:02d}{suffix}", image)
    return values.reshape(-1, bands, SIDE, SIDE)


class Brightness(torch.nn.Module):
    """Says b above a mean of `edge`, so the least L2 change is the gap times the root of the dimension."""

    def __init__(self, bands, edge):
        super().__init__()
        self.mean, self.edge = torch.nn.Conv2d(bands, 1, 1, bias=False).requires_grad_(False), edge
        self.mean.weight.fill_(1 / bands)

    def forward(self, images):
        return (self.mean(images).mean((2, 3)) - self.edge) * torch.tensor([-1, 1]) / self.edge


@pytest.mark.parametrize("kind", WRITERS)
def test_every_level_and_band_is_kept(kind, tmp_path):
    values = written(tmp_path, kind)
    images = advdim.load_images(tmp_path, SIDE).images
    assert images.shape[1] == max(3, values.shape[1])
    assert ((images * SIXTEEN_BIT).round().numpy() == values).all()


@pytest.mark.parametrize("kind", ["TIFF with infrared", "interleaved TIFF", "TIFF stack"])
def test_so_is_every_band_of_8_bits(kind, tmp_path):
    values = written(tmp_path, kind, dtype=np.uint8)
    assert ((advdim.load_images(tmp_path, SIDE).images * 255).round().numpy() == values).all()


@pytest.mark.parametrize("top, white", [(TWELVE_BIT, SIXTEEN_BIT), (255, 255)])
@pytest.mark.parametrize("kind, dtype", [("TIFF stack", np.int32), ("NumPy", np.int64)])
def test_a_dark_scan_in_a_wide_type_has_the_scale_of_the_others(kind, dtype, top, white, tmp_path):
    suffix, bands, write = WRITERS[kind]
    values, scans = {"a/0": 40, "a/1": 60, "b/0": 200, "b/1": top}, tmp_path / "scans"
    for name, value in values.items():
        (scans / name).parent.mkdir(parents=True, exist_ok=True)
        write(scans / f"{name}{suffix}", np.full((bands, SIDE, SIDE), value, dtype))
    read = advdim.load_images(scans, SIDE).images.mean((1, 2, 3)) * white
    assert read.tolist() == pytest.approx(list(values.values()), rel=1e-4)

    run = advdim.measure(Brightness(bands, 100 / white), scans, out=tmp_path / "run", limit=1)
    (row,) = run.samples.itertuples()
    gap = abs(values[row.file.removesuffix(suffix)] - 100) / white
    assert row.distance == pytest.approx(gap * row.dimension**0.5, rel=0.01)
    assert run.summary["data"]["levels"] == white


def test_so_has_one_in_a_table(tmp_path):
    scans = [imagecodecs.tiff_encode(np.full((SIDE, SIDE), value, np.int32)) for value in (40, TWELVE_BIT)]
    pd.DataFrame({"image": scans}).to_parquet(tmp_path / "scans.parquet")
    read = advdim.load_images(tmp_path / "scans.parquet", SIDE).images.mean((1, 2, 3)) * SIXTEEN_BIT
    assert read.tolist() == pytest.approx([40, TWELVE_BIT], rel=1e-4)


def test_transparency_in_a_tiff_is_no_band(tmp_path):
    Image.new("RGBA", (4, 4), (255, 0, 0, 255)).save(tmp_path / "red.tif")
    assert advdim.load_images(tmp_path, 4).images[0, :, 0, 0].tolist() == [1, 0, 0]


@pytest.mark.parametrize("kind", ["gray PNG", "color PNG", "interleaved TIFF"])
@pytest.mark.parametrize("white", [SIXTEEN_BIT, TWELVE_BIT])
def test_distances_and_examples_are_on_the_files_own_levels(kind, white, tmp_path):
    values, edge = written(tmp_path / "scans", kind), 0.5 * TWELVE_BIT / white
    own = {"transform": lambda image: np.asarray(image, np.float32) / white} if white == TWELVE_BIT else {}
    model = Brightness(values.shape[1], edge)
    run = advdim.measure(model, tmp_path / "scans", out=tmp_path / "run", save_examples=True, **own)
    rows = run.samples.sort_values("file")
    exact = np.abs(values.mean((1, 2, 3)) / white - edge) * values[0].size ** 0.5
    assert rows["distance"].to_numpy() == pytest.approx(exact, rel=0.01)
    assert rows["distance_8bit"].to_numpy() == pytest.approx(exact, rel=0.01)
    assert run.summary["data"]["levels"] == white and f"0 to {white:,}" in run.report.read_text()
    for label, name in zip(rows["label"], rows["example"], strict=True):
        example = imagecodecs.imread(run.folder / name)
        assert example.dtype == np.uint16 and (example.mean() / white > edge) != label


def test_a_models_own_crop_keeps_the_levels(tmp_path):
    values = written(tmp_path / "scans", "gray PNG")
    for index, image in enumerate(values):
        Image.fromarray((image[0] // 16).astype(np.uint8)).save(tmp_path / f"{index}.png")
    model = advdim.load_model("timm:test_resnet.r160_in1k")
    deep = advdim.load_images(tmp_path / "scans/a", 12, model=model).images * SIXTEEN_BIT / 16
    shallow = advdim.load_images(tmp_path / "0.png", 12, model=model).images * 255
    assert (deep[0] - shallow[0]).abs().max() < 2 and len(deep.unique()) > 255


def test_a_model_of_other_bands_is_told_so(tmp_path):
    written(tmp_path / "scans", "interleaved TIFF")
    with pytest.raises(advdim.InputError, match="13 bands, where 3 are expected"):
        advdim.measure(Brightness(3, 0.5), tmp_path / "scans", out=tmp_path / "run")


def test_arrays_in_memory_with_channels_last_and_16_bits(tmp_path):
    values = written(tmp_path / "scans", "NumPy")
    result = advdim.attack(Brightness(13, 0.03), values.transpose(0, 2, 3, 1), quantize=True)
    exact = np.abs(values.mean((1, 2, 3)) / SIXTEEN_BIT - 0.03) * values[0].size ** 0.5
    assert result.distance.numpy() == pytest.approx(exact, rel=0.01)
    saved = tifffile.imread(result.save(tmp_path / "examples")[0])
    assert (saved.transpose(2, 0, 1) == (result.adversarial[0] * SIXTEEN_BIT).round().numpy()).all()


def test_a_study_of_satellite_bands_and_its_checkpoint(tmp_path):
    values = written(tmp_path / "scans", "interleaved TIFF", per_class=25)
    options = {"backbones": "tiny_backbone", "epochs": 2, "effort": "quick", "explain": True}
    run = advdim.run_study(tmp_path / "scans", out=tmp_path / "run", resolutions=[10, SIDE], **options)
    assert run.ok and set(run.samples["dimension"]) == {13 * 10**2, 13 * SIDE**2}
    assert np.isfinite(run.tables["localization"]["rate"]).all()
    network = advdim.load_model(run.folder / run.summary["networks"][-1]["checkpoint"])
    held_out = advdim.load_images(tmp_path / "scans", model=network)
    rows = run.samples.query(f"resolution == {SIDE}").set_index("file")
    assert sorted(held_out.files) == sorted(rows.index)
    assert network(held_out.images).argmax(1).tolist() == rows.loc[held_out.files, "prediction"].tolist()

    advdim.export_dataset(tmp_path / "scans", out=tmp_path / "set", resolutions=SIDE)
    exported = [tifffile.imread(path).sum() for path in (tmp_path / "set").rglob("*.tif")]
    assert sorted(exported) == sorted(values.sum((1, 2, 3)))


def test_a_dim_image_is_drawn_bright(tmp_path):
    written(tmp_path / "scans", "gray PNG")
    run = advdim.measure(Brightness(1, 0.03), tmp_path / "scans", out=tmp_path / "run", eight_bit=False)
    original, _, fooled = (axes.images[0].get_array() for axes in run.plot("gallery").axes[:3])
    assert original.max() == 1 and fooled.mean() == pytest.approx(original.mean(), abs=0.3)
