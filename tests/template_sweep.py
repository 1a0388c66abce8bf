"""Every chat template that TRL ships, with several kinds of chat, judged by transformers' own renderings.

`python tests/template_sweep.py [TOKENIZER]` prints the counts. The tests use the tiny tokenizer.
"""

import copy
import json
import re
import sys
from collections import Counter
from pathlib import Path

import tiny
import trl
from transformers import AutoTokenizer

from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.data.settings import DataSettings
from grouptune.data.sources.files import load_table

TEMPLATES = {path.stem: path for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))}
SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|<\w+_of_\w+>|</?(?:think|assistant|user|image|s)>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
EOS = "<|endoftext|>"
# The tokens at which the published models stop. The tokenizers here declare only EOS, as a base model's would.
STOPS = re.compile(
    r"<\|(?:im_end|endoftext|eot_id|eot|return|call|user|observation|END_OF_TURN_TOKEN|content_model_end_sampling)\|>"
    r"|<end_of_turn>|<end_of_utterance>|<turn\|>|<\|tool_response>|</assistant>|</s>|<.end▁of▁sentence.>"
    r"|<\|end\|>(?!<\|start\|>)"
)
BLOCKS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>")]
OTHER_MARKS = re.compile(r"\[THINK\]|<\|channel\|?>|<\|\w*thinking\|>|to=self", re.IGNORECASE)


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", **fields):
    return {"role": "assistant", "content": text, **fields}


def call(city, number=1):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"type": "function", "id": f"call0000{number}", "function": function}


def result(text, number=1):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": text}


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": CITY}}]
CHATS = {
    "plain": [user("Capital?"), assistant("Paris.")],
    "system": [{"role": "system", "content": "Hurry."}, user("Capital?"), assistant("Paris.")],
    "two turns": [user("Capital?"), assistant("Paris."), user("Spain?"), assistant("Madrid.")],
    "reasoning": [
        user("Capital?"),
        assistant("Paris.", reasoning_content="France."),
        user("Spain?"),
        assistant("Madrid.", reasoning_content="Iberia."),
    ],
    "reasoning in the text": [user("Capital?"), assistant("<think>\nFrance.\n</think>\n\nParis.")],
    "tool call": [user("Rain?"), assistant(tool_calls=[call("Oslo")]), result("Drizzle"), assistant("Yes.")],
    "reasoned tool call": [
        user("Rain?"),
        assistant(tool_calls=[call("Oslo")], reasoning_content="Look."),
        result("Drizzle"),
        assistant("Yes.", reasoning_content="Wet."),
    ],
    "two tool calls": [
        user("Rain?"),
        assistant(tool_calls=[call("Oslo"), call("Rome", 2)]),
        result("Drizzle"),
        result("Sunny", 2),
        assistant("Once."),
    ],
}


def tokenizer_for(name, base=None):
    """A tokenizer with the published template `name` and its special tokens."""
    tokenizer = copy.deepcopy(base) if base else tiny.make_tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = TEMPLATES[name].read_text(encoding="utf-8"), EOS
    text = tokenizer.chat_template + rendered(tokenizer, CHATS["system"])
    tokenizer.add_tokens(sorted({*SPECIAL.findall(text)}), special_tokens=True)
    return tokenizer


def codec_for(tokenizer):
    return Codec(tokenizer, frozenset([tokenizer.eos_token_id]))


def rendered(tokenizer, chat, **options):
    """transformers' rendering, in the first form of the messages of which it shows the most. Empty if it raises."""
    as_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in chat]
    as_text = copy.deepcopy(chat)
    for function in (item["function"] for message in as_text for item in message.get("tool_calls", ())):
        function["arguments"] = json.dumps(function["arguments"])
    texts = [""]
    for form in (chat, as_text, as_parts):
        try:
            texts.append(tokenizer.apply_chat_template(form, tokenize=False, **options))
        except Exception:
            continue
        if all(word in texts[-1] for message in chat for word in words(message)) and "{'city'" not in texts[-1]:
            return texts[-1]
    return max(texts, key=lambda text: (sum(word in text for m in chat for word in words(m)), bool(text)))


def words(message):
    """The message's answer and arguments. Each is in no other message."""
    cities = [item["function"]["arguments"]["city"] for item in message.get("tool_calls", ())]
    return [*message["content"].split()[-1:], *cities]


def thought(message):
    return message.get("reasoning_content") or "".join(re.findall(r"<think>\s*(\S+)", message["content"]))


