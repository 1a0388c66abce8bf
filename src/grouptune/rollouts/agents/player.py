"""Plays episodes with a user's agent: starts it, answers its calls, and turns them into an episode to train on."""

import math
import secrets
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from http import HTTPStatus
from typing import Any

from grouptune.core.episodes import Answer, Conversation, Episode, Prompt, Stop
from grouptune.data.chat.codec import Codec
from grouptune.data.chat.messages import without_images
from grouptune.data.layouts.examples import Examples
from grouptune.rollouts.agents.calls import RecordingSession, Turn
from grouptune.rollouts.agents.programs import find_program
from grouptune.rollouts.agents.rewards import AGENT_REWARD
from grouptune.rollouts.agents.settings import AgentSettings
from grouptune.rollouts.agents.transcripts import tool_uses, transcript
from grouptune.rollouts.environments.content import replace_surrogates
from grouptune.rollouts.environments.health import Health
from grouptune.rollouts.environments.protocol import read_reward
from grouptune.rollouts.environments.tools import name_of
from grouptune.rollouts.players import EpisodeSpec, Play, Player, with_shared_prompts
from grouptune.rollouts.schedule import Script, Work
from grouptune.server.chat_model import ChatModel
from grouptune.server.dispatcher import Dispatcher
from grouptune.server.errors import ApiError
from grouptune.server.hosting import Server
from grouptune.usercode.calling import Importer
from grouptune.usercode.threads import Call

_dispatchers: dict[str, Dispatcher] = {}  # of the open episodes, by API key


class AgentPlayer(Player):
    """Owns what one agent's episodes share: its code, the text side of the model, and the watch on its failures."""

    def __init__(
        self,
        settings: AgentSettings,
        max_tokens: int,
        codec: Codec,
        family: str,
        text_of: Callable[[Episode], str],
        importer: Importer,
        reward_names: Collection[str],  # which a part of the agent's reward must not take
        tolerate_first_failure: bool,
    ) -> None:
        self.settings, self.max_tokens, self.reward_names = settings, max_tokens, reward_names
        self.model = ChatModel(codec, family, text_of, settings.response_template)
        if settings.response_template:
            _ = self.model.call_reader  # refuses a bad template before the weights are loaded
        self.program = find_program(settings, importer)
        self._health = Health("agent", settings.max_outage, tolerate_first_failure)

    @property
    def writes_prompts(self) -> bool:
        return True

    def check_rows(self, examples: Examples) -> None:
        """Accept any rows, since their columns mean only what the agent takes them to mean."""

    def plays(self, group: Sequence[EpisodeSpec]) -> Sequence[Play]:
        return [AgentEpisode(self, spec) for spec in group]

    def accept(self, groups: Sequence[Sequence[Answer]]) -> list[Answer] | None:
        answers = [answer for group in groups for answer in group]
        if not self._health.accepts(answers):
            return None
        if any(answer.has_failed and not answer.fault for answer in answers):
            self._health.warn_once(
                "The agent raised when it had used up agent.max_turns or the model's context. Such episodes are "
                "counted in stops/max_turns and stops/length, and scored as agent.on_failure says."
            )
        return [answer for group in groups for answer in with_shared_prompts(group)]


