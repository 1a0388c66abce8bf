"""The built-in reward `judge`: a model behind an OpenAI-compatible address grades each answer by a rubric."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from grouptune.core.episodes import Answer, Chat
from grouptune.core.errors import InputError
from grouptune.rewards.builtin.judge_prompts import judge_messages, read_score
from grouptune.rewards.calls import Plan
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.gold import is_empty
from grouptune.rewards.protocol import Context, Setup, built_in
from grouptune.usercode.threads import map_concurrently

KEYS = ("base_url", "model", "rubric", "scale", "api_key_env", "column", "fields", "tag", "options")
CONCURRENCY, RETRIES, TIMEOUT = 8, 5, 60.0
ASKS = 3  # for a reply with a score in it
REMEMBERED = 50_000  # verdicts
SUSPICIOUS_FAILURES = 4  # in a row, after which a request that has worked is sent again
ONE_REQUESTS_FAULT = (400, 413, 422)  # such as a text that is too long, or that a filter refuses

Verdict = tuple[float, str]  # the score, and the end of the reply


class JudgeError(Exception):
    """The judge gave no score for one answer."""


class JudgeUnavailable(JudgeError):
    """The server did not reply, or refused for a reason other than the answer, and retries did not help."""


@built_in("judge", *KEYS, "concurrency", "retries", "timeout")
class JudgeReward:
    plan = Plan(retries=0)  # the client repeats each call by itself

    def __init__(self, setup: Setup) -> None:
        self._name, self._settings, self.column = setup.name, setup.settings, setup.settings.column
        self._key = _checked_key(setup)
        self._client = _make_client(setup, self._key)
        self._verdicts: dict[bytes, Verdict] = {}  # by the digest of the messages, oldest first
        self._last_graded: Chat | None = None
        self._outage: JudgeError | None = None
        self._failures, self._lock = 0, threading.Lock()  # in a row

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | Exception]:
        if self._outage:  # remembered verdicts must not make it seem to be over
            self._outage = self._probe(self._client.with_options(max_retries=0))
        chats = list(map(self._messages, answers))
        digests = [hashlib.sha256(json.dumps(chat).encode()).digest() for chat in chats]
        new = {digest: chat for digest, chat in zip(digests, chats, strict=True) if digest not in self._verdicts}
        concurrency = self._settings.concurrency or CONCURRENCY
        found = dict(zip(new, map_concurrently(self._grade_unless_down, list(new.values()), concurrency), strict=True))
        outcomes = [found.get(digest) or self._verdicts[digest] for digest in digests]
        verdicts = {digest: reply for digest, reply in found.items() if isinstance(reply, tuple)}
        self._verdicts |= verdicts
        for digest in list(self._verdicts)[:-REMEMBERED]:
            del self._verdicts[digest]
        if new and not verdicts and not self._outage:
            self._outage = self._probe(self._client)
        if self._outage:
            raise self._outage
        context.metrics[f"rewards/{self._name}/asked"] = [len(new)]
        context.columns[self._name] = [item[1] if isinstance(item, tuple) else str(item) for item in outcomes]
        return [item[0] if isinstance(item, tuple) else item for item in outcomes]

    def _grade_unless_down(self, messages: Chat) -> Verdict | JudgeError:
        """Once the judge is known to be down, the remaining answers do not each wait for their retries."""
        outcome = self._outage or self._grade(messages, self._client)
        with self._lock:
            if isinstance(outcome, tuple):
                self._failures, self._last_graded = 0, messages
            elif not self._outage:
                self._failures = (self._failures + 1) % SUSPICIOUS_FAILURES
                if not self._failures:
                    never_replied = self._last_graded is None and isinstance(outcome, JudgeUnavailable)
                    self._outage = outcome if never_replied else self._probe(self._client)
        return outcome

    def _probe(self, client: Any) -> JudgeError | None:
        """The error, if a request that has worked now fails. Then the fault is not the answers'."""
        outcome = self._last_graded and self._grade(self._last_graded, client)
        return outcome if isinstance(outcome, JudgeError) else None

    def _messages(self, answer: Answer) -> Chat:
        settings, row = self._settings, answer.prompt.row
        material: dict[str, Any] = {"prompt": answer.prompt.content}
        if settings.fields:
            material["facts"] = {name: row.get(name) for name in settings.fields}
        if settings.column and not is_empty(row.get(settings.column)):
            material["reference_answer"] = row[settings.column]
        material["answer"] = answer.conversation.messages if answer.conversation else final_answer(answer, settings.tag)
        return judge_messages(settings.rubric or "", settings.scale, material)

    def _grade(self, messages: Chat, client: Any) -> Verdict | JudgeError:
        try:
            for _ in range(ASKS):
                reply, is_cut = self._ask(messages, client)
                if not is_cut and (score := read_score(reply, self._settings.scale)) is not None:
                    return score, reply[-1000:]
        except JudgeError as error:
            return error
        problem = "was cut off" if is_cut else "does not end with a score in the range of rewards.scale"
        return JudgeError(f"the judge's reply {problem}: {reply[-200:]!r}")

    def _ask(self, messages: Chat, client: Any) -> tuple[str, bool]:
        """The judge's reply, and whether a token limit cut it off."""
        import openai

        try:
            response = client.chat.completions.create(
                model=self._settings.model, messages=messages, extra_body={"temperature": 0} | self._settings.options
            )
            choice = response.choices[0]
            reply = choice.message.content or choice.message.refusal or ""
        except openai.APIError as error:
            status, text = getattr(error, "status_code", None), f"{self._settings.base_url}: {error}"
            if status == 401 and not self._key:
                text += ". Name the variable that holds the key in rewards.api_key_env"
            kind = JudgeError if status in ONE_REQUESTS_FAULT else JudgeUnavailable
            raise kind(self._without_key(text)[:1000]) from None
        except (AttributeError, LookupError, TypeError, ValueError):  # the client does not validate what it gets
            raise JudgeError(f"{self._settings.base_url} did not reply with a chat completion") from None
        return self._without_key(str(reply)), choice.finish_reason == "length"

    def _without_key(self, text: str) -> str:
        """A server may quote the key."""
        return text.replace(self._key, "***") if self._key and len(self._key) > 3 else text


