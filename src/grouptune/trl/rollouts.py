"""What a script's `rollout_func` can call: the trainer's own sampler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from grouptune.core.errors import InputError
from grouptune.rollouts.custom import Writer

OVERRIDES = {"max_new_tokens": "max_tokens"} | {
    name: name for name in ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop")
}


class RolloutCaller:
    """Calls `trainer.rollout_func` as TRL does, and holds the sampler for it meanwhile."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.write: Writer | None = None

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], write: Writer) -> Mapping[str, Any]:
        function: Callable[..., Mapping[str, Any]] = self._trainer.rollout_func
        self._trainer.model.eval()
        self.write = write
        try:
            return function(prompts, self._trainer)
        finally:
            self.write = None


def generate_rollout_completions(
    trainer: Any,
    prompts: Sequence[Any],
    *,
    generation_overrides: Mapping[str, Any] | None = None,
    as_chat: bool | None = None,
) -> list[dict[str, Any]]:
    """For use inside a `rollout_func`: one answer to each text or chat, with the trainer's sampling settings.

    Each has `prompt_ids`, `completion_ids`, `logprobs` and `text`. A prompt's own type says whether it is a chat.
    """
    if (write := trainer._rollout_caller.write) is None:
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
