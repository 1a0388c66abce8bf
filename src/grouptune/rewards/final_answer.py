"""Extract the final answer from a completion, without its reasoning."""

import re

from grouptune.core.episodes import THINK_TAGS, Answer, Chat, Stop, map_images

REASONING_START = re.compile(r"<(?:think|thinking|reasoning)>")
REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>")


def with_think_tags(answer: Answer) -> tuple[str, str]:
    """Return the start of the answer that the prompt supplied, and the answer's text, both with <think> tags.

    The chat template's own reasoning tags are replaced by <think> and </think>.
    """
    marks = answer.prompt.reasoning_marks or THINK_TAGS
    return marks.as_think_tags(answer.prompt.lead_in), marks.as_think_tags(answer.text)


def messages_of(answer: Answer) -> Chat:
    """Return the chat messages that followed an answer's prompt. As in a prompt, an empty part marks each image."""
    if not answer.conversation:
        return [{"role": "assistant", "content": answer.text}]
    return map_images(answer.conversation.messages, lambda _: {"type": "image"})


def is_cut_off(answer: Answer) -> bool:
    """Return whether a single-turn answer was cut off by the token limit."""
    return answer.episode.stop is Stop.LENGTH and not answer.conversation


def final_answer(answer: Answer, tag: str) -> str:
    """Return what follows an answer's reasoning, or only its `tag` block if it has one.

    Two blocks give no text, and neither does a block that the token limit cut off.
    """
    lead_in, text = with_think_tags(answer)
    opened = REASONING_START.search(lead_in) or f"<{tag}>" in lead_in or "\\boxed" in lead_in
    opened = opened or lead_in.rstrip().endswith(("[", "("))  # the start of a bounding box
    text = REASONING_END.split(lead_in + text if opened else text)[-1]
    text = REASONING_START.split(text)[0]  # reasoning that was cut off is not an answer
    _, *blocks = text.split(f"<{tag}>")
    is_unfinished = is_cut_off(answer) and f"<{tag}>" in answer.text and f"</{tag}>" not in text
    if len(blocks) > 1 or (blocks and is_unfinished):
        return ""
    return blocks[0].partition(f"</{tag}>")[0] if blocks else text
