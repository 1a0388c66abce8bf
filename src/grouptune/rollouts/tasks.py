"""One task's part in sampling: its rows, the player that turns them into episodes, and the rewards that score those."""

import inspect
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch

from grouptune.core.episodes import Answer, Prompt
from grouptune.core.errors import InputError, RowError
from grouptune.core.state import Metrics, TrainerState
from grouptune.core.tasks import SOLE_TASK
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.engine.parallel.workers import Workers
from grouptune.engine.sampling.draws import Distribution, random_key
from grouptune.engine.sampling.even_draws import Seat
from grouptune.engine.sampling.protocol import Sampler, sample
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.models.reward_model import RewardModel
from grouptune.rewards.registry import build_rewards
from grouptune.rewards.runner import RewardRunner
from grouptune.rewards.settings import RewardSettings
from grouptune.rollouts.agents.rewards import AGENT_REWARD, AgentReward
from grouptune.rollouts.agents.settings import AgentSettings
from grouptune.rollouts.custom import RolloutFunction
from grouptune.rollouts.environments.pool import Pool
from grouptune.rollouts.environments.protocol import FIRST_TRAINING_SEED, TOTAL_REWARD, EnvironmentReward
from grouptune.rollouts.environments.runner import EnvironmentRunner
from grouptune.rollouts.environments.settings import EnvironmentSettings
from grouptune.rollouts.groups import Rollout
from grouptune.rollouts.metrics import rollout_metrics
from grouptune.rollouts.players import EpisodeSpec, Player, SingleTurns
from grouptune.rollouts.previews import saved_groups
from grouptune.rollouts.settings import SamplingSettings
from grouptune.rollouts.text import answer_text, stop_rules
from grouptune.usercode.calling import Importer

HELD_OUT = "eval"  # the random key of every evaluation, so that evaluations are comparable


@dataclass(frozen=True, eq=False)
class GroupSpec:
    """Identifies the episodes to play for one row of a task."""

    task: "Task"
    episodes: Sequence[EpisodeSpec]

    @property
    def row(self) -> int:
        return self.episodes[0].row

    @property
    def cost(self) -> int:
        """An estimate of the group's tokens, for balancing workers. The prompt counts only if it is cheap to build."""
        examples = self.episodes[0].examples
        is_known = not self.task.has_turns and not examples.has_images
        prompt_tokens = len(examples.prompt(self.row).tokens) if is_known else 0
        return len(self.episodes) * self.task.sampling.max_tokens + prompt_tokens


