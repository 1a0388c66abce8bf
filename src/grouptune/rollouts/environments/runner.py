"""Play batches of episodes in a recipe's environment, with its tools."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

from grouptune.core.episodes import Answer, Episode
from grouptune.data.chat.call_reader import CallReader
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.engine.sampling.protocol import Feed
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.rollouts.environments.health import Health
from grouptune.rollouts.environments.pool import Pool
from grouptune.rollouts.environments.registry import environment_factory, find_tools
from grouptune.rollouts.environments.schedule import Schedule
from grouptune.rollouts.environments.settings import EnvironmentSettings
from grouptune.rollouts.environments.tools import Toolbox
from grouptune.rollouts.environments.turns import EpisodeConfig, EpisodeRunner, EpisodeSpec
from grouptune.rollouts.settings import SamplingSettings
from grouptune.usercode.calling import Importer


class EnvironmentRunner:
    """Own a run's environment and tools, and turn rows into conversations between them and the policy."""

    def __init__(
        self,
        settings: EnvironmentSettings,
        sampling: SamplingSettings,
        info: ModelInfo,
        codec: Codec,
        text_of: Callable[[Episode], str],
        importer: Importer,
        reward_names: Collection[str],
        tolerate_first_failure: bool,
        examples: Examples,
    ) -> None:
        tools = find_tools(settings, importer)
        reader = cache(partial(CallReader, codec, info.family, settings.response_template))
        if tools and Toolbox(tools, examples.tools(0), settings.trl_tools):  # refuse before the weights are loaded
            reader()
        health = Health(settings.max_outage, tolerate_first_failure)
        make = environment_factory(settings, importer, health.warn_once)
        self._config = EpisodeConfig(
            settings,
            make,
            tools,
            reader,
            codec,
            text_of,
            sampling.max_tokens,
            info.context_length,
            health,
            reward_names,
        )

    def play(
        self, groups: Sequence[Sequence[EpisodeSpec]], most_open: int, sample: Callable[[Feed], None]
    ) -> list[Answer]:
        """Play the groups' episodes, `most_open` at a time, and return them in order. `sample` writes their turns."""
        config, health = self._config, self._config.health
        while True:
            if isinstance(config.make, Pool):
                config.make.free_all()
            plays = [[EpisodeRunner(config, spec) for spec in group] for group in groups]
            with closing(Schedule((play.script() for group in plays for play in group), most_open)) as schedule:
                sample(schedule)
            answers = [[play.answer() for play in group] for group in plays]
            if health.accepts([answer for group in answers for answer in group]):
                break
        if any(len({answer.prompt.tokens for answer in group} - {()}) > 1 for group in answers):
            health.warn_once(
                "The episodes of one group begin with different observations, so their advantages compare tasks and "
                "not actions. Draw all that is random in reset from its seed, as with random.Random(seed)."
            )
        return [answer for group in answers for answer in _with_shared_prompts(group)]


def _with_shared_prompts(group: Sequence[Answer]) -> list[Answer]:
    """Give answers with equal prompts one and the same `Prompt` object, by which rewards recognise a group."""
    prompts = {answer.prompt.tokens: answer.prompt for answer in group}
    return [replace(answer, prompt=prompts[answer.prompt.tokens]) for answer in group]
