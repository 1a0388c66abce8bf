"""Checks at start-up that a backend's fast paths give the reference's numbers, on this model and this device."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grouptune.backends.backend import Backend
from grouptune.backends.precision import exact_fp32
from grouptune.backends.protocol import FastPath
from grouptune.backends.reference.runtime import is_out_of_memory
from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError, first_line
from grouptune.engine.parallel.workers import Workers
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.generate import Batching, GenerateSampler
from grouptune.engine.sampling.protocol import Sampler, sample
from grouptune.engine.scoring.scorers import PaddedScorer, Scorer, sampled_logprobs
from grouptune.engine.startup.layerwise import Site, Tracker, relative_error
from grouptune.models.loading.pretrained import context_limit
from grouptune.models.lora.adapters import holds_int8
from grouptune.models.patches.install import patched
from grouptune.models.policy import Policy, transformer_blocks
from grouptune.models.vision.families import tower_modules, tower_parameters

log = logging.getLogger(__name__)

# Errors are shares of the values' spread. A wrong mask gives about 1.
FP32_TOLERANCE = 1e-3
LAYER_TOLERANCE, SAMPLER_TOLERANCE = 0.03, 0.1  # in 16 bits: of one layer, and of the whole model's log-probs
ROUNDING_MARGIN = 4  # a larger error passes if it is at most this many times what rounding alone causes there
GENERATE_TOLERANCE, GENERATE_NATS = 0.3, 0.1  # beyond any dtype's rounding: a model that fails these is refused
SAMPLED_TOKENS = 4
PADDED_PROMPT = 26  # tokens: the longest prompt in the trial of left padding
BACKWARD_BLOCKS = 12  # how many of the last blocks get a backward pass: enough for two of each type
WATCHED_PARAMETERS = 12  # about one block's
WATCHED_VALUES = 2**16  # of each
TOWER_PATCHES = 50


@exact_fp32()
def verified_backend(
    backend: Backend, parts_on: Callable[[Backend], tuple[Scorer, Sampler]], workers: Workers, samples: bool
) -> Backend:
    """Return the backend without the fast paths that fail or differ on any worker, and log a notice for each of those.

    `parts_on` makes the model's scorer and sampler on a given backend.
    """
    offered = [path for path in FastPath if all(workers.gather(path in backend.fast_paths))]
    if not offered:
        return backend.with_fast_paths(())
    oracle = parts_on(backend.with_fast_paths(()))[0]
    oracle.policy.model.eval()
    with _refusing_failures(oracle.policy, "a trial pass with gradients"):
        expected = _tracked_pass(oracle, Tracker()).values
    rounding = cache(lambda: _tracked_pass(oracle, Tracker(expected, jitter=True)).errors())

    def fault(fast_paths: Sequence[FastPath]) -> str | None:
        try:
            scorer, sampler = parts_on(backend.with_fast_paths(fast_paths))
            own = _scorer_fault(scorer, expected, rounding) or (_sampler_fault(sampler, oracle) if samples else None)
        except Exception as failure:  # compilers, captures and model code raise many kinds
            own = f"it failed: {first_line(failure)}"
        return next(filter(None, workers.gather(own)), None)

    if not fault(offered):
        return backend.with_fast_paths(offered)
    if fault(()):  # the model disagrees with itself, so nothing can be said of a fast path
        log.warning("No fast path is used, because this model's sampler and scorer differ even without them.")
        return backend.with_fast_paths(())
    kept: list[FastPath] = []
    for path in offered:
        if cause := fault([*kept, path]):
            log.warning(f"{path} is not used, because {cause}. PyTorch's own code takes its place, and is slower.")
        else:
            kept.append(path)
    return backend.with_fast_paths(kept)


@exact_fp32()
def safe_batching(policy: Policy) -> Batching:
    """Return the fastest way of batching with which the model's own `generate` still gives the right log-probs.

    Some models keep state outside their cache, some mix up a batch's rows, and some read padding as text.
    """
    tokens = ordinary_tokens(policy, PADDED_PROMPT)
    alike = [tokens[:-1][:8], tokens[1:][:8]]
    # Padding shows most on a short prompt. An odd amount of it moves the borders of any blocks of tokens.
    uneven = [tokens[:1], tokens[:2], tokens[: len(tokens) // 2], tokens[1:][: len(tokens) // 2], tokens]

    @torch.no_grad()
    def logprobs(batching: Batching, prompts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        episodes = short_answers(GenerateSampler(policy, batching), [*prompts, *prompts])
        return sampled_logprobs(episodes, policy.device), PaddedScorer(policy).score(episodes).logprobs

    def is_right(batching: Batching, prompts: Sequence[list[int]]) -> bool:
        with suppress(Exception):  # model code that was not written for this call may raise anything
            sampled, scored = logprobs(batching, prompts)
            return bool(scored.isfinite().all() and relative_error(sampled, scored) <= allowed)
        return False

    with _refusing_failures(policy, "a trial of its own `generate`"):
        sampled, scored = logprobs(Batching.SINGLE, alike)
    alone = relative_error(sampled, scored).item()
    # A confident model's log-probs have hardly any spread, so the error must be large in nats as well.
    if alone > GENERATE_TOLERANCE and (sampled - scored).abs().mean() > GENERATE_NATS:
        raise InputError(
            f"this {policy.model.config.model_type} model's `generate` gives other log-probs than its forward pass, "
            "so it cannot learn from its own samples. SFT works."
        )
    allowed = max(FP32_TOLERANCE, 3 * alone)  # in low precision, that is its rounding
    for batching in (Batching.SHARED_PREFILL, Batching.ROWS):
        if is_right(batching, alike):
            return padded if is_right(padded := batching | Batching.LEFT_PADDING, uneven) else batching
    log.warning("This model gives other numbers in a batch, so it writes one answer at a time.")
    return Batching.SINGLE


def ordinary_tokens(policy: Policy, count: int, seed: int = 0) -> list[int]:
    """Return up to `count` random ids that are no special tokens, leaving half of the model's context free."""
    config = policy.model.config.get_text_config()
    size = min(config.vocab_size, policy.head.vocabulary or config.vocab_size)
    context = getattr(config, "max_position_embeddings", None) or context_limit(config) or 0
    count = min(count, context // 2) if context > 0 else count
    return torch.randint(size // 4, size // 2, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def short_answers(sampler: Sampler, prompts: Sequence[list[int]], tokens: int = SAMPLED_TOKENS) -> list[Episode]:
    """Sample one answer of exactly `tokens` tokens to each prompt, all in one batch."""
    requests = [Request(tuple(prompt), tokens, key) for key, prompt in enumerate(prompts)]
    return sample(sampler, requests, Distribution(), StopRules(frozenset()), len(requests))


@contextmanager
def _refusing_failures(policy: Policy, trial: str) -> Iterator[None]:
    """Raise InputError if the model fails in this block, for a start-up check that has no fallback."""
    try:
        yield
    except Exception as failure:  # model code raises many kinds
        if is_out_of_memory(failure):
            raise
        raise InputError(
            f"this {policy.model.config.model_type} model fails {trial}: {first_line(failure)}"
        ) from failure


def _scorer_fault(
    scorer: Scorer, expected: Mapping[Site, Tensor], rounding: Callable[[], Mapping[Site, float]]
) -> str | None:
    """Describe where a pass of the scorer first differs from the `expected` values, or return None if it does not.

    A wrong kernel is wrong in every block of a type, so half of those must differ. A single block may be so sensitive,
    for example when all its attention goes to the first token, that a right kernel differs there.
    """
    errors = _tracked_pass(scorer, Tracker(expected)).errors()
    tolerance = FP32_TOLERANCE if _is_exact(scorer.policy) else LAYER_TOLERANCE
    block_types = dict(enumerate(getattr(scorer.policy.model.config.get_text_config(), "layer_types", None) or ()))
    alike = defaultdict(list)
    for site, error in errors.items():
        if math.isinf(error):
            return _described(site.name, error)
        alike[re.sub(r"\.(\d+)\.", lambda block: block_types.get(int(block[1]), ""), site.name)].append(site)
    for sites in alike.values():
        if 2 * len(wrong := [site for site in sites if errors[site] > tolerance]) >= len(sites):
            wrong = [site for site in wrong if errors[site] > ROUNDING_MARGIN * rounding()[site]]
        if 2 * len(wrong) >= len(sites):
            return _described(wrong[0].name, errors[wrong[0]])
    return None


def _is_exact(policy: Policy) -> bool:
    """Return whether all is computed in fp32. Beside 8-bit weights, a kernel may round its inputs to 8 bits too."""
    return policy.backend.dtype == torch.float32 and not holds_int8(policy.model)


def _described(name: str, error: float) -> str:
    return f"{name} are not finite" if math.isinf(error) else f"{name} are off by {error:.1%}"


def _tracked_pass(scorer: Scorer, tracker: Tracker) -> Tracker:
    """Run every kernel of the scorer's backend forward and backward, and return the tracker that saw the results."""
    policy = scorer.policy
    try:
        with torch.random.fork_rng(devices=[]), tracker.following(policy.model):
            _track_language_model(scorer, tracker)
            _track_tower(policy, tracker)
    finally:
        policy.model.zero_grad()
    weights, _, entropies = policy.backend.kernels.weigh_tokens(3 * _noise(policy, 4, 1001).float(), 0.7)
    tracker.visit(Site("the sampler's probabilities"), weights / weights.sum(-1, keepdim=True))
    tracker.visit(Site("the entropies"), entropies)
    return tracker


def _track_language_model(scorer: Scorer, tracker: Tracker) -> None:
    policy, page = scorer.policy, scorer.policy.backend.runtime.page_size
    tokens = ordinary_tokens(policy, 2 * page + 3)  # each episode crosses the border of a page
    forks = tokens, tokens[: page + 2] + tokens[:5], tokens[:3] + tokens[::-1][:page]
    watched = _watched_parameters(policy.model)
    with torch.set_grad_enabled(bool(watched) and torch.is_grad_enabled()):
        logprobs = scorer.score([Episode(tuple(ids), tuple(range(1, len(ids)))) for ids in forks]).logprobs
    tracker.visit(Site("the log-probs"), logprobs)
    if not logprobs.requires_grad:
        return
    logprobs.backward(_noise(policy, len(logprobs)).float(), inputs=list(watched))
    for name, parameter in policy.model.named_parameters():
        # The head writes its weight's gradient even if that is not among the inputs.
        if parameter in watched or parameter.grad is not None:
            values = (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).flatten()
            tracker.visit(Site(f"the gradients of {name}"), values[:: len(values) // WATCHED_VALUES | 1])


def _watched_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the parameters whose gradients are compared. The backward pass goes no deeper than they are."""
    tower, blocks = set(tower_parameters(model)), transformer_blocks(model.get_decoder())
    late = [p for block in blocks[-BACKWARD_BLOCKS:] for p in block.parameters() if p.requires_grad]
    return set((late or [p for p in model.parameters() if p.requires_grad and p not in tower])[:WATCHED_PARAMETERS])


def _track_tower(policy: Policy, tracker: Tracker) -> None:
    """Run one attention and one feed-forward layer at the vision tower's sizes, since a whole image takes seconds."""
    if not policy.vision:
        return
    config = policy.model.config.vision_config
    layers = (item for part in tower_modules(policy.model).values() for item in part.named_modules())
    mlp = next((layer for name, layer in layers if name.endswith(".mlp")), None)
    if not mlp or not (first := next((layer for layer in mlp.modules() if isinstance(layer, nn.Linear)), None)):
        return
    heads = getattr(config, "num_attention_heads", None) or getattr(config, "num_heads", 1)
    inputs = _noise(policy, 3, 2, TOWER_PATCHES, heads, first.in_features // heads).requires_grad_()
    with torch.enable_grad(), patched(policy.kernels):
        attended = policy.backend.kernels.attend_tiles(inputs[0], inputs[1], inputs[2], inputs.shape[-1] ** -0.5)
        outputs = mlp(attended.flatten(2))
    [gradients] = torch.autograd.grad(outputs, inputs, _noise(policy, *outputs.shape))
    for number, part in enumerate(gradients):
        tracker.visit(Site("the gradients of the vision tower's attention", number), part)


@torch.no_grad()
def _sampler_fault(sampler: Sampler, oracle: Scorer) -> str | None:
    """Describe how the sampler's log-probs differ from the reference scorer's, or return None if they agree."""
    policy = oracle.policy
    tokens = ordinary_tokens(
        policy, policy.backend.runtime.page_size - SAMPLED_TOKENS // 2
    )  # answers cross a page's border
    episodes = short_answers(sampler, [tokens, tokens, tokens[:3]])
    scored = oracle.score(episodes).logprobs

    error = relative_error(sampled_logprobs(episodes, policy.device), scored).item()
    if error <= (FP32_TOLERANCE if _is_exact(policy) else SAMPLER_TOLERANCE):
        return None
    with Tracker(jitter=True).following(policy.model):
        rounding = relative_error(oracle.score(episodes).logprobs, scored).item()
    return None if error <= ROUNDING_MARGIN * rounding < math.inf else _described("the sampler's log-probs", error)


def _noise(policy: Policy, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(policy.device, policy.backend.dtype)
