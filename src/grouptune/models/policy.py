"""Joins a language model with the backend that runs it, for the scorers and samplers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from grouptune.backends.backend import Backend
from grouptune.core.episodes import Image
from grouptune.core.errors import InputError
from grouptune.models.head import Head
from grouptune.models.patches.install import Patch, Stage, patched
from grouptune.models.patches.layers import kernel_patches
from grouptune.models.vision.families import takes_images
from grouptune.models.vision.inputs import Vision


@dataclass(frozen=True)
class Policy:
    """Bundles a causal language model with its backend, output head and vision tower, and runs forward passes."""

    model: PreTrainedModel
    backend: Backend
    head: Head
    vision: Vision | None = None
    checkpointed_blocks: Sequence[nn.Module] = ()  # each keeps its input only, and runs again for its backward pass
    takes_batches: bool = True  # False if padding or other rows change its logits, so it reads one row at a time

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def kernels(self) -> list[Patch]:
        """The patches that make the backend compute the model's layers."""
        return [*kernel_patches(self.model, self.backend), *self.head.patches(self.model)]

    def on(self, backend: Backend) -> "Policy":
        """Return a policy that runs the same model on another backend."""
        return replace(self, backend=backend, vision=self.vision and self.vision.on(backend))

    def one_step(self) -> AbstractContextManager[None]:
        """Return a context for one training step, within which each image is encoded only once."""
        return self.vision.tower.one_step() if self.vision else nullcontext()

    def as_reference(self) -> AbstractContextManager[None]:
        """Return a context for passes on the reference's weights, which do not share the policy's image features."""
        return self.vision.tower.as_reference() if self.vision else nullcontext()

    def positions(self, tokens: Sequence[int], images: Sequence[Image], length: int) -> NDArray[np.int64] | None:
        """Return a vision model's multi-axis position ids as [axes, length], or None if positions just count up."""
        return vision.positions(tokens, images, length) if (vision := self._vision_for(images)) else None

    def stock_inputs(self, input_ids: Tensor, images: Sequence[Image]) -> dict[str, Tensor]:
        """Build the arguments of the unmodified model's `forward`, for sequences that all contain `images`."""
        vision = self._vision_for(images)
        return vision.stock_inputs(input_ids, images) if vision else {"input_ids": input_ids}

    def _vision_for(self, images: Sequence[Image]) -> Vision | None:
        if images and not self.vision:
            config = self.model.config
            why = "was loaded for text alone. Set images.expected = true" if takes_images(config) else "takes none"
            raise InputError(f"there is an image, but this {config.model_type} model {why}")
        return self.vision

    def features(self, trunk: nn.Module, inputs: dict[str, Any], patches: Sequence[Patch] = ()) -> Tensor:
        """Run one forward pass on the backend's kernels, and return the output head's input: [positions, width]."""
        patches = [*self.kernels, *patches]
        # transformers' own switch for checkpointing needs training mode, in which GRPO's scorer would apply dropout.
        checkpointing = [
            Patch(Stage.CHECKPOINTING, block, "forward", partial(_checkpointed, patches))
            for block in (self.checkpointed_blocks if torch.is_grad_enabled() else ())
        ]
        with patched(patches, checkpointing):
            return self.head.features(self.model, trunk, inputs).flatten(0, 1)


def transformer_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the model's transformer blocks, which are the units of activation checkpointing and of sharding."""
    return [block for block in model.modules() if isinstance(block, GradientCheckpointingLayer)]


def _checkpointed(patches: Sequence[Patch], forward: Callable[..., Any]) -> Callable[..., Any]:
    # The backward pass comes after the patches have been taken off, so it installs them again.
    return partial(checkpoint, forward, use_reentrant=False, context_fn=lambda: (nullcontext(), patched(patches)))
