"""Turns the last layer's features into logits and log-probs, as the model's own output head would."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from grouptune.backends.backend import Backend
from grouptune.backends.protocol import Projection
from grouptune.models.lora.adapters import leading_virtual_tokens
from grouptune.models.patches.install import Patch, Stage, patched, replacing
from grouptune.models.summaries import Summaries, summarise_logits, summarise_projection

DESCRIBED_ROWS = 64
TINY_LOGIT, HUGE_LOGIT = 2.0**-10, 2.0**20  # a soft cap leaves the first as it is, and makes the second the cap


@dataclass(frozen=True)
class Head:
    """Describes a model's output layer with its scale and soft cap, so that log-probs can be computed in chunks."""

    layer: nn.Linear | None  # None when the model's features are its logits already
    vocabulary: int | None = None  # ids from here on have no token, and get no probability
    scale: float = 1.0
    softcap: float | None = None
    reads_trunk: bool = True  # False if the model does more between its trunk and `layer`, as BERT does
    in_fp32: bool = False  # whatever the compute dtype. The weight is cast for each use

    @classmethod
    def of(cls, model: PreTrainedModel, vocabulary: int | None) -> "Head":
        """Describe a model's output head from its config. The start-up probe checks that against the real logits."""
        config = model.config.get_text_config()
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        scale /= getattr(config, "logits_scaling", None) or 1.0
        softcap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        return cls(model.get_output_embeddings(), vocabulary, scale, softcap)

    def traced(self, model: PreTrainedModel, tokens: Sequence[int]) -> "Head":
        """Find the head's scale and soft cap by a trial pass, for a model whose config does not state them.

        The output layer is made to return one tiny and one huge value, and the model's logits show what becomes of
        them.
        """
        layer = self.layer
        assert layer is not None

        def known_outputs(features: Tensor) -> Tensor:
            outputs = features.new_full((*features.shape[:-1], layer.out_features), TINY_LOGIT, dtype=torch.float32)
            outputs[..., 1] = HUGE_LOGIT
            return outputs

        with patched([replacing(Stage.KERNELS, layer, "forward", known_outputs)]):
            logits = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits
        tiny, huge = logits[0, 0, :2].tolist()
        scale = tiny / TINY_LOGIT
        return replace(self, scale=scale, softcap=huge if huge < scale * HUGE_LOGIT / 2 else None, reads_trunk=False)

    def features(self, model: PreTrainedModel, trunk: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """Run the model up to its output head, and return the head's input as [batch, tokens, width]."""
        if self.layer is None:
            return model(**inputs, use_cache=False).logits[:, leading_virtual_tokens(model) :]
        if self.reads_trunk:
            return trunk(**inputs, use_cache=False).last_hidden_state.to(self.layer.weight.dtype)
        given: list[Tensor] = []

        def skip(features: Tensor) -> Tensor:
            given.append(features)
            return features[..., :1].detach().clone()  # the model may scale its logits in place

        with patched([replacing(Stage.KERNELS, self.layer, "forward", skip)]):
            model(**inputs, use_cache=False)
        return given[-1][:, leading_virtual_tokens(model) :].to(self.layer.weight.dtype)

    def logits(self, backend: Backend, features: Tensor) -> Tensor:
        """Return the fp32 logits of the whole vocabulary, which suits a few rows such as a decode step's."""
        if self.layer is None:
            return features[..., : self.vocabulary].float()
        head = self._projection(self.layer)
        return head.finish(
            backend.kernels.linear(features.to(head.weight.dtype), head.weight, head.bias)[..., : head.vocabulary]
        )

    def logprobs(
        self,
        backend: Backend,
        features: Tensor,
        rows: Tensor,
        tokens: Tensor,
        temperature: float,
        known: Tensor | None = None,
    ) -> Tensor:
        """Return the log-prob of each `tokens[i]` after `features[rows[i]]`. Several tokens may share one row."""
        if self.layer is None:
            return (self.logits(backend, features) / temperature).log_softmax(-1)[rows, tokens]
        head = self._projection(self.layer)
        return backend.kernels.logprobs(head, features.to(head.weight.dtype), rows, tokens, temperature, known)

    def summaries(self, features: Tensor, temperature: float) -> Summaries:
        """Return each position's entropy and mean log-prob with gradients, at the cost of two more head passes."""
        if self.layer is None:
            return summarise_logits(features[..., : self.vocabulary].float() / temperature)
        head = self._projection(self.layer)
        return summarise_projection(head, features.to(head.weight.dtype), temperature)

    @torch.no_grad()
    def describe(self, backend: Backend, features: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """Return each position's entropy and most likely token, without gradients."""
        # Allocated first, because small results between the large temporaries would fragment the heap.
        entropies = features.new_empty(len(features), dtype=torch.float32)
        likeliest = features.new_empty(len(features), dtype=torch.long)
        for start in range(0, len(features), DESCRIBED_ROWS):
            span = slice(start, start + DESCRIBED_ROWS)
            logits = self.logits(backend, features[span])
            entropies[span], likeliest[span] = backend.kernels.weigh_tokens(logits, temperature)[2], logits.argmax(-1)
        return entropies, likeliest

    def _projection(self, layer: nn.Linear) -> Projection:
        """Return the output layer's present weights and settings. Sharding replaces them, so they are not cached."""
        vocabulary = min(self.vocabulary or len(layer.weight), len(layer.weight))
        weight, bias = _widened(layer) if self.in_fp32 else (layer.weight, layer.bias)
        return Projection(weight, bias, vocabulary, self.scale, self.softcap)

    def patches(self, model: PreTrainedModel) -> list[Patch]:
        """Return the patches that make the model's output layer compute in fp32. Without `in_fp32` there are none."""
        if not self.in_fp32:
            return []
        layer = model.get_output_embeddings()
        return [
            replacing(Stage.KERNELS, layer, "forward", lambda features: F.linear(features.float(), *_widened(layer)))
        ]


def _widened(layer: nn.Linear) -> tuple[Tensor, Tensor | None]:
    return layer.weight.float(), None if layer.bias is None else layer.bias.float()
