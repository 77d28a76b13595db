import io
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import write_photos
from PIL import Image

import advdim
from advdim import limits
from advdim.data.class_names import imagenet, map_classes
from advdim.data.listing import list_images, list_study_images


def pixels_of(path, resolution=16):
    return (advdim.load_images(path, resolution).images[0] * 255).round().byte().permute(1, 2, 0).numpy()


@pytest.fixture
def picture():
    return np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.PNG", "PNG"), ("a.JPEG", "PNG"), ("a.tiff", "TIFF"), ("a.bmp", "BMP"), ("a.webp", "WEBP")],
)
def test_an_image_at_the_wanted_size_is_unchanged(tmp_path, picture, name, kind):
    Image.fromarray(picture).save(tmp_path / name, kind, lossless=True)
    assert np.array_equal(pixels_of(tmp_path), picture)


def test_modes_give_what_a_viewer_shows(tmp_path, picture):
    image, gray = Image.fromarray(picture), picture[..., :1].repeat(3, 2)
    exif = Image.Exif()
    exif[0x0112] = 6
    cases = {
        "turned.png": (image.rotate(90), {"exif": exif}, picture),
        "cmyk.tiff": (image.convert("CMYK"), {}, picture),
        "gray.png": (image.getchannel(0), {}, gray),
        "deep.png": (Image.fromarray(picture[..., 0].astype(np.uint16) * 257), {}, gray),
        "palette.png": (image.quantize(), {}, np.asarray(image.quantize().convert("RGB"))),
        "clear.png": (
            Image.fromarray(np.dstack([picture, 0 * picture[..., 0]])),
            {},
            np.full_like(picture, 255),
        ),
    }
    for name, (saved, options, expected) in cases.items():
        saved.save(tmp_path / name, **options)
        assert np.array_equal(pixels_of(tmp_path / name), expected), name


@pytest.mark.parametrize(("side", "name"), [(128, "a.png"), (2048, "a.jpg")])
def test_a_checkerboard_shrinks_to_flat_gray(tmp_path, side, name):
    Image.fromarray((np.indices((side, side)).sum(0) % 2 * 255).astype(np.uint8)).save(
        tmp_path / name, quality=100
    )
    assert np.abs(pixels_of(tmp_path, side // 8) - 127.5).max() <= 1.5


def test_clutter_is_ignored_and_broken_files_are_named(few_photos):
    sample = few_photos / "red" / "0.png"
    for copy in (
        "__MACOSX/red/._0.png",
        ".ipynb_checkpoints/0.png",
        "red/._0.png",
        "red/bulk/deep/é <b>.PNG",
    ):
        (few_photos / copy).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(sample, few_photos / copy)
    (few_photos / "README.md").write_text("notes")
    (few_photos / "red" / "empty.jpg").touch()
    (few_photos / "red" / "cut.png").write_bytes(sample.read_bytes()[:900])
    (few_photos / "red" / "loop").symlink_to(few_photos)
    with pytest.warns(UserWarning, match="2 files left out"):
        data = advdim.load_images(few_photos, 8)
    assert data.classes == ["blue", "green", "red"] and data.labels.bincount().tolist() == [4, 4, 5]
    assert set(data.skipped) == {"red/empty.jpg", "red/cut.png"} and "red/bulk/deep/é <b>.PNG" in data.files


def test_a_run_folder_among_the_photos_is_not_a_class(few_photos):
    run = few_photos / "runs" / "study"
    (run / ".advdim").mkdir(parents=True)
    shutil.copytree(few_photos / "red", run / "examples")
    assert advdim.load_images(few_photos, 8).classes == ["blue", "green", "red"]
    assert len(advdim.load_images(run, 8)) == 4


CLEAN = [("red/0.png", "red"), ("blue/1.png", "blue"), ("red/2.png", "red")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("file,label\nred/0.png,red\nblue/1.png,blue\nred/2.png,red\n", "utf-8"),
        (
            "My labels, v2\r\n\r\nLabel;File Name\r\nred;red/0.png\r\n;\r\nblue;blue/1.png\r\nRED ;red/2.png",
            "utf-8-sig",
        ),
        ("red\\0.png\tred\nblue\\1.png\tblue\nred\\2.png\tred\n", "utf-16"),
        (
            'sep=,\n,file,note,label\n0,"red/0.png",café,red\n1, blue/1.png,,blue\n2,red/'
            "2.png,,red\n3,red/2.png,,red",
            "cp1252",
        ),
    ],
)
def test_a_csv_as_people_save_it(few_photos, text, encoding):
    (few_photos / "list.csv").write_bytes(text.encode(encoding))
    collection = list_images(few_photos / "list.csv")
    assert [(photo.name, photo.label) for photo in collection.photos] == CLEAN and not collection.skipped


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,a,b\nred/0.png,1,2", "which of a, b"),
        ("file,label\nred/0.png,1\nred/1.png,", "line 3: the label is missing"),
        ("file,label\nred/0.png,1\nred/0.png,2", "both '1' and '2'"),
        ("name,age\nAda,36", "no column of image files"),
    ],
)
def test_an_ambiguous_csv_names_the_cause(few_photos, text, message):
    (few_photos / "list.csv").write_text(text)
    with pytest.raises(advdim.InputError, match=message):
        list_images(few_photos / "list.csv")


