"""Check a faster copy of a framework's rule against the framework, and fall back if it differs."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch


class NotApplicableError(Exception):
    """The framework's rule has terms that the copy is known to omit. It causes no warning."""


class RuleCheck:
    """The verdicts on one rule for one model. They are not stored, as the framework may change."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._verdicts: dict[Hashable, Any] = {}
        self._has_failed = False

    def select_copy(
        self,
        settings: Hashable,
        run_scene: Callable[[Any], Any],
        original: Any,
        copies: Iterable[Any],
        device: torch.device | None = None,
    ) -> Any:
        """Return the first of `copies` that reproduces `original`, or None to fall back.

        Args:
            settings: Whatever else the verdict depends on. Each value is checked once.
            run_scene: Applies a rule to a fixed scene, and returns tensors.
            original: The framework's rule.
            copies: The candidates.
            device: Where `run_scene` computes, by default the CPU. Its random state is restored.
        """
        if self._has_failed:  # a change may be hidden under other settings
            return None
        if settings not in self._verdicts:
            try:
                verdict = _find_copy(run_scene, original, copies, device or torch.device("cpu"))
                problem = "gives other results than ioukit's" if verdict is None else ""
            except NotApplicableError:
                verdict, problem = None, ""
            except Exception as error:  # a release may change anything
                verdict, problem = None, f"cannot be compared with ioukit's ({error!r})"
            self._verdicts[settings] = verdict
            if problem:
                self._has_failed = True
                warnings.warn(
                    f"{self._description} {problem}, so the framework's slower code runs instead. "
                    "The selected measure and loss still apply",
                    stacklevel=2,
                )
        return self._verdicts[settings]


def _find_copy(
    run_scene: Callable[[Any], Any], original: Any, copies: Iterable[Any], device: torch.device
) -> Any:
    def run_isolated(rule: Any) -> Any:
        devices = [] if device.type == "cpu" else [device]
        with (
            torch.random.fork_rng(devices, device_type=device.type),
            torch.autocast(device.type, enabled=False),
            torch.no_grad(),
        ):
            return run_scene(rule)

    expected = run_isolated(original)
    for rule in copies:
        actual = run_isolated(rule)
        try:
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_dtype=False)
        except AssertionError:
            continue
        return rule
    return None


def describe_arguments(args: Iterable[Any], kwargs: dict[str, Any]) -> Hashable:
    """Return settings for `select_copy`: each plain argument's value, and each other one's type."""
    arguments = [*enumerate(args), *kwargs.items()]
    return tuple((k, x if isinstance(x, int | float | str) else type(x)) for k, x in arguments)


def make_uniform_values(seed: int, *shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def make_scene_boxes(image_count: int, count: int) -> torch.Tensor:
    """Return normalized cxcywh targets. Each image's first are tiny, long, equal and large."""
    values = make_uniform_values(0, image_count, count, 4)
    boxes = torch.cat([0.2 + 0.6 * values[..., :2], 0.05 + 0.35 * values[..., 2:]], -1)
    boxes[:, 0, 2:] = 0.005
    boxes[:, 1, 0], boxes[:, 1, 2], boxes[:, 1, 3] = 0.5, 0.95, 0.03
    boxes[:, 3] = boxes[:, 2]
    boxes[:, 4, 2:] += 0.5
    return boxes
