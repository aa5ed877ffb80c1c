"""`ioukit eval`."""

import json
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import ioukit as ik
from ioukit.cli._app import app
from ioukit.evaluation.plot import precision_recall
from tests.support.annotation_files import (
    CLASS_NAMES,
    DETECTIONS,
    OBJECTS,
    make_coco,
    write_inputs,
)

MARKUP_NAMES = ["[bold]cat[/x] :dog:", r"_$\bad$", "a\x1b[31mb"]


@pytest.fixture(autouse=True)
def _write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = make_coco(OBJECTS)
    truth["categories"] = [{"id": i, "name": x} for i, x in enumerate([*MARKUP_NAMES, "unseen"], 1)]
    Path("a.json").write_text(json.dumps(truth))
    Path("b.json").write_text(json.dumps(make_coco(DETECTIONS)["annotations"]))


def run_eval(*arguments):
    return CliRunner().invoke(app, ["eval", *arguments], catch_exceptions=False)


def test_json_is_all_that_is_printed():
    options = ["--measure", "giou", "--thresholds", "0.3,0.5", "--max-detections", "none"]
    output = json.loads(run_eval("a.json", "b.json", *options, "--json", "--plot").stdout)
    result = ik.evaluate("a.json", "b.json", "giou", thresholds=[0.3, 0.5], max_detections=None)
    assert output == result.to_dict()
    assert output["summary"]["AP75"] is output["per_class"]["unseen"]["AP"] is None
    assert Path("precision_recall.png").read_bytes().startswith(b"\x89PNG")


def test_a_measure_with_parameters_and_a_plot_path():
    options = "--measure", "ik.inner(ik.giou, 0.7)", "--out", "curves.svg", "--json"
    expected = ik.evaluate("a.json", "b.json", ik.inner(ik.giou, 0.7)).to_dict()
    assert json.loads(run_eval("a.json", "b.json", *options).stdout) == expected
    assert "<svg" in Path("curves.svg").read_text("utf-8")


def test_the_table_shows_names_as_text():
    output = run_eval("a.json", "b.json").stdout
    assert all(name in output for name in [*MARKUP_NAMES[:2], r"a\x1b[31mb"])
    assert all(f"{x:.3f}" in output for x in ik.evaluate("a.json", "b.json").summary.values())
    assert not Path("precision_recall.png").exists()


def test_the_plot_shows_names_as_text():
    result, figure = ik.evaluate("a.json", "b.json"), Figure()
    ax = precision_recall(result, figure.subplots(), 0.75)
    figure.draw_without_rendering()
    ap = result.per_class[MARKUP_NAMES[1]]["AP75"]
    assert f"{MARKUP_NAMES[1]}: {ap:.3f}" in [x.get_text() for x in ax.get_legend().get_texts()]
    assert ax.lines[0].get_ydata().mean() == pytest.approx(result.summary["AP75"])


def test_options_for_text_files(tmp_path):
    arguments = write_inputs(tmp_path, "yolo", "cxcywh-relative")
    Path("names").write_text("\n".join(CLASS_NAMES), "utf-8")
    Path("list").write_text("b")
    options = (
        "--truth-format yolo --detection-format cxcywh-relative --truth-names names --images list "
        "--detection-names names --image-sizes 512x256 --protocol voc07 --no-inclusive --json"
    )
    output = json.loads(run_eval("truth", "detection", *options.split()).stdout)
    result = ik.evaluate(**arguments, protocol="voc07", inclusive=False, images=["b"])
    assert output == result.to_dict()


def test_a_long_run_reports_progress(force_path):
    force_path(small_blocks=True)
    outcome = run_eval("a.json", "b.json", "--json")
    assert "Reading b.json: 100%" in outcome.stderr
    assert "Matching: 100%" in outcome.stderr
    assert json.loads(outcome.stdout)["images"] == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.json c.json", "Cannot read c.json"),
        ("b.json a.json", "The ground truth comes first"),
        ("a.json b.json --measure goiu", "Did you mean"),
        ("a.json b.json --thresholds .5:.95", "--thresholds must be"),
        ("a.json b.json --thresholds car=0.7,0.5", "--thresholds must be"),
        ("a.json b.json --recall-points 7", "recall_points must be"),
        ("a.json b.json --baseline c.json", "Cannot read c.json"),
        ("a.json b.json --max-detections 0", "--max-detections must be"),
    ],
)
def test_errors_are_one_line(arguments, message):
    outcome = run_eval(*arguments.split(), "--json")
    assert (outcome.exit_code, outcome.stdout) == (1, "")
    assert message in outcome.stderr
    assert outcome.stderr.count("\n") == 1


def test_the_limit_and_the_counts_are_printed():
    output = run_eval("a.json", "b.json", "--classes", "1, 2").stdout
    assert "Detection limit (--max-detections): 100" in output
    assert "Detections outside the selected images or classes, skipped: 2" in output


def test_class_offset_and_image_matching_options():
    results = [
        x | {"category_id": x["category_id"] + 1} for x in make_coco(DETECTIONS)["annotations"]
    ]
    Path("c.json").write_text(json.dumps(results))
    assert "--class-offset -1" in run_eval("a.json", "c.json").stderr
    options = "--class-offset -1 --match-images-by id --max-detections auto --json"
    output = json.loads(run_eval("a.json", "c.json", *options.split()).stdout)
    assert output == ik.evaluate("a.json", "b.json").to_dict()


def test_errors_and_baseline():
    Path("c.json").write_text(json.dumps(make_coco(DETECTIONS)["annotations"][::2]))
    result = ik.evaluate("a.json", "b.json")
    comparison = ik.compare_results(ik.evaluate("a.json", "c.json"), result)
    arguments = "a.json", "b.json", "--errors", "--baseline", "c.json"
    output = json.loads(run_eval(*arguments, "--json").stdout)
    assert output["errors"] == result.analyze_errors()
    assert output["worst_images"] == result.find_worst_images() != []
    assert output["comparison"]["difference"] == comparison.difference != 0
    assert output["comparison"]["interval"] == list(comparison.interval)
    text = run_eval(*arguments).stdout
    assert text.startswith(str(result))
    assert text.endswith(f"{comparison}\n")
    rows = [line.split() for line in text.splitlines()]
    for name, x in output["errors"].items():
        assert [name, str(x["count"]), f"{x['ap_gain']:.3f}"] in rows
    assert list(map(str, output["worst_images"][0].values())) in rows


def test_class_thresholds_and_recall_points():
    thresholds = dict(zip(MARKUP_NAMES, [0.9, 0.5, 0.3], strict=True))
    text = ", ".join(f"{name}={value}" for name, value in thresholds.items())
    arguments = "a.json", "b.json", "--thresholds", text, "--recall-points", "40"
    expected = ik.evaluate("a.json", "b.json", thresholds=thresholds, recall_points=40)
    assert json.loads(run_eval(*arguments, "--json").stdout) == expected.to_dict()
    output = run_eval(*arguments, "--errors").stdout
    assert "Recall points: 40" in output
    assert "\x1b" not in output