class AgentEpisode:
    """Runs the agent on one row, with an API key that lasts as long as the episode."""

    def __init__(self, player: AgentPlayer, spec: EpisodeSpec) -> None:
        self._player, self._settings = player, player.settings
        self._row, self._place = spec.examples.row(spec.row), spec.examples.table.place(spec.row)
        self._session = RecordingSession(player.model, spec, player.max_tokens, self._settings.max_turns)
        self._parts: dict[str, float] = {}
        self._text: str | None = None
        self._stop = Stop.DONE
        self._error: Exception | None = None

    def script(self) -> Script:
        """Play the episode as a generator, which yields whatever it must wait for to the `Schedule` that runs it."""
        dispatcher = Dispatcher(self._session)
        with _own_key(dispatcher) as key:
            try:
                with self._player.program.running(self._row, _server_url(), key) as result:
                    yield from self._serve(dispatcher, result)
                if dispatcher.last_error and not self._session.turns:
                    raise RuntimeError(f"its call was refused: {dispatcher.last_error}") from result.exception()
                self._read(result.result())
            except Exception as error:  # it costs only this episode
                self._error, self._stop = error, Stop.TIMEOUT if isinstance(error, TimeoutError) else Stop.ERROR
        yield Work(*dispatcher.take(), dispatcher.give)
        while dispatcher.is_busy:  # the sampler has yet to give back the answers that nobody waits for
            yield Call(dispatcher.news, math.inf, self._settings.time_limit)
            yield Work(*dispatcher.take(), dispatcher.give)

    def answer(self) -> Answer:
        """Return the finished episode. A failed one keeps its turns, so that training can discourage them."""
        session = self._session
        turns = session.trained_turns(self._text or "")
        stop = session.limit if session.limit and turns and self._stop is not Stop.TIMEOUT else self._stop
        trained = [] if self._error and self._settings.on_failure == "unscored" else turns
        # In this order a turn follows those that it continues, whichever of the agent's threads was first.
        ordered = sorted(trained, key=lambda turn: (len(turn.prompt), turn.choice.episode.tokens))
        episode = Episode.joined((turn.choice.episode for turn in ordered), stop)

        messages, jumps = transcript(turns)
        last = turns[-1].choice.message["content"] if turns else ""
        text = last if self._text is None else self._text
        if text.strip() != last.strip():  # a reward finds the final text in the last message
            messages.append({"role": "assistant", "content": text})
        conversation = Conversation(
            messages,
            len(turns),
            {len(messages) - 1: math.fsum(self._parts.values())} if self._parts else {},
            self._parts,
            tuple(dict.fromkeys(name_of(tool) for turn in turns for tool in turn.tools)),
            tuple(use for turn in turns for use in tool_uses(turn)),
            self._error,
            None,
            jumps,
        )
        return Answer(self._prompt(turns), episode, text, conversation)

    def _serve(self, dispatcher: Dispatcher, result: Future[Any]) -> Generator[Work | Call, Any, None]:
        """Pass the agent's calls to the sampler until it has a result. Its time runs only while it has none open."""
        limit, progress, deadline = self._settings.time_limit, None, math.inf
        result.add_done_callback(lambda _: dispatcher.wake())
        while True:
            yield Work(*dispatcher.take(), dispatcher.give)
            if result.done():
                return
            if progress != (progress := (self._session.calls, dispatcher.is_busy)):
                deadline = math.inf if dispatcher.is_busy else time.monotonic() + limit.seconds
            elif time.monotonic() > deadline:  # it keeps making calls that are refused
                raise limit.error()
            yield Call(dispatcher.news, deadline, limit)

    def _read(self, result: Any) -> None:
        """Take the agent's result as its reward or its final text, or raise an error if it is neither."""
        if not self._session.turns:
            raise RuntimeError(
                "the agent ended without an answer from the model. It must call the address that it gets"
            )
        if isinstance(result, str) or result is None:
            if self._settings.output == "reward":
                raise TypeError(
                    f"the agent must give a reward, as a number or a dict of numbers, and gave {result!r:.80}. "
                    "To score its final text, add a [[rewards]] table"
                )
            self._text = result and replace_surrogates(result)
        else:
            self._parts = read_reward(result, AGENT_REWARD, self._player.reward_names) or {AGENT_REWARD: 0.0}

    def _prompt(self, turns: Sequence[Turn]) -> Prompt:
        """Return the first turn's call as the episode's prompt."""
        if not turns:
            return Prompt(self._row, self._place, "", ())
        first = turns[0]
        return Prompt(
            self._row,
            self._place,
            without_images(first.messages),
            first.prompt,
            images=first.choice.episode.images,
            reasoning_marks=self._player.model.codec.reasoning_marks,
            tools=tuple(first.tools),
        )


@cache
def _server_url() -> str:
    """Start the one server that all agents of this process call, and return its address."""
    return Server(_dispatchers.get).start().url


@contextmanager
def _own_key(dispatcher: Dispatcher) -> Iterator[str]:
    """Yield a new API key for a dispatcher. After the block, its open calls and all later ones are refused."""
    key = f"episode-{secrets.token_hex(16)}"
    _dispatchers[key] = dispatcher
    try:
        yield key
    finally:
        del _dispatchers[key]
        dispatcher.close(ApiError("The key's episode has ended.", None, "invalid_api_key", HTTPStatus.UNAUTHORIZED))
