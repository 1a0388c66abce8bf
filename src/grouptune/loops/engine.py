"""The public engine: it takes text, chats and images, and hands their tokens to the engine that recipes use."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import set_seed

from grouptune.backends.choice import choose_device
from grouptune.core.episodes import Chat, Episode, Prompt
from grouptune.core.errors import InputError
from grouptune.core.image_settings import ImageSettings
from grouptune.core.state import Metrics
from grouptune.core.validation import validate_settings
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.supervised import SupervisedExamples, truncate
from grouptune.data.settings import DataSettings
from grouptune.data.sources.table import Table
from grouptune.engine.engine import TokenEngine
from grouptune.engine.optimizer import check_optimizer
from grouptune.engine.parallel.workers import launched_workers
from grouptune.engine.plan import EnginePlan
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution, random_key
from grouptune.engine.sampling.protocol import sample
from grouptune.engine.scoring.function_losses import SplitBatch, SummedBatch, UnsplitBatch, linearised
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.engine.settings import OptimizerSettings
from grouptune.engine.startup.starting import load_engine
from grouptune.loops.saves import resume_from, write_save
from grouptune.loops.settings import EngineOptions, SampleOptions, StepOptions
from grouptune.loops.starting import Tokenizer, describe_loaded, describe_named, kept_random_state, prepare_loaded
from grouptune.models.loading.pretrained import base_model_name
from grouptune.models.lora.adapters import Model
from grouptune.models.settings import AdapterSettings
from grouptune.rollouts.text import answer_text, codec_for, stop_rules

ADAPTER_RATE = 1e-4  # the default of GRPO with an adapter
PromptInput = str | Chat | Mapping[str, Any]  # plain text, a chat, or a row with `prompt` and perhaps images or tools


@dataclass(frozen=True)
class TextEpisode(Episode):
    """A prompt with an answer, as `Engine.sample` and `Engine.encode` return it.

    `tokens` holds the ids of both, and `loss_tokens` those of the answer. `logprobs` has the sampler's log-prob for
    each of these, and is empty if the answer was given.
    """

    text: str = ""  # of the answer
    temperature: float = 1.0  # at which it is scored: the one that it was sampled at, or 1


class Engine:
    """A model with its optimizer, for a training loop of your own. Each distinct token is computed once.

    `sample` and `encode` make episodes, `logprobs` scores them, `forward_backward` adds the gradient of a loss on them,
    and `step` updates the weights. Under torchrun, all workers make the same calls and get the same results.
    """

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
        plain: dict[str, Any] = {
            "seed": seed,
            "steps": steps,
            "keep_reference": keep_reference,
            "token_budget": token_budget,
        }
        plain |= {"activation_checkpointing": activation_checkpointing, "shard": shard}
        options = validate_settings(EngineOptions, plain | {"chat_template_kwargs": dict(chat_template_kwargs or {})})
        own, table = (optimizer, {}) if isinstance(optimizer, torch.optim.Optimizer) else (None, optimizer or {})
        optimizer_settings = validate_settings(OptimizerSettings, table, "optimizer")
        check_optimizer(optimizer_settings, steps)
        lora = None if adapter is None else validate_settings(AdapterSettings, adapter, "adapter")
        self._images = validate_settings(ImageSettings, images or {}, "images")
        if isinstance(model, str | os.PathLike):
            if tokenizer or own:
                raise InputError("a `tokenizer` or a PyTorch optimizer of your own needs a loaded model, not a name")
            settings, info = describe_named(os.fspath(model), model_keys, self._images)
        elif shard:
            raise InputError("a model is sharded as it is loaded, so `shard` needs its name")
        else:
            settings, info = describe_loaded(model, tokenizer, model_keys, self._images)

        if (
            lora
            or isinstance(model, PeftModel)
            or (isinstance(model, str | os.PathLike) and base_model_name(settings.name))
        ):
            optimizer_settings = optimizer_settings.or_rate(ADAPTER_RATE)
        self._codec, self._seed = codec_for(info, options.chat_template_kwargs, self._images.grid), seed
        plan = EnginePlan(
            model=settings,
            info=replace(info, stop_ids=self._codec.stop_ids),
            adapter=lora,
            optimizer=optimizer_settings,
            images=self._images,
            workers=launched_workers(settings.device),
            seed=seed,
            has_images=images is not None,
            vocabulary=max(info.tokenizer.get_vocab().values()) + 1,
            keeps_reference=keep_reference,
            activation_checkpointing=activation_checkpointing,
            token_budget=token_budget,
            shard=shard,
        )
        # Start-up seeds the generators for a new adapter's weights, and the user's own draws must not notice.
        with kept_random_state():
            if isinstance(model, str | os.PathLike):
                self._engine = load_engine(plan)
            else:
                set_seed(seed % 2**32)
                stays = settings.device == model.device.type
                device = model.device if stays else choose_device(settings.device)
                self._engine = TokenEngine(plan, prepare_loaded(model, device, lora, self._images))
        self._engine.start_training(steps, own)
        self._sample_calls = 0
        self._latest: dict[int, TextEpisode] = {}  # by identity: the episodes of the last call of `sample`
        self._reuse = ExitStack()
        self._forget_sampling()

    @property
    def model(self) -> Model:
        """The transformers or peft model, in the compute dtype. It follows every step."""
        return self._engine.model

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        return self._codec.tokenizer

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
        keys: dict[str, Any] = {
            "n": n,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
        }
        keys |= {"min_p": min_p, "stop": [stop] if isinstance(stop, str) else list(stop), "batch_size": batch_size}
        options = validate_settings(SampleOptions, keys)
        if isinstance(prompts, str | Mapping):
            raise InputError("`prompts` is a list. Put a single prompt in one")
        ready = [self._prompt(prompt, number) for number, prompt in enumerate(prompts)]
        rules = stop_rules(self._codec, options.stop)
        self._forget_sampling()
        self._sample_calls += 1
        groups = [
            [
                TextEpisode(
                    **vars(replace(answer, images=prompt.images)),
                    text=answer_text(self._codec, rules, answer),
                    temperature=temperature or 1.0,
                )
                for answer in answers
            ]
            for prompt, answers in zip(ready, self._sample_on_workers(ready, options, rules), strict=True)
        ]
        self._latest = {id(episode): episode for group in groups for episode in group}
        return groups

    def encode(self, prompt: PromptInput, completion: str | Chat) -> TextEpisode:
        """Make an episode of a prompt and a given answer. As in SFT, the answer gets the token that ends its turn."""
        table = _table_of({**_row_of(prompt), "completion": completion}, "encode", 0)
        episodes = SupervisedExamples(table, DataSettings(), self._codec, self._images).episodes(0)
        if len(episodes) != 1:
            raise InputError(
                f"this completion makes {len(episodes)} sequences under the chat template, not one. "
                "Encode each of the assistant's turns by itself"
            )
        episode = episodes[0]
        self._require_readable(episode, "the prompt and the completion", 0)
        # A template may write a line break after the turn's end, which a sampled answer would not have.
        ends = [place for place in episode.loss_positions if episode.tokens[place] in self._codec.stop_ids]
        episode = truncate(episode, ends[-1] + 1) if ends else episode
        return TextEpisode(**vars(episode), text=self._codec.decode(episode.loss_tokens))

    def logprobs(self, episodes: Iterable[TextEpisode], *, reference: bool = False) -> list[Tensor]:
        """Return the log-probs of each episode's answer, without gradients. `reference` uses the starting weights."""
        if reference and not self._engine.plan.keeps_reference:
            raise InputError("this engine was made with keep_reference=False, so it has no reference")
        scores = self._engine.logprobs(_checked(episodes), self._read, as_reference=reference)
        return [each.logprobs.to(self._engine.backend.device) for each in scores]

    def forward_backward(
        self, episodes: Iterable[TextEpisode], loss: Callable[..., Tensor], *, per_episode: bool = False
    ) -> float:
        """Add the gradient of a loss to those since the last step, and return its value.

        `loss` gets a list with the log-probs of each episode's answer, and returns a scalar. With `per_episode` it gets
        one episode's log-probs and its index, and the results are summed, which never takes a second forward pass.
        If this raises, all gradients since the last step are dropped.
        """
        if not (batch := _checked(episodes)):
            raise InputError("there are no episodes to compute a loss on")
        engine = self._engine
        fields: dict[str, Any] = {"episodes": batch, "weights": torch.ones(len(batch)), "reader": self._read}
        try:
            with torch.enable_grad():
                if per_episode:
                    return engine.forward_backward(SummedBatch(episode_loss=loss, **fields))["loss"]
                executor = engine.executor
                if engine.workers.count == 1 and len(executor.scorer.micro_batches(batch, executor.budget.size)) == 1:
                    with suppress(SplitBatch):  # a lack of memory may yet split it
                        return engine.forward_backward(UnsplitBatch(batch_loss=loss, **fields))["loss"]
                value, summed = linearised(loss, self._current_logprobs(batch))
                engine.forward_backward(SummedBatch(episode_loss=summed, **fields))
                return value
        except BaseException:
            engine.weights.drop_gradients()
            self._forget_sampling()
            raise

    def step(self, *, learning_rate: float | None = None) -> Metrics:
        """Clip the gradients, update the weights and clear the gradients. The result has "grad_norm" and the rate.

        `learning_rate` replaces the schedule's for this step. A gradient that is not finite skips the update.
        """
        validate_settings(StepOptions, {"learning_rate": learning_rate})
        try:
            return self._engine.step(learning_rate=learning_rate)
        finally:
            self._forget_sampling()

    def save(self, folder: str | os.PathLike[str], *, optimizer: bool = False) -> None:
        """Write the model, or its adapter, as a folder that `from_pretrained` loads.

        With `optimizer`, it also holds all that `load` needs to go on training. Only an earlier save is overwritten.
        """
        write_save(self._engine, Path(folder).expanduser().resolve(), optimizer, self._sample_calls)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Go on from a save that has its optimizer. Make this engine as the saved one was made, from the same model."""
        self._sample_calls = resume_from(self._engine, Path(folder).expanduser().resolve())
        self._engine.weights.drop_gradients()
        self._forget_sampling()

    def _forget_sampling(self) -> None:
        """Drop the activations and image features that sampling kept for the update, and make room for new ones."""
        self._reuse.close()
        self._latest = {}
        self._reuse.enter_context(self._engine.one_step())

    def _prompt(self, prompt: PromptInput, number: int) -> Prompt:
        if isinstance(prompt, Mapping) and "role" in prompt:
            raise InputError("`prompts` holds the messages of one chat. Put the chat in a list")
        ready = Examples(
            _table_of(_row_of(prompt), "prompts", number), DataSettings(), self._codec, self._images
        ).prompt(0)
        self._require_readable(ready, f"prompt {number}", 1)
        return ready

    def _require_readable(self, item: Prompt | Episode, name: str, room: int) -> None:
        """Raise InputError for tokens that leave no `room` in the model's context, or images that it cannot see."""
        if (limit := self._codec.context_length) and len(item.tokens) + room > limit:
            raise InputError(f"{name}: {len(item.tokens):,} tokens are too many for the model's context of {limit:,}")
        if item.images and not self._engine.policy.vision:
            raise InputError("this model reads images on a slower path, which is not set up. Pass images={} to Engine")

    def _sample_on_workers(
        self, prompts: Sequence[Prompt], options: SampleOptions, rules: StopRules
    ) -> list[list[Episode]]:
        """Sample each prompt's answers on one worker, and return them all on every worker, without their images."""
        workers, n, context = self._engine.workers, options.n, self._codec.context_length
        how = Distribution(options.temperature, options.top_k, options.top_p, options.min_p)
        owners = workers.assign_ranks([len(prompt.tokens) + n * options.max_tokens for prompt in prompts])
        own = [number for number, owner in enumerate(owners) if owner == workers.rank]

        def request(number: int, draw: int) -> Request:
            tokens = prompts[number].tokens
            room = min(options.max_tokens, context - len(tokens)) if context else options.max_tokens
            return Request(
                tokens, room, random_key(self._seed, self._sample_calls, number, draw), prompts[number].images
            )

        def sample_own() -> dict[int, list[Episode]]:
            requests = [request(number, draw) for number in own for draw in range(n)]
            answers = iter(sample(sampler, requests, how, rules, options.batch_size) if own else ())
            return {number: [replace(next(answers), images=()) for _ in range(n)] for number in own}

        with self._engine.sampling() as sampler:
            groups = {number: group for share in workers.run_on_all(sample_own) for number, group in share.items()}
        return [groups[number] for number in range(len(prompts))]

    def _current_logprobs(self, episodes: Sequence[TextEpisode]) -> list[Tensor]:
        """Return the log-probs that the backward pass will see. They are free where it reuses the sampler's work."""
        engine = self._engine
        if engine.workers.count == 1 and engine.executor.scorer.reuses_sampling and self._are_latest(episodes):
            return [torch.tensor(episode.logprobs, device=engine.backend.device) for episode in episodes]
        return self.logprobs(episodes)

    def _are_latest(self, episodes: Sequence[Episode]) -> bool:
        return all(id(episode) in self._latest for episode in episodes)

    def _read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        """Score a micro-batch, with each episode at its own temperature."""
        temperatures = [getattr(episode, "temperature", 1.0) for episode in episodes]
        if self._are_latest(episodes):
            return scorer.score(episodes, temperatures[0])
        # Another episode may have the same tokens as a new one, but not its log-probs.
        features = replace(scorer.features(episodes), are_samplers=False)
        first, *others = dict.fromkeys(temperatures)
        scores = scorer.score_features(features, episodes, first)
        for other in others:
            mask = [own == other for own, item in zip(temperatures, episodes, strict=True) for _ in item.loss_positions]
            own = scorer.score_features(features, episodes, other).logprobs
            scores = replace(scores, logprobs=own.where(torch.tensor(mask, device=own.device), scores.logprobs))
        return scores


def _row_of(prompt: PromptInput) -> Mapping[str, Any]:
    return prompt if isinstance(prompt, Mapping) else {"prompt": prompt}


def _table_of(row: Mapping[str, Any], name: str, number: int) -> Table:
    return Table(name, [row], unit="item", first_number=number, kept=range(1))


def _checked(episodes: Iterable[Any]) -> list[TextEpisode]:
    """Return the episodes as a list. Raises InputError for anything else, such as the groups that `sample` returns."""
    batch = list(episodes)
    for item in batch:
        if not isinstance(item, Episode):
            hint = "Flatten the groups that `sample` returns" if isinstance(item, list) else "Use `sample` or `encode`"
            raise InputError(f"expected episodes, and got a {type(item).__name__}. {hint}")
    return batch
