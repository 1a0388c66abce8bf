"""Loads a trained reward model and scores token sequences with it, for recipes and TRL scripts alike."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftModel, TaskType
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE

from grouptune.core.errors import InputError
from grouptune.models.loading.pretrained import load_model
from grouptune.models.loading.sources import Source, as_input_errors
from grouptune.models.lora.adapters import Model, is_quantised, unwrap_model
from grouptune.models.settings import ModelSettings

TOKENS_AT_ONCE = 4096


class RewardModel:
    """Holds a frozen sequence classifier with its tokenizer, and uses its first output as a text's score."""

    def __init__(
        self,
        model: str | Model,
        device: torch.device,
        tokenizer: PreTrainedTokenizerBase | None = None,
        trust_remote_code: bool = False,
        **options: Any,
    ) -> None:
        """Load a reward model by its name, with its tokenizer unless one is given. `options` go to `from_pretrained`.

        A classifier that is loaded already is used as it is. Raises InputError if its head was never trained.
        """
        name = model if isinstance(model, str) else model.config.name_or_path
        if isinstance(model, str):
            settings = ModelSettings.model_construct(dtype="float32", trust_remote_code=trust_remote_code)
            model = load_model(name, settings, device, **{"dtype": torch.float32, **options, "num_labels": 1})
            is_adapted = isinstance(model, PeftModel) and model.active_peft_config.task_type == TaskType.SEQ_CLS
            if model.has_random_head and not is_adapted:
                raise InputError(
                    f'{name} is not a reward model: it has no trained head. Train one with method "reward"'
                )
        if tokenizer is None:
            source = Source.of(name, options).holder(TOKENIZER_CONFIG_FILE)
            with as_input_errors(f"the tokenizer of {name}"):
                tokenizer = AutoTokenizer.from_pretrained(
                    source.name, trust_remote_code=trust_remote_code, **source.options
                )
        network, self.tokenizer = unwrap_model(model), tokenizer
        self._model = network if is_quantised(network) else network.to(device)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # transformers finds a text's end by it

    @torch.no_grad()
    def score(self, sequences: Sequence[tuple[int, ...]]) -> list[float]:
        """Return the reward model's score for each sequence of token ids. Equal sequences are computed once."""
        model = self._model.eval()
        waiting, scores = sorted(set(sequences), key=lambda ids: (-len(ids), ids)), dict[tuple[int, ...], float]()
        while waiting:
            count = max(1, TOKENS_AT_ONCE // max(1, len(waiting[0])))
            part, waiting = waiting[:count], waiting[count:]
            inputs = self.tokenizer.pad({"input_ids": list(map(list, part))}, padding_side="right", return_tensors="pt")
            scores |= zip(part, model(**inputs.to(model.device)).logits[:, 0].tolist(), strict=True)
        return [scores[ids] for ids in sequences]
