"""Finds out whether a model gives its own numbers on a prefix tree.

Recurrent layers, ALiBi and unusual heads give wrong numbers on a tree and raise nothing, so no
model is trusted: each is compared with itself on a small forked tree.
"""

import inspect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from grouptune.backends.precision import exact_fp32
from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError, first_line
from grouptune.engine.scoring.scorers import PaddedScorer, Scorer, TreeScorer
from grouptune.models.head import Head
from grouptune.models.lora.adapters import has_virtual_tokens, is_quantised, leading_virtual_tokens
from grouptune.models.mixers.registry import unserved_layer_types, without_installed_kernels
from grouptune.models.patches.install import Patch, Stage, attention_implementation, patched
from grouptune.models.patches.layers import source_modules
from grouptune.models.policy import Policy
from grouptune.models.tree_model import TreeModel

log = logging.getLogger(__name__)

EAGER_ATTENTION = "eager_attention_forward"
ATTENTION_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
PROBE_WINDOW = 5
FORK = 3  # the second episode leaves the first after this many tokens
# As shares of the logits' spread: for the largest error in fp32, and else for the mean one.
TOLERANCE = 1e-3
LOW_PRECISION_TOLERANCE = 0.05


@exact_fp32()
def probe(policy: Policy) -> tuple[Policy, bool]:
    """Test the model against itself, and return its policy with a correct head, and whether it can share tokens.

    Call this before lowering the model's precision, which would hide small faults.
    """
    model, vocabulary = policy.model, policy.head.vocabulary
    config = model.config.get_text_config()
    episodes = _forked_episodes(min(config.vocab_size, vocabulary or config.vocab_size))
    model.eval()
    _drop_stray_window(model)
    with torch.no_grad(), patched(_fp32_attention(model), without_installed_kernels(model)), _short_window(config):
        inputs = (torch.tensor([episode.context], device=model.device) for episode in episodes)
        start = leading_virtual_tokens(model)
        expected = torch.cat([model(input_ids=ids, use_cache=False).logits[0, start:, :vocabulary] for ids in inputs])

        if not expected.isfinite().all():
            advice = ' Set model.dtype to "bfloat16" or "float32".' if model.dtype == torch.float16 else ""
            raise InputError(f"this {config.model_type} model's logits are NaN or infinite in {model.dtype}.{advice}")
        if _differ(model, expected[:FORK], expected[len(episodes[0].loss_positions) :][:FORK]):
            raise InputError(f"this {config.model_type} model sees later tokens, so it is not a causal language model")

        policy = _right_policy(policy, episodes, expected)
        if not policy.takes_batches:
            obstacle: str | None = "it gives other logits in a padded batch, and must read each text alone"
        elif policy.head.layer is None:
            obstacle = "its output head is not a plain projection"
        elif policy.vision and not (policy.vision.shares and policy.head.reads_trunk):
            obstacle = "the way in which it reads images is not known"
        else:
            obstacle = _obstacle_in(model) or _obstacle_on_tree(policy, episodes, expected)
    if obstacle:
        log.warning(f"{config.model_type} cannot share tokens ({obstacle}), so it takes the slower padded path.")
    return policy, obstacle is None


def _right_policy(policy: Policy, episodes: list[Episode], expected: Tensor) -> Policy:
    """Return the policy with the cheapest head that gives the `expected` logits, in a batch if possible."""

    def heads() -> Iterator[Head]:
        if type(policy.head.layer) is nn.Linear:
            yield policy.head
            with suppress(Exception):  # the model may do anything with its logits
                yield policy.head.traced(policy.model, episodes[0].context)
        yield Head(None, policy.head.vocabulary)  # the model's own whole logits

    choices = (replace(policy, head=head, takes_batches=batches) for batches in (True, False) for head in heads())
    for choice in choices:
        if not (cause := _disagreement(PaddedScorer(choice), episodes, expected)):
            return choice
    raise InputError(f"this {policy.model.config.model_type} model cannot be scored, even a text at a time: {cause}")


