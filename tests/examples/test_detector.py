"""examples/detector, on generated images and a backbone with random weights."""

import re

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy.stats import tukey_hsd
from torchvision import ops

from examples.detector import comparison, data, model, report, training
from examples.detector.__main__ import main

SIZE = (48, 32)
COLOURS = {"red": (220, 30, 30), "$\\blue$": (30, 30, 220)}
"""The second name is not valid mathtext."""


def write_labels(path, objects, size=(96, 64)):
    rows = [
        f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, (left, top, right, bottom) in objects
    ]
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    path.write_text(f"<annotation>{size_element}{''.join(rows)}</annotation>")


def write_splits(directory, **lists):
    (directory / "ImageSets" / "Main").mkdir(parents=True)
    for name, text in lists.items():
        (directory / "ImageSets" / "Main" / f"{name}.txt").write_bytes(text.encode())


@pytest.fixture
def directory(tmp_path):
    """Twenty images with one rectangle each, beside their labels."""
    rng = np.random.default_rng(0)
    for i in range(20):
        name = list(COLOURS)[i % 2]
        left, top = rng.integers(0, [56, 24])
        right, bottom = rng.integers(24, 40, 2) + np.array([left, top])
        image = Image.new("RGB", (96, 64), "white")
        image.paste(COLOURS[name], (left, top, right, bottom))
        image.save(tmp_path / f"{i:02}.png")
        write_labels(tmp_path / f"{i:02}.xml", [(name, (left, top, right, bottom))])
    return tmp_path


@pytest.fixture(autouse=True)
def _use_random_backbone(monkeypatch):
    create = timm.create_model
    torch.manual_seed(0)
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **rest: create(name, **rest))
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # the tensors are tiny
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.slow
def test_command_compares_every_loss_and_caches_runs(directory, capsys):
    image_path = directory / "out.png"
    options = "--size 48 32 --seeds 2 --epochs 1 --modes free --l2-weights 0.1 1"
    paths = [str(directory), "--picture", str(image_path), "--log", str(directory / "log")]
    arguments = [*paths, *options.split()]
    main(arguments)
    first_output = capsys.readouterr()
    rows = re.findall(r"^\| (.+?) +(?:\| [\d.]+ ± [\d.]+ +){3}\|", first_output.out, re.MULTILINE)
    assert rows == ["L2", "-ln IoU", "GIoU", "DIoU", "CIoU", "EIoU", "SIoU"]
    assert "12 train, 4 val, 4 test" in first_output.out
    assert (
        len(first_output.err.splitlines()) == len(list((directory / "log").iterdir())) == 7 * 2 + 1
    )
    with Image.open(image_path) as image:
        assert image.format == "PNG"
    main(arguments)
    assert capsys.readouterr() == (first_output.out, "")


def test_log_is_keyed_by_data_and_epochs(directory, monkeypatch):
    trained = []
    monkeypatch.setattr(comparison.Trainer, "_train", lambda self, run: trained.append(run))

    def count_runs(epochs=1):
        comparison.Trainer(data.load_dataset(directory, SIZE), epochs, 1, directory).get_results(
            "ltrb", "L2", 1
        )
        return len(trained)

    assert [count_runs(), count_runs(), count_runs(epochs=2)] == [1, 1, 2]
    write_labels(directory / "03.xml", [])
    assert count_runs() == 3


