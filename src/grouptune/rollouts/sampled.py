"""Rows -> groups of sampled answers with their rewards."""

import copy
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from grouptune.backends.budget import Budget
from grouptune.backends.choice import choose_device
from grouptune.core.episodes import Answer, Episode, Prompt, Stop
from grouptune.core.errors import InputError
from grouptune.core.state import TrainerState
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution, random_key
from grouptune.engine.sampling.protocol import Sampler, sample
from grouptune.methods.protocol import Ranks, Stopwatch
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.models.reward_model import RewardModel
from grouptune.recipe.settings import Recipe
from grouptune.rewards.registry import build_rewards
from grouptune.rewards.runner import RewardRunner
from grouptune.rollouts.custom import read_rollouts
from grouptune.rollouts.environments.pool import Pool
from grouptune.rollouts.environments.protocol import FIRST_TRAINING_SEED, TOTAL_REWARD, EnvironmentReward
from grouptune.rollouts.environments.runner import EnvironmentRunner
from grouptune.rollouts.environments.turns import EpisodeSpec
from grouptune.rollouts.groups import Group, Rollout, joined
from grouptune.rollouts.previews import saved_groups
from grouptune.rollouts.row_checks import check_prompt, longest_prompt
from grouptune.usercode.calling import Importer


class Rollouts:
    def __init__(
        self, recipe: Recipe, codec: Codec, info: ModelInfo, sources: Sequence[Examples], workers: Ranks
    ) -> None:
        self._workers, self._at_once = workers, Budget(recipe.sampling.batch_size, "{:,} answers at a time")
        self._recipe, self._codec, self._context_length = recipe, codec, info.context_length
        self._stop_rules = StopRules(codec.stop_ids, [*recipe.sampling.stop, *codec.stop_strings], codec.decode)
        tables, importer, environment = [examples.table for examples in sources], Importer(), recipe.environment
        self.importer = importer
        columns = [column for column in tables[0].columns if column in tables[-1].columns]
        columns += ["environments"] * bool(environment and environment.use)
        if recipe.extras.rollout:  # it may give the rewards any column
            functions = [reward.use for reward in recipe.rewards if callable(reward.use)]
            columns += [name for function in functions for name in inspect.signature(function).parameters]
            if environment or any(examples.has_images for examples in sources):
                raise InputError("rollout_func cannot be combined with tools, environment_factory or images")
        load = partial(RewardModel.load, device=choose_device(recipe.model.device))
        self.rewards = build_rewards(recipe.rewards, tables, columns, recipe.max_episode_tokens, importer, load)
        if environment and environment.use and not isinstance(environment.use, Pool):
            if TOTAL_REWARD in self.rewards:
                raise InputError(
                    f"a reward is named {TOTAL_REWARD!r}, as the environment's own is; give it another name"
                )
            self.rewards[TOTAL_REWARD] = EnvironmentReward(environment.on_failure)
        self.reward_weights = torch.tensor([each.weight for each in self.rewards.values()], dtype=torch.float64)
        names = self.rewards.keys() - {TOTAL_REWARD}
        self._environment_runner = environment and EnvironmentRunner(
            environment, recipe.sampling, info, codec, self._text, importer, names, workers.count > 1
        )
        self._runner = RewardRunner(self.rewards, workers.count > 1)
        self.longest_prompt = max(longest_prompt(rows, recipe, self.rewards, info.context_length) for rows in sources)

    def run(
        self,
        sampler: Sampler,
        examples: Examples,
        rows: Sequence[int],
        state: TrainerState,
        watch: Stopwatch,
        *,
        size: int,
        temperature: float,
        key: int | str,
    ) -> Rollout:
        """Sample and reward `size` answers to each row. `key` names the occasion, and decides the random draws."""
        sampling, how = self._recipe.sampling, self._distribution(temperature)
        drawn: Counter[int] = Counter()  # a row that comes twice gets new answers
        groups = []
        for row in rows:
            seed = self._seed(key, row, drawn[row])
            numbers = range(drawn[row], drawn[row] + size)
            groups.append(
                [EpisodeSpec(examples, row, seed, random_key(self._recipe.seed, key, row, n)) for n in numbers]
            )
            drawn[row] += size
        workers = self._workers
        if workers.count == 1:
            return self._run(sampler, groups, state, watch, how)

        is_known = not self._environment_runner and not examples.has_images  # without a reset, or reading every picture
        owners = workers.assign_ranks(
            [size * sampling.max_tokens + (is_known and len(examples.prompt(r).tokens)) for r in rows]
        )
        own = [group for group, owner in zip(groups, owners, strict=True) if owner == workers.rank]
        kept: list[Rollout] = []

        def sample_own() -> Rollout | None:
            kept.extend([self._run(sampler, own, state, watch, how)] if own else [])
            return kept[0].for_other_ranks() if kept else None

        parts = [
            kept[0] if rank == workers.rank else part
            for rank, part in enumerate(workers.run_on_all(sample_own))
            if part
        ]
        return joined(parts, sorted(range(len(rows)), key=owners.__getitem__))

    def held_out_answers(self, sampler: Sampler, prompts: Mapping[int, Prompt]) -> dict[int, list[Answer]]:
        """Unscored answers to prompts that stand in for held-out rows, with the random draws of those rows."""
        sampling = self._recipe.sampling
        size, how = sampling.eval_group_size, self._distribution(sampling.eval_temperature)
        keyed = [(prompts[row], random_key(self._recipe.seed, "eval", row, n)) for row in prompts for n in range(size)]
        answers = self._at_once.fit(sampler.backend, partial(self._answer, sampler, keyed, how)) if keyed else []
        return {row: answers[place * size : (place + 1) * size] for place, row in enumerate(prompts)}

    def _distribution(self, temperature: float) -> Distribution:
        sampling, penalty = self._recipe.sampling, self._recipe.extras.repetition_penalty
        return Distribution(temperature, sampling.top_k, sampling.top_p, sampling.min_p, penalty)

    def _run(
        self,
        sampler: Sampler,
        groups: Sequence[Sequence[EpisodeSpec]],
        state: TrainerState,
        watch: Stopwatch,
        how: Distribution,
    ) -> Rollout:
        def write(at_once: int) -> list[Answer]:
            if not self._environment_runner:
                return self._one_turn(sampler, groups, how, at_once)
            return self._environment_runner.play(
                groups, at_once, lambda feed: sampler.generate(feed, how, self._stop_rules, at_once)
            )

        rows, size = [group[0].row for group in groups], len(groups[0])
        with watch.stage("sample"):
            is_own = self._recipe.extras.rollout is not None
            answers = self._own_answers(sampler, groups, how) if is_own else self._at_once.fit(sampler.backend, write)
        with watch.stage("reward"):
            scores = self._runner.score(answers, state)

        totals = scores.totals
        saved = saved_groups(rows, answers, self.rewards, scores, totals)
        episodes = [
            [answer.episode for answer in answers[start : start + size]] for start in range(0, len(answers), size)
        ]
        parts = zip(episodes, scores.usable.split(size), saved, strict=True)
        return Rollout(
            [Group(*part, self._workers.rank) for part in parts], answers, scores, totals.view(len(rows), size)
        )

    def _seed(self, key: int | str, row: int, earlier: int) -> int:
        """For a group's environments. Evaluation has seeds of its own, whatever the recipe's is."""
        if key == "eval" and self._recipe.environment:
            return self._recipe.environment.eval_seed + row
        return FIRST_TRAINING_SEED + random_key(self._recipe.seed, key, row, earlier, "seed") % (
            2**31 - FIRST_TRAINING_SEED
        )

    def _one_turn(
        self, sampler: Sampler, groups: Sequence[Sequence[EpisodeSpec]], how: Distribution, at_once: int
    ) -> list[Answer]:
        keyed = []
        for group in groups:
            prompt = group[0].examples.prompt(group[0].row)
            check_prompt(prompt, self._recipe, self.rewards, self._context_length)  # a generated row may be new
            keyed += [(prompt, spec.key) for spec in group]
        return self._answer(sampler, keyed, how, at_once)

    def _answer(
        self, sampler: Sampler, keyed: Sequence[tuple[Prompt, int]], how: Distribution, at_once: int
    ) -> list[Answer]:
        """An answer to each prompt, with the random draws of the key beside it."""
        most, context = self._recipe.sampling.max_tokens, self._context_length or sys.maxsize
        requests = [Request(p.tokens, min(most, context - len(p.tokens)), key, p.images) for p, key in keyed]
        episodes = sample(sampler, requests, how, self._stop_rules, at_once)
        return [Answer(p, episode, self._text(episode)) for (p, _), episode in zip(keyed, episodes, strict=True)]

    def _own_answers(
        self, sampler: Sampler, groups: Sequence[Sequence[EpisodeSpec]], how: Distribution
    ) -> list[Answer]:
        """Those of the script's own function, which gets each prompt once for each answer."""
        function, sampling, numbers = self._recipe.extras.rollout, self._recipe.sampling, itertools.count()
        assert function is not None

        def write(prompts: Sequence[Sequence[int]], changes: Mapping[str, Any]) -> list[Episode]:
            own, context = dict(changes), self._context_length or sys.maxsize
            most, stops = own.pop("max_tokens", sampling.max_tokens), own.pop("stop", self._stop_rules.strings)
            if (longest := max(map(len, prompts), default=0)) >= context:
                raise InputError(f"rollout_func: a prompt of {longest} tokens fills the model's context")
            keys = (random_key(groups[0][0].key, number) for number in numbers)
            requests = [Request(tuple(ids), min(most, context - len(ids)), next(keys)) for ids in prompts]
            rules = replace(self._stop_rules, strings=[stops] if isinstance(stops, str) else stops)
            return self._at_once.fit(
                sampler.backend, lambda size: sample(sampler, requests, replace(how, **own), rules, size)
            )

        prompts = [group[0].examples.prompt(group[0].row) for group in groups for _ in group]
        output = function([copy.deepcopy(prompt.content) for prompt in prompts], write)
        found = read_rollouts(output, prompts, self._codec.stop_ids, len(self._codec.tokenizer), self._context_length)
        return [
            Answer(prompt, episode, self._codec.decode(episode.tokens[episode.loss_positions[0] :]))
            for prompt, episode in found
        ]

    def _text(self, turn: Episode) -> str:
        text = self._codec.decode(turn.loss_tokens)
        if turn.stop is Stop.STRING:  # the last token may run on past the string
            stops = [stop for stop in self._stop_rules.strings if stop in text]
            text = text[: min((text.index(stop) + len(stop) for stop in stops), default=None)]
            for turn_end in self._codec.stop_strings:
                text = text.removesuffix(turn_end)
        return text.removesuffix(self._codec.turn_ends.before_stop)