def _fp32_attention(model: PreTrainedModel) -> list[Patch]:
    """Return patches that run the model's eager attention in fp32, since Qwen2's scores overflow in 16 bits."""

    def widened(own: Callable[..., Any], layer: nn.Module, *tensors: Any, **options: Any) -> tuple[Tensor, None]:
        wide = (each.float() if isinstance(each, Tensor) and each.is_floating_point() else each for each in tensors)
        return own(layer, *wide, **options)[0].to(tensors[0].dtype), None

    sources = source_modules(model, EAGER_ATTENTION)
    patches = [Patch(Stage.KERNELS, source, EAGER_ATTENTION, partial(partial, widened)) for source in sources]
    return [attention_implementation(model.config.get_text_config(), "eager"), *patches]


def _obstacle_in(model: PreTrainedModel) -> str | None:
    """Return a reason in the model's config or adapter why it cannot share tokens, or None if there is none."""
    if has_virtual_tokens(model):
        return "its adapter adds virtual tokens"
    if others := unserved_layer_types(model):
        return f"it has {min(others)} layers"
    if getattr(model.config.get_text_config(), "attention_chunk_size", None):
        return "it attends in chunks"
    return None


def _obstacle_on_tree(policy: Policy, episodes: list[Episode], expected: Tensor) -> str | None:
    model = TreeModel(policy)
    disagreement = _disagreement(TreeScorer(model), episodes, expected, " on a tree")
    if disagreement and not model.is_recurrent and not source_modules(model.trunk, ATTENTION_INTERFACE):
        return "its layers do not use transformers' attention interface"
    return disagreement


def _disagreement(scorer: Scorer, episodes: list[Episode], expected: Tensor, where: str = "") -> str | None:
    """Describe how the scorer fails to give the `expected` logits, or return None if it gives them."""
    policy = scorer.policy
    try:
        features = scorer.features(episodes)
        logits = policy.head.logits(policy.backend, features.values[features.rows])
    except Exception as failure:  # model code that was not written for this call may raise anything
        return f"it fails{where}: {first_line(failure)}"
    if not logits.isfinite().all():
        return f"its logits{where} are NaN or infinite"
    if _differ(policy.model, logits, expected):
        return f"its logits{where} are off by {(logits - expected).abs().max():.2g}"
    return None


def _differ(model: PreTrainedModel, logits: Tensor, expected: Tensor) -> bool:
    error, spread = (logits.float() - expected.float()).abs(), expected.float().std()
    if model.dtype == torch.float32 and not is_quantised(model):
        return not error.max() <= TOLERANCE * spread
    return not error.mean() <= LOW_PRECISION_TOLERANCE * spread


def _forked_episodes(vocabulary: int) -> list[Episode]:
    ids = torch.randint(vocabulary // 4, vocabulary // 2, (32,), generator=torch.Generator().manual_seed(0))
    trunk, branch, other = ids[:14].tolist(), ids[14:24].tolist(), ids[24:].tolist()
    return [Episode(tuple(ids), tuple(range(1, len(ids)))) for ids in (trunk, trunk[:FORK] + branch, other)]


def _drop_stray_window(model: PreTrainedModel) -> None:
    """Unset a sliding window that no layer reads, as in a Mistral saved as a Llama, or `generate` would apply it."""
    config = model.config.get_text_config()
    if getattr(config, "sliding_window", None):
        with suppress(OSError, TypeError):  # without the source, nothing is known
            if not any("sliding_window" in inspect.getsource(source) for source in source_modules(model, "__name__")):
                config.sliding_window = None


@contextmanager
def _short_window(config: PreTrainedConfig) -> Iterator[None]:
    """Shorten the model's sliding window in this block, so that the probe's short texts show whether it is honoured."""
    window = getattr(config, "sliding_window", None)
    if not window or window >= (getattr(config, "max_position_embeddings", None) or math.inf):  # no text outgrows it
        yield
        return
    config.sliding_window = PROBE_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window
