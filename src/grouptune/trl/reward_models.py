"""A sequence classifier as a reward function."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from grouptune.core.episodes import Chat
from grouptune.core.errors import InputError
from grouptune.core.samples import content_text
from grouptune.models.loading.sources import Source, as_input_errors, without_place
from grouptune.trl.configs import GRPOConfig
from grouptune.trl.models import device_for, loading_options


class RewardModel:
    """Scores a prompt with its answer by the model's first logit. Equal texts are scored once."""

    def __init__(
        self, model: str | PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, args: GRPOConfig
    ) -> None:
        options = without_place(loading_options(args))
        if isinstance(model, str):
            with as_input_errors(f"reward model {model}"):
                model, report = AutoModelForSequenceClassification.from_pretrained(
                    model, num_labels=1, output_loading_info=True, **options
                )
            if report["missing_keys"]:
                raise InputError(
                    f"{model.name_or_path} is not a reward model: its scores would come from random weights"
                )
        self.__name__ = model.config.name_or_path.rstrip("/").rpartition("/")[2] or type(model).__name__
        self._model = model.to(device_for(args)) if getattr(model, "hf_quantizer", None) is None else model
        source = Source.of(model.config.name_or_path, options)
        self._tokenizer = tokenizer or AutoTokenizer.from_pretrained(
            source.name, trust_remote_code=args.trust_remote_code, **source.options
        )
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id  # by which it finds the last token
        self._template_kwargs: Mapping[str, Any] = args.chat_template_kwargs or {}
        self._batch_size = args.per_device_train_batch_size

    @torch.inference_mode()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        texts = [self._render(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        distinct, scores = sorted(dict.fromkeys(texts), key=len), dict[str, float]()
        self._model.eval()
        for start in range(0, len(distinct), self._batch_size):
            batch = distinct[start : start + self._batch_size]
            inputs = self._tokenizer(
                batch, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False
            )
            scores |= zip(batch, self._model(**inputs.to(self._model.device)).logits[:, 0].tolist(), strict=True)
        return [scores[text] for text in texts]

    def _render(self, exchange: str | Chat) -> str:
        if isinstance(exchange, str):
            return exchange
        exchange = [{**message, "content": content_text(message["content"], image="")} for message in exchange]
        return str(self._tokenizer.apply_chat_template(exchange, tokenize=False, **self._template_kwargs))
