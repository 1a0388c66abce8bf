"""Sample a group of answers for each row, on all workers, and score the answers with the rewards."""

import inspect
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from grouptune.core.episodes import Answer, Prompt
from grouptune.core.errors import InputError, RowError
from grouptune.core.state import Metrics, TrainerState
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.parallel.workers import Workers
from grouptune.engine.sampling.completions import Request
from grouptune.engine.sampling.draws import Distribution, random_key
from grouptune.engine.sampling.protocol import Sampler, sample
from grouptune.engine.stopwatch import Stopwatch
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.models.reward_model import RewardModel
from grouptune.rewards.registry import build_rewards
from grouptune.rewards.runner import RewardRunner
from grouptune.rewards.settings import RewardSettings
from grouptune.rollouts.custom import RolloutFunction, rescored
from grouptune.rollouts.environments.pool import Pool
from grouptune.rollouts.environments.protocol import FIRST_TRAINING_SEED, TOTAL_REWARD, EnvironmentReward
from grouptune.rollouts.environments.runner import EnvironmentRunner
from grouptune.rollouts.environments.settings import EnvironmentSettings
from grouptune.rollouts.environments.turns import EpisodeSpec
from grouptune.rollouts.groups import Rollout, joined
from grouptune.rollouts.metrics import rollout_metrics
from grouptune.rollouts.previews import saved_groups
from grouptune.rollouts.settings import SamplingSettings
from grouptune.rollouts.text import answer_text, stop_rules
from grouptune.usercode.calling import Importer

IMAGE_ROWS_AT_ONCE = 16  # in evaluation: a row of a `datasets` image column holds its decoded picture
HELD_OUT = "eval"  # the random key of every evaluation, so that evaluations are comparable


