"""Records the calls that an agent makes in one episode, and chooses the answers to train on."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from grouptune.core.episodes import Chat, Image, Stop, map_images
from grouptune.engine.sampling.completions import Request
from grouptune.engine.sampling.draws import random_key
from grouptune.rollouts.agents.history import History
from grouptune.rollouts.players import EpisodeSpec
from grouptune.server.answers import Choice
from grouptune.server.calls import ChatCall
from grouptune.server.chat_model import ChatModel
from grouptune.server.errors import CONTEXT_LENGTH_EXCEEDED, ApiError
from grouptune.server.sessions import Session

OUTSIDE_WORD = r"(?!(?<=\w)\w)"  # matches anywhere but between two characters of a word


@dataclass(frozen=True, eq=False)
class Turn:
    """An answer that reached the agent, with its call's messages and tools. Times count the episode's events."""

    messages: Chat
    tools: Sequence[Any]
    choice: Choice
    asked_at: int
    answered_at: int

    @property
    def prompt(self) -> tuple[int, ...]:
        episode = self.choice.episode
        return episode.tokens[: episode.loss_positions[0]]


class RecordingSession(Session):
    """Answers one episode's calls with the run's sampling settings, and keeps the answers that reach the agent."""

    def __init__(self, model: ChatModel, spec: EpisodeSpec, max_tokens: int, max_turns: int) -> None:
        super().__init__(model, max_tokens=max_tokens)
        self._spec, self._turn_tokens, self._max_turns = spec, max_tokens, max_turns
        self._history, self._clock = History(model), count()
        self._asked_at: dict[int, int] = {}  # by each call's id
        self._draws: dict[tuple[int, ...], int] = defaultdict(int)  # how many answers each prompt has been given
        self._images: dict[Image, Image] = {}
        self.calls = 0  # those over the limit count as one
        self.turns: list[Turn] = []  # in the order of their answers
        self.limit: Stop | None = None  # which limit the latest call was refused for

    def prompt(self, call: ChatCall) -> tuple[int, ...]:
        self.calls = min(self.calls, self._max_turns) + 1
        self.limit = Stop.TURNS if self.calls > self._max_turns else None
        if self.limit:
            message = f"This episode has made its {self._max_turns} calls (agent.max_turns)."
            raise ApiError(message, None, "max_turns_exceeded")
        self._asked_at[id(call)] = next(self._clock)
        return self._history.prompt(call)

    def request(self, call: ChatCall, prompt: tuple[int, ...], index: int) -> Request:
        asked = super().request(call, prompt, index)
        # The draws follow from the prompt and not from the order of calls, which the agent's threads decide.
        turn = hash(prompt), self._draws[prompt]
        key, window = random_key(self._spec.key, *turn), self._spec.window(*turn)
        self._draws[prompt] += 1
        most, images = min(asked.max_tokens, self._turn_tokens), tuple(map(self._kept, asked.images))
        return replace(asked, max_tokens=most, key=key, window=window, images=images, how=None)

    def answered(self, call: ChatCall, choices: Sequence[Choice]) -> None:
        self._history.record(call, choices)
        asked_at, now = self._asked_at.pop(id(call)), next(self._clock)
        messages = map_images(call.messages, lambda image: {"type": "image", "image": self._kept(image)})
        self.turns += [Turn(messages, call.inputs.tools, choice, asked_at, now) for choice in choices]

    def refused(self, call: ChatCall, error: ApiError) -> None:
        if error.code == CONTEXT_LENGTH_EXCEEDED:
            self.limit = Stop.LENGTH

    def trained_turns(self, final_text: str) -> list[Turn]:
        """Return the turns without those that the agent retried or passed over.

        An answer without rivals is always trained. Of several, those are trained that the agent shows it has used.
        If it shows none, then all but those that it asked for again after it had them.
        """
        trained = set[Turn]()
        for rivals in self._rivals():
            last_asked = max(turn.asked_at for turn in rivals)
            used = self._used(rivals, final_text) if len(rivals) > 1 else rivals
            trained.update(used or (turn for turn in rivals if turn.answered_at > last_asked))
        return [turn for turn in self.turns if turn in trained]

    def _kept(self, image: Image) -> Image:
        """Return the episode's one copy of a picture, since every call sends those of its history again."""
        return self._images.setdefault(image, image)

    def _rivals(self) -> list[list[Turn]]:
        """Group the answers to each prompt. A prompt that returns after a whole other call is no retry."""
        by_prompt = defaultdict[tuple[int, ...], list[list[Turn]]](list)
        for turn in self.turns:
            groups = by_prompt[turn.prompt]
            between = (other for other in self.turns if other.answered_at < turn.asked_at)
            if not groups or any(other.asked_at > groups[-1][-1].answered_at for other in between):
                groups.append([])
            groups[-1].append(turn)
        return [rivals for groups in by_prompt.values() for rivals in groups]

    def _used(self, rivals: Sequence[Turn], final_text: str) -> list[Turn]:
        """Return the answers to one prompt that a later call continues or quotes, or that the final text quotes."""
        show, prompt = self.model.codec.show, rivals[0].prompt
        later = [turn for turn in self.turns if turn.asked_at > rivals[0].answered_at and turn.prompt != prompt]
        own_text, texts = show(prompt), [show(own) for own in {turn.prompt for turn in later}]
        distinct = {turn.choice.episode.tokens: turn for turn in rivals}.values()  # of equal answers, the last
        used = [turn for turn in distinct if any(own.choice.episode.continues(turn.choice.episode) for own in later)]
        by_text = {self._text(turn): turn for turn in (*rivals, *used)}  # a text is the quote of only one answer
        for text in sorted(filter(None, by_text), key=len, reverse=True):
            quote = re.compile(OUTSIDE_WORD + re.escape(text) + OUTSIDE_WORD, re.ASCII)  # Chinese has no spaces
            before = len(quote.findall(own_text))
            if quote.search(final_text) or any(len(quote.findall(own)) > before for own in texts):
                used.append(by_text[text])
                # A shorter answer must not be found inside this one.
                own_text, final_text, *texts = (quote.sub(" ", own) for own in (own_text, final_text, *texts))
        return used

    def _text(self, turn: Turn) -> str:
        """Return the text by which an answer is found elsewhere: its content, or a tool call as it was sampled."""
        message = turn.choice.message
        return str(self.model.text_of(turn.choice.episode) if "tool_calls" in message else message["content"]).strip()
