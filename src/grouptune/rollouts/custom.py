"""Answers that a script's `rollout_func` writes, in place of the sampler."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from grouptune.core.episodes import Episode, Prompt, Stop
from grouptune.core.errors import InputError
from grouptune.methods.protocol import Engine

TOKEN_KEYS = ("prompt_ids", "completion_ids")
OWN_KEYS = (*TOKEN_KEYS, "logprobs", "env_mask")  # any other is a column for the rewards

# Lends the sampler to the function: from prompts' ids and changes to the sampling settings, one episode for each.
Writer = Callable[[Sequence[Sequence[int]], Mapping[str, Any]], list[Episode]]


def read_rollouts(
    output: Any, prompts: Sequence[Prompt], stop_ids: frozenset[int], vocabulary: int, context_length: int | None
) -> Iterator[tuple[Prompt, Episode]]:
    """What the function returned for `prompts`: each prompt with the new columns in its row, and its episode.

    The episodes' log-probs and entropies are zeros, until `rescored`.
    """
    if not isinstance(output, Mapping) or any(key not in output for key in TOKEN_KEYS):
        raise InputError(f"rollout_func must return a dict with the keys {' and '.join(TOKEN_KEYS)}")
    lists = {key: values for key, values in output.items() if key in TOKEN_KEYS or isinstance(values, list)}
    for key, values in lists.items():
        if key != "logprobs" and len(values) != len(prompts):
            raise InputError(f"rollout_func was given {len(prompts)} prompts, and returned {len(values)} of {key}")
    for place, prompt in enumerate(prompts):
        problem = f"rollout_func, for {prompt.place}:"
        asked, written = (_ids(output[key][place], f"{problem} {key}", vocabulary) for key in TOKEN_KEYS)
        tokens, mask = asked + written, lists["env_mask"][place] if "env_mask" in lists else [1] * len(written)
        if len(mask) != len(written) or not any(mask):
            raise InputError(f"{problem} env_mask must be as long as completion_ids, with a 1 for at least one token")
        if context_length and len(tokens) > context_length:
            raise InputError(f"{problem} {len(tokens)} tokens are more than the model's context of {context_length}")
        chosen = tuple(compress(range(len(asked), len(tokens)), mask))
        stop, unknown = Stop.TOKEN if written[-1] in stop_ids else Stop.LENGTH, (0.0,) * len(chosen)
        columns = {key: value[place] if key in lists else value for key, value in output.items() if key not in OWN_KEYS}
        yield replace(prompt, row={**prompt.row, **columns}), Episode(tokens, chosen, stop, unknown, unknown)


def _ids(values: Any, what: str, vocabulary: int) -> tuple[int, ...]:
    try:
        ids = tuple(map(operator.index, values))
    except TypeError:
        ids = ()
    if not ids or min(ids) < 0 or max(ids) >= vocabulary:
        raise InputError(f"{what} must be a list of the tokenizer's ids, and not empty")
    return ids


def rescored(engine: Engine, episodes: Sequence[Episode], temperature: float) -> list[Episode]:
    """The episodes with the policy's own log-probs and entropies, as if it had just sampled them."""
    scored = engine.read_each(lambda scorer, part: scorer.score(part, temperature, describe=True), episodes)
    return [
        replace(
            episode,
            logprobs=tuple(scores.logprobs.tolist()),
            entropies=tuple(scores.entropies.tolist()) if scores.entropies is not None else (),
            weights_version=engine.weights_version,
        )
        for episode, scores in zip(episodes, scored, strict=True)
    ]
