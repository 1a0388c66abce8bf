"""The tokens between one sampled turn and the next, as the chat template writes them."""

from typing import Any

from grouptune.data.codec import Codec
from grouptune.episodes import Chat, Episode, Stop

MARK = "qzxTurnEndsHere"


def after_turn(codec: Codec, turn: Episode, observation: Chat) -> tuple[int, ...]:
    """Closes `turn` unless it closed itself, gives the observation, and opens the next turn.

    The real history is not rendered: a template may rewrite it, as Qwen3's drops earlier reasoning.
    """
    if not codec.has_chat_template:
        return codec.encode_after("\n", "\n" + plain_text(codec, observation))
    stand_in: dict[str, Any] = {"role": "assistant", "content": MARK}
    if is_tool_result := observation[0]["role"] == "tool":  # templates may demand the call that it answers
        call = {"name": observation[0].get("name", "unknown"), "arguments": {"argument": MARK}}
        stand_in["tool_calls"] = [{"type": "function", "function": call}]
    chat = [{"role": "user", "content": "?"}, stand_in, *observation]
    rendered = codec.render(chat, as_prompt=True, may_continue=False, strict=False)
    own = sum(message["content"].count(MARK) for message in observation)
    before, after = MARK, MARK.join(rendered.split(MARK)[-1 - own :])

    ends = [*codec.stop_strings, *codec.tokenizer.convert_ids_to_tokens(sorted(codec.stop_ids))]
    end = min((end for end in ends if end and end in after), key=after.index, default="")
    spelt_out = turn.stop is Stop.STRING and any(s in codec.decode(turn.chosen_tokens) for s in codec.stop_strings)
    if end and (turn.stop is Stop.TOKEN or spelt_out):
        before, after = end, after.partition(end)[2]
    elif is_tool_result:  # the rest of the stand-in's call
        after = after[after.index(end) :]
    return codec.encode_after(before, after)


def plain_text(codec: Codec, messages: Chat) -> str:
    """For a model without a chat template."""
    return "".join(codec.escape(message["content"]) + "\n" for message in messages)