class Rollouts:
    """Owns a run's rewards and environment, and turns rows into scored groups of answers.

    `run` answers training rows and `evaluate` held-out ones. The constructor checks every row against the rewards.
    """

    def __init__(
        self,
        train: Examples | None,
        held_out: Examples | None,
        *,
        codec: Codec,
        info: ModelInfo,
        sampling: SamplingSettings,
        rewards: Sequence[RewardSettings],
        environment: EnvironmentSettings | None,
        max_prompt_length: int | None,
        seed: int,
        device: torch.device,
        workers: Workers,
    ) -> None:
        self.train, self.held_out, self.sampling, self.environment = train, held_out, sampling, environment
        self.workers, self.reward_settings, self.importer = workers, rewards, Importer()
        self._seed, self._context_length = seed, info.context_length or sys.maxsize
        self._stop_rules = stop_rules(codec, sampling.stop)
        self._text = partial(answer_text, codec, self._stop_rules)
        self.max_episode_tokens = sampling.max_tokens  # that the policy may write
        if environment:
            self.max_episode_tokens = min(environment.max_tokens or 2**63, environment.max_turns * sampling.max_tokens)

        sources = [examples for examples in (train, held_out) if examples]
        has_own_code = bool(environment and environment.use)
        tables = [examples.table for examples in sources]
        columns = [column for column in tables[0].columns if column in tables[-1].columns]
        columns += ["environments"] * has_own_code
        self._function = None
        if sampling.rollout:
            if environment or any(examples.has_images for examples in sources):
                raise InputError("rollout_func cannot be combined with tools, environment_factory or images")
            self._function = RolloutFunction(sampling, codec, self._stop_rules, self.importer)
            columns += self._reward_parameters()  # the function may give the rewards any column
        load = partial(RewardModel, device=device)
        self.rewards = build_rewards(rewards, tables, columns, self.max_episode_tokens, self.importer, load)
        if environment and environment.use and not isinstance(environment.use, Pool):
            if TOTAL_REWARD in self.rewards:
                raise InputError(f"a reward is named {TOTAL_REWARD!r}, as the environment's own is; rename it")
            self.rewards[TOTAL_REWARD] = EnvironmentReward(environment.on_failure)
        self.reward_weights = torch.tensor([each.weight for each in self.rewards.values()], dtype=torch.float64)
        names, is_shared = self.rewards.keys() - {TOTAL_REWARD}, workers.count > 1
        self._environment_runner = environment and EnvironmentRunner(
            environment, sampling, info, codec, self._text, self.importer, names, is_shared, sources[0]
        )
        self._runner = RewardRunner(self.rewards, is_shared)
        self._prompt_limits = {"data.max_length": max_prompt_length, "the model's context": self._context_length - 1}
        self.longest_prompt = max(self._check_rows(examples, has_own_code) for examples in sources)

    @property
    def held_out_rows_at_once(self) -> int:
        """Return how many held-out rows without images to answer together: all, or one batch with an environment."""
        if not self.environment:
            return sys.maxsize
        return self.workers.count * max(1, self.sampling.batch_size // self.sampling.eval_group_size)

    def run(
        self,
        engine: TokenEngine,
        rows: Sequence[int],
        state: TrainerState,
        watch: Stopwatch,
        key: int | str,
        temperature: float,
    ) -> Rollout:
        """Sample and score a group for each training row. `key`, such as the step, seeds the random draws."""
        assert self.train is not None
        groups = self._specs(self.train, rows, self.sampling.group_size, key)
        return self._on_all_workers(engine, groups, state, watch, temperature, for_update=True)

    def evaluate(
        self,
        engine: TokenEngine,
        rows: Sequence[int],
        state: TrainerState,
        examples: Examples | None = None,
        key: int | str = HELD_OUT,
    ) -> Rollout:
        """Answer and score held-out rows, or rows of `examples`, with the sampling settings of evaluation."""
        examples, sampling = examples or self.held_out, self.sampling
        assert examples is not None
        groups, watch = self._specs(examples, rows, sampling.eval_group_size, key), Stopwatch(engine.backend)
        return self._on_all_workers(engine, groups, state, watch, sampling.eval_temperature, for_update=False)

    def metrics(self, rollout: Rollout, is_held_out: bool = False) -> Metrics:
        """Summarise a rollout's answers and rewards. Held-out ones also get standard errors and recall by label."""
        return rollout_metrics(rollout, self.rewards, bool(self.environment), is_held_out)

    def held_out_answers(self, sampler: Sampler, prompts: Mapping[int, Prompt]) -> dict[int, list[Answer]]:
        """Sample unscored answers to `prompts`, each with the random draws of the held-out row that is its key."""
        size, how = self.sampling.eval_group_size, self._distribution(self.sampling.eval_temperature)
        keyed = [(prompts[row], random_key(self._seed, HELD_OUT, row, n)) for row in prompts for n in range(size)]
        answers = self._answer(sampler, keyed, how) if keyed else []
        return {row: answers[place * size : (place + 1) * size] for place, row in enumerate(prompts)}

    def _check_rows(self, examples: Examples, has_own_code: bool) -> int:
        """Check every row, and return the longest prompt's length. That is 0 if an environment writes the prompts."""
        if not has_own_code:
            return max((len(self._checked(examples.prompt(row)).tokens) for row in examples.table.indices()), default=0)
        for row in examples.table.indices():
            examples.check(row)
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

    def _distribution(self, temperature: float) -> Distribution:
        sampling = self.sampling
        return Distribution(temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.repetition_penalty)

    def _specs(self, examples: Examples, rows: Sequence[int], size: int, key: int | str) -> list[list[EpisodeSpec]]:
        """Give each row's group a seed for its environments, and each episode a key for its random draws."""
        groups, drawn = [], Counter[int]()  # a row that comes twice gets new answers
        for row in rows:
            number = random_key(self._seed, key, row, drawn[row], "seed")
            seed = FIRST_TRAINING_SEED + number % (2**31 - FIRST_TRAINING_SEED)
            if key == HELD_OUT and self.environment:  # evaluation has seeds of its own, whatever the recipe's is
                seed = self.environment.eval_seed + row
            keys = (random_key(self._seed, key, row, answer) for answer in range(drawn[row], drawn[row] + size))
            groups.append([EpisodeSpec(examples, row, seed, own) for own in keys])
            drawn[row] += size
        return groups

    def _on_all_workers(
        self,
        engine: TokenEngine,
        groups: Sequence[Sequence[EpisodeSpec]],
        state: TrainerState,
        watch: Stopwatch,
        temperature: float,
        for_update: bool,
    ) -> Rollout:
        """Divide the groups among the workers, and give every worker the whole result."""

        def score(own: Sequence[Sequence[EpisodeSpec]]) -> Rollout:
            with watch.stage("sample"):
                answers = self._sample(sampler, own, self._distribution(temperature))
            with watch.stage("reward"):
                scores = self._runner.score(answers, state)
            previews = saved_groups([group[0].row for group in own], answers, self.rewards, scores.context.columns)
            return Rollout(answers, scores, previews, [self.workers.rank] * len(own))

        with engine.sampling() as sampler:
            if self.workers.count == 1:
                rollout = score(groups)
            else:
                owners = self.workers.assign_ranks([self._cost(group) for group in groups])
                own = [group for group, owner in zip(groups, owners, strict=True) if owner == self.workers.rank]
                kept: list[Rollout] = []  # this worker's own part, with its pictures

                def share() -> list[Rollout]:
                    kept.extend([score(own)] if own else [])
                    return [part.without_pictures() for part in kept]

                shares = self.workers.run_on_all(share)
                shares[self.workers.rank] = kept
                places = sorted(range(len(groups)), key=owners.__getitem__)
                rollout = joined([part for parts in shares for part in parts], places)
        if not self._function:
            return rollout
        with watch.stage("sample"):
            return replace(rollout, answers=rescored(engine, rollout.answers, temperature or 1.0, for_update))

    def _cost(self, group: Sequence[EpisodeSpec]) -> int:
        """Estimate a group's tokens, for balancing workers. The prompt counts only if it is cheap to build."""
        examples, row = group[0].examples, group[0].row
        is_known = not self.environment and not examples.has_images
        return len(group) * self.sampling.max_tokens + (len(examples.prompt(row).tokens) if is_known else 0)

    def _sample(self, sampler: Sampler, groups: Sequence[Sequence[EpisodeSpec]], how: Distribution) -> list[Answer]:
        """Write the groups' answers: as conversations, with the user's rollout function, or as single turns."""
        if self._environment_runner:
            size = self.sampling.batch_size
            generate = partial(sampler.generate, how=how, rules=self._stop_rules, batch_size=size)
            return self._environment_runner.play(groups, size, generate)
        prompts = [self._checked(group[0].examples.prompt(group[0].row)) for group in groups]  # a generated row is new
        keyed = [(prompt, spec.key) for prompt, group in zip(prompts, groups, strict=True) for spec in group]
        if self._function:
            return self._function.answer(sampler, [prompt for prompt, _ in keyed], how, groups[0][0].key)
        return self._answer(sampler, keyed, how)

    def _answer(self, sampler: Sampler, keyed: Sequence[tuple[Prompt, int]], how: Distribution) -> list[Answer]:
        """Sample one answer for each pair of a prompt and a random key."""
        most, context = self.sampling.max_tokens, self._context_length
        requests = [Request(p.tokens, min(most, context - len(p.tokens)), key, p.images) for p, key in keyed]
        episodes = sample(sampler, requests, how, self._stop_rules, self.sampling.batch_size)
        return [Answer(p, episode, self._text(episode)) for (p, _), episode in zip(keyed, episodes, strict=True)]
