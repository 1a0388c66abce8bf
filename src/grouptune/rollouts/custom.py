"""Let a user's rollout function write the answers, in place of the built-in sampling."""

import copy
import itertools
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from grouptune.core.episodes import Answer, Episode, Prompt, Stop
from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec
from grouptune.engine.engine import TokenEngine
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution, random_key
from grouptune.engine.sampling.protocol import Sampler, sample
from grouptune.rollouts.settings import SamplingSettings
from grouptune.usercode.calling import Importer

TOKEN_KEYS = ("prompt_ids", "completion_ids")
OWN_KEYS = (*TOKEN_KEYS, "logprobs", "env_mask")  # any other is a column for the rewards

# Given to the user's function: it takes prompts' ids and sampling overrides, and samples an episode for each.
Writer = Callable[[Sequence[Sequence[int]], Mapping[str, Any]], list[Episode]]


class RolloutFunction:
    """Calls the user's function with the prompts and the sampler, and turns the token ids it returns into answers."""

    def __init__(self, sampling: SamplingSettings, codec: Codec, rules: StopRules, importer: Importer) -> None:
        source = sampling.rollout
        if source is None or (isinstance(source, str) and ".py:" not in source):
            raise InputError(f"sampling.rollout: give a function as file.py:function, not {source!r}")
        self._function = importer.find(source) if isinstance(source, str) else source
        self._sampling, self._codec, self._rules = sampling, codec, rules
        self._context_length = codec.context_length or sys.maxsize

    def answer(self, sampler: Sampler, prompts: Sequence[Prompt], how: Distribution, key: int) -> list[Answer]:
        """Call the function to get one answer to each prompt. `key` seeds the sampler if the function uses it."""
        keys, context = (random_key(key, number) for number in itertools.count()), self._context_length

        def generate(ids: Sequence[Sequence[int]], changes: Mapping[str, Any] | None = None) -> list[Episode]:
            own = dict(changes or {})
            most, stops = own.pop("max_tokens", self._sampling.max_tokens), own.pop("stop", self._rules.strings)
            if (longest := max(map(len, ids), default=0)) >= context:
                raise InputError(f"rollout_func: a prompt of {longest} tokens fills the model's context")
            requests = [Request(tuple(each), min(most, context - len(each)), next(keys)) for each in ids]
            rules = replace(self._rules, strings=[stops] if isinstance(stops, str) else stops)
            return sample(sampler, requests, replace(how, **own), rules, self._sampling.batch_size)

        output = self._function([copy.deepcopy(prompt.content) for prompt in prompts], generate)
        if not isinstance(output, Mapping) or any(name not in output for name in TOKEN_KEYS):
            raise InputError(f"rollout_func must return a dict with the keys {' and '.join(TOKEN_KEYS)}")
        given = {**output, "logprobs": _reported_logprobs(output.get("logprobs")) or [[]] * len(prompts)}
        lists = {name: values for name, values in given.items() if name in TOKEN_KEYS or isinstance(values, list)}
        for name, values in lists.items():
            if len(values) != len(prompts):
                raise InputError(f"rollout_func was given {len(prompts)} prompts, and returned {len(values)} of {name}")
        return [
            self._read(prompt, given | {name: values[place] for name, values in lists.items()})
            for place, prompt in enumerate(prompts)
        ]

    def _read(self, prompt: Prompt, given: Mapping[str, Any]) -> Answer:
        """Check what the function returned for one prompt and build its answer. Extra keys become row columns."""
        problem, codec = f"rollout_func, for {prompt.place}:", self._codec
        asked, written = (_ids(given[name], f"{problem} {name}", len(codec.tokenizer)) for name in TOKEN_KEYS)
        tokens, mask = asked + written, [1] * len(written) if given.get("env_mask") is None else given["env_mask"]
        if len(mask) != len(written) or not any(mask):
            raise InputError(f"{problem} env_mask must be as long as completion_ids, with a 1 for at least one token")
        if len(given["logprobs"]) not in (0, len(written)):
            raise InputError(f"{problem} logprobs must be as long as completion_ids, or be left out")
        if len(tokens) > (context := self._context_length):
            raise InputError(f"{problem} {len(tokens)} tokens are more than the model's context of {context}")
        positions = tuple(compress(range(len(asked), len(tokens)), mask))
        stop = Stop.TOKEN if written[-1] in codec.stop_ids else Stop.LENGTH
        row = {**prompt.row, **{name: value for name, value in given.items() if name not in OWN_KEYS}}
        episode = Episode(tokens, positions, stop, tuple(compress(given["logprobs"], mask)))
        return Answer(replace(prompt, row=row), episode, codec.decode(tokens[positions[0] :]))


def _reported_logprobs(given: Any) -> list[list[float]]:
    """Return a rollout function's log-probs for each answer, with NaN for unknown ones.

    TRL demands the key even where it is unused, so one repeated number is taken for a placeholder, and gives [].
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


def rescored(engine: TokenEngine, answers: Sequence[Answer], temperature: float, keeps_reported: bool) -> list[Answer]:
    """Score a rollout function's answers with the policy, and fill in their entropies and log-probs.

    With `keeps_reported`, the finite log-probs that the function reported are kept.
    """
    episodes, result = [answer.episode for answer in answers], []
    scored = engine.logprobs(episodes, lambda scorer, part: scorer.score(part, temperature, describe=True))
    for answer, episode, scores in zip(answers, episodes, scored, strict=True):
        assert scores.entropies is not None
        own, reported = scores.logprobs.tolist(), episode.logprobs if keeps_reported else ()
        pairs = zip(reported or own, own, strict=True)
        logprobs = tuple(given if math.isfinite(given) else value for given, value in pairs)
        versions, entropies = () if reported else (engine.weights_version,) * len(own), tuple(scores.entropies.tolist())
        changed = replace(episode, logprobs=logprobs, entropies=entropies, weights_versions=versions)
        result.append(replace(answer, episode=changed))
    return result
