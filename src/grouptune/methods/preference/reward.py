"""Train a reward model, which gives a whole text one score that should be higher for the better answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.state import Metrics
from grouptune.data.layouts.preferences import Judged, JudgedExamples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.methods.preference.losses import reward_losses
from grouptune.methods.preference.method import JudgedBatch, JudgedMethod, Pairs, length_pairs
from grouptune.methods.preference.settings import PreferenceSettings
from grouptune.methods.protocol import Setup
from grouptune.models.loading.classifiers import scalar_head
from grouptune.tree.prefix_tree import common_length


@dataclass(frozen=True, kw_only=True)
class RewardBatch(JudgedBatch):
    """Ranked texts, with the Bradley-Terry loss on the scores that the model gives them."""

    row_metrics = ("accuracy",)
    margins: Tensor  # [episodes]: the margin of each one's row
    centring: float

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        """Return the model's score of each episode under "reward", in place of log-probs."""
        features = scorer.features(episodes)
        rewards = scalar_head(scorer.policy.model)(features.values)[features.rows, 0].float()
        return TokenScores(torch.zeros_like(rewards), features.computed, extras={"reward": rewards})

    def loss(self, part: MicroBatch) -> Record:
        pairs, rewards, members = Pairs.of(self, part), part.scores.extras["reward"].cpu().double(), list(part.members)
        chosen, rejected = rewards[pairs.chosen], rewards[pairs.rejected]
        losses = reward_losses(chosen, rejected, self.margins[members][pairs.chosen], self.centring)
        # An answer is counted from the first token at which the pair's two texts differ.
        texts, is_right = [self.episodes[index].tokens for index in members], chosen > rejected
        both = zip(pairs.chosen.tolist(), pairs.rejected.tolist(), strict=True)
        shared = torch.tensor([common_length(texts[better], texts[worse]) for better, worse in both])
        lengths = torch.tensor(list(map(len, texts)))
        return {
            "loss": pairs.row_means(losses) * self.weights[members][pairs.best],
            "accuracy": pairs.row_means(is_right.double()),
            "margin": pairs.row_means(chosen - rejected),
            "mean_reward": rewards,
            "length_pairs": length_pairs(lengths[pairs.chosen] - shared, lengths[pairs.rejected] - shared, is_right),
        }

    def update_metrics(self, record: Record) -> Metrics:
        rewards = record["mean_reward"]
        return super().update_metrics(record) | {"min_reward": rewards.min().item(), "max_reward": rewards.max().item()}


class RewardModelling(JudgedMethod):
    """Train a classifier with one output to score the better answer of each pair higher."""

    def __init__(self, setup: Setup[JudgedExamples], settings: PreferenceSettings) -> None:
        super().__init__(setup)
        self._settings = settings

    def _batch(self, engine: TokenEngine, rows: Sequence[Judged]) -> RewardBatch:
        margins = torch.tensor([row.margin for row in rows for _ in row.episodes], dtype=torch.float64)
        return RewardBatch(**self._fields(rows), margins=margins, centring=self._settings.center_rewards)
