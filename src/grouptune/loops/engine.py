"""The public engine: it takes text, chats and images, and hands their tokens to the engine that recipes use."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor

from grouptune.core.episodes import Chat, Prompt
from grouptune.core.errors import InputError
from grouptune.core.state import Metrics
from grouptune.engine.optimizer import ENDLESS_SCHEDULES
from grouptune.loops.episodes import EpisodeMaker, PromptInput, TextEpisode, as_batch
from grouptune.loops.guards import OwnOptimizerGuard, holding_ctrl_c
from grouptune.loops.passes import Passes
from grouptune.loops.saves import resume_from, write_save
from grouptune.loops.settings import EngineOptions, SampleOptions, StepOptions, checked
from grouptune.loops.starting import Tokenizer, keys_of_loaded, start
from grouptune.models.lora.adapters import Model
from grouptune.runs.folder import model_source


class Engine:
    """A model with its optimizer, for a training loop of your own. Each distinct token is computed once.

    `sample` and `encode` make episodes, `logprobs` scores them, `forward_backward` adds the gradient of a loss on them,
    and `step` updates the weights. Under torchrun, all workers make the same calls and get the same results.
    """

    @torch.inference_mode(False)  # this also turns gradients on
    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        *,
        adapter: Mapping[str, Any] | None = None,
        optimizer: Mapping[str, Any] | torch.optim.Optimizer | None = None,
        images: Mapping[str, Any] | None = None,
        tokenizer: Tokenizer | None = None,
        steps: int | None = None,
        seed: int = 0,
        keep_reference: bool = True,
        token_budget: int | None = None,
        activation_checkpointing: bool = False,
        shard: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **model_keys: Any,
    ) -> None:
        """Load `model`, or take over a loaded one, and check the fast paths on it.

        `adapter`, `optimizer` and `images` are a recipe's tables, and the other keywords are the keys of its [model].
        A schedule needs the number of `steps`. With a loaded model, `optimizer` may be a PyTorch optimizer of your own.
        """
        own, table = (optimizer, {}) if isinstance(optimizer, torch.optim.Optimizer) else (None, optimizer or {})
        if isinstance(adapter, PeftConfig):
            raise InputError(
                "`adapter` is a dict. With a config of peft's, pass get_peft_model(model, config) as model"
            )
        if not isinstance(model, str | os.PathLike):
            loaded, keys = model, keys_of_loaded(model) | model_keys
        elif tokenizer or own:
            raise InputError("a `tokenizer` or a PyTorch optimizer of your own needs a loaded model, not a name")
        else:
            loaded, keys = None, model_keys | {"name": os.fspath(model)}
        options = checked(
            EngineOptions, locals(), **keys, optimizer=table, chat_template_kwargs=chat_template_kwargs or {}
        )
        if loaded is None:
            options = options.model_copy(update={"name": model_source(options.name)})
        self._engine, codec = start(options, loaded, tokenizer)
        self._engine.start_training(options.steps, own)
        self._maker, self._passes = EpisodeMaker(self._engine, codec), Passes(self._engine)
        self._guard = OwnOptimizerGuard(own)
        self._last_step = None if options.optimizer.schedule in ENDLESS_SCHEDULES else options.steps
        self._weights_seen = self._engine.weights.fingerprint()

    @property
    def model(self) -> Model:
        """The transformers or peft model, in the compute dtype. The engine follows changes that you make to it."""
        return self._engine.model

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        return self._maker.codec.tokenizer

    @property
    def steps_taken(self) -> int:
        """The number of optimizer steps so far, including those of a save that was loaded."""
        return self._engine.weights_version

    def sample(
        self,
        prompts: Iterable[PromptInput],
        n: int = 1,
        *,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        stop: str | Sequence[str] = (),
        batch_size: int = 128,
    ) -> list[list[TextEpisode]]:
        """Sample `n` answers to each prompt, and return a list of episodes for each. Temperature 0 is greedy."""
        options = checked(SampleOptions, locals(), stop=[stop] if isinstance(stop, str) else stop or [])
        prepared = self._maker.prompts(prompts)
        self._require_same_on_all_workers(prepared)
        with self._computing():
            self._passes.forget_sampling()
            groups = self._maker.sample(prepared, options)
        self._passes.note_sampled(chain(*groups))
        return groups

    def encode(self, prompt: PromptInput, completion: str | Chat) -> TextEpisode:
        """Make an episode of a prompt and a given answer. As in SFT, the answer gets the token that ends its turn."""
        return self._maker.encode(prompt, completion)

    def logprobs(self, episodes: Iterable[TextEpisode], *, reference: bool = False) -> list[Tensor]:
        """Return the log-probs of each episode's answer, without gradients. `reference` uses the starting weights."""
        if reference and not self._engine.plan.keeps_reference:
            raise InputError("this engine was made with keep_reference=False, so it has no reference")
        batch = as_batch(episodes)
        with self._computing(allowed_in_loss=self._engine.workers.count == 1):
            self._require_same_on_all_workers(batch)
            return self._passes.logprobs(batch, reference)

    def forward_backward(
        self, episodes: Iterable[TextEpisode], loss: Callable[..., Tensor], *, per_episode: bool = False
    ) -> float:
        """Add the gradient of a loss to those since the last step, and return its value.

        `loss` gets a list with the log-probs of each episode's answer, and returns a scalar. With `per_episode` it gets
        one episode's log-probs and its index, and the results are summed, which never takes a second forward pass.
        If this raises, all gradients since the last step are dropped.
        """
        if not (batch := as_batch(episodes)):
            raise InputError("there are no episodes to compute a loss on")
        self._require_same_trainable_weights()
        try:
            with self._computing():
                self._require_same_on_all_workers(batch)
                return self._passes.add_sum(batch, loss) if per_episode else self._passes.add_whole(batch, loss)
        except BaseException:
            self._engine.weights.drop_gradients()
            self._passes.forget_sampling()
            raise

    def step(self, *, learning_rate: float | None = None) -> Metrics:
        """Clip the gradients, update the weights and clear the gradients. The result has "grad_norm" and the rate.

        `learning_rate` replaces the schedule's for this step. A gradient that is not finite skips the update.
        """
        rate = checked(StepOptions, locals()).learning_rate
        if rate is None and self._last_step and self.steps_taken >= self._last_step:
            raise InputError(f"the schedule ended after step {self._last_step}. Raise `steps`, or pass a learning_rate")
        self._require_same_trainable_weights()
        with self._changing_weights(), self._guard.stepping():
            return self._engine.step(learning_rate=rate)

    def save(self, folder: str | os.PathLike[str], *, optimizer: bool = False) -> None:
        """Write the model, or its adapter, as a folder that `from_pretrained` loads.

        With `optimizer`, it also holds all that `load` needs to go on training. Only an earlier save is overwritten.
        """
        with self._computing():
            write_save(self._engine, Path(folder).expanduser().resolve(), optimizer, self._maker.sample_calls)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Go on from a save that has its optimizer. Make this engine as the saved one was made, from the same model."""
        with self._changing_weights():
            self._maker.sample_calls = resume_from(self._engine, Path(folder).expanduser().resolve())
            self._engine.weights.drop_gradients()

    def _require_same_trainable_weights(self) -> None:
        """Raise InputError if the user has frozen or unfrozen a weight, which the optimizer would not follow."""
        known = self._engine.weights.tensors
        for name, weight in self._engine.policy.model.named_parameters():
            if weight.requires_grad != (name in known):
                change = "became trainable" if weight.requires_grad else "was frozen"
                raise InputError(f"{name} {change} after the engine was made. Make a new one on `engine.model`")

    def _require_same_on_all_workers(self, items: Sequence[Prompt | TextEpisode]) -> None:
        """Raise InputError unless every worker has passed the same prompts or episodes."""
        remedy = "give every worker the whole batch, and the engine splits it"
        self._engine.workers.require_same([hash(item.tokens) for item in items], "prompts or episodes", remedy)

    @contextmanager
    def _computing(self, allowed_in_loss: bool = False) -> Iterator[None]:
        """Shield a block from the caller's no_grad, inference_mode and autocast, and adopt any edits to the model."""
        if self._passes.is_in_loss and not allowed_in_loss:
            raise InputError("the loss may not make this call to the engine. Make it before `forward_backward`")
        weights = self._engine.weights
        with torch.inference_mode(False), torch.autocast(self._engine.backend.device.type, enabled=False):
            if weights.fingerprint() != self._weights_seen:
                weights.adopt_edits()
                self._passes.forget_sampling()
                self._weights_seen = weights.fingerprint()
            yield

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        """Run a block that changes the weights. Ctrl-C waits for its end, so that they are never half updated."""
        with self._computing(), holding_ctrl_c():
            try:
                yield
            finally:
                self._passes.forget_sampling()
                self._weights_seen = self._engine.weights.fingerprint()
