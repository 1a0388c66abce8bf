"""Compare a policy's held-out rewards with those of answers that were written without seeing the input."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from grouptune.core.baselines import Baseline
from grouptune.core.episodes import Answer, Episode, Prompt, Stop, label_text
from grouptune.core.errors import InputError, TrainingError, first_line
from grouptune.core.state import Metrics, TrainerState
from grouptune.engine.engine import TokenEngine
from grouptune.methods.baselines.pairs import Values, compare, paired_rows, partner, with_pictures_of
from grouptune.rewards.builtin.label import LabelReward
from grouptune.rewards.runner import RewardRunner
from grouptune.rollouts.groups import Rollout
from grouptune.rollouts.sampled import IMAGE_ROWS_AT_ONCE
from grouptune.rollouts.tasks import Task

log = logging.getLogger(__name__)

MAX_ROWS = 512
FREE_REWARDS = ("label", "match", "json", "math", "iou", "detection", "reasoning-gym")  # any other may be slow or paid
FORM_REWARDS = ("format", "length")  # which do not read the row
PAID_SHARE = 0.05  # such a reward scores at most this share of the number of answers that training scored
# a reward that changes less often when answers are swapped between rows is taken to ignore the input
MIN_CHANGED_SCORES = 4


class Text(NamedTuple):
    """An answer without its prompt, so that it can be scored as the answer to another row."""

    text: str
    tokens: tuple[int, ...]
    stop: Stop

    @classmethod
    def of(cls, answer: Answer) -> "Text":
        return cls(answer.text, tuple(answer.episode.loss_tokens), answer.episode.stop)

    def after(self, prompt: Prompt) -> Answer:
        tokens = prompt.tokens + self.tokens
        episode = Episode(tokens, tuple(range(len(prompt.tokens), len(tokens))), self.stop, images=prompt.images)
        return Answer(prompt, episode, self.text)


Texts = tuple[Text, ...]  # a row's group. Groups move whole, since a reward may compare their answers


def reward_baselines(
    engine: TokenEngine, task: Task, state: TrainerState, rollout: Rollout, trained_answers: float
) -> Metrics:
    """Measure how much of the held-out reward in `rollout` is lost with swapped inputs, or with one constant answer.

    `trained_answers` is how many answers training has scored. It limits the calls of rewards that may cost money.
    """
    # A conversation's turns answer what happened in it, so they cannot move to another row.
    if task.has_turns or not (rows := paired_rows(range(len(rollout.groups)), MAX_ROWS)):
        return {}
    try:
        return _Baselines(task, state, rollout, rows, trained_answers).metrics(engine)
    except (InputError, TrainingError) as error:  # a side measurement must not cost a finished run its model
        log.warning(f"The model could not be compared with baselines that ignore the input: {first_line(error)}")
        return {}


class _Baselines:
    """Scores other answers on some held-out rows, and compares them with the answers that the policy gave."""

    def __init__(
        self, task: Task, state: TrainerState, rollout: Rollout, rows: Sequence[int], trained_answers: float
    ) -> None:
        assert task.held_out is not None
        self._task, self._held_out, self._state = task, task.held_out, state
        self._workers, size = task.workers, task.sampling.eval_group_size
        by_name = dict(zip(task.rewards, task.reward_settings, strict=True))
        pictures = {row: rollout.answers[row * size].episode.images for row in rows}
        self._rows = sorted(rows, key=lambda row: not pictures[row])  # so that rows with pictures are paired
        self._has_pictures = len({images for images in pictures.values() if images}) > 1
        self._texts = [tuple(map(Text.of, rollout.answers[row * size : (row + 1) * size])) for row in self._rows]
        self._names = list(by_name)
        self._own = rollout.scores.values.view(len(rollout.groups), size, -1).nanmean(1)[self._rows].numpy()

        judged = [name for name, reward in by_name.items() if reward.weight >= 0 and reward.use not in FORM_REWARDS]
        self._free = [name for name in judged if by_name[name].use in FREE_REWARDS]
        self._paid = [name for name in judged if name not in self._free]
        self._paid_rows = int(PAID_SHARE * trained_answers / size / (2 + self._has_pictures))  # for each baseline

    def metrics(self, engine: TokenEngine) -> Metrics:
        partners = [partner(place) for place in range(len(self._rows))]
        partners_texts = [self._texts[other] for other in partners]
        swapped = self._scores(partners_texts)
        effects = np.abs(swapped - self._own[partners])  # how much another row changes an answer's reward
        scales = {
            name: float(np.nanmean(effect))
            for name, effect in zip(self._names, effects.T, strict=True)
            if (effect > 0).sum() >= MIN_CHANGED_SCORES
        }
        if not scales:
            return {}
        self._free, self._paid = ([name for name in names if name in scales] for names in (self._free, self._paid))
        baselines: dict[Baseline, Values] = {"shuffled_prompts": swapped, "constant_answer": self._constant_scores()}
        if self._has_pictures:
            texts = self._texts_for_other_pictures(engine)
            baselines["shuffled_images"] = swapped if texts == partners_texts else self._scores(texts)
        metrics: Metrics = {}
        for name, scale in scales.items():
            for baseline, scores in baselines.items():
                own, blind = (values[:, self._names.index(name)] for values in (self._own, scores))
                if found := compare(own - blind, blind, scale):
                    metrics |= found.metrics(name, baseline)
        return metrics

    def _constant_scores(self) -> Values:
        """Score the model's commonest answer on every row. For a `label` reward, score the commonest label."""
        [(commonest, _)] = Counter(text for texts in self._texts for text in texts).most_common(1)
        scores = self._scores([(commonest,) * len(texts) for texts in self._texts])
        for column, reward in enumerate(self._task.rewards.values()):
            if isinstance(reward, LabelReward) and self._names[column] in self._free:
                labels = [label_text(self._held_out.table[row].get(reward.column)) for row in self._rows]
                [(majority, _)] = Counter(filter(None, labels)).most_common(1)
                scores[:, column] = [label == majority if label else np.nan for label in labels]
        return scores

    def _texts_for_other_pictures(self, engine: TokenEngine) -> list[Texts | None]:
        """Sample each row's answers with its partner's pictures. A row whose pictures would not change gets None."""

        def write() -> dict[int, Texts]:
            texts: dict[int, Texts] = {}
            for start in range(0, len(self._rows), IMAGE_ROWS_AT_ONCE)[self._workers.rank :: self._workers.count]:
                rows = self._rows[start : start + IMAGE_ROWS_AT_ONCE]
                prompts = list(map(self._held_out.prompt, rows))
                unanswered = {}
                for place, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
                    other = prompts[partner(place)]
                    if not prompt.images or other.images in ((), prompt.images):
                        continue
                    changed = with_pictures_of(prompt, other.images)
                    if changed.tokens == other.tokens:  # the prompts have the same text, so reuse the partner's answers
                        texts[row] = self._texts[start + partner(place)]
                    else:
                        unanswered[row] = changed
                for row, answers in self._task.held_out_answers(sampler, unanswered).items():
                    texts[row] = tuple(map(Text.of, answers))
            return texts

        with engine.sampling() as sampler:
            by_row = {row: texts for share in self._workers.run_on_all(write) for row, texts in share.items()}
        return [by_row.get(row) for row in self._rows]

    def _scores(self, texts: Sequence[Texts | None]) -> Values:
        """Score `texts` as the rows' answers, and return each row's mean for each reward, or NaN if it was not run.

        A row that keeps its own answers keeps its scores too, so a policy that always says the same costs nothing.
        """
        scores = np.full_like(self._own, np.nan)
        changed = {place: new for place, new in enumerate(texts) if new and new != self._texts[place]}
        for names, affordable in ((self._free, len(texts)), (self._paid, self._paid_rows)):
            # Stop at the first changed row beyond the budget, since unchanged rows alone would be a biased sample.
            end = [*changed, len(texts)][min(affordable, len(changed))]
            columns = [self._names.index(name) for name in names]
            for place in range(end):
                if texts[place] == self._texts[place]:
                    scores[place, columns] = self._own[place, columns]
            if names and (due := [(place, new) for place, new in changed.items() if place < end]):
                own_share = partial(self._run_rewards, names, due[self._workers.rank :: self._workers.count])
                for place, values in (item for share in self._workers.run_on_all(own_share) for item in share):
                    scores[place, columns] = values
        return scores

    def _run_rewards(self, names: Sequence[str], due: Sequence[tuple[int, Texts]]) -> list[tuple[int, list[float]]]:
        # A runner of its own, so that training's counts of failures stay as they are.
        runner = RewardRunner({name: self._task.rewards[name] for name in names}, tolerate_first_failure=True)
        scored: list[tuple[int, list[float]]] = []
        for start in range(0, len(due), IMAGE_ROWS_AT_ONCE):
            part = dict(due[start : start + IMAGE_ROWS_AT_ONCE])
            prompts = {place: self._held_out.prompt(self._rows[place]) for place in part}
            values = runner.score([text.after(prompts[place]) for place in part for text in part[place]], self._state)
            scored += zip(part, values.values.view(len(part), -1, len(names)).nanmean(1).tolist(), strict=True)
        return scored
