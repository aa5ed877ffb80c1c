"""Train with every loss on every seed, after tuning L2's weight."""

import hashlib
import json
import sys
from pathlib import Path
from statistics import mean
from typing import Any

from ioukit._utils.files import write_atomically

from .data import Dataset
from .model import extract_features
from .training import ASSIGNERS, Run, train_and_evaluate

Result = dict[str, Any]


class Trainer:
    """Caches the result of each run: in memory, and on disk if there is a log directory."""

    def __init__(
        self,
        dataset: Dataset,
        epoch_count: int,
        seed_count: int,
        log_directory: Path | None,
        assigner: str = ASSIGNERS[0],
    ) -> None:
        self.dataset, self.epoch_count, self.seed_count = dataset, epoch_count, seed_count
        self.log_directory, self.assigner = log_directory, assigner
        self._features = None
        self._results: dict[Run, Result] = {}
        digest = hashlib.sha256(dataset.pixels.numpy())
        ground_truth = [[x.tolist() for x in image.values()] for image in dataset.ground_truth]
        digest.update(
            json.dumps([dataset.pixels.shape, ground_truth, dataset.splits, epoch_count]).encode()
        )
        digest.update(assigner.encode())
        self._fingerprint = digest.hexdigest()[:12]

    def get_result(self, run: Run) -> Result:
        if run not in self._results:
            self._results[run] = (
                self._load_or_train(run) if self.log_directory else self._train(run)
            )
        return self._results[run]

    def get_results(self, mode: str, loss: str, weight: float) -> list[Result]:
        """One result for each seed."""
        return [self.get_result(Run(mode, loss, weight, seed)) for seed in range(self.seed_count)]

    def _load_or_train(self, run: Run) -> Result:
        path = (
            self.log_directory
            / f"{self._fingerprint} {run.mode} {run.loss} {run.weight:g} {run.seed}.json"
        )
        if not path.exists():
            write_atomically(path, json.dumps(self._train(run)).encode())
        return json.loads(path.read_bytes())

    def _train(self, run: Run) -> Result:
        if self._features is None:
            self._features = extract_features(self.dataset.pixels)
        print(f"{run.mode}: {run.loss}, weight {run.weight:g}, seed {run.seed}", file=sys.stderr)
        run = run._replace(assigner=self.assigner)
        return train_and_evaluate(run, self.dataset, self._features, self.epoch_count)


def get_mean_validation_ap(results: list[Result]) -> float:
    return mean(result["val"]["AP"] for result in results)


def tune_l2_weight(trainer: Trainer, mode: str, weights: list[float]) -> dict[float, float]:
    """The first seed's validation AP at each weight. Only L2 has units, so only it is tuned."""
    return {x: trainer.get_result(Run(mode, "L2", x, seed=0))["val"]["AP"] for x in weights}
