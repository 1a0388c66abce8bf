"""Implements the `Sampler` for models that cannot use the prefix tree, by steering their own `generate`."""

import sys
from collections.abc import Callable, Sequence
from enum import Flag, auto
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessor, LogitsProcessorList

from grouptune.backends.budget import Budget
from grouptune.engine.sampling.bursts import Burst, Drawer
from grouptune.engine.sampling.completions import Completion
from grouptune.engine.sampling.protocol import LONGEST_PATIENCE, Feed, Sampler
from grouptune.models.loading.pretrained import context_limit
from grouptune.models.lora.adapters import has_virtual_tokens
from grouptune.models.patches.install import Patch, Stage, patched, replacing
from grouptune.models.policy import Policy
from grouptune.tree.packing import batched

FREE_PADDING = 4096  # tokens. Beyond these, a batch may hold as much padding as text


class Batching(Flag):
    """Lists the ways to batch prompts for a model's own `generate`. LEFT_PADDING can be added to the two before it."""

    SINGLE = auto()  # one answer at a time
    ROWS = auto()  # prompts of one length share a batch, and each row is prefilled
    SHARED_PREFILL = auto()  # a batch reads each distinct prompt once, and copies the cache
    LEFT_PADDING = auto()  # prompts of different lengths go together


class GenerateSampler(Sampler):
    """Generates answers with the model's own `generate` and cache, but with the same draws as the tree sampler."""

    def __init__(self, policy: Policy, batching: Batching) -> None:
        super().__init__(policy)
        self.batching, self._context = batching, context_limit(policy.model.config.get_text_config())
        self._most_rows = 1 if batching is Batching.SINGLE else sys.maxsize  # lowered when memory runs out

    def _serve(self, feed: Feed, drawer: Drawer, batch_size: int) -> None:
        while completions := feed.take(LONGEST_PATIENCE)[0]:
            rows = Budget(wanted := min(batch_size, self._most_rows, len(completions)), "{:,} answers at a time")
            rows.fit(self.backend, partial(self._finish, completions, drawer))
            self._most_rows = rows.size if rows.size < wanted else self._most_rows
            for completion in completions:
                feed.give(completion)

    def _finish(self, completions: Sequence[Completion], drawer: Drawer, batch_size: int) -> None:
        """Generate until all completions have ended. One that was interrupted goes on from the tokens that it has."""
        unfinished = sorted((each for each in completions if not each.stop), key=_shape)  # for little padding
        for batch in batched(unfinished, lambda each: _shape(each)[1], self._go_together, batch_size):
            self._generate(batch, drawer)

    def _go_together(self, batch: Sequence[Completion], text: int) -> bool:
        """Tell whether these completions, which have `text` tokens in all, can share one call of `generate`."""
        first, last = batch[0], batch[-1]
        if _shape(first) == _shape(last):
            return True
        if Batching.LEFT_PADDING not in self.batching or last.request.images:  # padding was not tested with images
            return False
        width = len(last.tokens)
        # A row that has ended is still fed tokens until all have.
        final_width = width + max(completion.room for completion in batch)
        return final_width <= (self._context or final_width) and width * len(batch) - text <= text + FREE_PADDING

    def _generate(self, batch: Sequence[Completion], drawer: Drawer) -> None:
        policy, model, images = self._policy, self._policy.model, batch[0].request.images
        chooser = _Chooser(batch, policy.head.vocabulary, drawer)
        prompts = [completion.tokens for completion in batch]
        input_ids, mask = _left_padded(prompts, policy.device)
        # `generate` fills unset options, such as a repetition penalty, from the model's own config.
        network = model.get_base_model() if has_virtual_tokens(model) else model
        patches = [replacing(Stage.GENERATE, network, "generation_config", GenerationConfig())]
        # With this on, a mixture of experts would compute its load-balancing loss, which fails on a cache.
        patches.append(replacing(Stage.GENERATE, model.config.get_text_config(), "output_router_logits", False))
        if Batching.SHARED_PREFILL in self.batching and len(set(prompts)) < len(prompts) and not images:
            unpadded = input_ids.masked_fill(mask == 0, -1)
            patches.append(Patch(Stage.GENERATE, model, "forward", partial(_with_shared_prefill, unpadded)))
        with patched(policy.kernels, patches):
            model.generate(
                **policy.stock_inputs(input_ids, images),
                attention_mask=mask,
                max_new_tokens=max(completion.room for completion in batch),
                logits_processor=LogitsProcessorList([chooser]),
                stopping_criteria=[chooser.finished],
                synced_gpus=False,
            )


class _Chooser(LogitsProcessor):
    """Draws each row's next token, and masks all others so that greedy search has to take it."""

    def __init__(self, completions: Sequence[Completion], vocabulary: int | None, drawer: Drawer):
        self._completions, self._vocabulary, self._drawer = completions, vocabulary, drawer

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if rows := [row for row, completion in enumerate(self._completions) if not completion.stop]:
            running = [self._completions[row] for row in rows]
            Burst(self._drawer, running, 1, scores[:, : self._vocabulary].float(), rows).read()
        tokens = torch.tensor([completion.answer[-1:] for completion in self._completions], device=scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

    def finished(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        return torch.tensor([bool(completion.stop) for completion in self._completions], device=input_ids.device)


def _shape(completion: Completion) -> tuple[list[int], int]:
    """Return a completion's images and length, which all rows of a batch without padding must have in common."""
    return [image.token for image in completion.request.images], len(completion.request.prompt) + len(completion.answer)


def _left_padded(prompts: Sequence[tuple[int, ...]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Pad prompts on the left with their own first token, and return the ids and the attention mask."""
    width = max(map(len, prompts))
    ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def _with_shared_prefill(input_ids: Tensor, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `forward` so that its first pass reads each distinct prompt once and copies the cache to all rows."""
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
