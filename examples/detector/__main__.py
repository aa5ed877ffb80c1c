"""Train a small detector with each loss, on a directory of images with Pascal VOC labels.

python -m examples.detector BCCD
"""

import argparse
import math
import sys
from pathlib import Path

from .comparison import Trainer, get_mean_validation_ap, tune_l2_weight
from .data import load_dataset
from .model import MODES, STRIDE
from .report import draw_detections, format_table
from .training import ASSIGNERS, LOSSES

L2_WEIGHTS = [0.01, 0.03, 0.1, 0.3, 1]


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m examples.detector",
        description=__doc__.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add(
        "directory",
        type=Path,
        help="contains JPEGImages and Annotations, or images beside their XML",
    )
    add("--modes", nargs="+", choices=MODES, default=list(MODES), help="what the head predicts")
    add("--assigner", choices=ASSIGNERS, default=ASSIGNERS[0], help="how cells get their targets")
    add("--seeds", type=int, default=3, help="the run count for each loss")
    add("--epochs", type=int, default=12, help="the epoch count of each run")
    add(
        "--size",
        type=int,
        nargs=2,
        default=[320, 240],
        metavar=("W", "H"),
        help="the resized image size",
    )
    add(
        "--l2-weights",
        type=float,
        nargs="+",
        default=L2_WEIGHTS,
        metavar="W",
        help="the candidates",
    )
    add("--picture", type=Path, default=Path("detections.jpg"), help="the .jpg or .png to write")
    add("--log", type=Path, help="a directory that caches finished runs")
    options = parser.parse_args(arguments)

    def require_option(name: str, expected: str, is_valid: bool) -> None:
        if not is_valid:
            parser.error(
                f"--{name} must be {expected}; got {vars(options)[name.replace('-', '_')]}"
            )

    require_option("seeds", "at least 2, for a standard deviation", options.seeds >= 2)
    require_option("epochs", "at least 1", options.epochs >= 1)
    require_option(
        "size", f"multiples of {STRIDE}", all(x > 0 and x % STRIDE == 0 for x in options.size)
    )
    require_option("l2-weights", "positive", all(0 < x < math.inf for x in options.l2_weights))
    image_path = options.picture
    require_option(
        "picture", "a .jpg or .png", image_path.suffix.lower() in (".jpg", ".jpeg", ".png")
    )
    require_option(
        "picture",
        "a file in an existing directory",
        image_path.parent.is_dir() and not image_path.is_dir(),
    )
    return options


def compare_losses(options: argparse.Namespace) -> None:
    dataset = load_dataset(options.directory, tuple(options.size))
    counts = ", ".join(f"{len(images)} {name}" for name, images in dataset.splits.items())
    print(f"Images: {counts}, {dataset.split_description}.")
    if options.log:
        options.log.mkdir(parents=True, exist_ok=True)
    trainer = Trainer(dataset, options.epochs, options.seeds, options.log, options.assigner)
    all_results = {}
    for mode in options.modes:
        ap_by_weight = tune_l2_weight(trainer, mode, sorted(options.l2_weights))
        best_weight = max(ap_by_weight, key=ap_by_weight.get)
        results = {x: trainer.get_results(mode, x, best_weight if x == "L2" else 1) for x in LOSSES}
        all_results |= {f"{loss}, {mode} mode": runs for loss, runs in results.items()}

        summary = ", ".join(f"{100 * ap:.1f} at {weight:g}" for weight, ap in ap_by_weight.items())
        print(f"\nMode {mode}. L2's validation AP is {summary}, so its weight is {best_weight:g}.")
        if best_weight in (min(ap_by_weight), max(ap_by_weight)):
            print("That is at an end of the range: try more with --l2-weights.")
        print(f"\n{format_table(results, dataset)}", flush=True)
    print(
        f"\nTest metrics are means ± standard deviations over {options.seeds} seeds. A difference "
        "below Noise is not significant.\nAP over L2 is for the first seed, with its 95% interval "
        "over the test images.\nDisjoint is the fraction of training boxes with IoU 0, "
        "in the first epoch and the last."
    )
    best_name = max(all_results, key=lambda name: get_mean_validation_ap(all_results[name]))
    draw_detections(dataset, all_results[best_name][0], best_name, options.picture)
    print(f"Saved {options.picture}, with the best loss on validation: {best_name}.")


def main(arguments: list[str] | None = None) -> None:
    try:
        compare_losses(parse_options(arguments))
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
