"""Turns a reward model in a script's `reward_funcs` into a reward function."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from grouptune.core.episodes import Chat
from grouptune.core.samples import content_text
from grouptune.models.loading.sources import without_place
from grouptune.models.reward_model import RewardModel
from grouptune.trl.configs import GRPOConfig
from grouptune.trl.models import device_for, loading_options


class ModelRewardFunction:
    """Calls a reward model as a reward function, on each prompt and completion joined as TRL joins them."""

    def __init__(
        self, model: str | PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, args: GRPOConfig
    ) -> None:
        options: dict[str, Any] = {"dtype": "auto"} | without_place(loading_options(args))
        self._model = RewardModel.load(model, device_for(args), tokenizer, **options)
        name = model if isinstance(model, str) else model.config.name_or_path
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
