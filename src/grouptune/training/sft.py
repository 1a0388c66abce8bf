"""Supervised fine-tuning: the episodes come from the data, and every trained token counts the same."""

import logging
import math
from collections.abc import Iterator, Sequence

import torch

from grouptune.data.supervised import SupervisedExamples, pack
from grouptune.episodes import Episode
from grouptune.errors import InputError
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.objectives.losses import Objective, token_weights
from grouptune.recipe.settings import Recipe
from grouptune.runlog.state import TrainerState
from grouptune.training.method import IMAGE_ROWS_AT_ONCE, Batch, Evaluation, Stopwatch

log = logging.getLogger(__name__)

EVAL_ROWS_AT_ONCE = 256


class Sft:
    vocabulary: int | None = None  # the usual cross-entropy, over the whole head
    temperature = 1.0
    objective = Objective()  # for its beta of 0
    updates = 1

    def __init__(
        self,
        recipe: Recipe,
        context_length: int | None,
        train: SupervisedExamples | None,
        held_out: SupervisedExamples | None,
    ) -> None:
        self._train, self._held_out, self._diagnostics = train, held_out, recipe.run.diagnostics
        self._max_length = min(filter(None, (recipe.data.max_length, context_length)), default=None)
        lengths = self._usable_rows(train) if train else {}
        held_out_lengths = self._usable_rows(held_out) if held_out else {}
        self._held_out_rows = list(held_out_lengths)
        self.longest_episode = max([*lengths.values(), *held_out_lengths.values()])
        self.rows: Sequence[int] = list(lengths)
        # There is never any padding, so a pack only decides which rows share a step.
        self._packs: list[list[int]] | None = None
        if recipe.data.packing and recipe.data.max_length:
            packs = pack(list(lengths.values()), recipe.data.max_length)
            self._packs = [[self.rows[index] for index in members] for members in packs]
            self.rows = range(len(packs))

    def collect(
        self, policy: Policy, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch, tape: Tape | None
    ) -> list[Batch]:
        assert self._train is not None
        rows = next(draws)
        if self._packs:
            rows = [row for number in rows for row in self._packs[number]]
        with watch.stage("data"):
            episodes = [episode for row in rows for episode in self._train.episodes(row, self._max_length)]
        lengths = torch.tensor([len(episode.chosen) for episode in episodes])
        return [Batch(episodes, token_weights("dapo", lengths, max_tokens=0), None)]

    @torch.no_grad()
    def evaluate(self, policy: Policy, state: TrainerState, token_budget: int, most: int | None = None) -> Evaluation:
        assert self._held_out is not None
        policy.model.eval()
        held_out = self._held_out_rows[:most]
        sums, counts = dict.fromkeys(held_out, 0.0), dict.fromkeys(held_out, 0)
        entropy = hits = 0.0
        at_once = IMAGE_ROWS_AT_ONCE if self._held_out.has_images else EVAL_ROWS_AT_ONCE
        for start in range(0, len(held_out), at_once):
            owned: list[tuple[int, Episode]] = [
                (row, episode)
                for row in held_out[start : start + at_once]
                for episode in self._held_out.episodes(row, self._max_length)
            ]
            for members in policy.micro_batches([episode for _, episode in owned], token_budget):
                episodes = [owned[index][1] for index in members]
                layout = policy.lay_out(episodes)
                features = policy.predicting_features(layout)
                logprobs = policy.head.logprobs(features, layout.rows, layout.targets, 1.0).cpu().double()
                if self._diagnostics:
                    entropies, likeliest = policy.head.describe(features, 1.0)
                    entropy += entropies[layout.rows].sum().item()
                    hits += (likeliest[layout.rows] == layout.targets).sum().item()
                for index, part in zip(members, logprobs.split([len(e.chosen) for e in episodes]), strict=True):
                    sums[owned[index][0]] -= part.sum().item()
                    counts[owned[index][0]] += len(part)
        rows, tokens = len(sums), sum(counts.values())
        loss = sum(sums.values()) / tokens
        # The tokens of a row are not independent, so this is the error of a ratio of sums over rows.
        residuals = sum((sums[row] - loss * counts[row]) ** 2 for row in sums)
        error = math.sqrt(residuals * rows / (rows - 1)) / tokens if rows > 1 else math.nan
        more = {"entropy": entropy / tokens, "mean_token_accuracy": hits / tokens} if self._diagnostics else {}
        return Evaluation({"loss": loss, "loss_stderr": error, **more}, rows)

    def _usable_rows(self, examples: SupervisedExamples) -> dict[int, int]:
        """With their lengths."""
        table, limit = examples.table, self._max_length or math.inf
        usable, dropped, cut = {}, [], 0
        for row in range(len(table)):
            lengths = [len(episode.tokens) for episode in examples.episodes(row)]
            if max(lengths, default=0) > limit and not examples.episodes(row, self._max_length):
                lengths = []
            if lengths:
                usable[row] = int(min(max(lengths), limit))
                cut += max(lengths) > limit
            else:
                dropped.append(row)
        within = f"within {self._max_length} tokens (data.max_length, or the model's context)"
        if not usable:
            raise InputError(f"{table.name}: no row has anything to train on {within}")
        if dropped:
            first = table.place(dropped[0])
            log.warning(f"Dropped {len(dropped)} rows with nothing to train on {within}, the first at {first}.")
        if cut:
            log.warning(f"{table.name}: {cut} of {len(table)} rows are cut at {self._max_length} tokens.")
        return usable
