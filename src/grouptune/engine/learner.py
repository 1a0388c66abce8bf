"""A model made ready for a job, with its starting weights, and saved and loaded as the run goes."""

import time
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor

from grouptune.core.errors import InputError
from grouptune.core.state import TrainerState
from grouptune.engine.parallel.tensor_files import read_tensors, stored_parts, write_tensors
from grouptune.engine.scoring.backward import Updater
from grouptune.engine.scoring.load_balancing import choose_balancing
from grouptune.engine.startup.assembly import assemble_engine
from grouptune.engine.startup.second_model import frozen_scorer
from grouptune.methods.protocol import Evaluation, Evaluator
from grouptune.models.loading.classifiers import as_language_model
from grouptune.models.lora.adapters import Model, has_virtual_tokens, is_quantised, unwrap_model
from grouptune.models.lora.base_models import base_fingerprint
from grouptune.models.saving import (
    MODEL_FILE,
    adapter_tensors,
    distinct_tensors,
    full_tensor,
    load_into,
    save_model,
    save_settings,
)
from grouptune.models.weights import digest_of
from grouptune.runs.checkpoints import REFERENCE_FILE, Checkpoint
from grouptune.training.job import Job


@dataclass(frozen=True)
class Start:
    """The trainable weights that a run began with."""

    digest: str
    reference: dict[str, Tensor] | None  # the values themselves, if there is a KL penalty


class Learner:
    def __init__(self, job: Job, model: Model, token_budget: int | None = None, shard: bool = False) -> None:
        """`model` holds the starting weights, in a resumed run too: they are the KL reference.

        To be sharded, it comes on the CPU.
        """
        self._job, self.model, self._workers = job, model, job.workers
        network, balancing = unwrap_model(model), job.recipe.objective.router_aux_loss_coef
        if job.recipe.method == "reward":
            network, balancing = as_language_model(network, job.codec.tokenizer), balancing or 0.0
        if shard and has_virtual_tokens(model):
            raise InputError("a model with prompt or prefix tuning cannot be sharded")
        if job.method.uses_reference and has_virtual_tokens(model):  # it would be the model with random ones
            raise InputError("prompt or prefix tuning has no reference of its own: pass a ref_model, or in GRPO beta=0")
        if not shard:  # a script may have made each worker's adapter from another seed
            self._workers.broadcast([parameter for parameter in network.parameters() if parameter.requires_grad])
        self._digest = digest_of(network)
        if isinstance(model, PeftModel):
            base_fingerprint(model)  # noted now, for the saves that follow
        self._balancing = choose_balancing(network, balancing)
        frozen = frozen_scorer(job)  # first, so that the token budget allows for its memory
        self.engine = assemble_engine(job, network, token_budget, shard)
        self.weights = self.engine.weights
        self.engine.frozen_scorer = frozen

    @cached_property
    def start(self) -> Start:
        uses_reference, compact = self._job.method.uses_reference, not self._saves_reference
        return Start(self._digest, self.weights.snapshot(compact) if uses_reference else None)

    @property
    def _saves_reference(self) -> bool:
        """An adapter's began at random, and a synced one has moved. Any other is loaded again by the model's name."""
        return isinstance(self.model, PeftModel) or self._job.recipe.extras.sync_ref_model

    @torch.no_grad()
    def move_reference(self, share: float) -> None:
        """Move the reference this share of the way to the policy (Gorbatovski et al., 2024, arXiv:2404.09656)."""
        for name, values in (self.start.reference or {}).items():
            values.copy_(values.float().lerp(self.weights.tensors[name].float(), share))

    def updater(self) -> Updater:
        """Call this before the first update, and before loading a checkpoint."""
        name = self._job.recipe.model.name
        if is_quantised(self.engine.policy.model) and not isinstance(self.model, PeftModel):
            raise InputError(f"model {name}: quantised weights cannot be trained, so it needs an adapter")
        if not self.weights.tensors:
            raise InputError(f"model {name}: it has no trainable parameters")
        self.engine.reference = self.start.reference
        updater = Updater(self.engine, self.start.reference, self._balancing)
        if self.engine.backend.reserves_gradients:
            self.weights.reserve_gradients(self.engine.backend)
        self.engine.backend.release_memory()  # what loading and the start-up trials have left
        return updater

    def release(self) -> None:
        """Give the model back to its owner, and free what the engine holds beside the weights."""
        self.engine.sampler.release_memory()
        self.weights.release()

    def evaluate(self, method: Evaluator, state: TrainerState, prefix: str = "eval") -> Evaluation:
        """Evaluate the method on its held-out rows. The metrics have their names in the log."""
        self.engine.reference = self.start.reference
        start = time.perf_counter()
        evaluation = method.evaluate(self.engine, state)
        seconds = time.perf_counter() - start
        steps = evaluation.rows / self._job.recipe.run.prompts_per_step
        speed = {
            "runtime": seconds,
            "samples_per_second": evaluation.rows / seconds,
            "steps_per_second": steps / seconds,
        }
        return replace(evaluation, metrics={f"{prefix}_{k}": v for k, v in (evaluation.metrics | speed).items()})

    def save(self, folder: Path) -> None:
        """Write the model or its adapter, in full precision. All workers call this together."""
        model, workers = self.model, self._workers
        about = folder, model, self._job.codec.tokenizer, self._job.codec.stop_ids, self._job.processor
        with self.weights.in_full_precision():
            if not self.weights.is_sharded:
                workers.on_rank_zero(partial(save_model, *about))
            elif isinstance(model, PeftModel):
                workers.on_rank_zero(partial(save_model, *about, adapter_tensors(model)))
            else:
                write_tensors(
                    folder / MODEL_FILE, distinct_tensors(model), workers, lambda _, tensor: full_tensor(tensor)
                )
                workers.on_rank_zero(partial(save_settings, *about))

    def save_reference(self, folder: Path) -> None:
        if self.start.reference and self._saves_reference:
            join = self.weights.joined if self.weights.is_sharded else None
            write_tensors(folder / REFERENCE_FILE, self.start.reference, self._workers, join)

    def resume(self, checkpoint: Checkpoint) -> None:
        self.load(checkpoint.path)
        if self.start.reference and stored_parts(checkpoint.path / REFERENCE_FILE):
            for name, values in read_tensors(checkpoint.path / REFERENCE_FILE):
                if name in self.start.reference:  # `load` leaves out idle adapter layers
                    self.start.reference[name].copy_(self.weights.own_part(name, values))
        elif self.start.reference and self.start.digest != checkpoint.start_digest:
            name = self._job.recipe.model.name
            raise InputError(f"model {name} has changed since the run began, and it is the run's KL reference")

    def load(self, folder: Path) -> None:
        with self.weights.in_full_precision():
            load_into(self.model, folder)
        self.weights.refresh_model()