def test_l2_weight_is_selected_on_the_validation_split(directory, monkeypatch, capsys):
    def fake_train(self, run):
        val, test = {0.1: (0.1, 0.9), 0.2: (0.3, 0.5), 1: (0.2, 0.7)}[run.weight]
        metrics = dict.fromkeys(report.METRICS, test + run.seed / 100)
        images = [self.dataset.ground_truth[i] for i in self.dataset.splits["test"]]
        shift = 0 if run.loss == "GIoU" else 1000
        detections = [
            x | {"boxes": x["boxes"] + shift, "scores": torch.ones(len(x["boxes"]))} for x in images
        ]
        return {
            "val": {"AP": val},
            "test": metrics,
            "disjoint": [0.25, 0],
            "detections": detections,
        }

    monkeypatch.setattr(comparison.Trainer, "_train", fake_train)
    main([str(directory), "--picture", str(directory / "a.jpg"), "--l2-weights", "1", "0.1", "0.2"])
    out = " ".join(capsys.readouterr().out.split())
    assert "so its weight is 0.2." in out
    assert "end of the range" not in out
    assert "| L2 | 51.0 ± 1.0 | 51.0 ± 1.0 | 51.0 ± 1.0 | | 25.0% to 0.0% |" in out
    assert f"| GIoU |{' 71.0 ± 1.0 |' * 3} +100.0 (+100.0 to +100.0) |" in out
    assert f"| DIoU |{' 71.0 ± 1.0 |' * 3} +0.0 (+0.0 to +0.0) |" in out


@pytest.mark.parametrize(
    ("mode", "loss"), [("ltrb", "-ln IoU"), pytest.param("free", "DIoU", marks=pytest.mark.slow)]
)
def test_head_learns_and_only_free_boxes_are_disjoint(directory, mode, loss):
    dataset = data.load_dataset(directory, SIZE)
    cells = torch.nn.functional.pixel_unshuffle(dataset.pixels.permute(0, 3, 1, 2) / 255, 8)
    dataset.splits["test"] = dataset.splits["train"]
    result = training.train_and_evaluate(training.Run(mode, loss, 1, 0), dataset, cells - 1, 80)
    assert result["test"]["AP"] > 0.6
    assert result["test"]["GIoU-AP"] <= result["test"]["AP"]
    assert (max(result["disjoint"]) > 0) == (mode == "free")


@pytest.mark.slow
def test_head_learns_with_the_task_aligned_assigner(directory, monkeypatch):
    write_labels(directory / "03.xml", [])
    dataset, batches = data.load_dataset(directory, SIZE), []
    dataset.splits["test"] = dataset.splits["train"]
    cells = torch.nn.functional.pixel_unshuffle(dataset.pixels.permute(0, 3, 1, 2) / 255, 8)
    assign = training.assign_by_alignment
    monkeypatch.setattr(training, "assign_by_alignment", lambda *x: batches.append(x) or assign(*x))
    monkeypatch.setattr(comparison, "extract_features", lambda pixels: cells - 1)
    trainer = comparison.Trainer(dataset, 80, 1, None, "task-aligned")
    assert trainer.get_results("ltrb", "CIoU", 1)[0]["test"]["AP"] > 0.6
    assert len(batches) == 80 * 3


@pytest.mark.parametrize("mode", model.MODES)
def test_cell_is_assigned_the_smallest_candidate(mode):
    points = model.get_cell_centres(torch.empty(1, 1, 3, 6))
    boxes = torch.tensor([[0.0, 0, 40, 24], [10, 9, 16, 15], [44, 4, 44, 4]])
    targets = training.assign_targets(boxes, torch.tensor([0, 1, 2]), points, mode)
    assert targets.labels.view(3, 6).tolist() == [
        [-1, 0, 0, 0, -1, -1],
        [-1, 1, 0, 0, -1, -1],
        [-1, 0, 0, 0, -1, -1],
    ]
    assert targets.centreness[[7, 8]].tolist() == pytest.approx([0.5**0.5, 1])
    positive = targets.labels >= 0
    decoded = model.decode_boxes(targets.boxes[positive], points[positive], mode)
    torch.testing.assert_close(decoded, boxes[targets.labels[positive]])
    assert (
        training.assign_targets(boxes[:0], torch.tensor([]).long(), points, mode).labels == -1
    ).all()


