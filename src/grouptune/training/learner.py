"""A model made ready for a job: its policy, master weights and scorer."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from grouptune.errors import InputError
from grouptune.model.adapters import Model, is_quantised, network_of
from grouptune.model.families import SHARING_FAMILIES, takes_images
from grouptune.model.hardware import choose_dtype, choose_token_budget, keep_freed_memory, spare_memory, tape_capacity
from grouptune.model.probe import choose_policy
from grouptune.model.saving import load_into, save_model
from grouptune.model.tape import Tape
from grouptune.model.vision import Vision
from grouptune.model.weights import MasterWeights
from grouptune.runlog.state import TrainerState
from grouptune.training.checkpoints import Checkpoint
from grouptune.training.gradients import Scorer
from grouptune.training.job import Job
from grouptune.training.method import Evaluation, Method

REFERENCE_FILE = "reference.safetensors"


@dataclass(frozen=True)
class Start:
    """The trainable weights that a run began with."""

    digest: str
    reference: dict[str, Tensor] | None  # the values themselves, if there is a KL penalty


class Learner:
    def __init__(self, job: Job, model: Model, token_budget: int | None = None) -> None:
        """`model` holds the starting weights, in a resumed run too: they are the KL reference."""
        self._job, self.model = job, model
        recipe, network = job.recipe, network_of(model)
        if network.device.type == "cpu":
            keep_freed_memory()
        recompute = recipe.run.activation_checkpointing
        if job.has_images and not takes_images(network.config):
            raise InputError(f"adapter {recipe.model.name}: it was made for the model without its vision tower")
        vision = None
        if job.processor and (job.has_images or network.config.model_type in SHARING_FAMILIES):
            graph_bytes = 0 if recompute else spare_memory(network) // 3
            vision = Vision(network, job.processor, recipe.images.cache_gb * 1e9, graph_bytes)
        self.policy = choose_policy(network, job.method.vocabulary, recompute, vision)
        self.dtype = choose_dtype(recipe.model.dtype, network.device)
        self.weights = MasterWeights(network, self.dtype)
        self.token_budget = (
            recipe.run.token_budget or token_budget or choose_token_budget(network, job.method.longest_episode)
        )
        capacity = tape_capacity(network.device, self.token_budget) if self.policy.shares and not recompute else 0
        self.tape = Tape(self.policy.trunk, capacity) if capacity else None

    @cached_property
    def start(self) -> Start:
        return Start(self.weights.digest(), self.weights.snapshot() if self._job.method.objective.beta else None)

    def scorer(self) -> Scorer:
        """Call this before the first update, and before loading a checkpoint."""
        recipe, method = self._job.recipe, self._job.method
        if is_quantised(self.policy.model) and not isinstance(self.model, PeftModel):
            raise InputError(f"model {recipe.model.name}: quantised weights cannot be trained, so it needs an adapter")
        if not self.weights.tensors:
            raise InputError(f"model {recipe.model.name}: it has no trainable parameters")
        as_reference: Callable[[], AbstractContextManager[None]] | None = None
        if self.start.reference is not None:
            as_reference = partial(self.weights.swapped, self.start.reference)
        return Scorer(
            self.policy, self.token_budget, method.temperature, method.objective, as_reference, recipe.run.diagnostics
        )

    def evaluate(self, method: Method, state: TrainerState, prefix: str = "eval") -> Evaluation:
        """With the metrics under their names in the log."""
        start = time.perf_counter()
        evaluation = method.evaluate(self.policy, state, self.token_budget)
        seconds = time.perf_counter() - start
        steps = evaluation.rows / self._job.recipe.run.prompts_per_step
        speed = {
            "runtime": seconds,
            "samples_per_second": evaluation.rows / seconds,
            "steps_per_second": steps / seconds,
        }
        return replace(evaluation, metrics={f"{prefix}_{k}": v for k, v in (evaluation.metrics | speed).items()})

    def save(self, folder: Path) -> None:
        with self.weights.in_full_precision():
            save_model(folder, self.model, self._job.codec.tokenizer, self._job.codec.stop_ids, self._job.processor)

    def save_reference(self, folder: Path) -> None:
        """A new adapter is random and small. A whole model is loaded again by its name."""
        if self.start.reference and isinstance(self.model, PeftModel):
            save_file(self.start.reference, folder / REFERENCE_FILE)

    def resume(self, checkpoint: Checkpoint) -> None:
        self.load(checkpoint.path)
        if self.start.reference and (checkpoint.path / REFERENCE_FILE).is_file():
            for name, values in load_file(checkpoint.path / REFERENCE_FILE).items():
                self.start.reference[name].copy_(values)
        elif self.start.reference and self.start.digest != checkpoint.start_digest:
            name = self._job.recipe.model.name
            raise InputError(f"model {name} has changed since the run began, and it is the run's KL reference")

    def load(self, folder: Path) -> None:
        with self.weights.in_full_precision():
            load_into(self.model, folder)
        self.weights.refresh_model()
