"""`measure` and its kin on the user's own data, in whatever form, with the user's own preprocessing."""

import tracemalloc

import pytest
import timm
import torch
from PIL import Image
from releases import Colors, blank_figures  # noqa: F401
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import advdim
from advdim import storage
from advdim.loading import in_memory

pytestmark = pytest.mark.usefixtures("all_unchallenged")

SMALL = T.Compose([T.Resize((4, 4)), T.ToTensor()])


def measure(model, images, out, *labels, **options):
    return advdim.measure(model, images, *labels, out=out, **{"eight_bit": False} | options)


def stack(dataset):
    return next(iter(DataLoader(dataset, len(dataset))))


class Stream(IterableDataset):
    """Has no length, and fills one buffer again and again."""

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __iter__(self):
        buffer = torch.empty_like(self.images[0])
        for image, label in zip(self.images, self.labels, strict=True):
            yield {"pixel_values": buffer.copy_(image), "label": label}


def forms(root):
    """The same 4 px images and labels, by the name of the form."""
    folder = ImageFolder(root, SMALL)
    images, labels = stack(folder)
    one_hot = torch.eye(3)[labels]
    return {
        "dataset": (folder,),
        "loader": (DataLoader(folder, 5),),
        "stream": (Stream(images, labels),),
        "streamed loader": (
            DataLoader(TensorDataset(images, one_hot), batch_sampler=[range(7), range(7, 12)]),
        ),
        "batches": (list(DataLoader(folder, 11)),),
        "reversed view": (images.flip(1).numpy()[:, ::-1], labels.flip(0).numpy()[::-1]),
        "bytes": ([(image * 255).round().byte() for image in images], one_hot),
        "pair": ((images, labels),),
        "pil": (ImageFolder(root, T.Resize((4, 4))),),
        "loaded": (advdim.load_images(root, 4),),
    }


def test_measure_gives_the_same_rows_for_every_form(few_photos, tmp_path):
    def rows(run):
        return run.samples.sort_values("mse")[["label", "prediction", "mse"]].to_numpy(float)

    expected = rows(measure(Colors(), few_photos, tmp_path / "run", resolutions=4))
    for name, (images, *labels) in forms(few_photos).items():
        run = measure(Colors(), images, tmp_path / "run", *labels)
        assert rows(run) == pytest.approx(expected, rel=1e-3), name
    assert not list(storage.cache_folder().glob("pixels-*"))


class Counted(Dataset):
    def __init__(self):
        self.drawn = []

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        self.drawn.append(index)
        brightness = 0.5 + index / 1e6  # so that none is a copy
        return torch.eye(3)[2 - index % 3, :, None, None].expand(3, 4, 4) * brightness, index % 3


def test_a_limit_draws_only_the_sample_and_a_shuffle_changes_no_name(tmp_path):
    dataset = Counted()
    run = measure(Colors(), DataLoader(dataset, 4, shuffle=True), tmp_path / "a", limit=10)
    rows = [int(name.removeprefix("item-")) for name in run.samples["file"]]
    assert sorted(rows) == dataset.drawn and run.samples["label"].tolist() == [row % 3 for row in rows]
    streamed = measure(Colors(), (dataset[i] for i in range(300)), tmp_path / "b", limit=10)
    indexed = measure(Colors(), torch.utils.data.Subset(dataset, range(300)), tmp_path / "c", limit=10)
    assert streamed.samples["file"].equals(indexed.samples["file"])


def test_a_hugging_face_data_set_as_an_object(few_photos, tmp_path):
    import datasets

    folder = ImageFolder(few_photos)
    label = datasets.ClassLabel(names=["3 blue", "2 green", "1 red"])
    rows = {"image": [path for path, _ in folder.samples], "label": folder.targets}
    rows = datasets.Dataset.from_dict(rows, datasets.Features(image=datasets.Image(), label=label))
    run = measure(Colors(), rows.shuffle(0), tmp_path / "run", resolutions=4)
    assert run.summary["results"][0]["accuracy"] == 1 and run.summary["data"]["classes"] == label.names


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (TensorDataset(torch.randn(3, 3, 4, 4)), "Remove Normalize"),
        ([torch.rand(3, 4, 4), torch.rand(3, 5, 4)], "differ in shape"),
        (TensorDataset(torch.rand(3, 3, 4, 4), torch.rand(3, 3)), "one-hot"),
        (TensorDataset(torch.rand(3, 3, 4, 4), torch.tensor([0, 1, 3])), "label 3 is past"),
        ([{"image": torch.rand(3, 4, 4), "fine_label": 0, "coarse_label": 1}], "fine_label, coarse_label"),
        ([], "no images"),
        (5, "got int"),
    ],
)
def test_bad_images_from_memory_are_named(tmp_path, images, message):
    with pytest.raises(advdim.InputError, match=message):
        measure(Colors(), images, tmp_path / "run")