def _checked_key(setup: Setup) -> str | None:
    """Refuse settings that cannot work, and return the API key. Only a variable that the recipe names is sent."""
    settings, subject = setup.settings, f"the reward {setup.name!r}"
    if missing := [key for key in ("base_url", "model", "rubric") if not getattr(settings, key)]:
        raise InputError(f"{subject} needs the key {' and '.join(map(repr, missing))}")
    if not re.match(r"https?://[^/\s]", settings.base_url or ""):
        raise InputError(f"{subject}: base_url must begin with http:// or https://, and usually ends in /v1")
    if settings.scale[0] >= settings.scale[1]:
        raise InputError(f"{subject}: scale must be the worst score and then a higher one, as in [1, 5]")
    if taken := sorted(settings.options.keys() & {"model", "messages", "stream"}):
        raise InputError(f"{subject}: its options cannot set {taken[0]!r}")
    for table in setup.tables:
        for column in filter(None, (settings.column, *settings.fields)):
            table.require(column, subject)
    if not settings.api_key_env:
        return None
    if not re.fullmatch(r"[!-~]+", key := os.environ.get(settings.api_key_env, "").strip()):
        problem = "holds characters that no key has" if key else "is not set"
        raise InputError(f"{subject}: the environment variable {settings.api_key_env} {problem}")
    return key


def _make_client(setup: Setup, key: str | None) -> Any:
    if not find_spec("openai"):
        raise InputError(f"the reward {setup.name!r} needs openai: install grouptune with the extra 'judge'")
    import openai

    settings = setup.settings
    return openai.OpenAI(
        base_url=settings.base_url,
        api_key=key or "none",  # or the client would send OPENAI_API_KEY to any address
        timeout=settings.time_limit(TIMEOUT),
        max_retries=RETRIES if settings.retries is None else settings.retries,
    )
