"""The description of a model and of the work planned for it, from which an engine is started."""

from dataclasses import dataclass, field
from typing import Any

import torch

from grouptune.core.image_settings import ImageSettings
from grouptune.engine.parallel.workers import ALONE, Workers
from grouptune.engine.settings import OptimizerSettings
from grouptune.engine.startup.footprint import StatePlan
from grouptune.models.loading.classifiers import with_trained_head
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.models.lora.adapters import lora_config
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
    is_classifier: bool = False  # the model has a head with one output, as a reward model does
    longest_episode: int = 0  # in tokens
    vocabulary: int | None = None  # how many ids the policy may choose from, if not all of its head's
    router_aux_loss_coef: float | None = 0.0  # None takes the coefficient in the model's config

    keeps_reference: bool = False  # the starting weights are kept, to score episodes with
    needs_reference: bool = False  # the method cannot work without them
    moves_reference: bool = False  # `move_reference` will be called
    second_model: Any = None  # a teacher or another reference: a loaded model, a name or its ModelSettings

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
        return {part: rate for part, rate in rates.items() if rate} or rates  # a dry run needs gradients at rate 0

    def state(self, dtype: torch.dtype = torch.float32, may_shard: bool = False) -> StatePlan:
        """Return the settings that decide how the model is loaded and how much memory its training state takes."""
        adapter = lora_config(self.adapter) if self.adapter else None
        return StatePlan(
            name=self.model.name,
            adapter=with_trained_head(adapter) if adapter and self.is_classifier else adapter,
            bits={"int8": 8, "4bit": 4, None: None}[self.model.quantization],
            options={"trust_remote_code": self.model.trust_remote_code, "revision": self.model.revision},
            frozen_parts=set(Part) - self.peak_rates.keys(),
            dtype=dtype,
            optimizer=self.optimizer,
            has_reference=self.keeps_reference,
            needs_reference=self.needs_reference,
            samples=self.samples,
            shards=self.workers.count if may_shard else 1,
        )