def test_a_fine_tune_is_measured_on_its_own_pixels(photos, tmp_path, command):
    network = timm.create_model("test_resnet", num_classes=3)
    own = timm.data.resolve_model_data_config(
        network, {"input_size": (3, 24, 32), "mean": (0.4,), "std": (0.1,)}
    )
    folder = ImageFolder(photos, timm.data.create_transform(**own))
    images, _ = stack(folder)
    torch.optim.swa_utils.update_bn([images], network)
    with torch.no_grad():  # every photo near a boundary, so that any other pixel shows
        network.fc.bias -= network.eval()(images).mean(0)
        theirs = dict(
            zip((path for path, _ in folder.samples), network(images).argmax(1).tolist(), strict=True)
        )
    torch.save(network.state_dict(), tmp_path / "w.pth")
    options = [
        "--weights",
        tmp_path / "w.pth",
        "--resolutions",
        "24x32",
        "--mean",
        "0.4",
        "--std",
        "1/10,.1,.1",
    ]
    options += ["--limit", 24, "--no-8bit", "--allow-chance", "--method", "simba", "--queries", 50, "--json"]
    status, summary, error = command(
        "measure", "timm:test_resnet", photos, *options, "--out", tmp_path / "own"
    )
    assert status == 0, error
    rows = advdim.open_run(tmp_path / "own").samples
    assert rows["prediction"].tolist() == [theirs[str(photos / name)] for name in rows["file"]]
    assert set(rows["dimension"]) == {3 * 24 * 32} and rows["prediction"].nunique() == 3
    page = (tmp_path / "own/report.html").read_text()
    assert "own transform: a bilinear resize" in page and "24x32" in page and "std (0.1, 0.1, 0.1)" in page
    assert summary["data"]["sizes"] == {"24": [24, 32]}

    command("measure", "timm:test_resnet", photos, *options, "--fit", "squash", "--out", tmp_path / "own")
    squashed = advdim.open_run(tmp_path / "own")
    assert squashed.summary["data"]["resize"] == "squash"
    assert not squashed.samples["prediction"].equals(rows["prediction"])


def test_a_transform_is_used_reported_and_told_apart(few_photos, tmp_path, command, color_model):
    (tmp_path / "mine.py").write_text("def corner(image):\n    return image.crop((0, 0, 6, 2))\n")
    options = ["--no-8bit", "--transform", f"{tmp_path}/mine.py:corner", "--out", tmp_path / "b"]
    assert command("measure", color_model, few_photos, *options)[0] == 0
    run = advdim.open_run(tmp_path / "b")
    assert set(run.samples["dimension"]) == {36} and "corner" in run.summary["data"]["preprocessing"]
    measure(Colors(), few_photos, tmp_path / "a", resolutions=[(2, 6)])
    compared = advdim.build_report(tmp_path / "a", tmp_path / "b", out=tmp_path / "c")
    assert "preprocessing differs" in compared.summary["answer"] and "corner" in compared.summary["answer"]
    with pytest.raises(advdim.InputError, match="sets the size"):
        measure(Colors(), few_photos, tmp_path / "a", resolutions=8, transform=SMALL)


def test_a_sweep_keeps_the_proportions_of_a_gray_model(few_photos, tmp_path):
    def model(x):
        assert x.shape[1] == 1 and 2 * x.shape[3] == x.shape[2]
        return torch.stack([x.mean((1, 2, 3)), 1 - x.mean((1, 2, 3))], 1)

    model.channels, model.resolution = 1, (8, 4)
    run = measure(model, few_photos / "red", tmp_path / "run", resolutions="2,4")
    assert set(run.samples["dimension"]) == {8, 32}


def test_measure_takes_the_order_of_classes_that_fits(few_photos, tmp_path):
    (few_photos / "green").rename(few_photos / "Green")
    about = measure(Colors(), few_photos, tmp_path / "run", resolutions=4).summary["data"]
    assert about["class_mapping"] == {"blue": 0, "Green": 1, "red": 2}
    assert "ignoring case" in about["mapping_rule"] and "on 4 and on 12 of 12" in about["notes"][-1]


def blind_unless(works):
    return lambda x: Colors()(x) if works(x) else Colors((0, 0, 1))(0 * x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: Colors()(x).roll(1, 1), "class order: with --classes red,blue,green, accuracy is 100%"),
        (blind_unless(lambda x: x.mean() > 50), "normalization: with --mean 0 --std 1/255, accuracy is 100%"),
        (blind_unless(lambda x: x.shape[-1] == 32), "the size: with --resolutions 32"),
        (blind_unless(lambda x: False), "do not help"),
    ],
)
def test_near_chance_the_cause_is_named(photos, tmp_path, model, message):
    with pytest.raises(advdim.InputError, match=f"near chance.*{message}"):
        measure(model, photos, tmp_path / "run", resolutions=4)


