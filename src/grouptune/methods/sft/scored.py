"""SFT whose held-out rows are also answered by the model, and scored by the recipe's rewards."""

import logging

from grouptune.core.errors import InputError
from grouptune.core.state import TrainerState
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.layout import with_chats_split
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.methods.grpo.method import Grpo
from grouptune.methods.grpo.settings import ObjectiveSettings
from grouptune.methods.protocol import Engine, Evaluation, Evaluator, Ranks
from grouptune.methods.sft.method import Sft
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.recipe.settings import Recipe

log = logging.getLogger(__name__)


class ScoredSft(Sft):
    """The rewards only measure. Training is that of `Sft`."""

    def __init__(
        self,
        recipe: Recipe,
        codec: Codec,
        info: ModelInfo,
        train: SupervisedExamples | None,
        held_out: SupervisedExamples,
        workers: Ranks,
    ) -> None:
        super().__init__(recipe, info.context_length, train, held_out, workers)
        data = recipe.data.model_copy(update={"max_length": None, "cut_prompts": False})  # a prompt is read whole
        asking = recipe.model_copy(update={"data": data, "objective": ObjectiveSettings()})
        self._answering: Evaluator | None = None
        try:
            questions = Examples(with_chats_split(held_out.table, data), data, codec, recipe.images)
            self._answering, self.uses_sampler = Grpo(asking, codec, info, None, questions, workers), True
        except InputError as error:  # SFT has always taken rewards that it could not use, and stored runs have them
            log.warning(f"The rewards cannot score the held-out rows, so only their loss is measured: {error}")

    def evaluate(self, engine: Engine, state: TrainerState, most: int | None = None) -> Evaluation:
        given = super().evaluate(engine, state, most)
        if self._answering is None:
            return given
        written = self._answering.evaluate(engine, state, most)
        scores = {name: value for name, value in written.metrics.items() if name != "entropy"}  # SFT has its own
        return Evaluation(given.metrics | scores, given.rows, written.samples)
