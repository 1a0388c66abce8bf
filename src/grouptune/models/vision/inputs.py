"""Turns token ids that contain images into the inputs of a vision-language model."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin

from grouptune.backends.backend import Backend
from grouptune.core.episodes import Image
from grouptune.models.patches.install import patched
from grouptune.models.patches.layers import kernel_patches
from grouptune.models.vision.families import SHARING_FAMILIES, placeholders
from grouptune.models.vision.tower import Tower


class Vision:
    """Builds a vision-language model's inputs from token ids, in which negative ids mark the images' positions."""

    def __init__(
        self, model: PreTrainedModel, processor: ProcessorMixin, backend: Backend, cache_bytes: float, graph_bytes: int
    ) -> None:
        self._model, self.processor, self._limits = model, processor, (cache_bytes, graph_bytes)
        self._placeholder = placeholders(model.config)[0]
        self._table_kernels = kernel_patches(model.get_input_embeddings(), backend)
        self.shares = model.config.model_type in SHARING_FAMILIES
        self.tower = Tower(model, processor, backend, cache_bytes, graph_bytes)

    def on(self, backend: Backend) -> "Vision":
        return Vision(self._model, self.processor, backend, *self._limits)

    def embed(self, input_ids: Tensor, images: Iterable[Image]) -> dict[str, Any]:
        """Embed packed tokens, [1, tokens], with image features in place, as arguments for the language model alone."""
        is_image, by_token = input_ids < 0, {image.token: image for image in images}
        with patched(self._table_kernels):
            embeddings = self._model.get_input_embeddings()(input_ids.masked_fill(is_image, self._placeholder))
        tokens, start, parts = input_ids[is_image].tolist() if by_token else [], 0, []
        while start < len(tokens):
            parts.append(self.tower.features(by_token[tokens[start]]))
            start += parts[-1].shape[1]
        if not parts:
            return {"inputs_embeds": embeddings}
        first, *deeper = torch.cat(parts, dim=1).to(embeddings.dtype)
        inputs = {"inputs_embeds": embeddings.masked_scatter(is_image[..., None], first)}
        return inputs | {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper} if deeper else inputs

    def positions(self, tokens: Sequence[int], images: Sequence[Image], length: int) -> NDArray[np.int64] | None:
        """Return multi-axis position ids for `tokens` and any text after them, or None if positions just count up."""
        if not hasattr(self._model.base_model, "get_rope_index"):
            return None
        is_image = torch.tensor([[token < 0 for token in tokens] + [False] * (length - len(tokens))]).long()
        patches = torch.tensor([image.patches for image in images]) if images else None
        positions, _ = self._model.base_model.get_rope_index(
            is_image * self._placeholder, mm_token_type_ids=is_image, image_grid_thw=patches
        )
        return positions[:, 0].numpy()

    def stock_inputs(self, input_ids: Tensor, images: Sequence[Image]) -> dict[str, Tensor]:
        """Build the arguments of the unmodified model's `forward`, for sequences that all contain `images`."""
        if not images:
            return {"input_ids": input_ids}
        # A processor needs text, so it gets a dummy one with the same images and a letter around each.
        text = "a".join(["", *[self.processor.image_token] * len(images), ""])
        photos, count = [image.load() for image in images], len(input_ids)
        inputs = self.processor(text=[text] * count, images=[photos] * count, return_tensors="pt").to(input_ids.device)
        sample = inputs.pop("input_ids")
        inputs.pop("attention_mask", None)
        # Values for each token, such as its type, are copied from the dummy token at the same place among the images.
        twins = torch.searchsorted(_situations(sample == self._placeholder), _situations(input_ids < 0))
        lines = torch.arange(count, device=input_ids.device)[:, None]
        dtype = self._model.get_input_embeddings().weight.dtype
        return {
            **{k: v[lines, twins] if v.shape[:2] == sample.shape else v for k, v in inputs.to(dtype).items()},
            "input_ids": input_ids.masked_fill(input_ids < 0, self._placeholder),
        }


def _situations(is_image: Tensor) -> Tensor:
    """Number tokens by where they lie among image placeholders: 0 before any, 1 at the first, 2 after it, and so on."""
    return 2 * is_image.cumsum(-1) - is_image.long()
