"""Supervised fine-tuning: the episodes come from the data, and every trained token counts the same."""

import logging
import math
from collections.abc import Sequence

import torch

from grouptune.data.examples import Examples
from grouptune.episodes import Episode
from grouptune.errors import InputError
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.objectives.losses import token_weights
from grouptune.recipe.settings import Recipe
from grouptune.runlog.state import TrainerState
from grouptune.training.method import Batch, Evaluation, Stopwatch

log = logging.getLogger(__name__)

EVAL_ROWS_AT_ONCE = 256


class Sft:
    vocabulary: int | None = None  # the usual cross-entropy, over the whole head
    temperature = 1.0
    beta = 0.0

    def __init__(
        self, recipe: Recipe, context_length: int | None, train: Examples | None, held_out: Examples | None
    ) -> None:
        self._train, self._held_out = train, held_out
        self._max_length = min(filter(None, (recipe.data.max_length, context_length)), default=None)
        self.longest_episode = 0
        self.rows: Sequence[int] = self._usable_rows(train) if train else []
        self._held_out_rows = self._usable_rows(held_out) if held_out else []

    def collect(
        self, policy: Policy, rows: Sequence[int], state: TrainerState, watch: Stopwatch, tape: Tape | None
    ) -> Batch:
        with watch.stage("data"):
            episodes = self._episodes(self._train, rows)
        lengths = torch.tensor([len(episode.chosen) for episode in episodes])
        return Batch(episodes, token_weights("dapo", lengths, max_tokens=0), None, {})

    @torch.no_grad()
    def evaluate(self, policy: Policy, state: TrainerState, token_budget: int) -> Evaluation:
        policy.model.eval()
        sums, counts = [], []
        for start in range(0, len(self._held_out_rows), EVAL_ROWS_AT_ONCE):
            episodes = self._episodes(self._held_out, self._held_out_rows[start : start + EVAL_ROWS_AT_ONCE])
            for members in policy.micro_batches(episodes, token_budget):
                lengths = [len(episodes[index].chosen) for index in members]
                logprobs = policy.logprobs(policy.lay_out([episodes[index] for index in members]))
                sums += [-part.sum().item() for part in logprobs.cpu().double().split(lengths)]
                counts += lengths
        loss = sum(sums) / sum(counts)
        # The tokens of a row are not independent, so this is the error of a ratio of sums over rows.
        residuals = sum((total - loss * count) ** 2 for total, count in zip(sums, counts, strict=True))
        error = math.sqrt(residuals * len(sums) / (len(sums) - 1)) / sum(counts) if len(sums) > 1 else math.nan
        return Evaluation({"eval_loss": loss, "eval_loss_stderr": error})

    def _episodes(self, examples: Examples | None, rows: Sequence[int]) -> list[Episode]:
        assert examples is not None
        return [episode for row in rows if (episode := examples.supervised(row, self._max_length))]

    def _usable_rows(self, examples: Examples) -> list[int]:
        table, usable, dropped, cut = examples.table, [], [], 0
        for row in range(len(table)):
            episode = examples.supervised(row, None)
            limit = self._max_length or math.inf
            if episode is None or episode.chosen[0] >= limit:
                dropped.append(row)
                continue
            usable.append(row)
            cut += len(episode.tokens) > limit
            self.longest_episode = max(self.longest_episode, int(min(len(episode.tokens), limit)))
        within = f"within {self._max_length} tokens (data.max_length, or the model's context)"
        if not usable:
            raise InputError(f"{table.name}: no row has anything to train on {within}")
        if dropped:
            log.warning(
                f"Dropped {len(dropped)} rows with nothing to train on {within}, "
                f"the first at {table.place(dropped[0])}."
            )
        if cut:
            log.warning(f"{table.name}: {cut} of {len(table)} rows are cut at {self._max_length} tokens.")
        return usable
