"""The same photos through every kind of source to every entry point, and what a source leaves out."""

import io

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image
from releases import Colors, blank_figures, measure  # noqa: F401
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder

import advdim

pytestmark = pytest.mark.usefixtures("unchallenged")

PIXELS = np.random.default_rng(0).integers(60, 120, (12, 6, 6, 3), np.uint8)
LABELS = np.arange(12) // 4
PIXELS[np.arange(12), ..., 2 - LABELS] += 40


def in_folders(root, rows=range(12)):
    for row in rows:
        (root / str(LABELS[row])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[row]).save(root / str(LABELS[row]) / f"{row:02d}.png")
    return root


def encoded(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    files = [f"folders/{label}/{row:02d}.png" for row, label in enumerate(LABELS)]
    in_folders(root / "folders")
    pd.DataFrame({"file": files, "label": LABELS}).to_csv(root / "labels.csv", index=False)
    pd.DataFrame({"image": map(encoded, PIXELS), "label": LABELS}).to_parquet(root / "set.parquet")
    np.savez(root / "keras.npz", x_train=255 - PIXELS, y_train=LABELS, x_test=PIXELS, y_test=LABELS)
    np.savez_compressed(root / "MED.NPZ.npz", test_images=PIXELS, test_labels=LABELS[:, None])
    np.savez(root / "bare.npz", PIXELS.transpose(0, 3, 1, 2) / 255, np.eye(3)[LABELS])
    np.save(root / "x_test.npy", PIXELS), np.save(root / "y_test.npy", LABELS)
    names = ("folders", "labels.csv", "set.parquet", "keras.npz", "MED.NPZ.npz", "bare.npz", "x_test.npy")
    return [root / name for name in names]


def in_memory():
    tensors = TensorDataset(torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.from_numpy(LABELS))
    pairs = [(Image.fromarray(image), label) for image, label in zip(PIXELS, LABELS, strict=True)]
    return [tensors.tensors, (PIXELS, LABELS), (tensors, None), (DataLoader(tensors, 5), None), (pairs, None)]


def test_every_source_gives_every_entry_point_the_same_rows(on_disk, tmp_path):
    means = torch.from_numpy(PIXELS / 255).mean((1, 2)).topk(2).values
    exact = ((means[:, 0] - means[:, 1]) * 6 / 2**0.5).numpy()
    eps, radii = float(np.median(exact)), []
    for number, (source, labels) in enumerate([*((path, None) for path in on_disk), *in_memory()]):
        run = measure(Colors(), source, tmp_path / str(number), labels=labels, resolutions=6)
        rows = run.samples.sort_values("distance")
        assert rows["distance"].to_numpy() == pytest.approx(np.sort(exact), rel=2e-3), source
        assert rows["label"].tolist() == LABELS[exact.argsort()].tolist()

        assert advdim.attack(Colors(), source, labels).distance.numpy() == pytest.approx(exact, rel=2e-3)
        score = advdim.robust_accuracy(Colors(), source, labels, eps=eps, norm="l2")
        assert score.robust.tolist() == (exact > eps).tolist() and score.clean.value == 1
        radii.append(advdim.certify(Colors(), source, labels, sigma=0.5, draws=200).radius.tolist())
    assert radii == radii[:1] * len(radii)


def test_an_image_folder_is_read_as_its_path_is(tmp_path):
    """torchvision's own loader clips 16 bits to white."""
    for row, label in enumerate(LABELS):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / f"{label}/{row:02d}.tif", PIXELS[row].astype(np.uint16) * 256 + 7)
    by_path, by_object = (advdim.attack(Colors(), source) for source in (tmp_path, ImageFolder(tmp_path)))
    assert by_object.attacked.all() and by_object.adversarial.equal(by_path.adversarial)


def test_a_studys_network_reads_its_photos_alike_however_it_is_given(tmp_path):
    """They are wide, and so large that a study decodes them at half their size."""
    for row, label in enumerate(LABELS):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[row]).resize((2000, 1600), 0).save(tmp_path / f"photos/{label}/{row:02d}.jpg")
    photos, options = tmp_path / "photos", {"resolutions": 8, "fit": "crop"}
    advdim.export_dataset(photos, out=tmp_path / "set", **options)
    files = sorted((tmp_path / "set").rglob("*.png"), key=lambda file: file.name)
    truth = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2) / 255
    study = advdim.run_study(
        photos, out=tmp_path / "study", backbones="smallnet", epochs=1, localize=False, **options
    )
    file = study.folder / study.summary["networks"][0]["checkpoint"]
    model = advdim.load_model(file)

    assert advdim.load_images(photos, model=model, split="all").images.equal(truth)
    wrong = (model(truth).argmax(1) + 1) % 3  # so that every image comes back unchanged
    assert advdim.attack(model, ImageFolder(photos), wrong).adversarial.equal(truth)
    by_name, by_object = (
        measure(given, photos, tmp_path / name, split="all", allow_chance=True).summary["data"]["inputs"]
        for name, given in (("name", file), ("object", model))
    )
    assert by_name == by_object
    exported = advdim.load_model(advdim.export(model, tmp_path / "model.pt2").path)
    assert "center" in advdim.load_images(photos, model=exported, limit=1).preprocessing