@pytest.mark.parametrize("mode", model.MODES)
def test_loss_of_encoded_boxes_matches_torchvision(mode):
    pair = torch.tensor([[10.0, 12, 40, 30]]), torch.tensor([[15.0, 5, 33, 44]])
    encoded = (model.encode_boxes(x, torch.tensor([[20.0, 20]]), mode) for x in pair)
    options = {"fmt": model.MODES[mode], "weight": torch.ones(1), "normalizer": 1}
    actual = training.LOSSES["CIoU"](*encoded, **options)
    torch.testing.assert_close(actual, ops.complete_box_iou_loss(*pair, "sum"))


def test_labels_that_contain_no_cell_are_rejected(directory):
    dataset = data.load_dataset(directory, SIZE)
    for image in dataset.ground_truth:
        image["boxes"] += 100
    with pytest.raises(ValueError, match="in pixels and inside their images"):
        training.train_head(training.Run("ltrb", "L2", 1, 0), dataset, torch.empty(20, 1, 4, 6), 1)


def test_hsd_is_half_of_scipys_confidence_interval():
    values = np.random.default_rng(0).normal(size=(3, 4))
    low, high = tukey_hsd(*values).confidence_interval()
    assert report.compute_tukey_hsd(values) == pytest.approx((high - low)[0, 1] / 2)


def test_voc_layout_with_bom_crlf_and_uppercase_suffixes(directory):
    flat_dataset = data.load_dataset(directory, (48, 64))
    for name, pattern in ("JPEGImages", "*.png"), ("Annotations", "*.xml"):
        (directory / name).mkdir()
        for path in list(directory.glob(pattern)):
            path.rename(directory / name / f"{path.stem}{path.suffix.upper()}")
    write_splits(directory, train="\ufeff01\r\n\r\n00 \r\n01", val="02.png", test="04\n")
    dataset = data.load_dataset(directory, (48, 64))
    assert dataset.splits == {"train": [0, 1], "val": [2], "test": [4]}
    assert torch.equal(dataset.pixels, flat_dataset.pixels)
    rows, columns = (dataset.pixels[0, ..., 1] < 128).nonzero().T
    expected_box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert (dataset.ground_truth[0]["boxes"][0] - expected_box).abs().max() <= 0.5


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: (x / "labels").mkdir(), "labels: expected Pascal VOC .xml files; got none"),
        (lambda x: [p.rename(p.with_suffix(".txt")) for p in list(x.glob("*.xml"))], "Pascal VOC"),
        (lambda x: (x / "03.png").unlink(), "expected one image for 03.xml; got none"),
        (lambda x: (x / "03.jpg").touch(), "one image for 03.xml; got '03.jpg', '03.png'"),
        (lambda x: (x / "03.png").write_text("?"), "03.png: expected an image"),
        (lambda x: Image.new("I;16", (96, 64)).save(x / "03.png"), "03.png: expected 8 bits"),
        (lambda x: write_labels(x / "03.xml", [], (64, 96)), "64 x 96; got 96 x 64"),
        (lambda x: write_labels(x / "03.xml", [("red", (9, 0, 1, 1))]), "03.xml, object 1"),
        (
            lambda x: write_splits(x, train="00", val="01", test="02\n00"),
            "line 2: '00' is in train",
        ),
        (lambda x: write_splits(x, train="00", val="99", test="02"), "val.txt, line 1: expected"),
        (lambda x: write_splits(x, train="00", val="", test="02"), "objects in the val split"),
    ],
)
def test_error_names_the_invalid_file(directory, corrupt, message):
    corrupt(directory)
    with pytest.raises(SystemExit, match=message):
        main([str(directory)])


@pytest.mark.parametrize(
    "option", ["--seeds 1", "--epochs 0", "--size 50 32", "--l2-weights nan", "--picture a/b.png"]
)
def test_invalid_option_is_rejected_before_training(option, capsys):
    with pytest.raises(SystemExit):
        main(["absent", *option.split()])
    assert f"{option.split()[0]} must be" in capsys.readouterr().err
