"""Adapts a script's reward models and its `rollout_func` to the functions that grouptune's loop calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from grouptune.core.episodes import Chat
from grouptune.core.errors import InputError
from grouptune.core.samples import content_text
from grouptune.models.loading.sources import without_place
from grouptune.models.reward_model import RewardModel
from grouptune.trl.configs.classes import Config
from grouptune.trl.configs.translate import SAMPLING_KEYS
from grouptune.trl.run.models import device_for, loading_options, name_of

OVERRIDES = {"max_new_tokens": "max_tokens"} | {name: name for name in ("max_tokens", "temperature", *SAMPLING_KEYS)}


class ModelRewardFunction:
    """Calls a reward model as a reward function, on each prompt and completion joined as TRL joins them."""

    def __init__(self, model: str | PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, args: Config) -> None:
        options: dict[str, Any] = {"dtype": "auto"} | without_place(loading_options(args))
        self._model = RewardModel(model, device_for(args), tokenizer, **options)
        name = name_of(model)
        self.__name__ = name.rstrip("/").rpartition("/")[2] or type(model).__name__
        self._template_kwargs = args.chat_template_kwargs or {}

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        return self._model.score([self._encode(p + c) for p, c in zip(prompts, completions, strict=True)])

    def _encode(self, exchange: str | Chat) -> tuple[int, ...]:
        tokenizer = self._model.tokenizer
        if not isinstance(exchange, str):
            chat = [{**message, "content": content_text(message["content"], image="")} for message in exchange]
            exchange = tokenizer.apply_chat_template(chat, tokenize=False, **self._template_kwargs)
        return tuple(tokenizer.encode(exchange, add_special_tokens=False))


def generate_rollout_completions(
    trainer: Any,
    prompts: Sequence[Any],
    *,
    generation_overrides: Mapping[str, Any] | None = None,
    as_chat: bool | None = None,
) -> list[dict[str, Any]]:
    """Sample one answer to each text or chat with the trainer's own sampler, from inside a `rollout_func`.

    Each has `prompt_ids`, `completion_ids`, `logprobs` and `text`. A prompt's own type says whether it is a chat.
    """
    if (write := trainer._write) is None:
        raise InputError("generate_rollout_completions works only while the trainer is calling its rollout_func")
    if unknown := sorted((overrides := generation_overrides or {}).keys() - OVERRIDES.keys()):
        raise InputError(f"generation_overrides[{unknown[0]!r}] is not supported. These are: {', '.join(OVERRIDES)}")
    tokenizer, options = trainer._tokenizer, trainer.args.chat_template_kwargs or {}
    texts = [
        prompt
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True, **options)
        for prompt in prompts
    ]
    # A rendered chat has its BOS token already.
    ids = [tokenizer.encode(text, add_special_tokens=not text.startswith(tokenizer.bos_token or ())) for text in texts]
    return [
        {
            "prompt_ids": asked,
            "completion_ids": episode.loss_tokens,
            "logprobs": list(episode.logprobs),
            "text": tokenizer.decode(episode.loss_tokens, skip_special_tokens=True),
        }
        for asked, episode in zip(ids, write(ids, {OVERRIDES[k]: v for k, v in overrides.items()}), strict=True)
    ]
