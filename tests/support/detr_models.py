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
        "masks": (IMAGES.flatten(0, 1)[:count] > 0.5).float(),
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


def _make_options(family):
    options = dict(MODEL_OPTIONS)
    if family.startswith(("RTDetr", "DFine", "Deimv2")):
        options["backbone_config"] = transformers.RTDetrResNetConfig(
            **BACKBONE_OPTIONS, out_indices=[2, 3, 4]
        )
        options |= {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32, "num_denoising": 10}
        return options | {"decoder_in_channels": [32] * 3}
    if family == "Yolos":
        options = {"hidden_size": 24, "num_hidden_layers": 1, "image_size": [64, 64]}
        return options | {"intermediate_size": 24, "num_labels": 3}
    if family in ("LwDetr", "RfDetr"):
        vit = {"hidden_size": 24, "num_hidden_layers": 2, "image_size": 64, "patch_size": 8}
        config_class = getattr(
            transformers, family + {"L": "ViT", "R": "Dinov2"}[family[0]] + "Config"
        )
        options["backbone_config"] = config_class(**vit, num_windows=4, out_indices=[1, 2])
        return options | {"group_detr": 3, "projector_scale_factors": [1.0], "c2f_num_blocks": 1}
    if family.endswith("GroundingDino"):
        options["backbone_config"] = transformers.SwinConfig(
            embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2, out_indices=[1, 2]
        )
        options["text_config"] = transformers.BertConfig(
            vocab_size=1100, hidden_size=12, num_hidden_layers=1, intermediate_size=8
        )
        return options | {"num_feature_levels": 2, "max_text_len": 16}
    options["backbone_config"] = transformers.ResNetConfig(**BACKBONE_OPTIONS, out_indices=[3])
    options |= {"hidden_size": options.pop("d_model")} if family == "DabDetr" else {}
    return options | ({"num_feature_levels": 1} if family == "DeformableDetr" else {})


@cache
def _build_cached(name):
    family, _, task = name.partition("For")
    options = _make_options(family)
    if task == "Segmentation":  # its mask head reads every stage, and halves the width four times
        backbone = transformers.ResNetConfig(**BACKBONE_OPTIONS, out_indices=[1, 2, 3, 4])
        options |= {"backbone_config": backbone, "d_model": 128}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**options, init_std=0.2)
    model = getattr(transformers, f"{family}For{task or 'ObjectDetection'}")(config)
    if family == "Yolos":  # so that its queries differ
        torch.nn.init.normal_(model.vit.embeddings.detection_tokens)
    return model.train()


def build_detr(name):
    """`name` is a model's class name, which may omit "ForObjectDetection"."""
    return copy.deepcopy(_build_cached(name))


def run_forward(model, labels=LABELS):
    torch.manual_seed(1)
    text = {}
    if "GroundingDino" in type(model).__name__:  # three phrases, each followed by a period
        tokens = torch.tensor([[101, 5, 1012, 6, 7, 1012, 8, 1012, 102]] * len(IMAGES))
        text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return model(pixel_values=IMAGES, labels=labels, **text)
