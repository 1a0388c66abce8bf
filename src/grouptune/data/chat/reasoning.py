"""Find how a chat template marks reasoning, from what it writes for stand-in messages."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from grouptune.core.episodes import ReasoningMarks
from grouptune.data.chat.chat_template import (
    ANSWER,
    ANSWERING,
    ASKING,
    CALLING,
    QUESTION,
    TAG,
    ChatTemplate,
    after,
    shared_length,
)

THOUGHT = "qzxThought"
ABOUT_REASONING = re.compile(r"\b\w*(?:think|thought|reason)\w*", re.IGNORECASE)
OPENING_TAG = re.compile(r"(<[\w:-]+>|\[[A-Z_]+\])(\s*)\Z")


def find_reasoning_marks(template: ChatTemplate) -> ReasoningMarks | None:
    """Return the marks of reasoning that a template writes, opens a prompt with, or strips from earlier turns."""
    settings = [{}, *_switches(template)]
    found = chain(
        (_from_rendering(template, message, kwargs) for message in (ANSWERING, CALLING) for kwargs in settings),
        (_from_prompt(template, kwargs) for kwargs in settings),
    )
    return next(filter(None, found), None) or _from_stripping(template)


def reasoning_switch(template: ChatTemplate, marks: ReasoningMarks) -> str | None:
    """Return the name of the template's variable that turns reasoning on, such as "enable_thinking", if it has one."""

    def closes(name: str, value: bool) -> bool:
        return marks.is_closed_by(template.attempt([ASKING], True, {name: value}))

    return next((n for switch in _switches(template) for n in switch if closes(n, False) and not closes(n, True)), None)


def _switches(template: ChatTemplate) -> Iterator[dict[str, Any]]:
    """Yield variables that may turn reasoning on. They are guessed from the source, and wrong guesses do nothing."""
    return ({name: True} for name in dict.fromkeys(ABOUT_REASONING.findall(template.source)))


def _from_rendering(template: ChatTemplate, message: dict[str, Any], kwargs: dict[str, Any]) -> ReasoningMarks | None:
    reasoned = after(QUESTION, template.attempt([ASKING, {**message, "reasoning_content": THOUGHT}], kwargs=kwargs))
    if THOUGHT not in reasoned:
        return None
    before, _, rest = reasoned.partition(THOUGHT)
    plain = after(QUESTION, template.attempt([ASKING, message], kwargs=kwargs))
    prompt = after(QUESTION, template.attempt([ASKING], True, kwargs))
    header = min(shared_length(before, plain), shared_length(before, prompt))
    start = before[min([header, *[tag.start() for tag in TAG.finditer(before)][-1:]]) :]
    between = rest.partition(ANSWER)[0]
    end = found[0] if (found := re.match(rf"\s*(?:{TAG.pattern})\s*", between)) else between
    if not start.strip() or not end.strip():
        return None
    if ANSWER not in rest:
        return ReasoningMarks(start, end)
    answer_start = plain[header:].partition(ANSWER)[0]
    if end.strip() in answer_start or not between.endswith(answer_start) or not answer_start.strip():
        answer_start = ""
    return ReasoningMarks(start, end, between[len(end) :].removesuffix(answer_start), answer_start)


def _from_prompt(template: ChatTemplate, kwargs: dict[str, Any]) -> ReasoningMarks | None:
    prompt = after(QUESTION, template.attempt([ASKING], True, kwargs))
    plain = after(QUESTION, template.attempt([ASKING, ANSWERING], kwargs=kwargs))
    own = prompt[shared_length(prompt, plain) :]
    tags = list(TAG.finditer(own))
    if len(tags) == 2 and ABOUT_REASONING.search(own) and not own[tags[1].end() :].strip():  # an empty block
        return ReasoningMarks(own[tags[0].start() : tags[1].start()], own[tags[1].start() :])
    if (tag := OPENING_TAG.search(prompt)) and (ABOUT_REASONING.search(tag[1]) or tag[0] == own):
        closing = f"{tag[1][0]}/{tag[1][1:]}"
        return ReasoningMarks(tag[0], f"\n{closing}\n\n" if "\n" in tag[2] else closing)
    return None


def _from_stripping(template: ChatTemplate) -> ReasoningMarks | None:
    def kept(content: str) -> tuple[bool, bool]:
        text = template.attempt([ASKING, {**ANSWERING, "content": content}, ASKING])
        return THOUGHT in text, ANSWER in text

    tags = list(dict.fromkeys(TAG.findall(template.source)))
    start = next((tag for tag in tags if kept(f"{ANSWER}{tag}{THOUGHT}") == (False, True)), "")
    end = next((tag for tag in tags if kept(f"{start}{THOUGHT}{tag}{ANSWER}") == (False, True)), "")
    start = start or end.replace("/", "")
    return ReasoningMarks(start, end) if start != end and end else None
