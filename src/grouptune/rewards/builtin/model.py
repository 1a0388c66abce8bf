"""The built-in reward `model`: the score of a reward model, such as one that the method "reward" has trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from grouptune.core.episodes import Answer
from grouptune.core.errors import InputError, first_line
from grouptune.rewards.protocol import Context, Setup, built_in

TOKENS_AT_ONCE = 4096


@built_in("model", "model")
class ModelReward:
    """Reads the prompt with its answer in the form that training gave them. Equal texts are scored once."""

    def __init__(self, setup: Setup) -> None:
        if not (name := setup.settings.model):
            raise InputError(f"the reward {setup.name!r} needs the key 'model': a reward model's name, folder or run")
        self._model, self._tokenizer = _load(str(final) if (final := Path(name, "final")).is_dir() else name)

    @torch.inference_mode()
    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float]:
        if torch.cuda.is_initialized():  # the policy is there
            self._model.cuda()
        texts = [self._token_ids(answer) for answer in answers]
        waiting, scores = sorted(set(texts), key=lambda ids: (-len(ids), ids)), dict[tuple[int, ...], float]()
        while waiting:
            count = max(1, TOKENS_AT_ONCE // len(waiting[0]))
            part, waiting = waiting[:count], waiting[count:]
            inputs = self._tokenizer.pad(
                {"input_ids": list(map(list, part))}, padding_side="right", return_tensors="pt"
            )
            scores |= zip(part, self._model(**inputs.to(self._model.device)).logits[:, 0].tolist(), strict=True)
        return [scores[ids] for ids in texts]

    def _token_ids(self, answer: Answer) -> tuple[int, ...]:
        tokenizer, prompt = self._tokenizer, answer.prompt.content
        if isinstance(prompt, str):
            text = prompt + answer.text + (tokenizer.eos_token or "")
        else:
            later = (
                answer.conversation.messages if answer.conversation else [{"role": "assistant", "content": answer.text}]
            )
            chat = [{**message, "content": _text_of(message["content"])} for message in (*prompt, *later)]
            if prompt[-1]["role"] == "assistant":  # the answer continued it
                chat[len(prompt) - 1]["content"] += chat.pop(len(prompt))["content"]
            text = tokenizer.apply_chat_template(chat, tokenize=False, **answer.prompt.template_kwargs)
        ids, start = tokenizer.encode(text, add_special_tokens=False), tokenizer.encode("a")[:1]
        return (*start, *ids) if start == [tokenizer.bos_token_id] != ids[:1] else tuple(ids)


def _text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _load(name: str) -> tuple[Any, Any]:
    # Imported here, because every recipe loads this module and few use it.
    from peft import AutoPeftModelForSequenceClassification, PeftConfig
    from transformers import AutoModelForSequenceClassification, AutoTokenizer
    from transformers.utils import find_adapter_config_file

    options: dict[str, Any] = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
    try:
        if find_adapter_config_file(name):
            is_trained = PeftConfig.from_pretrained(name).task_type == "SEQ_CLS"
            model = is_trained and AutoPeftModelForSequenceClassification.from_pretrained(name, num_labels=1, **options)
        else:
            model, report = AutoModelForSequenceClassification.from_pretrained(
                name, output_loading_info=True, **options
            )
            is_trained = not report["missing_keys"] and model.config.num_labels == 1
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"reward model {name}: cannot be loaded: {first_line(error)}") from error
    if not is_trained:
        raise InputError(f'{name} is not a reward model: it has no trained head with one output. Use method = "reward"')
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # by which it finds the last token
    return model.eval(), tokenizer
