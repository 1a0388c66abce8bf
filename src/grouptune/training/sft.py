"""Supervised fine-tuning: the episodes come from the data, and every trained token counts the same."""

import logging
import math
from array import array
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from grouptune import interrupts
from grouptune.data.supervised import SupervisedExamples, pack
from grouptune.episodes import Episode
from grouptune.errors import InputError
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.objectives.losses import Objective, token_weights
from grouptune.recipe.settings import Recipe
from grouptune.runlog.state import TrainerState
from grouptune.training.budget import Budget
from grouptune.training.division import FILLER, own_micro_batches
from grouptune.training.gradients import score
from grouptune.training.method import IMAGE_ROWS_AT_ONCE, Batch, Evaluation, Stopwatch
from grouptune.training.workers import Workers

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
        workers: Workers,
    ) -> None:
        self._workers = workers
        self._train, self._held_out, self._diagnostics = train, held_out, recipe.run.diagnostics
        self._max_length = min(filter(None, (recipe.data.max_length, context_length)), default=None)
        self.rows, lengths = self._usable_rows(train) if train else ((), ())
        self._held_out_rows, held_out_lengths = self._usable_rows(held_out) if held_out else ((), ())
        self.longest_episode = max(max(lengths, default=0), max(held_out_lengths, default=0))
        # There is never any padding, so a pack only decides which rows share a step.
        self._packs: list[list[int]] | None = None
        if recipe.data.packing and recipe.data.max_length:
            packs = pack(lengths, recipe.data.max_length)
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
    def evaluate(self, policy: Policy, state: TrainerState, budget: Budget, most: int | None = None) -> Evaluation:
        assert self._held_out is not None
        policy.model.eval()
        held_out, workers = self._held_out_rows[:most], self._workers
        totals = np.zeros((len(held_out), 4))  # for each row: loss, tokens, entropy and hits
        at_once = workers.count * (IMAGE_ROWS_AT_ONCE if self._held_out.has_images else EVAL_ROWS_AT_ONCE)
        for start in range(0, len(held_out), at_once):
            owned = [
                (place, episode)
                for place, row in enumerate(held_out[start : start + at_once], start)
                for episode in self._held_out.episodes(row, self._max_length)
            ]
            work = partial(self._own_totals, policy, [episode for _, episode in owned])
            shares = workers.gather(work(budget.size)) if policy.shards else workers.each(partial(budget.fit, work))
            np.add.at(totals, [place for place, _ in owned], sum(shares))
            workers.each(interrupts.check)
        (sums, counts, entropies, hits), rows = totals.T, len(held_out)
        tokens = float(counts.sum())
        loss = float(sums.sum()) / tokens
        # The tokens of a row are not independent, so this is the error of a ratio of sums over rows.
        residuals = np.square(sums - loss * counts).sum()
        error = math.sqrt(residuals * rows / (rows - 1)) / tokens if rows > 1 else math.nan
        more = {"entropy": float(entropies.sum()) / tokens, "mean_token_accuracy": float(hits.sum()) / tokens}
        return Evaluation({"loss": loss, "loss_stderr": error, **(more if self._diagnostics else {})}, rows)

    def _own_totals(self, policy: Policy, episodes: Sequence[Episode], budget: int) -> NDArray[np.float64]:
        """[episodes, 4], with zeros for those of other workers."""
        totals = np.zeros((len(episodes), 4))
        for members in own_micro_batches(policy, episodes, budget, self._workers):
            if not policy.shards:
                interrupts.check()
            part = [episodes[index] for index in members] or [FILLER]
            record = score(policy, policy.lay_out(part), 1.0, self._diagnostics)
            ones = torch.ones_like(record["logprobs"])
            by_token = torch.stack([-record["logprobs"], ones, record.get("entropy", ones), record.get("hit", ones)], 1)
            for index, own in zip(members, by_token.cpu().double().split([len(e.chosen) for e in part]), strict=False):
                totals[index] = own.sum(0).numpy()
        return totals

    def _usable_rows(self, examples: SupervisedExamples) -> tuple[Sequence[int], Sequence[int]]:
        """With their lengths."""
        table, limit = examples.table, self._max_length or math.inf
        usable, sizes, dropped, cut = array("q"), array("q"), array("q"), 0  # a list would take five times the memory
        for row in range(len(table)):
            lengths = [len(episode.tokens) for episode in examples.episodes(row)]
            if max(lengths, default=0) > limit and not examples.episodes(row, self._max_length):
                lengths = []
            if lengths:
                usable.append(row)
                sizes.append(int(min(max(lengths), limit)))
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
        return usable, sizes
