"""Lays out an agent's calls as one conversation, for rewards and for the report."""

from collections.abc import Sequence

from grouptune.core.episodes import Chat, ToolUse
from grouptune.core.errors import first_line
from grouptune.rollouts.agents.calls import Turn
from grouptune.rollouts.agents.history import same_messages
from grouptune.rollouts.environments.tools import name_of


def transcript(turns: Sequence[Turn]) -> tuple[Chat, dict[int, int]]:
    """Return the messages after the first call's, and where a call did not go on from the message before it.

    Each turn adds the messages that its call does not share with an earlier one, and then its answer. The second
    result maps the index of such a call's first message to the number of messages that it shares.
    """
    messages: Chat = []
    chats, jumps = [turn.messages for turn in turns[:1]], {}
    for turn in turns:
        own = turn.messages
        if (shared := same_messages(own, chats[-1])) < len(chats[-1]):
            shared = jumps[len(messages)] = max(same_messages(own, chat) for chat in chats)
        messages += [*own[shared:], turn.choice.message]
        chats.append([*own, turn.choice.message])
    return messages, jumps


def tool_uses(turn: Turn) -> list[ToolUse]:
    """Return the tool calls in an answer. The agent runs them, so only a malformed call is known to have failed."""
    if problem := turn.choice.problem:
        return [ToolUse("", first_line(problem))]
    known, called = set(map(name_of, turn.tools)), map(name_of, turn.choice.message.get("tool_calls", ()))
    return [ToolUse(name, "") if name in known else ToolUse("", f"Tool {name} not found.") for name in called]
