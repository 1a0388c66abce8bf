"""A fast path is used only once it has given the reference's numbers, on this model and device."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial

import torch
from torch import Tensor, nn

from grouptune.backends.precision import exact_fp32
from grouptune.backends.protocol import Backend, FastPath
from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError, first_line
from grouptune.engine.parallel.workers import Workers
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.generate import Batching, GenerateSampler
from grouptune.engine.sampling.protocol import Sampler, sample
from grouptune.engine.scoring.scorers import PaddedScorer, Scorer, sampled_logprobs
from grouptune.models.patches.install import patched
from grouptune.models.policy import Policy
from grouptune.models.vision.families import tower_modules, tower_parameters

log = logging.getLogger(__name__)

# The error's size as a share of the values' spread. A wrong mask gives about 1.
TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-3, 0.15
LOW_PRECISION_GRADIENT_TOLERANCE = 0.5  # a gradient has been rounded on its way through every layer twice
GENERATE_TOLERANCE, GENERATE_NATS = 0.3, 0.1  # beyond any dtype's rounding: a model that fails these is refused
# On some texts, rounding alone changes a fine-tuned model's gradient by its own size. A wrong kernel differs on all.
GRADIENT_TEXTS = 4
GRADIENTS = "the gradients"
SAMPLED_TOKENS = 4
PADDED_PROMPT = 26  # tokens: the longest prompt in the trial of left padding
WATCHED_PARAMETERS = 12  # the first trainable ones, which are the embeddings and about one block
WATCHED_VALUES = 2**16  # of each
TOWER_PATCHES = 50

Numbers = dict[str, Tensor]  # by what they are, for the notice


@exact_fp32()
def verified_backend(
    backend: Backend, parts_on: Callable[[Backend], tuple[Scorer, Sampler]], workers: Workers, samples: bool
) -> Backend:
    """The backend without the fast paths that fail or differ on any worker. Each of those gets a one-line notice."""
    offered = [path for path in FastPath if all(workers.gather(path in backend.fast_paths))]
    if not offered:
        return backend.with_fast_paths(())
    oracle = parts_on(backend.with_fast_paths(()))[0]
    oracle.policy.model.eval()
    expected = cache(partial(_numbers, oracle))
    with _refusing_failures(oracle.policy, "a trial pass with gradients"):
        expected(0)

    def problem(fast_paths: Sequence[FastPath]) -> str | None:
        try:
            scorer, sampler = parts_on(backend.with_fast_paths(fast_paths))
            pairs = {name: (found, expected(0)[name]) for name, found in _numbers(scorer, 0).items()}
            for seed in range(1, GRADIENT_TEXTS):
                if not _differs_finitely(pairs.get(GRADIENTS), backend.dtype):
                    break
                pairs[GRADIENTS] = _numbers(scorer, seed)[GRADIENTS], expected(seed)[GRADIENTS]
            if samples:
                pairs["the sampler's log-probs"] = _sampled_and_scored(sampler, oracle, backend.page_size)
            own = _first_difference(pairs, backend.dtype)
        except Exception as failure:  # compilers, captures and model code raise many kinds
            own = f"it failed: {first_line(failure)}"
        return next(filter(None, workers.gather(own)), None)

    if not problem(offered):
        return backend.with_fast_paths(offered)
    if problem(()):  # the model disagrees with itself, so nothing can be said of a fast path
        log.warning("No fast path is used, because this model's sampler and scorer differ even without them.")
        return backend.with_fast_paths(())
    kept: list[FastPath] = []
    for path in offered:
        if cause := problem([*kept, path]):
            log.warning(f"{path} is not used, because {cause}. PyTorch's own is slower, and as right.")
        else:
            kept.append(path)
    return backend.with_fast_paths(kept)


@exact_fp32()
def safe_batching(policy: Policy) -> Batching:
    """How far `generate` may batch.

    Some models keep state outside their cache, some mix up a batch's rows, and some read padding as text.
    """
    tokens = ordinary_tokens(policy, PADDED_PROMPT)
    alike = [tokens[:-1][:8], tokens[1:][:8]]
    # Padding shows most on a short prompt. An odd amount of it moves the borders of any blocks of tokens.
    uneven = [tokens[:1], tokens[:2], tokens[: len(tokens) // 2], tokens[1:][: len(tokens) // 2], tokens]

    def logprobs(batching: Batching, prompts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        requests = [Request(tuple(prompt), SAMPLED_TOKENS, key) for key, prompt in enumerate([*prompts, *prompts])]
        return _sample_and_score(GenerateSampler(policy, batching), PaddedScorer(policy), requests)

    def is_right(batching: Batching, prompts: Sequence[list[int]]) -> bool:
        with suppress(Exception):  # model code that was not written for this call may raise anything
            return _error(*logprobs(batching, prompts)) <= allowed
        return False

    with _refusing_failures(policy, "a trial of its own `generate`"):
        sampled, scored = logprobs(Batching.SINGLE, alike)
    # A confident model's log-probs have hardly any spread, so the error must be large in nats as well.
    if (alone := _error(sampled, scored)) > GENERATE_TOLERANCE and (sampled - scored).abs().mean() > GENERATE_NATS:
        raise InputError(
            f"this {policy.model.config.model_type} model's `generate` gives other log-probs than its forward pass, "
            "so it cannot learn from its own samples. SFT works."
        )
    allowed = max(TOLERANCE, 3 * alone)  # in low precision, that is its rounding
    for batching in (Batching.SHARED_PREFILL, Batching.ROWS):
        if is_right(batching, alike):
            return padded if is_right(padded := batching | Batching.LEFT_PADDING, uneven) else batching
    log.warning("This model gives other numbers in a batch, so it writes one answer at a time.")
    return Batching.SINGLE


@contextmanager
def _refusing_failures(policy: Policy, trial: str) -> Iterator[None]:
    """Around a trial that has no slower way to fall back on."""
    try:
        yield
    except Exception as failure:  # model code raises many kinds
        if policy.backend.is_out_of_memory(failure):
            raise
        raise InputError(
            f"this {policy.model.config.model_type} model fails {trial}: {first_line(failure)}"
        ) from failure


def _numbers(scorer: Scorer, seed: int) -> Numbers:
    """What a backend gives on the inputs of this seed, between them reaching every kernel, forward and backward."""
    policy = scorer.policy
    with torch.random.fork_rng(devices=[]):
        try:
            weights, _, entropies = policy.backend.weigh_tokens(3 * _noise(policy, 4, 1001).float(), 0.7)
            draws = {"the sampler's probabilities": weights / weights.sum(-1, keepdim=True), "the entropies": entropies}
            return dict(_scorer_numbers(scorer, seed)) | dict(_tower_numbers(policy)) | draws
        finally:
            policy.model.zero_grad()


def _scorer_numbers(scorer: Scorer, seed: int) -> Iterator[tuple[str, Tensor]]:
    policy, page = scorer.policy, scorer.policy.backend.page_size
    tokens = ordinary_tokens(policy, 2 * page + 3, seed)  # each episode crosses the border of a page
    forks = tokens, tokens[: page + 2] + tokens[:5], tokens[:3] + tokens[::-1][:page]
    episodes = [Episode(tuple(ids), tuple(range(1, len(ids)))) for ids in forks]
    tower = set(tower_parameters(policy.model))
    trained = [p for p in policy.model.parameters() if p.requires_grad and p not in tower][:WATCHED_PARAMETERS]
    with torch.set_grad_enabled(bool(trained) and torch.is_grad_enabled()):
        logprobs = scorer.score(episodes).logprobs
    yield "the log-probs", logprobs.detach()
    if logprobs.requires_grad:
        (logprobs @ _noise(policy, len(logprobs)).float() / len(logprobs)).backward(inputs=trained)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        parts = [values.flatten()[:: values.numel() // WATCHED_VALUES | 1].float() for values in gradients]
        # A tensor whose gradient is 0 but for rounding, such as a key's bias, must not weigh as much as the others.
        yield GRADIENTS, torch.cat(parts)


def _tower_numbers(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """One feed-forward layer and one attention at the tower's sizes, since a whole image may take many seconds."""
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
        attended = policy.backend.attend_tiles(inputs[0], inputs[1], inputs[2], inputs.shape[-1] ** -0.5)
        outputs = mlp(attended.flatten(2))
    yield "the tower's outputs", outputs.detach()
    yield "the tower's gradients", torch.autograd.grad(outputs, inputs, _noise(policy, *outputs.shape))[0]


