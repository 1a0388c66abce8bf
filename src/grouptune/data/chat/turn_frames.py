"""Find the tokens that frame and end turns, from what a chat template writes around stand-in messages."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from grouptune.data.chat.chat_template import (
    ANSWER,
    ANSWERING,
    ARGUMENT,
    ASKING,
    CALLING,
    QUESTION,
    RESULT,
    RETURNING,
    ChatTemplate,
    after,
    shared_length,
)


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
    """Find how a template ends an answer and a tool call. `special` holds the tokens that could do so."""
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


def plain_framing_text(template: ChatTemplate) -> str:
    """Return what a template writes around the messages of the system, the user and the assistant."""
    chats = [[{"role": role, "content": "?"}, ASKING] for role in ("system", "developer")]
    chats += [[ASKING, ANSWERING], [ASKING, ANSWERING, ASKING]]
    return "\n".join(template.attempt(chat, chat[-1] is ASKING) for chat in chats)


def other_framing_text(template: ChatTemplate) -> str:
    """Return what a template writes around a tool's result, and for images and other media."""
    texts = [template.attempt([{"role": "user", "content": [{"type": kind}]}]) for kind in ("image", "video", "audio")]
    # The tags of a call are left out: they are inside a turn, and data sets write them in answers.
    called, returned = template.attempt([ASKING, CALLING]), template.attempt([ASKING, CALLING, RETURNING], True)
    if RESULT in returned:
        called, returned = after(ARGUMENT, called), after(ARGUMENT, returned) or after(QUESTION, returned)
        texts.append(returned[shared_length(called, returned) :])
    return "\n".join(texts)


def any_token_pattern(tokens: Collection[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of these tokens, and prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
