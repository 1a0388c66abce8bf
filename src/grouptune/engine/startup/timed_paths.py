"""Times fast paths beside PyTorch's own code at start-up, since one that is right may be slow on some device."""

import logging
from collections.abc import Callable

import torch

from grouptune.backends.backend import Backend
from grouptune.backends.protocol import AttentionOptions, FastPath
from grouptune.backends.reference.runtime import is_out_of_memory
from grouptune.backends.trials import best_seconds
from grouptune.core.episodes import Episode
from grouptune.engine.parallel.workers import Workers
from grouptune.engine.sampling.protocol import Sampler
from grouptune.engine.scoring.scorers import Scorer
from grouptune.engine.startup.verification import ordinary_tokens, short_answers
from grouptune.tree.packing import pack_tree

log = logging.getLogger(__name__)

PROMPT_TOKENS, ANSWER_TOKENS, GROUP_SIZE, DECODED_TOKENS = 512, 448, 8, 9
MARGIN = 1.2  # how many times slower a path must be to be dropped. A close race would differ from run to run


def timed_backend(
    backend: Backend, parts_on: Callable[[Backend], tuple[Scorer, Sampler]], workers: Workers, samples: bool
) -> Backend:
    """Return the backend without those of its `timed_paths` that are slower than PyTorch on any worker."""
    trials = {FastPath.ATTENTION: _attention} | ({FastPath.CAPTURE: _decoding} if samples else {})
    for path in [path for path in backend.kernels.timed_paths if path in backend.fast_paths and path in trials]:
        plain = backend.with_fast_paths(set(backend.fast_paths) - {path})
        try:
            ours, theirs = (best_seconds(each, trials[path](*parts_on(each))) for each in (backend, plain))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            ours = theirs = 1.0
        if (ratio := max(workers.gather(ours / theirs))) > MARGIN:
            log.warning(f"{path} is not used, because on this device it takes {ratio:.1f} times as long as PyTorch's.")
            backend = plain
    return backend


def _attention(scorer: Scorer, _: Sampler) -> Callable[[], object]:
    """Return a function that runs one layer's attention forward and backward, on a group's tree."""
    backend, config = scorer.policy.backend, scorer.policy.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    answers = ((0,) * PROMPT_TOKENS + (token,) * ANSWER_TOKENS for token in range(1, GROUP_SIZE + 1))
    tree = pack_tree([Episode(tokens, (len(tokens) - 1,)) for tokens in answers], lambda *_: None)
    tensors = [
        torch.ones(len(tree.tokens), count, size, dtype=backend.dtype, device=backend.device, requires_grad=True)
        for count in (heads, key_heads, key_heads)
    ]
    plan = backend.kernels.plan_attention(list(tree.runs.values()), from_cache=False)
    options = AttentionOptions(size**-0.5, softcap=getattr(config, "attn_logit_softcapping", None))
    query, key, value = tensors
    return torch.enable_grad()(lambda: torch.autograd.grad(plan.attend(query, key, value, options).sum(), tensors))


def _decoding(scorer: Scorer, sampler: Sampler) -> Callable[[], object]:
    """Return a function that samples a few tokens for one group of answers."""
    prompts = [ordinary_tokens(scorer.policy, PROMPT_TOKENS)] * GROUP_SIZE
    return lambda: short_answers(sampler, prompts, DECODED_TOKENS)
