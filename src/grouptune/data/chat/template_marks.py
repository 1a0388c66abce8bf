"""Find how a chat template delimits turns and marks reasoning, by rendering placeholder messages."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from grouptune.core.episodes import ReasoningMarks
from grouptune.data.chat.chat_template import (
    ANSWER,
    ANSWERING,
    ARGUMENT,
    ASKING,
    CALLING,
    QUESTION,
    RESULT,
    RETURNING,
    TAG,
    ChatTemplate,
    after,
    shared_length,
)

THOUGHT = "qzxThought"
ABOUT_REASONING = re.compile(r"\b\w*(?:think|thought|reason)\w*", re.IGNORECASE)
OPENING_TAG = re.compile(r"(<[\w:-]+>|\[[A-Z_]+\])(\s*)\Z")


@dataclass(frozen=True)
class TurnEnds:
    """The text and the stop tokens with which a chat template ends an assistant's turn. A missing token is empty."""

    closing: str = ""  # all that the template writes after the last answer of a chat
    answer: str = ""  # the token at which sampling must stop after an answer
    call: str = ""  # and after a tool call

    @property
    def before_stop(self) -> str:
        """Return the text between an answer and its stop token, such as "<|END_RESPONSE|>"."""
        return self.closing.partition(self.answer)[0].strip() if self.answer else ""


def find_turn_ends(template: ChatTemplate, special: Collection[str]) -> TurnEnds:
    """Find how a template ends an answer and a tool call. `special` holds the candidates for a stop token."""
    token = any_token_pattern(special)
    exchange = template.attempt([ASKING, ANSWERING])
    closing, call_closing = after(ANSWER, exchange), after(ARGUMENT, template.attempt([ASKING, CALLING]))
    to_question = after(ANSWER, template.attempt([ASKING, ANSWERING, ASKING]))
    to_result = after(ARGUMENT, template.attempt([ASKING, CALLING, RETURNING]))

    if not closing.strip():  # nothing closes a turn, so it ends at the token that opens the next message
        rests = (to_question.lstrip(), to_result[shared_length(call_closing, to_result) :].lstrip())
        answer, call = (opening[0] if (opening := token.match(rest)) else "" for rest in rests)
        return TurnEnds(closing, answer, call or answer)
    if not (tokens := token.findall(closing)):
        return TurnEnds(closing)
    if exchange == template.attempt([ASKING, ANSWERING], open_turn=True) and closing == after(
        QUESTION, template.attempt([ASKING])
    ):  # it opens another turn whether or not it is asked to
        answer = tokens[0]
    else:  # an earlier token may only end a part of the turn, and a token that only the last turn gets ends the text
        answer = (token.findall(closing[: shared_length(closing, to_question)]) or tokens)[-1]
    last = token.findall(call_closing)[-1:]
    has_own_end = last and answer not in call_closing and call_closing.rstrip().endswith(last[0])
    return TurnEnds(closing, answer, last[0] if has_own_end else answer)


def framing_tokens(template: ChatTemplate, tag: re.Pattern[str], special: set[str], images: str) -> set[str]:
    """Return the tags that a template writes around messages, and the special tokens around tool results and media.

    `images` is a text with the tokens that the model's processor writes for an image.
    """
    chats = [[{"role": role, "content": "?"}, ASKING] for role in ("system", "developer")]
    chats += [[ASKING, ANSWERING], [ASKING, ANSWERING, ASKING]]
    plain = "\n".join(template.attempt(chat, chat[-1] is ASKING) for chat in chats)
    other = [template.attempt([{"role": "user", "content": [{"type": kind}]}]) for kind in ("image", "video", "audio")]
    # The tags of a call are left out: they are inside a turn, and data sets write them in answers.
    called, returned = template.attempt([ASKING, CALLING]), template.attempt([ASKING, CALLING, RETURNING], True)
    if RESULT in returned:
        called, returned = after(ARGUMENT, called), after(ARGUMENT, returned) or after(QUESTION, returned)
        other.append(returned[shared_length(called, returned) :])
    return {*tag.findall(plain)} | ({*tag.findall("\n".join(other) + images)} & special)


def any_token_pattern(tokens: Collection[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of these tokens, and prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def find_reasoning_marks(template: ChatTemplate) -> ReasoningMarks | None:
    """Return the tags that a chat template uses to start and end reasoning, or None if it has none."""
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
