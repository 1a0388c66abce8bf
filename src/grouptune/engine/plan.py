"""The description of a model and of the work planned for it, from which an engine is started."""

from dataclasses import dataclass, field
from typing import Any

from grouptune.core.image_settings import ImageSettings
from grouptune.engine.parallel.workers import ALONE, Workers
from grouptune.engine.settings import OptimizerSettings
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.models.settings import AdapterSettings, ModelSettings
from grouptune.models.vision.parts import Part


@dataclass(frozen=True, kw_only=True)
class EnginePlan:
    """Everything that the engine must know before it loads a model: the settings, and what will be asked of it."""

    model: ModelSettings  # its name is a model's own folder or hub id, never a run's folder
    info: ModelInfo  # saved beside the weights: the tokenizer, the stop ids and the processor
    adapter: AdapterSettings | None = None
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    images: ImageSettings = field(default_factory=ImageSettings)
    workers: Workers = ALONE
    seed: int = 0  # of a new adapter's weights

    samples: bool = True
    has_images: bool = False
    fp32_head: bool = False  # the output head computes in fp32, whatever the model does
    is_classifier: bool = False  # the model has a head with one output, as a reward model does
    longest_episode: int = 0  # in tokens
    vocabulary: int | None = None  # how many ids the policy may choose from, if not all of its head's
    router_aux_loss_coef: float | None = 0.0  # None takes the coefficient in the model's config

    keeps_reference: bool = False  # the starting weights are kept, to score episodes with
    needs_reference: bool = False  # the method cannot work without them
    moves_reference: bool = False  # `move_reference` will be called
    second_model: Any = None  # a teacher or another reference: loaded, by name or by its ModelSettings

    activation_checkpointing: bool = False
    token_budget: int | None = None  # tokens in a micro-batch. None chooses it from the free memory
    shard: bool | None = None  # None shards only a model that does not fit whole

    @property
    def peak_rates(self) -> dict[Part, float]:
        """The peak learning rate of each part of the model that is trained. The other parts are frozen."""
        settings = self.optimizer
        encoder = settings.learning_rate if settings.tower_learning_rate is None else settings.tower_learning_rate
        rates = {Part.LANGUAGE_MODEL: settings.learning_rate}
        if self.images.tower == "trained":
            rates |= {Part.ENCODER: encoder, Part.CONNECTOR: encoder}
        if settings.connector_learning_rate is not None:
            rates[Part.CONNECTOR] = settings.connector_learning_rate
        return {part: rate for part, rate in rates.items() if rate} or rates  # a dry run has gradients, and no rate
