"""Play one episode turn by turn. Sampled token ids are kept as they are, and only observations are tokenized."""

from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from grouptune.core.episodes import Answer, Chat, Conversation, Episode, Prompt, Stop, ToolUse
from grouptune.core.errors import InputError, TrainingError, first_line
from grouptune.data.chat.call_reader import CallReader
from grouptune.data.chat.codec import Codec
from grouptune.data.chat.messages import images_in
from grouptune.data.chat.turn_separators import next_prompt
from grouptune.data.layouts.examples import Examples
from grouptune.engine.sampling.completions import Request
from grouptune.engine.sampling.draws import random_key
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.rollouts.environments.health import Health
from grouptune.rollouts.environments.pool import PooledEnvironment
from grouptune.rollouts.environments.protocol import (
    Unavailable,
    final_observation,
    read_observation,
    read_step,
)
from grouptune.rollouts.environments.registry import environment_factory, find_tools
from grouptune.rollouts.environments.settings import EnvironmentSettings
from grouptune.rollouts.environments.tools import Toolbox, name_of, reply, tools_of
from grouptune.rollouts.players import EpisodeSpec
from grouptune.rollouts.schedule import Script
from grouptune.rollouts.settings import SamplingSettings
from grouptune.usercode.calling import Importer
from grouptune.usercode.threads import Call, Caller, CallTimeout, finished

Steps = Generator[Request | Call | float, Any, Any]


class EpisodeConfig:
    """The environment, the tools and the settings that all episodes of a run share."""

    def __init__(
        self,
        settings: EnvironmentSettings,
        sampling: SamplingSettings,
        info: ModelInfo,
        codec: Codec,
        text_of: Callable[[Episode], str],
        importer: Importer,
        reward_names: Collection[str],  # which a part of the environment's reward must not take
        tolerate_first_failure: bool,
        examples: Examples,
    ) -> None:
        self.settings, self.turn_tokens, self.context_length = settings, sampling.max_tokens, info.context_length
        self.codec, self.text_of, self.reward_names = codec, text_of, reward_names
        self.stop = tuple(sampling.stop)  # in a mixture, the sampler knows only those that all tasks share
        self.tools = find_tools(settings, importer)
        self.reader = cache(partial(CallReader, codec, info.family, settings.response_template))
        if self.tools and Toolbox(self.tools, examples.tools(0), settings.trl_tools):
            self.reader()  # refuses a model whose calls cannot be read, before its weights are loaded
        self.health = Health("environment", settings.max_outage, tolerate_first_failure)
        self.make = environment_factory(settings, importer, self.health.warn_once)


