"""The built-in rewards `iou` and `detection`."""

from collections.abc import Sequence

from scipy.optimize import linear_sum_assignment

from grouptune.core.boxes import Box, find_boxes, overlaps, rescale
from grouptune.core.episodes import Answer, Prompt
from grouptune.core.errors import RowError
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.protocol import Context, Reward, Setup, built_in


class BoxReward(Reward):
    """Base class of the rewards that compare predicted and gold boxes. Rows without gold boxes are left unscored."""

    def __init__(self, tag: str) -> None:
        self._tag = tag

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | None]:
        return [
            None if answer.prompt.boxes is None else self._score(self.predicted(answer), answer.prompt.boxes)
            for answer in answers
        ]

    def check(self, prompt: Prompt) -> None:
        """Refuse a row that cannot be scored."""

    def predicted(self, answer: Answer) -> list[Box]:
        """The boxes in the final answer, rescaled to the image's pixels like the gold boxes."""
        [image] = answer.prompt.images
        return [rescale(box, image.frame, image.size) for box in find_boxes(final_answer(answer, self._tag))]

    def _score(self, predicted: Sequence[Box], gold: Sequence[Box]) -> float:
        raise NotImplementedError


class IouReward(BoxReward):
    def check(self, prompt: Prompt) -> None:
        if prompt.boxes is not None and len(prompt.boxes) != 1:
            raise RowError(f"{prompt.place}: there are {len(prompt.boxes)} gold boxes; use the reward detection")

    def _score(self, predicted: Sequence[Box], gold: Sequence[Box]) -> float:
        return float(overlaps(predicted, gold)[0, 0]) if len(predicted) == 1 else 0.0


class DetectionReward(BoxReward):
    def __init__(self, tag: str, threshold: float, count_cost: float) -> None:
        super().__init__(tag)
        self._threshold, self._count_cost = threshold, count_cost

    def _score(self, predicted: Sequence[Box], gold: Sequence[Box]) -> float:
        if not predicted and not gold:
            return 1.0
        close = overlaps(predicted, gold) >= self._threshold
        hits = int(close[linear_sum_assignment(close, maximize=True)].sum())
        f1 = 2 * hits / (len(predicted) + len(gold))
        # By F1 alone, a model that cannot aim yet would earn more from a grid of boxes than from one guess.
        return f1 - self._count_cost * abs(len(predicted) - len(gold)) / max(len(predicted), len(gold))


@built_in("iou", "tag")
def _iou(setup: Setup) -> Reward:
    return IouReward(setup.settings.tag)


@built_in("detection", "tag", "threshold", "count_cost")
def _detection(setup: Setup) -> Reward:
    return DetectionReward(setup.settings.tag, setup.settings.threshold, setup.settings.count_cost)
