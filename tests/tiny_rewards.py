"""Score written answers with a reward as a recipe would name it."""

import math

import tiny

from grouptune.core.episodes import Answer, Prompt
from grouptune.data.sources.table import Table
from grouptune.rewards.registry import build_rewards, reward_names
from grouptune.rewards.runner import RewardRunner
from grouptune.rewards.settings import RewardSettings


def answers(*texts, lead_in="", line=1, content="Q", **row):
    prompt = Prompt(row, f"rows.jsonl, line {line}", content, (5,), lead_in)
    return [Answer(prompt, tiny.episode([5], [6, 7]), text) for text in texts]


def built(use, rows=({},), max_tokens=3, **keys):
    table = Table("rows.jsonl", rows, unit="line", kept=range(len(rows)))
    [reward] = build_rewards([RewardSettings(use=use, **keys)], [table], table.columns, max_tokens).values()
    return reward


def runner_on(rows, use, **keys):
    [name] = reward_names([RewardSettings(use=use, **keys)])
    return RewardRunner({name: built(use, rows, **keys)})


def scores(rewards, batch):
    return [None if math.isnan(value) else value for value in rewards.score(batch).values[:, 0].tolist()]


def score(text, row, use, lead_in="", **keys):
    return scores(runner_on([row], use, **keys), answers(text, lead_in=lead_in, **row))[0]
