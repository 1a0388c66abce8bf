"""A fast path is used only once it has given the plain one's numbers, on this model and device."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from grouptune.episodes import Episode
from grouptune.errors import first_line
from grouptune.model.policy import Policy
from grouptune.model.weights import MasterWeights
from grouptune.sampling.draft import Request, StopRules
from grouptune.sampling.draw import Distribution
from grouptune.sampling.sampler import sample
from grouptune.training.gradients import score
from grouptune.training.workers import Workers

log = logging.getLogger(__name__)

PROMPT, ANSWER = 150, 140  # tokens: each crosses the border of a block
# The error's size as a share of the values' spread. A wrong mask gives about 1.
TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-3, 0.15


def with_fast_paths(policy: Policy, weights: MasterWeights, workers: Workers, samples: bool) -> Policy:
    if not policy.shares:
        return policy
    tokens = _tokens(policy)
    # Sharded layers cannot be left in the middle of a pass, so they are tried gathered, on one worker's terms.
    with policy.gathered():
        alone = replace(policy, shards=None)
        tries = {"fused": ("Fused attention", _fused_error)}
        tries |= {"paged": ("The decode graph", _paged_error)} if samples else {}
        problems = {flag: _problem(error, alone, tokens) for flag, (_, error) in tries.items()}
        policy.model.zero_grad()
    weights.drop_gradients()
    for flag, (name, _) in tries.items():
        if problem := next(filter(None, workers.gather(problems[flag])), None):
            log.warning(f"{name} is not used, because {problem}. The portable path is slower, and as right.")
        else:
            policy = replace(policy, **{flag: True})  # type: ignore[arg-type]
    return policy


def with_safe_batching(policy: Policy) -> Policy:
    """On the stock path. Some models keep state that their cache does not copy, and some mix up the rows of a batch."""
    tokens = _tokens(policy)
    requests = [Request(tuple(tokens[key % 2 :][:8]), 4, key) for key in range(4)]
    single = replace(policy, batching="single")
    allowed = max(TOLERANCE, 3 * _sampler_error(single, requests))  # in low precision, that is its rounding
    for candidate in (policy, replace(policy, batching="rows")):
        with suppress(RuntimeError, ValueError, IndexError, NotImplementedError):
            if _sampler_error(candidate, requests) <= allowed:
                return candidate
    log.warning("This model gives other numbers in a batch, so it writes one answer at a time.")
    return single


def _problem(measure: Callable[[Policy, list[int]], float], policy: Policy, tokens: list[int]) -> str | None:
    try:
        error = measure(policy, tokens)
    except Exception as failure:  # compilers and captures raise many kinds
        return f"it failed: {first_line(failure)}"
    is_exact = policy.model.get_input_embeddings().weight.dtype == torch.float32
    return None if error <= (TOLERANCE if is_exact else LOW_PRECISION_TOLERANCE) else f"it is off by {error:.1%}"


def _tokens(policy: Policy) -> list[int]:
    size = policy.head.vocabulary or policy.model.config.get_text_config().vocab_size
    return torch.randint(size // 4, size // 2, (PROMPT + ANSWER,), generator=torch.Generator().manual_seed(0)).tolist()


def _fused_error(policy: Policy, tokens: list[int]) -> float:
    forks = (tokens, tokens[:PROMPT] + tokens[:ANSWER], tokens[:9] + tokens[::-1][:ANSWER])
    episodes = [Episode(tuple(ids), tuple(range(1, len(ids)))) for ids in forks]

    def numbers(candidate: Policy) -> tuple[Tensor, Tensor]:
        """The log-probs, and the gradient at the embeddings, which has been through every layer."""
        embedded: list[Tensor] = []

        def keep(_: object, __: object, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_(learns))
            return embedded[-1].clone()

        torch.manual_seed(0)  # for dropout elsewhere than in attention
        with policy.model.get_input_embeddings().register_forward_hook(keep), torch.set_grad_enabled(learns):
            logprobs = score(candidate, candidate.lay_out(episodes), 1.0, describe=False)["logprobs"]
        return logprobs.detach(), torch.autograd.grad(logprobs.sum(), embedded[0])[0] if learns else embedded[0]

    learns = policy.device.type == "cuda"  # FlexAttention has no backward pass elsewhere
    policy.model.train()
    return max(map(_error, numbers(replace(policy, fused=True)), numbers(policy)))


def _paged_error(policy: Policy, tokens: list[int]) -> float:
    prompts = (tokens[:PROMPT], tokens[:PROMPT], tokens[:9])
    requests = [Request(tuple(prompt), ANSWER, key) for key, prompt in enumerate(prompts)]
    return _sampler_error(replace(policy, paged=True), requests)


@torch.no_grad()
def _sampler_error(policy: Policy, requests: list[Request]) -> float:
    """How far the sampler's log-probs are from the scorer's."""
    episodes = sample(policy, requests, Distribution(), StopRules(frozenset()), len(requests))
    sampled = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs], device=policy.device)
    return _error(sampled, policy.logprobs(policy.lay_out(episodes)))


def _error(found: Tensor, expected: Tensor) -> float:
    error = (found.float() - expected.float()).square().mean().sqrt() / expected.float().std()
    return error.nan_to_num(torch.inf).item()
