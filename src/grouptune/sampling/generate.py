"""The `Sampler` for models that cannot share: their own `generate` keeps the cache, and we draw the tokens."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial, wraps
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessor, LogitsProcessorList

from grouptune.models.patching import Patch, Stage, patched, replacing
from grouptune.models.policy import Policy
from grouptune.sampling.completions import Completion, Drawer, StopRules
from grouptune.sampling.draws import Distribution
from grouptune.sampling.protocol import LONGEST_PATIENCE, Feed


class Batching(Enum):
    """How far a model's `generate` stays right, the fastest first."""

    SHARED_PREFILL = auto()  # a batch reads each distinct prompt once, and copies the cache
    ROWS = auto()  # each row reads its own prompt
    SINGLE = auto()  # one answer at a time


class GenerateSampler:
    def __init__(self, policy: Policy, batching: Batching) -> None:
        self._policy, self.backend, self.batching = policy, policy.backend, batching
        self._weights_version = 0

    @torch.inference_mode()
    def write(self, feed: Feed, how: Distribution, rules: StopRules, batch_size: int) -> None:
        self._policy.model.eval()
        drawer = Drawer(self._policy, how, rules, self._weights_version)
        batch_size = 1 if self.batching is Batching.SINGLE else batch_size
        while completions := feed.take(LONGEST_PATIENCE)[0]:
            # Batches of one prompt length need no left padding, which recurrent layers can mishandle.
            for _, members in groupby(sorted(completions, key=_shape), key=_shape):
                alike = list(members)
                for start in range(0, len(alike), batch_size):
                    self._generate(alike[start : start + batch_size], drawer)
            for completion in completions:
                feed.give(completion)

    def weights_changed(self, version: int) -> None:
        self._weights_version = version

    def release_memory(self) -> None:
        """It keeps nothing."""

    def _generate(self, batch: Sequence[Completion], drawer: Drawer) -> None:
        policy, model, images = self._policy, self._policy.model, batch[0].request.images
        chooser = _Chooser(batch, policy.head.vocabulary, drawer)
        input_ids = torch.tensor([completion.request.prompt for completion in batch], device=policy.device)
        # `generate` fills unset options, such as a repetition penalty, from the model's own config.
        patches = [replacing(Stage.GENERATE, model, "generation_config", GenerationConfig())]
        has_repeats = len({completion.request.prompt for completion in batch}) < len(batch)
        if self.batching is Batching.SHARED_PREFILL and has_repeats and not images:
            patches.append(Patch(Stage.GENERATE, model, "forward", partial(_with_shared_prefill, input_ids)))
        with patched(policy.kernels, patches):
            model.generate(
                **policy.stock_inputs(input_ids, images),
                attention_mask=torch.ones_like(input_ids),
                max_new_tokens=max(completion.request.max_tokens for completion in batch),
                logits_processor=LogitsProcessorList([chooser]),
                stopping_criteria=[chooser.finished],
                synced_gpus=False,
            )


class _Chooser(LogitsProcessor):
    """Leaves greedy search one choice in each row: the token that we drew."""

    def __init__(self, completions: Sequence[Completion], vocabulary: int | None, drawer: Drawer):
        self._completions, self._vocabulary, self._drawer = completions, vocabulary, drawer

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if rows := [row for row, completion in enumerate(self._completions) if not completion.stop]:
            self._drawer.advance([self._completions[row] for row in rows], scores[:, : self._vocabulary].float(), rows)
        tokens = torch.tensor([completion.answer[-1:] for completion in self._completions], device=scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

    def finished(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        return torch.tensor([bool(completion.stop) for completion in self._completions], device=input_ids.device)


def _shape(completion: Completion) -> tuple[int, list[int]]:
    """What the rows of a batch must have in common."""
    return len(completion.request.prompt), [image.token for image in completion.request.images]


def _with_shared_prefill(input_ids: Tensor, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The first pass reads each distinct prompt once. Its cache is then copied to all rows, as in beam search."""
    distinct, copies = input_ids.unique(dim=0, return_inverse=True)
    firsts = (copies == torch.arange(len(distinct), device=copies.device)[:, None]).int().argmax(1)
    is_first = True

    @wraps(forward)  # `generate` reads its signature
    def once(**inputs: Any) -> Any:
        nonlocal is_first
        cache = next((value for value in inputs.values() if isinstance(value, Cache)), None)
        if not is_first or cache is None:
            return forward(**inputs)
        is_first = False
        by_row = {k: v for k, v in inputs.items() if isinstance(v, Tensor) and v.shape[-2:] == input_ids.shape}
        outputs = forward(**inputs | {name: values.index_select(-2, firsts) for name, values in by_row.items()})
        cache.reorder_cache(copies)
        outputs.logits = outputs.logits[copies]
        return outputs

    return once