def test_a_command_takes_only_the_settings_that_it_uses():
    for run, options in ((advdim.run_harden, {"sigma": 0.25}), (advdim.run_subspace, {})):
        with pytest.raises(advdim.InputError, match="Unknown setting 'save_examples'"):
            run(Colors(), PIXELS, LABELS, save_examples=True, **options)


def test_a_stream_may_name_its_classes_but_may_not_leave_one_out():
    images = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
    model = Colors()
    model.classes = ["navy", "green", "red"]
    named = [(image, model.classes[label].upper()) for image, label in zip(images, LABELS, strict=True)]
    assert advdim.attack(model, named).distance.equal(advdim.attack(model, images, LABELS).distance)
    gapped = [(images[0], 0), (images[1], -1)]
    with pytest.raises(advdim.InputError, match="item-1 cannot be used: no label"):
        advdim.attack(Colors(), gapped)
    assert advdim.attack(Colors(), gapped, [0, 0]).attacked.all()


def test_the_test_split_is_the_default_everywhere_and_hardening_still_gets_the_others(tmp_path):
    in_folders(tmp_path / "set/train", range(0, 12, 2)), in_folders(tmp_path / "set/test", range(1, 12, 2))
    data = advdim.load_images(tmp_path / "set", 6)
    assert sorted(data.files) == sorted(measure(Colors(), tmp_path / "set", tmp_path / "run").samples["file"])
    assert set(data.splits) == {"test"} and len(advdim.load_images(tmp_path / "set", 6, split="ALL")) == 12

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(108, 3))
    given = (data, advdim.load_images(tmp_path / "set", 6, split="all"), tmp_path / "set")
    first, *others = (advdim.harden(model, one, eps=0.1, norm="l2", epochs=1)[1].weight for one in given)
    assert all(map(first.equal, others))
    with pytest.raises(advdim.InputError, match="no validation split"):
        advdim.load_images(tmp_path / "set", 6, split="val")


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"first": PIXELS, "second": PIXELS}, "first and second could each hold the images"),
        ({"x": PIXELS, "y": LABELS[1:]}, r"12 images, and y has the shape \(11,\)"),
        ({"x": PIXELS.reshape(12, -1)}, "holds no images"),
        ({"x": PIXELS - 128.0}, "range is unknown"),
        ({"x": PIXELS, "y": np.array([object()] * 12)}, "Cannot read"),
    ],
)
def test_arrays_that_leave_doubt_are_named(arrays, words, tmp_path):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(advdim.InputError, match=words):
        advdim.load_images(tmp_path / "set.npz", 6)


def test_folders_that_differ_only_in_case_are_two_classes(tmp_path):
    in_folders(tmp_path, range(8))
    (tmp_path / "0").rename(tmp_path / "A"), (tmp_path / "1").rename(tmp_path / "a")
    for classes in (None, ["A", "a"]):
        assert advdim.load_images(tmp_path, 6, classes=classes).labels.tolist() == LABELS[:8].tolist()
    assert advdim.export_dataset(tmp_path, out=tmp_path / "set", resolutions=6)["classes"] == ["A", "a"]


def test_valid_utf_8_is_utf_8_and_an_address_is_no_file(tmp_path):
    for row in range(12):
        Image.fromarray(PIXELS[row]).save(tmp_path / f"img_{row}.png")
    names = ["猫狗鸟"[label] for label in LABELS]
    rows = [f"img_{row}.png,{name}" for row, name in enumerate(names)]
    linked = [f"img_{row},https://example.org/{row}_o.jpg,{name}" for row, name in enumerate(names)]
    for lines in (["file,label", *rows], rows, ["ImageId,URL,Label", *linked]):
        (tmp_path / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
        assert advdim.load_images(tmp_path, 6).to_frame()["class"].tolist() == names


def test_input_past_a_limit_is_refused_at_once_and_a_dry_run_downloads_nothing(
    command, color_model, tmp_path
):
    (tmp_path / "study.TOML").write_text('images = "food"\npreset = "food30"\ndownload = true\n')
    for arguments, words in (
        (("export", color_model, "--resolution", 50000, "--out", tmp_path / "model.pt2"), "4096 px"),
        (("study", tmp_path, "--seeds", 1000000), "seeds: expected less than or equal to 100"),
        (("study", tmp_path / "study.TOML", "--dry-run"), "downloads nothing"),
    ):
        status, _, error = command(*arguments)
        assert status == 2 and words in error
    assert [path.name for path in tmp_path.iterdir()] == ["study.TOML"]


def test_an_escape_character_in_a_class_name_stays_text(tmp_path):
    run = measure(Colors(), PIXELS, tmp_path, labels=LABELS, classes=["a\x1b[31m", "b", "c"])
    tables = "".join(path.read_text() for path in run.folder.glob("tables/*.tex"))
    assert "\x1b" not in tables and r"a\textbackslash{}x1b" in tables