class Task:
    """Owns one task's rewards and player. The constructor checks every row against the rewards.

    `Rollouts` asks it for the groups of some rows, has its player play them, and hands it the answers to score.
    """

    def __init__(
        self,
        train: Examples | None,
        held_out: Examples | None,
        *,
        name: str = SOLE_TASK,
        codec: Codec,
        info: ModelInfo,
        sampling: SamplingSettings,
        rewards: Sequence[RewardSettings],
        environment: EnvironmentSettings | None,
        agent: AgentSettings | None,
        max_prompt_length: int | None,
        seed: int,
        device: torch.device,
        workers: Workers,
        importer: Importer,
    ) -> None:
        self.name, self.train, self.held_out, self.sampling = name, train, held_out, sampling
        self.workers, self.reward_settings, self.importer = workers, rewards, importer
        self._seed, self._eval_seed = seed, environment.eval_seed if environment else None
        self.stop_rules, context_length = stop_rules(codec, sampling.stop), info.context_length or sys.maxsize
        self._prompt_limits = {"data.max_length": max_prompt_length, "the model's context": context_length - 1}
        text_of = partial(answer_text, codec, self.stop_rules)
        own_stop = tuple(sampling.stop) if name else ()  # in a mixture, the sampler knows only those that all share
        self._single_turns = SingleTurns(self._checked, text_of, sampling.max_tokens, context_length, own_stop)
        self.max_episode_tokens = sampling.max_tokens  # that the policy may write
        if environment:
            self.max_episode_tokens = min(environment.max_tokens or 2**63, environment.max_turns * sampling.max_tokens)
        elif agent:
            self.max_episode_tokens = agent.max_turns * sampling.max_tokens

        sources = [examples for examples in (train, held_out) if examples]
        tables = [examples.table for examples in sources]
        columns = [column for column in tables[0].columns if column in tables[-1].columns]
        columns += ["environments"] * bool(environment and environment.use)
        self.function = None  # the user's, which writes the answers in place of the player
        if sampling.rollout:
            if environment or any(examples.has_images for examples in sources):
                raise InputError("rollout_func cannot be combined with tools, environment_factory or images")
            self.function = RolloutFunction(sampling, codec, self.stop_rules, importer)
            columns += self._reward_parameters()  # the function may give the rewards any column
        load = partial(RewardModel, device=device)
        self.rewards = build_rewards(rewards, tables, columns, self.max_episode_tokens, importer, load)
        names, is_shared = set(self.rewards), workers.count > 1
        if environment and environment.use and not isinstance(environment.use, Pool):
            self._add_own_reward(TOTAL_REWARD, EnvironmentReward(environment.on_failure))
        elif agent:
            self._add_own_reward(AGENT_REWARD, AgentReward(agent.on_failure))
        self._optional_reward = AGENT_REWARD if agent and agent.output == "text" else None
        self.reward_weights = torch.tensor([each.weight for each in self.rewards.values()], dtype=torch.float64)
        self.player: Player = self._single_turns
        if environment:
            self.player = EnvironmentRunner(
                environment, sampling, info, codec, text_of, importer, names, is_shared, sources[0]
            )
        elif agent:
            from grouptune.rollouts.agents.player import AgentPlayer  # the web framework is slow to import

            self.player = AgentPlayer(
                agent, sampling.max_tokens, codec, info.family, text_of, importer, names, is_shared
            )
        self._runner = RewardRunner(
            {f"{name}/{key}" if name else key: own for key, own in self.rewards.items()}, is_shared
        )
        self.longest_prompt = max(map(self._check_rows, sources))

    @property
    def has_turns(self) -> bool:
        """Whether the task's answers are conversations."""
        return self.player.has_turns

    @property
    def held_out_rows_at_once(self) -> int:
        """Return how many held-out rows without images to answer together: all, or one batch of conversations."""
        if not self.has_turns:
            return sys.maxsize
        return self.workers.count * max(1, self.sampling.batch_size // self.sampling.eval_group_size)

    def groups(
        self, examples: Examples, rows: Sequence[int], size: int, key: int | str, is_even: bool = False
    ) -> list[GroupSpec]:
        """Give each row's group a seed for its environments, and each episode a key for its random draws."""
        groups, drawn = [], Counter[int]()  # a row that comes twice gets new answers
        for row in rows:
            number = random_key(self._seed, key, row, drawn[row], "seed")
            seed = FIRST_TRAINING_SEED + number % (2**31 - FIRST_TRAINING_SEED)
            if key == HELD_OUT and self._eval_seed is not None:  # evaluation has its own, whatever the recipe's is
                seed = self._eval_seed + row
            keys = (random_key(self._seed, key, row, answer) for answer in range(drawn[row], drawn[row] + size))
            seats = (Seat(number, place, size) if is_even else None for place in range(size))
            groups.append(
                GroupSpec(self, [EpisodeSpec(examples, row, seed, *own) for own in zip(keys, seats, strict=True)])
            )
            drawn[row] += size
        return groups

    def function_answers(self, sampler: Sampler, groups: Sequence[GroupSpec], how: Distribution) -> list[Answer]:
        """Have the user's rollout function write the groups' answers."""
        assert self.function is not None
        prompts = [
            each for group in groups for each in [self._single_turns.prompt(group.episodes)] * len(group.episodes)
        ]
        return self.function.answer(sampler, prompts, how, groups[0].episodes[0].key)

    def score(self, groups: Sequence[GroupSpec], answers: Sequence[Answer], state: TrainerState) -> Rollout:
        """Run the rewards on the answers of some of this task's groups."""
        scores = self._runner.score(answers, state)
        saved = saved_groups([group.row for group in groups], answers, self.rewards, scores.context.columns)
        previews = [replace(preview, task=self.name) for preview in saved]
        return Rollout(answers, scores, previews, [self.workers.rank] * len(groups), self._optional_reward)

    def metrics(self, rollout: Rollout, is_held_out: bool = False) -> Metrics:
        """Summarise a rollout's answers and rewards. Held-out ones also get standard errors and recall by label."""
        return rollout_metrics(rollout, self.rewards, self.has_turns, is_held_out)

    def distribution(self, temperature: float) -> Distribution:
        """Return the way in which tokens are drawn at a temperature."""
        sampling = self.sampling
        return Distribution(temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.repetition_penalty)

    def held_out_answers(self, sampler: Sampler, prompts: Mapping[int, Prompt]) -> dict[int, list[Answer]]:
        """Sample unscored answers to `prompts`, each with the random draws of the held-out row that is its key."""
        size, how, turns = (
            self.sampling.eval_group_size,
            self.distribution(self.sampling.eval_temperature),
            self._single_turns,
        )
        keys = [(row, random_key(self._seed, HELD_OUT, row, number)) for row in prompts for number in range(size)]
        requests = [turns.request(prompts[row], key) for row, key in keys]
        episodes = iter(sample(sampler, requests, how, self.stop_rules, self.sampling.batch_size) if requests else ())
        return {
            row: [Answer(prompt, episode, turns.text_of(episode)) for episode in islice(episodes, size)]
            for row, prompt in prompts.items()
        }

    def _add_own_reward(self, name: str, reward: EnvironmentReward) -> None:
        """Add the reward that an environment or an agent gives to those of the recipe."""
        if name in self.rewards:
            raise InputError(f"a reward is named {name!r}, as the {name}'s own is; rename it")
        self.rewards[name] = reward

    def _check_rows(self, examples: Examples) -> int:
        """Check every row, and return the longest prompt's length. That is 0 if the player writes the prompts."""
        if not self.player.writes_prompts:
            return max((len(self._checked(examples.prompt(row)).tokens) for row in examples.table.indices()), default=0)
        self.player.check_rows(examples)
        return 0

    def _checked(self, prompt: Prompt) -> Prompt:
        """Return the prompt, or raise an error if it is too long or if a reward cannot score its gold boxes."""
        for reward in self.rewards.values():
            reward.check(prompt)
        for name, limit in self._prompt_limits.items():
            if limit and len(prompt.tokens) > limit:
                raise RowError(f"{prompt.place}: the prompt has {len(prompt.tokens)} tokens; {name} allows {limit}")
        return prompt

    def _reward_parameters(self) -> list[str]:
        """Return the names of the parameters of the user's own reward functions."""
        sources = [reward.use for reward in self.reward_settings if callable(reward.use) or ".py:" in reward.use]
        functions = (self.importer.find(source) if isinstance(source, str) else source for source in sources)
        return [name for function in functions for name in inspect.signature(function).parameters]
