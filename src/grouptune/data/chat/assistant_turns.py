"""Work out the text that a model must write after the generation prompt to give an assistant's message.

Usually that is the rendered chat minus the rendered prompt. But a template may rewrite earlier turns when one is added,
and may start a turn that is to be sampled differently from a finished one.
"""

import re
from dataclasses import dataclass

from grouptune.core.episodes import THINK_TAGS, Chat, ReasoningMarks
from grouptune.core.errors import InputError
from grouptune.data.chat.chat_template import after, shared_length
from grouptune.data.chat.codec import Codec, TemplateInputs
from grouptune.data.chat.messages import REASONING_FIELDS, reasoning_of, with_text_appended
from grouptune.data.chat.template_marks import ABOUT_REASONING

ANCHOR = "qzxAnchor"


@dataclass(frozen=True)
class Exchange:
    """A prompt, and the text that the model is trained to write after it."""

    prompt: str  # exactly as sampling would have it
    written: str


class TurnWriter:
    """Renders assistants' messages as the model would have to write them, with one row's tools and variables."""

    def __init__(self, codec: Codec, inputs: TemplateInputs) -> None:
        self._codec, self._inputs = codec, inputs

    def whole(self, chat: Chat) -> str:
        """Render a finished chat, and add a stop token if the template gives its last turn none."""
        text, ends = self._render(chat), self._codec.turn_ends
        if chat[-1]["role"] != "assistant" or ends.closing.strip():
            return text
        return text + (ends.call if chat[-1].get("tool_calls") else ends.answer)

    def exchange(self, chat: Chat, completion: Chat, may_continue: bool = False) -> Exchange:
        """Return the prompt for `chat`, and what the model must write after it to give the messages of `completion`."""
        prompt = self._codec.render(chat, as_prompt=True, may_continue=may_continue, inputs=self._inputs)
        completion = [self._codec.escape_all(completion[0]), *completion[1:]]
        if may_continue and chat[-1]["role"] == "assistant":
            written = self._continued(prompt, chat, completion)
        else:
            written = self._new_turn(prompt, chat, completion)
        return Exchange(prompt, self._ended(written, completion) if completion[-1]["role"] == "assistant" else written)

    def _continued(self, prompt: str, chat: Chat, completion: Chat) -> str:
        def joined(content: str) -> str:
            return self._render([*chat[:-1], {**chat[-1], **completion[0], "content": content}, *completion[1:]])

        if (whole := joined(chat[-1]["content"] + completion[0]["content"])).startswith(prompt):
            return whole[len(prompt) :]
        return str(completion[0]["content"]) + after(ANCHOR, joined(ANCHOR))

    def _new_turn(self, prompt: str, chat: Chat, completion: Chat) -> str:
        first, marks = completion[0], self._codec.reasoning_marks or THINK_TAGS
        start, end = marks.start.strip(), marks.end.strip()
        block, answer = _split_reasoning(first["content"], marks)
        thought = block.strip().removeprefix(start).removesuffix(end).strip() or reasoning_of(first).strip()
        is_open, is_closed = marks.is_opened_by(prompt), marks.is_closed_by(prompt)

        unmatched, text = self._divergence(prompt, chat, completion)
        has_thought = thought in text.rpartition(end)[0] or not (block or is_open)
        closes_once = not is_open or (end in text and start not in text.partition(answer or ANCHOR)[0])
        if not unmatched.strip() and has_thought and closes_once:
            return text

        # Take the turn without its reasoning from the template, and put the reasoning where the prompt leaves room.
        bare = {key: value for key, value in first.items() if key not in REASONING_FIELDS} | {"content": answer}
        if block or thought:
            unmatched, text = self._divergence(prompt, chat, [bare, *completion[1:]])
        if unmatched.strip() and not (is_open or is_closed):
            text = _from_answer_on(text, unmatched, answer, has_calls=bool(first.get("tool_calls")))
        empty_block = re.match(rf"\s*(?:{re.escape(start)})?\s*({re.escape(end)}\s*)", text)
        rest = text[empty_block.end() :] if empty_block else text
        if is_closed:
            return rest
        if not is_open:
            return block + rest if block else text
        if empty_block and not thought:
            return empty_block[1] + rest
        reasoned = self._render([*chat, {**bare, REASONING_FIELDS[0]: ANCHOR}, *completion[1:]])
        closing, own_end, own_rest = after(ANCHOR, reasoned).partition(end)
        closing, rest = (closing + end, own_rest) if own_end else (marks.end + marks.bridge, rest)
        if block:
            return block.lstrip().removeprefix(start).lstrip() + rest.lstrip()
        return (thought + closing).lstrip() + rest

    def _divergence(self, prompt: str, chat: Chat, completion: Chat) -> tuple[str, str]:
        """Render the prompt and the whole chat, and return what is left of each after their common start."""
        whole = self._render([*chat, *completion])
        if whole.startswith(prompt):
            return "", whole[len(prompt) :]
        anchored = [*chat[:-1], with_text_appended(chat[-1], ANCHOR)]
        if chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls"):
            # A template may end the chat's last turn in its own way, and the texts would part before the next header.
            anchored = [*chat, {"role": "user", "content": ANCHOR}]
        texts = (
            self._codec.render(anchored, as_prompt=True, may_continue=False, inputs=self._inputs),
            self._render([*anchored, *completion]),
        )
        if all(ANCHOR in text for text in texts):
            prompt, whole = (after(ANCHOR, text) for text in texts)
        shared = shared_length(prompt, whole)
        return prompt[shared:], whole[shared:]

    def _ended(self, text: str, completion: Chat) -> str:
        """Cut a turn's text after the token at which sampling stops, but keep the white space that follows it."""
        ends, stop = self._codec.turn_ends, self._codec.stop_pattern.pattern
        last = re.search(rf"((?:{stop})\s*)(?:(?:{stop})\s*)*(?!.*(?:{stop}))", text, re.DOTALL)
        if not ends.closing.strip() or not last:
            return text + (ends.call if completion[-1].get("tool_calls") else ends.answer)
        if len(completion) == 1 and (early := re.search(stop, text[: last.start()])):
            raise InputError(
                f"the chat template writes {early[0]} inside an assistant's message, and sampling would stop there. "
                "Give what follows it, such as a tool's result, as a message of its own"
            )
        return text[: last.end(1)]

    def _render(self, chat: Chat) -> str:
        return self._codec.render(chat, as_prompt=False, inputs=self._inputs)


def _split_reasoning(content: str, marks: ReasoningMarks) -> tuple[str, str]:
    """Split a message's text into its opening block of reasoning, marks included, and the answer after it."""
    if marks.end.strip() not in content:
        return "", content
    answer = content.rpartition(marks.end.strip())[2].lstrip()
    return content.removesuffix(answer), answer


def _from_answer_on(text: str, unmatched: str, answer: str, has_calls: bool) -> str:
    """Drop the header before an answer, for a template whose generation prompt differs from a finished turn's start."""
    if ABOUT_REASONING.search(unmatched):
        raise InputError(
            f"the chat template's prompt ends in {unmatched[-60:]!r}, and the template does not show how to go on from "
            'there. Switch reasoning off in data.chat_template_kwargs, or give messages with data.train_on = "all"'
        )
    return text if has_calls else text[max(0, text.find(answer.strip())) :]
