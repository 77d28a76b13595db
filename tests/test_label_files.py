"""Labels as public benchmarks and labelling tools write them."""

import csv
import io
import json
import socket

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import advdim
from advdim import storage
from advdim.data.decoding import inspected
from advdim.data.listing import list_images, list_study_images

RED, BLUE = (200, 0, 0), (0, 0, 200)


def fill(root, files):
    """Text files with their text, and images with their color."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (root / name).write_text(content)
        else:
            Image.new("RGB", (4, 4), content).save(root / name, "PNG")
    return root


def labels_by_color(source, **options):
    data = advdim.load_images(source, 4, **options)
    assert not data.skipped
    colors = ["red" if image[0].mean() > 0.5 else "blue" for image in data.images]
    return sorted(zip(colors, (data.classes[label] for label in data.labels), strict=True))


COCO = {
    "images": [{"id": 7, "file_name": "a.JPEG"}, {"id": 8, "file_name": "007.png"}],
    "annotations": [{"image_id": 8, "category_id": 2}, {"image_id": 7, "category_id": 1}],
    "categories": [{"id": 1, "name": "n1"}, {"id": 2, "name": "n2"}],
}
FORMATS = {
    "val_annotations.txt": "a.JPEG\tn1\t0\t32\t44\t62\n007.png\tn2\t52\t55\t57\t59\n",
    "val.txt": "a.JPEG n1\r\n007.png  n2\r\n",
    "ids.txt": "a n1\n007 n2\n",
    "train.csv": "id,breed\na,n1\n7,n2\n",
    "pandas.csv": ",image_id,width,kind\n0,a,4,n1\n1,007,4,n2\n",
    "_classes.csv": "filename, n1, n2\na.JPEG, 1, 0\n007.png, 0, 1\n",
    "GroundTruth.csv": "image,n2,n1\na,0.0,1.0\n007,1.0,0.0\n",
    "metadata.jsonl": '{"file_name": "a.JPEG", "label": "n1"}\n{"file_name": "007.png", "label": "n2"}\n',
    "mapping.json": '{"a.JPEG": "n1", "007.png": "n2"}',
    "fiftyone.json": '{"classes": ["n2", "n1"], "labels": {"a": 1, "007": 0}}',
    "coco.json": json.dumps(COCO),
    "export.csv": "id,image,choice,time\n1,/data/upload/a.JPEG,n1,2.5\n2,C:\\x\\images\\007.png,n2,3.1\n",
    "notes.csv": 'file,notes,label\nimages/a.JPEG,"two\nlines, 5"" wide",n1\nimages/007.png,5" wide,n2\n',
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_label_file_beside_a_folder_of_images(tmp_path, name):
    fill(tmp_path, {"images/a.JPEG": RED, "images/007.png": BLUE, name: FORMATS[name], "README.txt": "Hi"})
    assert labels_by_color(tmp_path) == labels_by_color(tmp_path / name) == [("blue", "n2"), ("red", "n1")]


@given(
    notes=st.lists(st.text(" ,;\t|\"'\nab1", max_size=8), min_size=3, max_size=3),
    separator=st.sampled_from(",;\t|"),
    columns=st.permutations(["file", "label", "notes"]),
)
def test_no_note_changes_a_label(tmp_path_factory, notes, separator, columns):
    path, expected = (
        tmp_path_factory.mktemp("table") / "list.csv",
        {"a.png": "x", "b c.png": "y", "d.png": "x"},
    )
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter=separator)
        writer.writeheader()
        for (name, label), note in zip(expected.items(), notes, strict=True):
            writer.writerow({"file": name, "label": label, "notes": note})
    assert {photo.name: photo.label for photo in list_images(path).photos} == expected


def test_spaces_in_names_and_numbers_as_labels(tmp_path):
    fill(tmp_path, {"val/my cat.JPEG": RED, "val/b.JPEG": BLUE, "meta/val.txt": "my cat.JPEG 65\nb.JPEG 0\n"})
    assert advdim.load_images(tmp_path / "meta/val.txt", 4).labels.tolist() == [65, 0]


def test_numeric_ids_go_to_the_folder_of_their_split(tmp_path):
    fill(tmp_path, {"train/0.png": RED, "train/1.png": BLUE, "test/0.png": BLUE, "test/1.png": RED})
    fill(
        tmp_path, {"trainLabels.csv": "label,id\n1,0\n0,1\n", "sampleSubmission.csv": "id,label\n0,0\n1,0\n"}
    )
    assert labels_by_color(tmp_path) == [("blue", "0"), ("red", "1")]
    (tmp_path / "trainLabels.csv").rename(tmp_path / "list.csv")
    with pytest.raises(advdim.InputError, match=r"could be test/0.png or train/0.png"):
        list_images(tmp_path / "list.csv")


def test_the_whole_of_tiny_imagenet(tmp_path):
    images = ["train/n1/images/0.JPEG", "train/n2/images/0.JPEG", "val/images/a.JPEG", "val/images/007.png"]
    fill(tmp_path, dict.fromkeys([*images, "test/images/t.JPEG"], RED))
    fill(tmp_path, {"val/val_annotations.txt": FORMATS["val_annotations.txt"], "wnids.txt": "n1\nn2\n"})
    found = list_images(tmp_path)
    expected = [("n1", "train"), ("n2", "train"), ("n1", "validation"), ("n2", "validation")]
    assert [(p.name, (p.label, p.split)) for p in found.photos] == list(zip(images, expected, strict=True))
    assert list(found.skipped) == ["test/images/t.JPEG"]
    assert advdim.load_images(tmp_path / "test", 4).labels is None


def test_a_roboflow_export(tmp_path):
    table = "filename, late, early, Unlabeled\na.jpg, 0, 1, 0\nb.jpg, 1, 0, 0\nc.jpg, 0, 0, 1\n"
    for split in ("train", "valid"):
        fill(tmp_path / split, {"a.jpg": RED, "b.jpg": BLUE, "c.jpg": RED, "_classes.csv": table})
    with pytest.warns(UserWarning, match="no label"):
        data = advdim.load_images(tmp_path, 4, split="all")
    assert data.classes == ["late", "early"] and data.labels.tolist() == [1, 0, 1, 0]
    assert data.splits == ["train", "train", "validation", "validation"] and len(set(data.files)) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label,class\na.png,cat,dog\nb.png,dog,cat", "which of label, class.*--label-column"),
        ("file,category,target\na.png,pet,0\nb.png,pet,1", "which of category, target"),
        ("a.png 1 2 3 4 5\nb.png 2 2 3 4 5", "which of column 2, column 3"),
        ("file,cat,dog\na.png,1,0\nb.png,1,1", "line 3: expected one class marked 1, got cat and dog"),
        ('file,label,notes\na.png,cat,"big\nb.png,dog,\n', "line 2: a quote"),
        ('id,label,notes\n\na,cat,"big\nb,dog,small"\n', "line 3: a quote"),
        ('file,label,notes\na.png,cat,"big\n' + "b.png,dog,\n" * 20_000, "line 2: a quote"),
        ("a.png,0\n" * 6 + "b.png,#DIV/0!", "line 7: the label is '#DIV/0!'"),
        ('notes,file,label\n"big,a.png,cat\nsmall",b.png,dog\n', "line 2: a quote"),
    ],
    ids=range(9),
)
def test_no_label_is_guessed_or_dropped(tmp_path, text, message):
    fill(tmp_path, {"a.png": RED, "b.png": BLUE, "list.csv": text})
    for source in (tmp_path, tmp_path / "list.csv"):
        with pytest.raises(advdim.InputError, match=message):
            list_images(source)


def test_the_user_chooses_the_column_or_the_file(tmp_path):
    fill(tmp_path, {"a.png": RED, "b.png": BLUE, "one.csv": "file,label,class\na.png,x,y\nb.png,y,x"})
    assert labels_by_color(tmp_path, label_column="Class") == [("blue", "x"), ("red", "y")]
    fill(tmp_path, {"one.csv": "file,class_name,label\na.png,cat,1\nb.png,dog,0", "two.csv": "a.png,x"})
    assert advdim.load_images(tmp_path / "one.csv", 4).labels.tolist() == [1, 0]
    with pytest.raises(advdim.InputError, match=r"one\.csv and two\.csv"):
        list_images(tmp_path)


def test_a_row_that_may_be_no_comment_is_reported(tmp_path):
    fill(tmp_path, {"list.csv": "# made today\nnotes,file,label\n# 1,a.png,cat\n,b.png,dog\n"})
    found = list_images(tmp_path / "list.csv")
    assert list(found.skipped) == ["a.png"] and found.classes == ["dog"]


def test_ids_without_a_file_are_reported(tmp_path):
    fill(tmp_path, {"a.png": RED, "b.png": BLUE, "list.txt": "gone cat\na cat\nb dog\nlost dog\n"})
    assert list(list_images(tmp_path).skipped) == ["list.txt, line 1", "list.txt, line 4"]


@pytest.mark.parametrize(
    ("trained", "expected"),
    [
        (["angular", "Bean_rust", "healthy"], "second is used"),
        (["Bean_rust", "angular", "healthy"], "first is used"),
        (["c1", "c2", "c10"], "natural order"),
        (sorted(map(str, range(11))), "ImageFolder"),
    ],
)
def test_the_order_of_classes_that_fits_the_model_is_taken(tmp_path, trained, expected):
    fill(tmp_path, {f"{name}/{i}.png": (20 * y,) * 3 for y, name in enumerate(trained) for i in range(3)})

    def model(x):
        return -(x.mean((1, 2, 3))[:, None] * 255 - 20 * torch.arange(len(trained))).abs()

    with pytest.warns(UserWarning, match=expected):
        data = advdim.load_images(tmp_path, model=model)
    assert data.classes == trained and data.labels.equal(model(data.images).argmax(1))


def test_without_a_model_a_doubtful_order_is_pointed_out(tmp_path):
    fill(tmp_path, {"angular/0.png": RED, "Bean/0.png": BLUE})
    with pytest.warns(UserWarning, match="sort in two ways"):
        assert advdim.load_images(tmp_path, 4).classes == ["Bean", "angular"]


@pytest.fixture
def hugging_face():
    import datasets

    def png(level):
        file = io.BytesIO()
        Image.new("RGB", (4, 4), (level,) * 3).save(file, "PNG")
        return {"bytes": file.getvalue(), "path": None}

    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["zebra", "ant", "cow"])
    )
    rows = {"image": [png(level) for level in range(200)], "label": [level % 2 for level in range(200)]}
    return datasets.Dataset.from_dict(rows, features)


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_a_local_data_set_keeps_its_order_and_only_the_sample_is_read(
    tmp_path, monkeypatch, hugging_face, form
):
    import pyarrow.parquet as pq

    if form == "parquet":
        pq.write_table(hugging_face.data.table, tmp_path / "test-0.parquet", row_group_size=70)
    else:
        hugging_face.save_to_disk(tmp_path)
    monkeypatch.setenv("ADVDIM_CACHE", str(tmp_path / ".cache"))
    looked_up = []

    def no_network(*address, **_):
        looked_up.append(address)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    data = advdim.load_images(tmp_path, 4, limit=20)
    rows = [int(name.split("/")[1]) for name in data.files]
    assert data.classes == ["zebra", "ant", "cow"] and data.labels.tolist() == [row % 2 for row in rows]
    assert (data.images[:, 0, 0, 0] * 255).round().tolist() == rows
    named = advdim.load_images(tmp_path, 4, limit=20, classes=["ant", "cow", "zebra"])
    assert named.labels.tolist() == [(2, 0)[row % 2] for row in rows]
    photos = inspected(list_images(tmp_path).sample(20, 0)).photos
    assert [np.asarray(Image.open(photo.path))[0, 0, 0] for photo in photos] == rows
    assert len(list((storage.cache_folder() / "images").iterdir())) == 20 and not looked_up


def test_two_label_columns_in_parquet(tmp_path, hugging_face):
    hugging_face.add_column("category", [0] * 200).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(advdim.InputError, match="which of label, category"):
        list_images(tmp_path)
    assert list_images(tmp_path, "label").classes == ["zebra", "ant"]


def test_food30_takes_the_photos_of_512_by_512(tmp_path):
    for dish in ("pie", "soup"):
        (tmp_path / "images" / dish).mkdir(parents=True)
        for index, size in enumerate([(512, 384), (512, 512), (308, 512), (512, 512), (512, 511)]):
            Image.new("RGB", size).save(tmp_path / "images" / dish / f"{index}.jpg")
    photos = list_study_images(tmp_path, preset="food30", per_class=2).photos
    assert [photo.name for photo in photos] == ["pie/1.jpg", "pie/3.jpg", "soup/1.jpg", "soup/3.jpg"]


def test_a_name_typed_in_another_case_finds_its_file(tmp_path):
    files = {"photos/a.png": RED, "photos/b.png": RED, "photos/c.png": BLUE}
    fill(tmp_path, files | {"labels.csv": "photos/a.png,n1\nphotos/b.png,n1\nPhotos/C.PNG,n2\n"})
    assert labels_by_color(tmp_path) == [("blue", "n2"), ("red", "n1"), ("red", "n1")]
