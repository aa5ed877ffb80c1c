"""Two ranks that validate with `CocoEvaluator`. Each writes each type's `stats`."""

import json
import sys
from pathlib import Path

from torch.utils.data import DataLoader, DistributedSampler

from ioukit.compat.coco import CocoEvaluator
from tests.support.coco_loops import load_coco, make_predictions
from tests.support.ranks import fork_two_ranks


def validate_epoch(directory, rank):
    truth, predictions = make_predictions(seed=2, image_count=11)
    items = list(predictions.items())
    sampler = DistributedSampler(items)
    assert len(sampler) == 6  # one image is repeated
    evaluator = CocoEvaluator(load_coco(truth), ["bbox", "segm"])
    for batch in DataLoader(items, batch_size=4, sampler=sampler, collate_fn=dict):
        evaluator.update(batch)
    evaluator.synchronize_between_processes()
    evaluator.accumulate()
    evaluator.summarize()
    stats = {name: x.stats.tolist() for name, x in evaluator.coco_eval.items()}
    (directory / f"{rank}.json").write_text(json.dumps(stats), encoding="utf-8")


if __name__ == "__main__":
    with fork_two_ranks(directory := Path(sys.argv[1])) as rank:
        validate_epoch(directory, rank)
