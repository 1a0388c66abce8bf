"""Answers that a script's `rollout_func` writes, in place of the sampler."""

import math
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

    The episodes have the function's own log-probs, if it gave any. Their entropies are zeros, until `rescored`.
    """
    if not isinstance(output, Mapping) or any(key not in output for key in TOKEN_KEYS):
        raise InputError(f"rollout_func must return a dict with the keys {' and '.join(TOKEN_KEYS)}")
    lists = {key: values for key, values in output.items() if key in TOKEN_KEYS or isinstance(values, list)}
    for key, values in lists.items():
        if len(values) != len(prompts) and (values or key != "logprobs"):
            raise InputError(f"rollout_func was given {len(prompts)} prompts, and returned {len(values)} of {key}")
    reported = _reported_logprobs(output.get("logprobs"))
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
        logprobs = reported[place] if reported else []
        if logprobs and len(logprobs) != len(written):
            raise InputError(f"{problem} logprobs must be as long as completion_ids, or be left out")
        columns = {key: value[place] if key in lists else value for key, value in output.items() if key not in OWN_KEYS}
        yield (
            replace(prompt, row={**prompt.row, **columns}),
            Episode(tokens, chosen, stop, tuple(compress(logprobs, mask)), unknown),
        )


def _reported_logprobs(given: Any) -> list[list[float]]:
    """Return a rollout function's log-probs for each answer, with NaN for unknown ones.

    TRL demands the key even where it reads nothing from it. So one number throughout is a placeholder, and gives [].
    """
    try:
        answers = [() if own is None else own for own in (() if given is None else given)]
        found = [[math.nan if value is None else float(value) for value in own] for own in answers]
    except (TypeError, ValueError):
        raise InputError("rollout_func: logprobs must hold a list of numbers for each answer, or be left out") from None
    known = {value for own in found for value in own if not math.isnan(value)}
    if len(known) > 1 and max(known) > 1e-3:
        raise InputError(f"rollout_func: logprobs holds {max(known)}, but the log of a probability is at most 0")
    return found if len(known) > 1 else []


def _ids(values: Any, what: str, vocabulary: int) -> tuple[int, ...]:
    try:
        ids = tuple(map(operator.index, values))
    except TypeError:
        ids = ()
    if not ids or min(ids) < 0 or max(ids) >= vocabulary:
        raise InputError(f"{what} must be a list of the tokenizer's ids, and not empty")
    return ids


def rescored(engine: Engine, episodes: Sequence[Episode], temperature: float) -> list[Episode]:
    """Return the episodes with the policy's entropies, and with its log-probs wherever the sampler's are unknown."""
    scored = engine.read_each(lambda scorer, part: scorer.score(part, temperature, describe=True), episodes)
    result = []
    for episode, scores in zip(episodes, scored, strict=True):
        assert scores.entropies is not None
        own = scores.logprobs.tolist()
        logprobs = (
            given if math.isfinite(given) else value for given, value in zip(episode.logprobs or own, own, strict=True)
        )
        version = None if episode.logprobs else engine.weights_version
        entropies = tuple(scores.entropies.tolist())
        result.append(replace(episode, logprobs=tuple(logprobs), entropies=entropies, weights_version=version))
    return result
