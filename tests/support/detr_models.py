"""Small Hugging Face detectors, built from their configs."""

import copy
from functools import cache

import torch
import transformers

GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.rand(3, 3, 64, 64, generator=GENERATOR)
LABELS = [
    {
        "class_labels": torch.arange(count) % 3,
        "boxes": torch.rand(count, 4, generator=GENERATOR) * 0.6 + 0.1,
    }
    for count in (5, 0, 2)
]
MODEL_OPTIONS = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "num_queries": 12,
    "num_labels": 3,
    "auxiliary_loss": True,
}
BACKBONE_OPTIONS = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}


@cache
def _build_cached(name):
    options = dict(MODEL_OPTIONS)
    if name.startswith("RTDetr"):
        options["backbone_config"] = transformers.RTDetrResNetConfig(
            **BACKBONE_OPTIONS, out_indices=[2, 3, 4]
        )
        options |= {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32, "num_denoising": 10}
        options |= {"decoder_in_channels": [32] * 3}
    elif name == "Yolos":
        options = {"hidden_size": 24, "num_hidden_layers": 1, "image_size": [64, 64]}
        options |= {"intermediate_size": 24, "num_labels": 3}
    else:
        options["backbone_config"] = transformers.ResNetConfig(**BACKBONE_OPTIONS, out_indices=[3])
        options |= {"hidden_size": options.pop("d_model")} if name == "DabDetr" else {}
        options |= {"num_feature_levels": 1} if name == "DeformableDetr" else {}
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**options, init_std=0.2)
    return getattr(transformers, f"{name}ForObjectDetection")(config).train()


def build_detr(name):
    return copy.deepcopy(_build_cached(name))


def run_forward(model, labels=LABELS):
    torch.manual_seed(1)
    return model(pixel_values=IMAGES, labels=labels)
