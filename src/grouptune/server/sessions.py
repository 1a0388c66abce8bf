"""Defines what an API key stands for: how its calls are tokenized and sampled, and who learns of their answers."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from grouptune.engine.sampling.completions import Request
from grouptune.engine.sampling.draws import Distribution, random_key
from grouptune.server.answers import Choice
from grouptune.server.calls import ChatCall
from grouptune.server.chat_model import ChatModel
from grouptune.server.errors import ApiError

LOWEST_TEMPERATURE = 1e-4  # below it the likeliest token is taken, since the logits could overflow
DEFAULT_DISTRIBUTION = Distribution()


class Session:
    """Answers calls as their clients ask, and remembers nothing. Training subclasses it to record an episode.

    `how` and `max_tokens` hold where a client gives no value. All methods run in the sampler's thread.
    """

    def __init__(
        self, model: ChatModel, how: Distribution = DEFAULT_DISTRIBUTION, max_tokens: int | None = None
    ) -> None:
        self.model, self._how, self._max_tokens = model, how, max_tokens

    def prompt(self, call: ChatCall) -> tuple[int, ...]:
        """Return the token ids of a call's messages, up to where the answer begins."""
        return self.model.prompt(call)

    def request(self, call: ChatCall, prompt: tuple[int, ...], index: int) -> Request:
        """Return what the sampler is asked for the call's answer with this index. `prompt` fits the context."""
        body, room = call.body, self.model.context_length - len(prompt)
        key = random_key(secrets.randbits(64) if body.seed is None else body.seed, index)
        given = body.model_dump(include={"temperature", "top_k", "top_p", "min_p", "repetition_penalty"})
        how = replace(self._how, **{name: value for name, value in given.items() if value is not None})
        needs_draws = body.n > 1 or (body.top_k or 0) > 0 or body.top_p not in (None, 1) or body.min_p
        if needs_draws and body.temperature is None:  # a greedy default would make these do nothing
            how = replace(how, temperature=how.temperature or 1.0)
        how = replace(how, temperature=how.temperature * (how.temperature >= LOWEST_TEMPERATURE))
        stop = call.stop
        if call.inputs.tools and not body.parallel_tool_calls:
            stop += self.model.call_reader.call_ends
        return Request(
            prompt,
            min(room, call.max_tokens or self._max_tokens or room),
            key,
            call.images,
            how=replace(how, top_k=max(0, how.top_k)),
            stop=stop,
            top_logprobs=body.top_logprobs * body.logprobs,
        )

    def answered(self, call: ChatCall, choices: Sequence[Choice]) -> None:
        """Learn of a call's finished answers, just before they are sent. A call whose client has left has none."""

    def refused(self, call: ChatCall, error: ApiError) -> None:
        """Learn that a call could not be made into a prompt, as when it overflows the context."""
