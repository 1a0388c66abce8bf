"""The built-in reward `model`, which scores answers with a reward model such as the method "reward" trains."""

from collections.abc import Sequence
from pathlib import Path

from grouptune.core.episodes import Answer
from grouptune.core.errors import InputError
from grouptune.core.samples import content_text
from grouptune.rewards.final_answer import messages_of
from grouptune.rewards.protocol import BuiltIn, Context, RewardSetup, built_in


@built_in("model", "model")
class ModelReward(BuiltIn):
    """Score each prompt and answer with a reward model, rendered as they were when that model was trained."""

    def __init__(self, setup: RewardSetup) -> None:
        super().__init__(setup)
        if not (name := setup.settings.model):
            raise InputError(f"the reward {setup.name!r} needs the key 'model': a reward model's name, folder or run")
        assert setup.load_model
        self._model = setup.load_model(str(final) if (final := Path(name, "final")).is_dir() else name)

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float]:
        return self._model.score([self._token_ids(answer) for answer in answers])

    def _token_ids(self, answer: Answer) -> tuple[int, ...]:
        tokenizer, prompt = self._model.tokenizer, answer.prompt.content
        if isinstance(prompt, str):
            text = prompt + answer.text + (tokenizer.eos_token or "")
        else:
            later = messages_of(answer)
            chat = [{**message, "content": content_text(message["content"], image="")} for message in (*prompt, *later)]
            if prompt[-1]["role"] == "assistant":  # the answer continued it
                chat[len(prompt) - 1]["content"] += chat.pop(len(prompt))["content"]
            text = tokenizer.apply_chat_template(chat, tokenize=False, **answer.prompt.template_kwargs)
        ids, start = tokenizer.encode(text, add_special_tokens=False), tokenizer.encode("a")[:1]
        return (*start, *ids) if start == [tokenizer.bos_token_id] != ids[:1] else tuple(ids)
