"""A model made ready for a job: its policy, master weights and scorer."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor

from grouptune.errors import InputError, first_line
from grouptune.model.adapters import Model, is_quantised, network_of
from grouptune.model.families import SHARING_FAMILIES, takes_images
from grouptune.model.hardware import (
    choose_device,
    choose_dtype,
    choose_token_budget,
    keep_freed_memory,
    spare_memory,
    tape_capacity,
)
from grouptune.model.native.layers import native_forwards
from grouptune.model.native.library import kernels
from grouptune.model.probe import choose_policy
from grouptune.model.saving import MODEL_FILE, adapter_tensors, distinct_tensors, load_into, save_model, save_settings
from grouptune.model.shards import ShardedWeights, Shards, whole
from grouptune.model.tape import Tape
from grouptune.model.vision import Vision
from grouptune.model.weights import MasterWeights, digest_of
from grouptune.runlog.state import TrainerState
from grouptune.training.budget import Budget
from grouptune.training.checkpoints import Checkpoint
from grouptune.training.division import FILLER
from grouptune.training.fast_paths import with_fast_paths, with_safe_batching
from grouptune.training.gradients import Scorer
from grouptune.training.job import Job
from grouptune.training.method import Evaluation, Method
from grouptune.training.tensor_files import read_tensors, stored_parts, write_tensors

REFERENCE_FILE = "reference.safetensors"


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
        recipe, network = job.recipe, network_of(model)
        device = choose_device() if shard else network.device
        if device.type == "cpu":
            keep_freed_memory()
        recompute = recipe.run.activation_checkpointing
        if job.has_images and not takes_images(network.config):
            raise InputError(f"adapter {recipe.model.name}: it was made for the model without its vision tower")
        vision = None
        if job.processor and (job.has_images or network.config.model_type in SHARING_FAMILIES):
            graph_bytes = 0 if recompute or shard else spare_memory(network) // 3
            vision = Vision(network, job.processor, recipe.images.cache_gb * 1e9, graph_bytes)
        self.dtype = choose_dtype(recipe.model.dtype, device)
        self.policy = choose_policy(network, job.method.vocabulary, recompute, vision)
        if not self.policy.shares and recipe.method == "grpo":
            self.policy = with_safe_batching(self.policy)
        if not shard:  # a script may have made each worker's adapter from another seed
            self._workers.copy_from_first([parameter for parameter in network.parameters() if parameter.requires_grad])
        self._digest = digest_of(network)
        self.weights = self._shard() if shard else MasterWeights(network, self.dtype)
        if not shard and self.dtype != torch.float32:
            self._try_precision()
        if device.type == "cuda":
            self.policy = with_fast_paths(self.policy, self.weights, self._workers, samples=recipe.method == "grpo")
        elif not shard and self.dtype == torch.bfloat16 and device.type == "cpu" and kernels():
            self.policy = replace(self.policy, native=native_forwards(network))
            if vision:
                vision.tower.native = self.policy.native

        slices = self._workers.count if shard else 1
        chosen = choose_token_budget(network, self.dtype, job.method.longest_episode, slices)
        tokens = recipe.run.token_budget or token_budget or min(self._workers.gather(chosen))
        self.budget = Budget(tokens, "micro-batches of {:,} tokens")
        capacity = tape_capacity(device, tokens) if self.policy.shares and not recompute and not shard else 0
        self.tape = Tape(self.policy.trunk, capacity) if capacity else None

    @torch.no_grad()
    def _try_precision(self) -> None:
        """Buffers stay in fp32, and a few models cannot mix them with their weights."""
        try:
            self.policy.logprobs(self.policy.lay_out([FILLER]))
        except RuntimeError as error:
            self.weights.release()
            if "dtype" not in str(error):
                raise
            raise InputError(
                f'this model does not run in {self.dtype} ({first_line(error)}). Set model.dtype = "float32", '
                "or in a script bf16=False."
            ) from error

    def _shard(self) -> MasterWeights:
        if self._job.has_images and not self.policy.shares:  # workers would take different ways through it
            raise InputError("a model that reads images on the stock path cannot be sharded; set run.shard = false")
        self.policy = replace(self.policy, shards=Shards(self.policy.model, choose_device(), self.dtype))
        return ShardedWeights(self.policy.model, self.dtype)

    @cached_property
    def start(self) -> Start:
        return Start(self._digest, self.weights.snapshot() if self._job.method.objective.beta else None)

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
            self.policy,
            self.budget,
            method.temperature,
            method.objective,
            as_reference,
            recipe.run.diagnostics,
            self._workers,
            self.weights.drop_gradients,
        )

    def evaluate(self, method: Method, state: TrainerState, prefix: str = "eval") -> Evaluation:
        """With the metrics under their names in the log."""
        start = time.perf_counter()
        evaluation = method.evaluate(self.policy, state, self.budget)
        seconds = time.perf_counter() - start
        steps = evaluation.rows / self._job.recipe.run.prompts_per_step
        speed = {
            "runtime": seconds,
            "samples_per_second": evaluation.rows / seconds,
            "steps_per_second": steps / seconds,
        }
        return replace(evaluation, metrics={f"{prefix}_{k}": v for k, v in (evaluation.metrics | speed).items()})

    def save(self, folder: Path) -> None:
        """All workers call this together."""
        model, workers = self.model, self._workers
        about = folder, model, self._job.codec.tokenizer, self._job.codec.stop_ids, self._job.processor
        with self.weights.in_full_precision():
            if not self.policy.shards:
                workers.first(partial(save_model, *about))
            elif isinstance(model, PeftModel):
                workers.first(partial(save_model, *about, adapter_tensors(model)))
            else:
                write_tensors(folder / MODEL_FILE, distinct_tensors(model), workers, lambda _, tensor: whole(tensor))
                workers.first(partial(save_settings, *about))

    def save_reference(self, folder: Path) -> None:
        """A new adapter is random and small. A whole model is loaded again by its name."""
        if self.start.reference and isinstance(self.model, PeftModel):
            join = self.weights.joined if self.policy.shards else None
            write_tensors(folder / REFERENCE_FILE, self.start.reference, self._workers, join)

    def resume(self, checkpoint: Checkpoint) -> None:
        self.load(checkpoint.path)
        if self.start.reference and stored_parts(checkpoint.path / REFERENCE_FILE):
            for name, values in read_tensors(checkpoint.path / REFERENCE_FILE):
                self.start.reference[name].copy_(self.weights.own_part(name, values))
        elif self.start.reference and self.start.digest != checkpoint.start_digest:
            name = self._job.recipe.model.name
            raise InputError(f"model {name} has changed since the run began, and it is the run's KL reference")

    def load(self, folder: Path) -> None:
        with self.weights.in_full_precision():
            load_into(self.model, folder)
        self.weights.refresh_model()