class EpisodeRunner:
    """Play one episode between the policy and an environment or tools, and collect its messages and rewards."""

    def __init__(self, config: EpisodeConfig, spec: EpisodeSpec) -> None:
        self._config, self._spec = config, spec
        self._caller = Caller(config.settings.time_limit, config.settings.threads)
        self._environment: Any = None  # until it is closed
        self._instance: Any = None  # the environment as rewards get it
        self._toolbox = Toolbox([])
        self._prompt = Prompt(spec.examples.row(spec.row), spec.examples.table.place(spec.row), "", ())
        self._turns: list[Episode] = []
        self._messages: Chat = []
        self._rewards: dict[int, float] = {}
        self._parts: dict[str, float] = defaultdict(float)
        self._tool_uses: list[ToolUse] = []
        self._stop = Stop.ERROR
        self._error: BaseException | None = None

    def script(self) -> Script:
        """Play the episode as a generator, which yields whatever it must wait for to the `Schedule` that runs it."""
        try:
            try:
                yield from self._open()
                self._stop = yield from self._converse()
            except (InputError, TrainingError):
                raise
            except Exception as error:  # it costs only this episode
                self._error, self._stop = error, Stop.TIMEOUT if isinstance(error, TimeoutError) else Stop.ERROR
            yield from self._close()
        finally:
            if close := getattr(self._environment, "close", None):  # training is ending early
                wait([self._caller.start(close).future], self._config.health.closing_time())
            self._caller.close()

    def answer(self) -> Answer:
        """Return the finished episode. A failed one keeps its turns, so that training can discourage them."""
        turns = [] if self._error and self._config.settings.on_failure == "unscored" else self._turns
        episode = Episode.joined(turns, self._stop)
        conversation = Conversation(
            self._messages,
            len(self._turns),
            self._rewards,
            dict(self._parts),
            self._toolbox.names,
            tuple(self._tool_uses),
            self._error,
            self._instance,
        )
        return Answer(self._prompt, episode, self._config.text_of(turns[-1]) if turns else "", conversation)

    def _open(self) -> Steps:
        """Make and reset the environment, waiting while its server is unavailable, and build the first prompt."""
        config, spec, observation = self._config, self._spec, None
        while config.make:
            try:
                yield from self._make(config.make)
                reset = partial(self._environment.reset, spec.seed, dict(self._prompt.row))
                observation = yield self._caller.start(reset)
                config.health.reached()
                break
            except Unavailable as cause:
                yield from self._close()
                yield from config.health.wait_to_retry(cause)
            finally:  # even after a failure, so that a pool gets its instance back
                made = self._environment
                self._instance = made.instance if isinstance(made, PooledEnvironment) else made
        is_pooled = isinstance(self._environment, PooledEnvironment)
        tools = tools_of(self._environment, config.tools, may_be_empty=is_pooled)
        self._toolbox = Toolbox(tools, spec.examples.tools(spec.row) if tools else (), config.settings.trl_tools)
        if self._toolbox:
            config.reader()  # refuses a model whose calls cannot be read
        seen = [] if observation is None else self._with_read_images(read_observation(observation))
        self._prompt = spec.examples.opening(spec.row, seen, self._toolbox.schemas, continues=is_pooled)
        if config.context_length and len(self._prompt.tokens) >= config.context_length:
            raise ValueError(f"the first observation fills the model's context of {config.context_length} tokens")

    def _converse(self) -> Generator[Request | Call | float, Any, Stop]:
        """Alternate the policy's turns with tool results or observations, and return why the episode ended."""
        config, settings = self._config, self._config.settings
        tokens, images = self._prompt.tokens, self._prompt.images
        limits = (config.context_length, settings.max_tokens and len(tokens) + settings.max_tokens)
        limit = min(filter(None, limits), default=None)
        while True:
            room = min(config.turn_tokens, limit - len(tokens)) if limit else config.turn_tokens
            key, window = random_key(self._spec.key, len(self._turns)), self._spec.window(len(self._turns))
            turn = yield Request(tokens, room, key, images, window=window, stop=config.stop)
            self._turns.append(turn)
            is_last = len(self._turns) == settings.max_turns
            message, problem = self._parse_turn(turn)
            self._messages.append(message)
            if problem or message.get("tool_calls"):
                if is_last and settings.trl_tools:
                    return Stop.TURNS
                observation = yield from self._use_tools(message.get("tool_calls", ()), problem)
                if is_last:
                    self._messages += observation
                    return Stop.TURNS
            elif hasattr(self._environment, "step"):
                result = yield self._caller.start(partial(self._environment.step, config.text_of(turn)))
                step = read_step(result, config.reward_names)
                is_over = step.done or is_last
                observation = final_observation(step.observation) if is_over else read_observation(step.observation)
                observation = self._with_read_images(observation)
                config.health.reached()
                for name, value in step.reward.items():
                    self._parts[name] += value
                self._rewards[len(self._messages) - 1] = sum(step.reward.values())
                if is_over:
                    self._messages += observation
                    return Stop.DONE if step.done else Stop.TURNS
            else:
                return turn.stop
            with _failing_only_this_episode():  # the chat template may refuse this one observation
                tokens, images = next_prompt(config.codec, turn, observation, self._prompt.template_kwargs)
            if limit and len(tokens) >= limit:
                return Stop.LENGTH
            self._messages += observation

    def _parse_turn(self, turn: Episode) -> tuple[dict[str, Any], Exception | None]:
        """Return a sampled turn as an assistant message, together with the error if its tool call is malformed."""
        plain = {"role": "assistant", "content": self._config.text_of(turn)}
        if not self._toolbox or turn.stop is Stop.LENGTH:
            return plain, None
        reader = self._config.reader()
        try:
            return reader.read(turn.tokens[: turn.loss_positions[0]], turn.loss_tokens, self._toolbox.schemas), None
        except Exception as error:  # each format's parser has its own
            return plain, ValueError(f"The tool call is malformed: {first_line(error)}")

    def _use_tools(self, calls: Any, problem: Exception | None) -> Generator[Request | Call | float, Any, Chat]:
        """Run a turn's tool calls in order, and return a tool message with each result or error."""
        messages = self._take_result("unknown", problem) if problem else []
        for call in calls if isinstance(calls, list | tuple) else [calls]:
            try:
                result = yield self._caller.start(partial(self._toolbox.run, call))
            except CallTimeout:  # it may yet change what later calls would see
                raise
            except Exception as error:
                result = error
            messages += self._take_result(name_of(call), result)
        return messages

    def _take_result(self, name: str, result: Any) -> Chat:
        """Record a tool's result or error, and return its message."""
        fault = f"{type(result).__name__}: {first_line(result):.300}" if isinstance(result, Exception) else ""
        self._tool_uses.append(ToolUse(name if name in self._toolbox else "", fault))
        return self._with_read_images([reply(name, result)])

    def _with_read_images(self, messages: Chat) -> Chat:
        """Copy the pictures in new messages, before the environment's next call can draw over them."""
        if images_in(messages):
            self._config.codec.require_images()  # no episode can work with a model that takes none
        with _failing_only_this_episode():
            return self._config.codec.with_read_images(messages)

    def _make(self, make: Callable[[], Any]) -> Steps:
        """Construct the environment. If the episode ends before it is ready, close it as soon as it is."""
        call = self._caller.start(make)
        try:
            self._environment = yield call
        except BaseException:
            call.future.add_done_callback(_close_result)
            raise

    def _close(self) -> Steps:
        environment, self._environment = self._environment, None
        if close := getattr(environment, "close", None):
            try:
                yield self._caller.start(close)
            except Exception as error:
                self._config.health.warn_once("An environment's close() failed:", error)


@contextmanager
def _failing_only_this_episode() -> Iterator[None]:
    """Turn an InputError, which would stop the run, into an error that ends one episode."""
    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from error


def _close_result(making: Future[Any]) -> None:
    """Close an environment whose episode ended while it was still being constructed."""
    if not making.exception() and (close := getattr(making.result(), "close", None)):
        finished(close())
