"""Rows -> groups of sampled answers with their rewards."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grouptune.data.codec import Codec
from grouptune.data.examples import Examples
from grouptune.envs.arena import Arena
from grouptune.envs.pool import Pool
from grouptune.envs.protocol import FIRST_TRAINING_SEED, WHOLE
from grouptune.envs.turns import Start
from grouptune.episodes import Answer, Episode, Stop
from grouptune.errors import InputError
from grouptune.model.loading import ModelInfo
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.objectives.advantages import weighted_total
from grouptune.recipe.settings import Recipe
from grouptune.rewards.protocol import Context
from grouptune.rewards.registry import build_rewards
from grouptune.rewards.runner import RewardRunner, Scores
from grouptune.runlog.samples import SHOWN_GROUPS, SavedGroup
from grouptune.runlog.state import TrainerState
from grouptune.sampling.draft import Request, StopRules
from grouptune.sampling.draw import Distribution, random_key
from grouptune.sampling.sampler import sample, sample_turns
from grouptune.training.method import Stopwatch
from grouptune.training.previews import saved_groups
from grouptune.training.row_checks import longest_prompt
from grouptune.usercode import Importer


@dataclass(frozen=True)
class Group:
    episodes: Sequence[Episode]
    rewards: Tensor  # [answers, functions]; all NaN for an answer on which one of them raised
    saved: SavedGroup


@dataclass(frozen=True)
class Rollout:
    groups: Sequence[Group]
    answers: Sequence[Answer]
    scores: Scores
    totals: Tensor  # [groups, answers]


def joined(parts: Iterable[Rollout]) -> Rollout:
    """For evaluation. It lets go of each part's pictures and environments before it asks for the next."""
    groups: list[Group] = []
    answers, scores, totals, context = [], [], [], Context()
    for part in parts:
        for group in part.groups:
            saved = group.saved if len(groups) < SHOWN_GROUPS else replace(group.saved, images=[])
            groups.append(Group((), group.rewards, saved))
        for answer in part.answers:
            row = {name: value for name, value in answer.prompt.row.items() if isinstance(value, str | int | float)}
            prompt, episode = replace(answer.prompt, row=row, images=()), replace(answer.episode, images=())
            conversation = answer.conversation and replace(answer.conversation, environment=None)
            answers.append(Answer(prompt, episode, answer.text, conversation))
        for name, values in part.scores.context.metrics.items():
            context.metrics.setdefault(name, []).extend(values)
        scores.append(part.scores)
        totals.append(part.totals)
    merged = Scores(torch.cat([own.values for own in scores]), torch.cat([own.failed for own in scores]), context)
    return Rollout(groups, answers, merged, torch.cat(totals))


class Rollouts:
    def __init__(self, recipe: Recipe, codec: Codec, info: ModelInfo, sources: Sequence[Examples]) -> None:
        self._recipe, self._codec, self._context_length = recipe, codec, info.context_length
        self._stop_rules = StopRules(codec.stop_ids, [*recipe.sampling.stop, *codec.stop_strings], codec.decode)
        tables, importer, environment = [examples.table for examples in sources], Importer(), recipe.environment
        columns = [column for column in tables[0].columns if column in tables[-1].columns]
        columns += ["environments"] * bool(environment and environment.use)
        self.rewards = build_rewards(recipe.rewards, tables, columns, recipe.most_tokens, importer)
        weights = [reward.weight for reward in recipe.rewards]
        if environment and environment.use and not isinstance(environment.use, Pool):
            if WHOLE in self.rewards:
                raise InputError(f"a reward is named {WHOLE!r}, as the environment's own is; give it another name")
            self.rewards[WHOLE], weights = _earned, [*weights, 1.0]
        self.reward_weights = torch.tensor(weights, dtype=torch.float64)
        names = self.rewards.keys() - {WHOLE}
        self._arena = environment and Arena(environment, recipe.sampling, info, codec, self._text, importer, names)
        self._runner = RewardRunner(self.rewards)
        self.longest_prompt = max(longest_prompt(rows, recipe, self.rewards, info.context_length) for rows in sources)

    def run(
        self,
        policy: Policy,
        examples: Examples,
        rows: Sequence[int],
        state: TrainerState,
        watch: Stopwatch,
        *,
        size: int,
        temperature: float,
        key: int | str,
        tape: Tape | None = None,
    ) -> Rollout:
        sampling = self._recipe.sampling
        how = Distribution(temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        drawn: Counter[int] = Counter()  # a row that comes twice gets new answers
        groups = []
        for row in rows:
            seed = self._seed(key, row, drawn[row])
            numbers = range(drawn[row], drawn[row] + size)
            groups.append([Start(examples, row, seed, random_key(self._recipe.seed, key, row, n)) for n in numbers])
            drawn[row] += size
        with watch.stage("sample"):
            if self._arena:
                options = how, self._stop_rules, sampling.batch_size, tape
                answers = self._arena.play(groups, lambda feed: sample_turns(policy, feed, *options))
            else:
                answers = self._one_turn(policy, groups, how, tape)
        with watch.stage("reward"):
            scores = self._runner.score(answers, state)

        totals = weighted_total(scores.usable, self.reward_weights)
        saved = saved_groups(rows, answers, self.rewards, scores, totals)
        episodes = [
            [answer.episode for answer in answers[start : start + size]] for start in range(0, len(answers), size)
        ]
        parts = zip(episodes, scores.usable.split(size), saved, strict=True)
        return Rollout([Group(*part) for part in parts], answers, scores, totals.view(len(rows), size))

    def _seed(self, key: int | str, row: int, earlier: int) -> int:
        """For a group's environments. Evaluation has seeds of its own, whatever the recipe's is."""
        if key == "eval" and self._recipe.environment:
            return self._recipe.environment.eval_seed + row
        return FIRST_TRAINING_SEED + random_key(self._recipe.seed, key, row, earlier, "seed") % (
            2**31 - FIRST_TRAINING_SEED
        )

    def _one_turn(
        self, policy: Policy, groups: Sequence[Sequence[Start]], how: Distribution, tape: Tape | None
    ) -> list[Answer]:
        sampling, prompts, requests = self._recipe.sampling, [], []
        for group in groups:
            prompt = group[0].examples.prompt(group[0].row)
            room = self._context_length - len(prompt.tokens) if self._context_length else sampling.max_tokens
            prompts += [prompt] * len(group)
            requests += [Request(prompt.tokens, min(sampling.max_tokens, room), s.key, prompt.images) for s in group]
        episodes = sample(policy, requests, how, self._stop_rules, sampling.batch_size, tape)
        return [Answer(prompt, episode, self._text(episode)) for prompt, episode in zip(prompts, episodes, strict=True)]

    def _text(self, turn: Episode) -> str:
        text = self._codec.decode(turn.chosen_tokens)
        if turn.stop is Stop.STRING:  # the last token may run on past the string
            stops = [stop for stop in self._stop_rules.strings if stop in text]
            text = text[: min((text.index(stop) + len(stop) for stop in stops), default=None)]
            for turn_end in self._codec.stop_strings:
                text = text.removesuffix(turn_end)
        return text


def _earned(answers: Sequence[Answer], context: Context) -> list[float]:
    """The reward that an environment gave."""
    return [math.fsum(answer.conversation.parts.values()) for answer in answers if answer.conversation]
