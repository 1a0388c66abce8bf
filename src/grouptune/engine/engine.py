"""The engine that every method and every user's loop drives. It works on token ids, and knows nothing of recipes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError
from grouptune.core.state import Metrics
from grouptune.engine.optimizer import Optimizer
from grouptune.engine.parallel.tensor_files import read_tensors, stored_parts, whole_on_rank_zero, write_tensors
from grouptune.engine.plan import EnginePlan
from grouptune.engine.sampling.protocol import Sampler
from grouptune.engine.scoring.backward import BackwardPass
from grouptune.engine.scoring.batch import LossBatch
from grouptune.engine.scoring.branches import BranchBatch
from grouptune.engine.scoring.load_balancing import WholeEpisode, choose_balancing
from grouptune.engine.scoring.scorers import Reader, TokenScores
from grouptune.engine.startup.assembly import assemble, assemble_second
from grouptune.engine.stopwatch import Stopwatch
from grouptune.models.loading.classifiers import as_language_model
from grouptune.models.lora.adapters import Model, has_virtual_tokens, is_quantised, unwrap_model
from grouptune.models.lora.base_models import base_fingerprint
from grouptune.models.saving import (
    adapter_tensors,
    distinct_tensors,
    full_tensor,
    load_into,
    save_model,
)
from grouptune.models.vision.parts import parameters_of
from grouptune.models.weights import digest_of

REFERENCE_FILE = "reference.safetensors"


@dataclass(frozen=True)
class StartingWeights:
    """Holds a hash of the trainable weights that training began with, and perhaps a copy of them as the reference."""

    digest: str
    reference: dict[str, Tensor] | None  # the values themselves, if the plan keeps a reference


class TokenEngine:
    """Owns a model on its device, its optimizer and its reference, on one worker or several.

    A step is `sampling` and `forward_backward` inside `one_step`, and then `step`. `logprobs` scores without gradients,
    and `save` writes the model. All workers make the same calls in the same order.
    """

    optimizer: Optimizer  # after `start_training`

    def __init__(self, plan: EnginePlan, model: Model, shard: bool = False) -> None:
        """Verify the fast paths on `model`, and take it over. A model that is to be sharded must be on the CPU.

        `model` holds the starting weights, in a resumed run too, because they are the reference.
        """
        self.plan, self.model, self.workers = plan, model, plan.workers
        network, balancing = unwrap_model(model), plan.router_aux_loss_coef
        if plan.is_classifier:
            network, balancing = as_language_model(network, plan.info.tokenizer), balancing or 0.0
        if shard and has_virtual_tokens(model):
            raise InputError("a model with prompt or prefix tuning cannot be sharded")
        if plan.keeps_reference and has_virtual_tokens(model):  # its virtual tokens would be random
            raise InputError("prompt or prefix tuning has no reference of its own: pass a ref_model, or in GRPO beta=0")
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if not shard:  # a script may have made each worker's adapter from another seed
            self.workers.broadcast(trainable)
        if self.workers.count > 1:
            loaded = [
                each for each in network.parameters() if not (each.requires_grad and isinstance(model, PeftModel))
            ]
            self.workers.require_same(digest_of(loaded), f"weights for {plan.model.name}", "all need the same model")
        self._digest = digest_of(trainable)
        if isinstance(model, PeftModel):
            base_fingerprint(model)  # noted now, for the saves that follow
        self._balancing = choose_balancing(network, balancing)
        # The teacher or other reference comes first, so that the token budget allows for its memory.
        self.second = None if plan.second_model is None else assemble_second(plan)
        self.executor = executor = assemble(plan, network, shard)
        self.policy, self.backend, self.weights = executor.policy, executor.backend, executor.weights
        if self.second:
            self.second.budget = executor.budget

    @property
    def weights_version(self) -> int:
        """The number of optimizer steps that made the present weights."""
        return self.executor.weights_version

    @cached_property
    def start(self) -> StartingWeights:
        """The hash of the starting weights, with their copy as the reference, made when this is first read."""
        keeps = self.plan.keeps_reference
        return StartingWeights(self._digest, self.weights.snapshot(not self.saves_reference) if keeps else None)

    def start_training(self, total_steps: int | None, given: torch.optim.Optimizer | None = None) -> None:
        """Copy the reference weights, and make the optimizer and its schedule. Call this before `resume`.

        `given` is a user's own optimizer over the model's parameters, to use in place of the plan's.
        """
        plan = self.plan
        if is_quantised(self.policy.model) and not isinstance(self.model, PeftModel):
            raise InputError(f"model {plan.model.name}: quantised weights cannot be trained, so it needs an adapter")
        if not self.weights.tensors:
            hint = ". Load an adapter with is_trainable=True" * isinstance(self.model, PeftModel)
            raise InputError(f"model {plan.model.name}: it has no trainable parameters{hint}")
        _ = self.start
        if self.backend.runtime.reserves_gradients:
            self.weights.reserve_gradients(self.backend)
        self.backend.runtime.release_memory()  # what loading and the start-up trials have left
        network, scales_loss = self.policy.model, self.backend.dtype == torch.float16
        own_rates = {part: rate for part, rate in plan.peak_rates.items() if rate != plan.optimizer.learning_rate}
        rates = {name: rate for part, rate in own_rates.items() for name in parameters_of(network, [part])}
        self.optimizer = Optimizer(
            self.weights, plan.optimizer, total_steps, scales_loss, self.workers, rates, _embeddings(network), given
        )

    def one_step(self) -> AbstractContextManager[None]:
        """Let `forward_backward` reuse what sampling computes in this block. The weights must not change in it."""
        return self.executor.one_step(self.weights_version)

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        """Yield the sampler. In this block every worker has the whole model, and may sample as much as it likes."""
        with self.weights.gathered():
            yield self.executor.sampler

    def logprobs(
        self,
        episodes: Sequence[Episode],
        read: Reader = lambda scorer, part: scorer.score(part),
        *,
        group_ids: Sequence[int] = (),
        owners: Sequence[int] = (),
        as_reference: bool = False,
    ) -> list[TokenScores]:
        """Score each episode's loss tokens without gradients, by the policy or by the reference.

        `read` may ask the model for more than log-probs. Episodes with the same group id share a micro-batch. `owners`
        names the rank that must score each episode, if only that one has its pictures. The results are on the CPU.
        """
        if as_reference and self.second:
            return self.second.read_each(read, episodes, group_ids, owners)
        with self.executor.on_reference(self.start.reference or {}) if as_reference else nullcontext():
            return self.executor.read_each(read, episodes, group_ids, owners)

    def batch_logprobs(self, batch: LossBatch, as_reference: bool = False) -> dict[int, Tensor]:
        """Score, without gradients, the episodes that `forward_backward` would compute, and return them by index.

        The micro-batches are those of a later update on the batch, so unchanged weights give the same rounding too.
        """
        places = self._computed(batch)
        episodes = [WholeEpisode(**vars(batch.episodes[n])) if self._balancing else batch.episodes[n] for n in places]
        scored = self.logprobs(
            episodes,
            lambda scorer, part: scorer.score(part, batch.temperature),
            owners=[batch.sampled_by[n] for n in places] if any(episode.images for episode in episodes) else [],
            as_reference=as_reference,
        )
        return {place: scores.logprobs for place, scores in zip(places, scored, strict=True)}

    def forward_backward(self, batch: LossBatch, watch: Stopwatch | None = None) -> Metrics:
        """Add the gradient of the batch's loss to those accumulated since the last step, and return its metrics."""
        watch = watch or Stopwatch(self.backend)
        if any(episode.branch_starts for episode in batch.episodes):
            with watch.stage("update"):
                batch = BranchBatch.of(batch, self._computed(batch), self.executor, self.start.reference)
        backward = BackwardPass(
            self.executor, batch, watch, self.start.reference, self._balancing, self.optimizer.loss_scale
        )
        return backward.run()

    def step(self, before_update: Callable[[], None] = lambda: None, learning_rate: float | None = None) -> Metrics:
        """Apply the accumulated gradients and clear them, and return metrics such as the gradient norm and the rate."""
        metrics = self.optimizer.step(self.weights_version + 1, before_update, learning_rate)
        self.executor.weights_changed(self.weights_version + 1)
        return metrics

    @torch.no_grad()
    def move_reference(self, share: float) -> None:
        """Move the reference's weights toward the policy's by `share` of the distance (arXiv:2404.09656)."""
        for name, values in (self.start.reference or {}).items():
            values.copy_(values.float().lerp(self.weights.tensors[name].float(), share))

    def save(self, folder: Path) -> None:
        """Write the model or its adapter into `folder` in full precision, with its tokenizer."""
        model, info, workers = self.model, self.plan.info, self.workers
        with self.weights.in_full_precision():
            state = None
            if self.weights.is_sharded and isinstance(model, PeftModel):
                state = adapter_tensors(model)
            elif self.weights.is_sharded:
                state = whole_on_rank_zero(distinct_tensors(model), workers, lambda _, part: full_tensor(part))
            workers.on_rank_zero(
                partial(save_model, folder, model, info.tokenizer, info.stop_ids, info.processor, state)
            )

    def save_optimizer(self, folder: Path) -> None:
        """Write the optimizer's state into `folder`, with the reference's weights if the starting model lacks them."""
        self.optimizer.save(folder)
        if self.start.reference and self.saves_reference:
            write_tensors(folder / REFERENCE_FILE, self.start.reference, self.workers, self.weights.joined)

    def load(self, folder: Path) -> None:
        """Replace the trainable weights with those that `save` wrote into `folder`."""
        with self.weights.in_full_precision():
            load_into(self.model, folder)
        self.weights.refresh_model()

    def resume(self, folder: Path, steps_taken: int, start_digest: str) -> None:
        """Load the weights, the optimizer and the reference from `folder`, to go on training where it was saved.

        Raises InputError if the reference is the starting model, and that no longer matches `start_digest`.
        """
        reference, is_stored = self.start.reference or {}, bool(stored_parts(folder / REFERENCE_FILE))
        if reference and not is_stored and self.start.digest != start_digest:
            raise InputError(
                f"model {self.plan.model.name} has changed since the run began, and it is the run's KL reference. "
                "To resume, start from the same model as before, and not from a trained one"
            )
        self.load(folder)
        self.optimizer.load(folder)
        for name, values in read_tensors(folder / REFERENCE_FILE):
            if name in reference:  # `load` leaves out idle adapter layers
                reference[name].copy_(self.weights.own_part(name, values))
        self.executor.weights_changed(steps_taken)

    def release(self) -> None:
        """Give the model back in its own dtypes with the trained values, and free the engine's caches."""
        self.executor.sampler.release_memory()
        self.weights.release()
        if hasattr(self, "optimizer"):
            self.optimizer.release()

    def _computed(self, batch: LossBatch) -> list[int]:
        """Return the indices of the episodes that an update runs the model on. Load balancing needs tied groups too."""
        return batch.unmasked() if self._balancing else batch.trained()

    @property
    def saves_reference(self) -> bool:
        """Whether checkpoints must hold the reference, because it has a random adapter or moves during the run."""
        return isinstance(self.model, PeftModel) or self.plan.moves_reference


def _embeddings(model: PreTrainedModel) -> set[str]:
    """Return the names of the parameters in the model's embedding tables and its output head."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    layers += [module for module in model.modules() if isinstance(module, nn.Embedding)]
    own = {parameter for layer in layers if layer is not None for parameter in layer.parameters()}
    return {name for name, parameter in model.named_parameters() if parameter in own}