def _sampled_and_scored(sampler: Sampler, oracle: Scorer, page_size: int) -> tuple[Tensor, Tensor]:
    tokens = ordinary_tokens(oracle.policy, page_size - SAMPLED_TOKENS // 2)  # its answers cross the border of a page
    requests = [Request(tuple(prompt), SAMPLED_TOKENS, key) for key, prompt in enumerate([tokens, tokens, tokens[:3]])]
    return _sample_and_score(sampler, oracle, requests)


@torch.no_grad()
def _sample_and_score(sampler: Sampler, scorer: Scorer, requests: Sequence[Request]) -> tuple[Tensor, Tensor]:
    episodes = sample(sampler, requests, Distribution(), StopRules(frozenset()), len(requests))
    return sampled_logprobs(episodes, scorer.policy.device), scorer.score(episodes).logprobs


def _differs_finitely(gradients: tuple[Tensor, Tensor] | None, dtype: torch.dtype) -> bool:
    return bool(gradients and gradients[0].isfinite().all() and _first_difference({GRADIENTS: gradients}, dtype))


def _first_difference(pairs: dict[str, tuple[Tensor, Tensor]], dtype: torch.dtype) -> str | None:
    for name, (found, expected) in pairs.items():
        low_precision = LOW_PRECISION_GRADIENT_TOLERANCE if name.endswith("gradients") else LOW_PRECISION_TOLERANCE
        tolerance = TOLERANCE if dtype == torch.float32 else low_precision
        if expected.isfinite().all() and not (error := _error(found, expected)) <= tolerance:
            return f"{name} are off by {error:.1%}" if found.isfinite().all() else f"{name} are not finite"
    return None


def _error(found: Tensor, expected: Tensor) -> float:
    """The root mean square of the difference, as a share of the spread of `expected`."""
    found, expected = found.cpu().double(), expected.cpu().double()
    spread = expected.std() + 0.01 * expected.abs().mean()  # values that are all alike still have their rounding
    return ((found - expected).square().mean().sqrt() / spread.clamp(min=1e-30)).nan_to_num(torch.inf).item()


def ordinary_tokens(policy: Policy, count: int, seed: int = 0) -> list[int]:
    """Ordinary ids: at most `count`, and few enough to leave room for an answer in the model's context."""
    config = policy.model.config.get_text_config()
    size = min(config.vocab_size, policy.head.vocabulary or config.vocab_size)
    context = getattr(config, "max_position_embeddings", None) or 0
    count = min(count, context // 2) if context > 0 else count
    return torch.randint(size // 4, size // 2, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def _noise(policy: Policy, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(policy.device, policy.backend.dtype)
