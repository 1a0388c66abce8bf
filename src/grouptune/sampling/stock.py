"""Sampling for models that cannot share: their own `generate` keeps the cache, and we draw the tokens."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from grouptune.model.layers import replaced_forwards
from grouptune.model.policy import Policy
from grouptune.sampling.draft import Draft, StopRules, advance
from grouptune.sampling.draw import Distribution


class _Chooser(LogitsProcessor):
    """Leaves greedy search one choice in each row: the token that we drew."""

    def __init__(self, drafts: Sequence[Draft], vocabulary: int | None, how: Distribution, rules: StopRules):
        self._drafts, self._vocabulary, self._how, self._rules = drafts, vocabulary, how, rules

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if rows := [row for row, draft in enumerate(self._drafts) if not draft.stop]:
            live = [self._drafts[row] for row in rows]
            advance(live, scores[:, : self._vocabulary].float(), rows, self._how, self._rules)
        tokens = torch.tensor([draft.answer[-1:] for draft in self._drafts], device=scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

    def finished(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        return torch.tensor([bool(draft.stop) for draft in self._drafts], device=input_ids.device)


def _one_prefill(model: PreTrainedModel, input_ids: Tensor) -> AbstractContextManager[None]:
    """The first pass reads each distinct prompt once. Its cache is then copied to all rows, as in beam search."""
    distinct, copies = input_ids.unique(dim=0, return_inverse=True)
    firsts = (copies == torch.arange(len(distinct), device=copies.device)[:, None]).int().argmax(1)
    forward, is_first = model.forward, True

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

    return replaced_forwards({model: once} if len(distinct) < len(input_ids) else {})


def decode_stock(policy: Policy, drafts: Sequence[Draft], batch_size: int, how: Distribution, rules: StopRules) -> None:
    def kind(draft: Draft) -> tuple[int, list[int]]:
        return len(draft.request.prompt), [image.token for image in draft.request.images]

    model, batch_size = policy.model, 1 if policy.batching == "single" else batch_size
    # `generate` fills unset options, such as a repetition penalty, from the model's own config.
    own_config, model.generation_config = model.generation_config, GenerationConfig()
    try:
        # Batches of one prompt length need no left padding, which recurrent layers can mishandle.
        for _, members in groupby(sorted(drafts, key=kind), key=kind):
            same_length = list(members)
            for start in range(0, len(same_length), batch_size):
                batch = same_length[start : start + batch_size]
                chooser = _Chooser(batch, policy.head.vocabulary, how, rules)
                input_ids = torch.tensor([draft.request.prompt for draft in batch], device=policy.device)
                shares_prompts = policy.batching == "prompts" and not batch[0].request.images
                with _one_prefill(model, input_ids) if shares_prompts else nullcontext():
                    model.generate(
                        **policy.stock_inputs(input_ids, batch[0].request.images),
                        attention_mask=torch.ones_like(input_ids),
                        max_new_tokens=max(draft.request.max_tokens for draft in batch),
                        logits_processor=LogitsProcessorList([chooser]),
                        stopping_criteria=[chooser.finished],
                        synced_gpus=False,
                    )
    finally:
        model.generation_config = own_config
