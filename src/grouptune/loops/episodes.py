"""Makes episodes from a user's text, chats and pictures, by sampling or from given answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from grouptune.core.episodes import Chat, Episode, Prompt
from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.supervised import SupervisedExamples, truncate
from grouptune.data.settings import DataSettings
from grouptune.data.sources.table import Table
from grouptune.engine.engine import TokenEngine
from grouptune.engine.sampling.completions import Request
from grouptune.engine.sampling.draws import Distribution, random_key
from grouptune.engine.sampling.protocol import sample
from grouptune.loops.settings import SampleOptions
from grouptune.rollouts.text import answer_text, stop_rules

PromptInput = str | Chat | Mapping[str, Any]  # plain text, a chat, or a row with `prompt` and perhaps images or tools


@dataclass(frozen=True)
class TextEpisode(Episode):
    """A prompt with an answer, as `Engine.sample` and `Engine.encode` return it.

    `tokens` holds the ids of both, and `loss_tokens` those of the answer. `logprobs` has the sampler's log-prob for
    each of these, and is empty if the answer was given.
    """

    text: str = ""  # of the answer
    temperature: float = 1.0  # at which it is scored: the one that it was sampled at, or 1


@dataclass
class EpisodeMaker:
    """Tokenizes prompts and answers as a recipe would, and has the engine sample answers."""

    engine: TokenEngine
    codec: Codec
    sample_calls: int = 0  # so far. It is part of the random key, so each call draws anew

    def prompts(self, given: Iterable[PromptInput]) -> list[Prompt]:
        """Tokenize the prompts, or raise InputError if the model cannot answer one."""
        if isinstance(given, str | Mapping):
            raise InputError("`prompts` is a list. Put a single prompt in one")
        prompts = []
        for number, prompt in enumerate(given):
            if isinstance(prompt, Mapping) and "role" in prompt:
                raise InputError("`prompts` holds the messages of one chat. Put the chat in a list")
            table = _table_of(prompt, "prompts", number)
            prompts.append(Examples(table, DataSettings(), self.codec, self.engine.plan.images).prompt(0))
            self._require_readable(prompts[-1], f"prompt {number}", room=1)
        return prompts

    def sample(self, prompts: Sequence[Prompt], options: SampleOptions) -> list[list[TextEpisode]]:
        """Sample each prompt's answers on one worker, and return them all on every worker."""
        workers, codec, n = self.engine.workers, self.codec, options.n
        how = Distribution(options.temperature, options.top_k, options.top_p, options.min_p)
        owners = workers.assign_ranks([len(prompt.tokens) + n * options.max_tokens for prompt in prompts])
        own = [number for number, owner in enumerate(owners) if owner == workers.rank]
        rules, self.sample_calls = stop_rules(codec, options.stop), self.sample_calls + 1

        def request(number: int, draw: int) -> Request:
            prompt, key = prompts[number], random_key(self.engine.plan.seed, self.sample_calls, number, draw)
            room = codec.context_length - len(prompt.tokens) if codec.context_length else options.max_tokens
            return Request(prompt.tokens, min(options.max_tokens, room), key, prompt.images)

        def sample_own() -> dict[int, list[Episode]]:
            requests = [request(number, draw) for number in own for draw in range(n)]
            answers = iter(sample(sampler, requests, how, rules, options.batch_size) if own else ())
            # Pictures cannot be sent to other workers, which have their own.
            return {number: [replace(next(answers), images=()) for _ in range(n)] for number in own}

        def with_text(answer: Episode, prompt: Prompt) -> TextEpisode:
            fields = vars(replace(answer, images=prompt.images))
            return TextEpisode(**fields, text=answer_text(codec, rules, answer), temperature=how.temperature or 1.0)

        with self.engine.sampling() as sampler:
            groups = {number: group for share in workers.run_on_all(sample_own) for number, group in share.items()}
        return [[with_text(answer, prompt) for answer in groups[number]] for number, prompt in enumerate(prompts)]

    def encode(self, prompt: PromptInput, completion: str | Chat) -> TextEpisode:
        """Make an episode of a prompt and a given answer, which ends with the token that ends its turn."""
        table = _table_of(prompt, "encode", 0, completion=completion)
        episode, *more = SupervisedExamples(table, DataSettings(), self.codec, self.engine.plan.images).episodes(0)
        if more:
            raise InputError(
                f"this completion makes {1 + len(more)} sequences under the chat template, not one. "
                "Encode each of the assistant's turns by itself"
            )
        self._require_readable(episode, "the prompt and the completion", room=0)
        # A template may write a line break after the turn's end, which a sampled answer would not have.
        ends = [place for place in episode.loss_positions if episode.tokens[place] in self.codec.stop_ids]
        episode = truncate(episode, ends[-1] + 1) if ends else episode
        return TextEpisode(**vars(episode), text=self.codec.decode(episode.loss_tokens))

    def _require_readable(self, item: Prompt | Episode, name: str, room: int) -> None:
        """Raise InputError for tokens that leave no `room` in the model's context, or images that it cannot see."""
        if (limit := self.codec.context_length) and len(item.tokens) + room > limit:
            raise InputError(f"{name}: {len(item.tokens):,} tokens are too many for the model's context of {limit:,}")
        if item.images and not self.engine.policy.vision:
            raise InputError("this model reads images on a slower path, which is not set up. Pass images={} to Engine")


def as_batch(episodes: Iterable[Any]) -> list[TextEpisode]:
    """Return the episodes as a list. Raise InputError for anything else, such as the groups that `sample` returns."""
    if isinstance(episodes, Episode):
        raise InputError("`episodes` is a list. Put a single episode in one")
    for number, item in enumerate(batch := list(episodes)):
        if not isinstance(item, TextEpisode):
            hint = "Flatten the groups that `sample` returns" if isinstance(item, list) else "Use `sample` or `encode`"
            raise InputError(f"expected episodes, and got a {type(item).__name__}. {hint}")
        if not item.loss_positions or any(a >= b for a, b in pairwise((0, *item.loss_positions, len(item.tokens)))):
            raise InputError(f"episode {number}: `loss_positions` must be rising places in `tokens`, after the first")
    return batch


def _table_of(prompt: PromptInput, name: str, number: int, **columns: Any) -> Table:
    row = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
    return Table(name, [{**row, **columns}], unit="item", first_number=number, kept=range(1))
