"""Make each image token of SmolVLM-256M say where it is, without changing the model's architecture.

The last MLP of its vision encoder writes about 14 times as much as all the layers before it, which drowns the position
embedding. So a few channels are taken from the layers, and carry sines and cosines of the position to the connector.

    python examples/position_code.py MODEL FOLDER
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel

CHANNELS = (145, 303, 302, 685, 186, 487, 398, 135)  # those that the layers read least, measured on five photographs
HALF_WAVES = (1.5, 4)  # across the picture: one tells all places apart, and one tells near ones apart
# The code is as large as the encoder's other channels, and in the end two thirds as large as a token's content.
AMPLITUDE, NORM_GAIN, CONNECTOR_GAIN = 0.25, 30.0, 1.3


def position_code(side: int) -> Tensor:
    """[side * side patches, 8]: four waves along x, and four along y."""
    centres = (torch.arange(side) + 0.5) / side
    waves = torch.stack([wave(math.pi * n * centres) for n in HALF_WAVES for wave in (torch.cos, torch.sin)], 1)
    waves -= waves.mean(0)
    return torch.cat([waves.repeat(side, 1), waves.repeat_interleave(side, 0)], 1)


@torch.no_grad()
def add_position_code(model: PreTrainedModel, channels: Sequence[int] = CHANNELS) -> None:
    """Change the weights of an Idefics3 model in place. It needs training afterwards, to make use of the code."""
    encoder, taken = model.base_model.vision_model, list(channels)
    embeddings, layers = encoder.embeddings, encoder.encoder.layers
    writers = [embeddings.patch_embedding, *(m for layer in layers for m in (layer.self_attn.out_proj, layer.mlp.fc2))]
    for values in [embeddings.position_embedding.weight.T, *(p for writer in writers for p in writer.parameters())]:
        _vacate(values, taken)
    for layer in layers:
        layer.layer_norm1.weight[taken] = layer.layer_norm2.weight[taken] = 0
    embeddings.position_embedding.weight[:, taken] = AMPLITUDE * position_code(embeddings.num_patches_per_side)
    encoder.post_layernorm.weight[taken], encoder.post_layernorm.bias[taken] = NORM_GAIN, 0

    weight = model.base_model.connector.modality_projection.proj.weight  # [width, patches of a token * channels]
    directions, _ = torch.linalg.qr(torch.randn(len(weight), len(taken), generator=torch.Generator().manual_seed(0)))
    weight.view(len(weight), -1, embeddings.embed_dim)[:, :, taken] = CONNECTOR_GAIN * directions[:, None]


def _vacate(values: Tensor, taken: list[int]) -> None:
    """Make a layer write nothing to these channels, which are the first dimension of `values`.

    The others then sum to 0, since a layer norm would subtract their mean from the code.
    """
    is_kept = torch.ones(len(values), dtype=torch.bool)
    is_kept[taken] = False
    values[taken] = 0
    values[is_kept] -= values[is_kept].mean(0)


def save_with_position_code(name: str | Path, folder: Path) -> None:
    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    add_position_code(model)
    model.save_pretrained(folder)
    AutoProcessor.from_pretrained(name).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    save_with_position_code(arguments.model, arguments.folder)
