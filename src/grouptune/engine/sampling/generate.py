"""The `Sampler` for models that cannot share: their own `generate` keeps the cache, and we draw the tokens."""

from collections.abc import Callable, Iterator, Sequence
from enum import Flag, auto
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessor, LogitsProcessorList

from grouptune.engine.sampling.completions import Completion, Drawer, Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import LONGEST_PATIENCE, Feed
from grouptune.models.loading.pretrained import context_limit
from grouptune.models.lora.adapters import has_virtual_tokens
from grouptune.models.patches.install import Patch, Stage, patched, replacing
from grouptune.models.policy import Policy

FREE_PADDING = 4096  # tokens. Beyond these, a batch may hold as much padding as text


class Batching(Flag):
    """How far a model's `generate` stays right. The last two can be combined."""

    SINGLE = auto()  # one answer at a time
    ROWS = auto()  # prompts of one length go together, and each row reads its own
    SHARED_PREFILL = auto()  # a batch reads each distinct prompt once, and copies the cache
    LEFT_PADDING = auto()  # prompts of different lengths go together


class GenerateSampler:
    def __init__(self, policy: Policy, batching: Batching) -> None:
        self._policy, self.backend, self.batching = policy, policy.backend, batching
        self._context = context_limit(policy.model.config.get_text_config())
        self._weights_version = 0

    @torch.inference_mode()
    def generate(self, feed: Feed, how: Distribution, rules: StopRules, batch_size: int) -> None:
        self._policy.model.eval()
        drawer = Drawer(self._policy, how, rules, self._weights_version)
        batch_size = 1 if self.batching is Batching.SINGLE else batch_size
        while completions := feed.take(LONGEST_PATIENCE)[0]:
            for batch in self._batches(completions, batch_size):
                self._generate(batch, drawer)
            for completion in completions:
                feed.give(completion)

    def weights_changed(self, version: int) -> None:
        self._weights_version = version

    def release_memory(self) -> None:
        """It keeps nothing."""

    def _batches(self, completions: Sequence[Completion], batch_size: int) -> Iterator[list[Completion]]:
        """From the shortest prompt to the longest, so that a batch needs little padding."""
        batch: list[Completion] = []
        for completion in sorted(completions, key=lambda each: _shape(each.request)):
            if batch and (len(batch) == batch_size or not self._go_together([*batch, completion])):
                yield batch
                batch = []
            batch.append(completion)
        yield batch

    def _go_together(self, batch: Sequence[Completion]) -> bool:
        """True if a batch, which is sorted by `_shape`, can be one call of `generate`."""
        first, last = batch[0].request, batch[-1].request
        if _shape(first) == _shape(last):
            return True
        if Batching.LEFT_PADDING not in self.batching or last.images:  # the trial of padding has no images
            return False
        width, text = len(last.prompt), sum(len(completion.request.prompt) for completion in batch)
        # A row that has ended is still fed tokens until all have.
        final_width = width + max(completion.request.max_tokens for completion in batch)
        return final_width <= (self._context or final_width) and width * len(batch) - text <= text + FREE_PADDING

    def _generate(self, batch: Sequence[Completion], drawer: Drawer) -> None:
        policy, model, images = self._policy, self._policy.model, batch[0].request.images
        chooser = _Chooser(batch, policy.head.vocabulary, drawer)
        prompts = [completion.request.prompt for completion in batch]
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


def _shape(request: Request) -> tuple[list[int], int]:
    """What the rows of a batch without padding have in common."""
    return [image.token for image in request.images], len(request.prompt)


def _left_padded(prompts: Sequence[tuple[int, ...]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids and the attention mask, [prompts, longest] each. A prompt's first token serves as its padding."""
    width = max(map(len, prompts))
    ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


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