def judge(tokenizer, codec, kind, **kwargs):
    """Returns "trained", "warned" or "refused" if grouptune is right about this chat. Otherwise it raises."""
    chat, tools = CHATS[kind], TOOLS if "tool" in kind else None
    options = {"tools": tools, **kwargs}
    row = {"messages": chat, "tools": tools, "chat_template_kwargs": kwargs}
    has_other_marks = "</think>" not in tokenizer.chat_template and OTHER_MARKS.search(tokenizer.chat_template)
    if has_other_marks and kind == "reasoning in the text":  # it must be trained as if it were in a field
        chat = CHATS["reasoning"][:2]
    turns = [place for place, message in enumerate(chat) if message["role"] == "assistant"]
    prompts = [rendered(tokenizer, chat[:turn], add_generation_prompt=True, **options) for turn in turns]
    wholes = [rendered(tokenizer, chat[: turn + 1], **options) for turn in turns]
    needed = [word for message in chat if message["role"] != "system" for word in words(message)]
    can_express = all(prompts + wholes) and all(word in wholes[-1] for word in needed)
    examples = SupervisedExamples(load_table([row]), DataSettings(train_on="assistant", layout="trl"), codec)
    try:
        episodes = examples.episodes(0)
    except InputError as error:
        if can_express:
            raise AssertionError(f"refused: {error}") from None
        return "refused"
    assert can_express, "trained, although the template cannot express it"

    spans = [
        (episode.tokens[:start], episode.tokens[start:end])
        for episode in episodes
        for start, end in zip(
            [place for place in episode.loss_positions if place - 1 not in episode.loss_positions],
            [place + 1 for place in episode.loss_positions if place + 1 not in episode.loss_positions],
            strict=True,
        )
    ]
    warnings = " ".join(examples.left_out.describe())
    assert len(spans) == len(turns)
    lost = False
    for turn, prompt, whole, (context, ids) in zip(turns, prompts, wholes, spans, strict=True):
        assert list(context) == tokenizer.encode(prompt, add_special_tokens=False), "not sampling's prompt"
        lost |= judge_turn(chat[turn], prompt, whole, text := tokenizer.decode(ids))
        assert not (has_other_marks and "think>" in text), f"not the template's marks: {text!r}"
        [stop] = [token for token in ids if token in codec.stop_ids]
        assert text.rstrip().endswith(tokenizer.decode([stop])), f"goes on after its stop token: {text!r}"
        assert STOPS.findall(text) == [tokenizer.decode([stop])], f"not the model's stop token: {text!r}"
    assert all(re.search("reasoning|'system'|schemas", line) for line in examples.left_out.describe()), warnings
    assert lost == ("reasoning" in warnings), f"lost: {lost}, and the warning is {warnings!r}"
    assert (kind == "system" and "Hurry." not in prompts[0]) == ("'system'" in warnings)
    assert (bool(tools) and "Forecasts" not in prompts[0]) == ("schemas" in warnings)
    return "warned" if warnings else "trained"


def judge_turn(message, prompt, whole, text):
    """Check the trained `text` of one turn. Returns True if it lacks the message's reasoning, for a good reason."""
    body = STOPS.split(text)[0]
    assert [text.count(word) for word in words(message)] == [1] * len(words(message)), text
    first = min(words(message), key=text.index)
    assert STOPS.split(whole[whole.rindex(first) :])[0] == body[body.index(first) :], f"another ending: {text!r}"
    for start, end in BLOCKS:
        ending = prompt[-20:] + text
        assert ending.rfind(start) <= ending.rfind(end), f"the reasoning never ends: {text!r}"
        assert text.count(end) <= 1, f"it ends twice: {text!r}"
        assert start not in text or not prompt.rstrip().endswith(start), f"it starts twice: {text!r}"
        assert not re.search("model|assistant", body.partition(end)[2]), f"a second header: {text!r}"

    reasoning = thought(message)
    own = STOPS.split(whole.removeprefix(prompt))[0]
    if (
        whole.startswith(prompt)
        and reasoning in own
        and (prompt[-9:] + own).count("<think>") <= 1 >= own.count("</think>")
    ):
        opens = prompt.rstrip().endswith("<think>") and "</think>" not in own
        assert body == own or opens, f"{text!r} is not the template's {own!r}"
    else:  # anything that is not the message's own must be what the template writes for a turn
        added = body[: body.index(first)].replace(reasoning, "\0") if reasoning else body[: body.index(first)]
        pieces = re.split("\0|</?think>|<channel\\|>", added)
        assert all(piece.strip() in whole for piece in pieces), f"not from the template: {text!r}"
    if reasoning in text:
        assert text.index(reasoning) <= text.index(first)
        return False
    is_closed = prompt.rstrip().endswith(tuple(end for _, end in BLOCKS))
    assert is_closed or reasoning not in whole[len(prompt) - 20 :], f"the reasoning is lost: {text!r}"
    return True


def sweep(name, base=None):
    """The outcome of each kind of chat, with the template's own setting for reasoning and with each of its others."""
    tokenizer = tokenizer_for(name, base)
    codec = codec_for(tokenizer)
    switches = [switch for switch in ("enable_thinking",) if switch in tokenizer.chat_template]
    switches += ["thinking"] * ("not thinking is defined" in tokenizer.chat_template)
    outcomes = {}
    for kwargs in [{}, *({switch: value} for switch in switches for value in (True, False))]:
        for kind in CHATS:
            try:
                outcomes[kind, str(kwargs)] = judge(tokenizer, codec, kind, **kwargs)
            except AssertionError as error:
                outcomes[kind, str(kwargs)] = f"wrong: {error}"
    return outcomes


if __name__ == "__main__":
    base = AutoTokenizer.from_pretrained(sys.argv[1]) if sys.argv[1:] else None
    counts = {kind: Counter() for kind in CHATS}
    for name in TEMPLATES:
        for (kind, kwargs), outcome in sweep(name, base).items():
            counts[kind][outcome.partition(":")[0]] += 1
            if outcome.startswith("wrong"):
                print(name, kind, kwargs, outcome)
    print(f"{len(TEMPLATES)} templates")
    for kind, count in [*counts.items(), ("all", sum(counts.values(), Counter()))]:
        print(
            kind, *(f"{outcome} {count[outcome]}" for outcome in ("trained", "warned", "refused", "wrong")), sep=" | "
        )