def test_a_folder_with_labels_csv_uses_its_numbers(few_photos):
    (few_photos / "Labels.CSV").write_text("file,label\nRED/0.PNG,10.0\nblue/0.png,002\n")
    assert advdim.load_images(few_photos, 8).labels.tolist() == [10, 2]


def test_labels_map_to_outputs():
    names = imagenet()[1]
    assert map_classes(["10", "2"], 1000, names)[0] == {"10": 10, "2": 2}
    assert map_classes(["n01443537"], 1000, names)[0] == {"n01443537": 1}
    assert map_classes(["Great_White_Shark", "tench"], 1000)[0] == {"Great_White_Shark": 2, "tench": 0}
    assert map_classes(["cat"], 2, ["dog", "cat"])[0] == {"cat": 1}
    for labels, outputs, message in (
        (["crane"], 1000, "134.*or 517"),
        (["a", "b"], 3, "--classes"),
        (["7"], 3, "past"),
    ):
        with pytest.raises(advdim.InputError, match=message):
            map_classes(labels, outputs)


def exported(source, out, **options):
    about = advdim.export_dataset(source, out=out, **options)
    return about, pd.read_csv(out / "split.csv").set_index("original")


def test_the_split_is_stratified_seeded_and_keeps_copies_together(tmp_path):
    root = write_photos(tmp_path / "photos", 20, side=20)
    for index in range(20):
        Image.open(root / "red" / f"{index}.png").save(root / "red" / f"copy{index}.bmp")
    shutil.copy(root / "blue" / "0.png", root / "green" / "stray.png")
    Image.new("RGB", (30, 9)).save(root / "blue" / "small.png")
    about, split = exported(root, tmp_path / "a")
    assert about["resolutions"] == [20] and list(about["skipped"]) == ["blue/small.png"]
    assert about["counts"]["blue"] == {"train": 16, "validation": 2, "test": 2}
    assert about["conflicts"] == [["blue/0.png", "green/stray.png"]]
    assert all(split["split"][f"red/{i}.png"] == split["split"][f"red/copy{i}.bmp"] for i in range(20))
    assert exported(root, tmp_path / "b")[1].equals(split) and not exported(root, tmp_path / "c", seed=1)[
        1
    ].equals(split)
    with pytest.raises(advdim.InputError, match="up to 20"):
        exported(root, tmp_path / "d", resolutions=[32])


def test_an_exported_rung_holds_the_resized_originals_and_keeps_its_split(photos, tmp_path):
    _, split = exported(photos, tmp_path / "a", resolutions=[8, 16])
    expected = Image.open(photos / "red/3.png").resize((8, 8), Image.Resampling.BILINEAR)
    assert np.array_equal(Image.open(tmp_path / "a" / "8" / split["file"]["red/3.png"]), expected)
    _, again = exported(tmp_path / "a" / "16", tmp_path / "b", seed=5)
    assert all(name.startswith(part) for name, part in again["split"].items())


def test_presets(tmp_path):
    def fill(*folders):
        for folder in folders:
            (tmp_path / folder).mkdir(parents=True)
            Image.new("RGB", (4, 4)).save(tmp_path / folder / "0.jpg")

    fill(*(f"food/food-101/images/dish{i}" for i in range(40)))
    picks = [list_study_images(tmp_path / "food", preset="food30", seed=seed).classes for seed in (0, 0, 1)]
    assert len(picks[0]) == 30 and picks[0] == picks[1] != picks[2]
    assert list_study_images(tmp_path / "food", preset="food30", classes=["Dish1", "dish2"]).classes == [
        "dish1",
        "dish2",
    ]
    fill("a/Okra/Single", "a/Okra/Bulk", "a/Bean/Single", "b/Single/Okra", "b/Bulk/Okra", "b/Bulk/Bean")
    for root in "ab":
        assert Counter(p.label for p in list_study_images(tmp_path / root, preset="vegseed").photos) == {
            "Okra": 2,
            "Bean": 1,
        }


def test_a_hugging_face_data_set_in_parquet(tmp_path, picture):
    import datasets

    file = io.BytesIO()
    Image.fromarray(picture).save(file, "PNG")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["zebra", "ant"]))
    rows = datasets.Dataset.from_dict(
        {"image": [{"bytes": file.getvalue(), "path": None}] * 2, "label": [0, 1]}, features
    )
    for part in ("train", "test"):
        rows.to_parquet(tmp_path / "data" / f"{part}-00000-of-00001.parquet")
    data = advdim.load_images(tmp_path, 16, split="all")
    assert [data.classes[label] for label in data.labels] == ["zebra", "ant"] * 2
    assert data.splits == ["train", "train", "test", "test"]
    assert data.images[0].equal(torch.from_numpy(picture).permute(2, 0, 1) / 255)


def test_limits(tmp_path):
    Image.new("1", (13_000, 13_000)).save(tmp_path / "wide.png")
    with (tmp_path / "heavy.jpg").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    for name, message in (("wide.png", "160,000,000 pixels"), ("heavy.jpg", "512 MiB")):
        with pytest.raises(advdim.InputError, match=message):
            advdim.load_images(tmp_path / name, 8)
    with pytest.raises(advdim.InputError, match="4096"):
        advdim.load_images(tmp_path, 100_000)
    with pytest.raises(advdim.InputError, match="100,000"):
        map_classes(["999999999"])