def test_localization_separation_and_export_take_a_dataset(photos, tmp_path):
    folder = ImageFolder(photos, SMALL)
    images, labels = stack(folder)
    assert advdim.separation(DataLoader(folder, 7)).equals(advdim.separation(images, labels))
    assert advdim.localize(folder, coverage=0.8).rate == advdim.localize(images, coverage=0.8).rate
    run = advdim.run_localize(folder, out=tmp_path / "run", resolutions=4, coverage=0.5)
    nearest = run.tables["separation"]["distance"].to_numpy()
    assert nearest == pytest.approx(advdim.separation(images, labels)["distance"].to_numpy(), rel=1e-5)
    about = advdim.export_dataset(ImageFolder(photos), out=tmp_path / "set", resolutions=4)
    assert about["counts"]["red"] == {"train": 24, "validation": 3, "test": 3}
    assert Image.open(next((tmp_path / "set/4/test/red").iterdir())).size == (4, 4)


def test_attack_gives_the_same_result_for_every_form(few_photos):
    images, labels = stack(ImageFolder(few_photos, SMALL))
    model = Colors((0, 0, 1.0))
    expected = advdim.attack(model, images, labels)
    assert 0 < expected.attacked.sum() < len(images)
    for name, given in forms(few_photos).items():
        result = advdim.attack(model, *given)
        assert result.attacked.equal(expected.attacked), name
        assert result.adversarial.equal(expected.adversarial), name
    listed = list(images.clone())
    advdim.attack(model, listed)
    assert torch.stack(listed).equal(images)
    with pytest.raises(advdim.InputError, match="shuffles"):
        advdim.attack(model, DataLoader(images, 4, shuffle=True), labels)
    with pytest.raises(advdim.InputError, match="Remove Normalize"):
        advdim.attack(model, DataLoader(images - 0.5, 4))


def test_a_stream_costs_no_more_memory_than_the_result():
    tracemalloc.start()
    stream = (torch.full((3, 32, 32), index / 2000) for index in range(2000))
    images = in_memory(stream).images
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert images[:, 0, 0, 0].equal(torch.arange(2000) / 2000) and images.nbytes < peak < 1.3 * images.nbytes


def test_loaded_labels_follow_the_names_of_the_model(few_photos):
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    model.classes = ["red", "green", "blue"]
    assert advdim.attack(model, advdim.load_images(few_photos, 4)).attacked.all()


def test_a_one_channel_network_needs_no_declaration(few_photos, tmp_path):
    net = torch.nn.Sequential(torch.nn.Conv2d(1, 3, 4), torch.nn.Flatten())
    gray, _ = stack(ImageFolder(few_photos, T.Compose([T.Grayscale(), SMALL])))
    assert advdim.load_images(few_photos, 4, model=net).images.equal(gray)
    assert advdim.attack(net, gray.expand(-1, 3, -1, -1)).distance.equal(advdim.attack(net, gray).distance)
    run = measure(net, few_photos, tmp_path / "run", resolutions=4, allow_chance=True)
    assert set(run.samples["dimension"]) == {16}
    assert (
        advdim.load_images(few_photos, 4, model=torch.nn.Sequential(T.Grayscale(), net)).images.shape[1] == 3
    )


def test_pixels_between_the_8_bit_levels_are_not_rounded(tmp_path):
    images = torch.full((2, 3, 4, 6), 0.4)
    images[0, 1] += 0.001
    images[1, 2] += 0.0005
    rows = measure(Colors(), images, tmp_path / "run", eight_bit=True).samples.sort_values("file")
    assert rows["prediction"].tolist() == [1, 0]
    assert rows["distance"].tolist() == pytest.approx([0.001 * 12**0.5, 0.0005 * 12**0.5], rel=0.05)
    run = advdim.run_subspace(Colors(), images, out=tmp_path / "sub", families="patch,dct", k=3)
    assert set(run.samples["dimension"]) == {72} and set(run.samples["resolution"]) == {4}


def test_no_gate_goes_without_the_8_bit_search(photos, tmp_path):
    options = {"resolutions": 4, "limit": 24, "fail_under": 1e-9}
    runs = [
        measure(Colors(), photos, tmp_path / "run", eight_bit=on, **options).samples for on in (False, True)
    ]
    assert "mse_8bit" in runs[0] and runs[0].equals(runs[1])


def test_a_checkpoint_gets_the_crop_of_its_study(photos, tmp_path):
    import tiny  # noqa: F401

    options = {"backbones": "tiny_backbone", "resolutions": 8, "epochs": 1, "localize": False, "limit": 2}
    study = advdim.run_study(ImageFolder(photos), out=tmp_path / "study", fit="crop", **options)
    checkpoint = study.folder / study.summary["networks"][0]["checkpoint"]
    about = measure(checkpoint, photos, tmp_path / "run", limit=2, allow_chance=True).summary["data"]
    assert (about["resize"], about["split"]) == ("crop", "test")
