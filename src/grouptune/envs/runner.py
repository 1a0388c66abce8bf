"""A recipe's [environment] -> played episodes."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any

from grouptune.data.codec import Codec
from grouptune.data.left_out import require_tools_shown
from grouptune.envs.health import Health
from grouptune.envs.openenv_client import OpenEnv, require_openenv
from grouptune.envs.pool import Pool
from grouptune.envs.registry import find_environment
from grouptune.envs.schedule import Schedule
from grouptune.envs.tools import CallReader, Toolbox
from grouptune.envs.turns import EpisodeConfig, EpisodeRunner, EpisodeSpec
from grouptune.episodes import Answer, Episode
from grouptune.models.loading import ModelInfo
from grouptune.recipe.environment_settings import EnvironmentSettings
from grouptune.recipe.fields import is_address
from grouptune.recipe.settings import SamplingSettings
from grouptune.sampling.protocol import Feed
from grouptune.usercode import Importer


def _environment_factory(settings: EnvironmentSettings, importer: Importer, health: Health) -> Callable[[], Any] | None:
    if not isinstance(settings.use, str):
        return settings.use
    if is_address(settings.use):
        require_openenv()
        return partial(OpenEnv, settings.use, settings, health.warn_once)
    return find_environment(settings.use, importer)


class EnvironmentRunner:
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
    ) -> None:
        tools = [importer.find(tool) if isinstance(tool, str) else tool for tool in settings.tools]
        reader = cache(partial(CallReader, codec.tokenizer, info.family, settings.response_template))
        if toolbox := Toolbox(tools):  # refuse before the weights are loaded
            reader()
            require_tools_shown(codec, toolbox.schemas)
        health = Health(settings.max_outage, tolerate_first_failure)
        make = _environment_factory(settings, importer, health)
        self._rules = EpisodeConfig(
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
        rules, health = self._rules, self._rules.health
        while True:
            if isinstance(rules.make, Pool):
                rules.make.free_all()
            began, plays = time.monotonic(), [[EpisodeRunner(rules, start) for start in group] for group in groups]
            with closing(Schedule((play.script() for group in plays for play in group), most_open)) as schedule:
                sample(schedule)
            answers = [[play.answer() for play in group] for group in plays]
            if health.accepts([answer for group in answers for answer in group], began):
                break
        if any(len({answer.prompt.tokens for answer in group} - {()}) > 1 for group in answers):
            health.warn_once(
                "The episodes of one group begin with different observations, so their advantages compare tasks and "
                "not actions. Draw all that is random in reset from its seed, as with random.Random(seed)."
            )
        return [answer for group in answers for answer in _with_shared_prompts(group)]


def _with_shared_prompts(group: Sequence[Answer]) -> list[Answer]:
    """The answers, with equal prompts replaced by one `Prompt` object, by which RewardRunner identifies a group."""
    prompts = {answer.prompt.tokens: answer.prompt for answer in group}
    return [replace(answer, prompt=prompts[answer.prompt.tokens]) for answer in group]
