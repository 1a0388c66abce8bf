"""Turns the body of a request into a call, whose messages and tools are in the form that the codec reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from grouptune.core.episodes import Chat, Image
from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec, TemplateInputs
from grouptune.data.chat.dropped_fields import NO_TOOLS
from grouptune.data.chat.messages import images_in, read_messages
from grouptune.data.chat.template_marks import reasoning_switch
from grouptune.server.errors import ApiError, unsupported
from grouptune.server.images import ImageReader
from grouptune.server.schema import Body, Message, Part, ToolCall, require_few_values


@dataclass(frozen=True)
class ChatCall:
    """One request for a chat completion, checked against what the model can do."""

    body: Body  # as the client sent it, for its sampling settings and the form of the reply
    messages: Chat  # with their images loaded, and their tool calls' arguments parsed
    inputs: TemplateInputs  # the tools that the model is shown, and the chat template's variables

    @property
    def images(self) -> tuple[Image, ...]:
        """The images in the messages, in order."""
        return images_in(self.messages)

    @property
    def n(self) -> int:
        """The number of answers that the client wants."""
        return self.body.n

    @property
    def max_tokens(self) -> int | None:
        """The client's limit on the length of an answer, if it set one."""
        return self.body.max_completion_tokens or self.body.max_tokens

    @property
    def stop(self) -> tuple[str, ...]:
        """The client's strings that end an answer."""
        return tuple(filter(None, self.body.stop))

    @property
    def required_tools(self) -> list[str]:
        """The names of the tools of which the answer must call one. It is empty if the answer need call none."""
        choice = self.body.tool_choice
        return [tool.function.name for tool in choice.tools or self.body.tools if choice.mode == "required"]


def read_call(body: Body, codec: Codec) -> ChatCall:
    """Make the call that a request's body describes, or raise ApiError if the model cannot be given all of it."""
    images = ImageReader(codec)
    given = [_message(message, f"messages[{place}]", images) for place, message in enumerate(body.messages)]
    require_few_values([message["tool_calls"] for message in given])
    if not codec.template.writes_calls and any(message.tool_calls for message in body.messages):
        raise unsupported("messages", f"For this model, {NO_TOOLS}.")
    try:
        messages = codec.adapted(read_messages(given, "messages"))
    except InputError as error:
        raise ApiError(f"Invalid 'messages': {error}.", "messages") from None
    return ChatCall(body, messages, TemplateInputs(_shown_tools(body, codec), _template_kwargs(body, codec)))


def _message(message: Message, param: str, images: ImageReader) -> dict[str, Any]:
    fields = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
    fields["content"] = _parts(message.content, f"{param}.content", images) or message.refusal
    fields["reasoning_content"] = message.reasoning_content or message.reasoning or None
    calls = enumerate(message.tool_calls)
    return fields | {"tool_calls": [_tool_call(call, f"{param}.tool_calls[{place}]") for place, call in calls]}


def _parts(content: Sequence[Part], param: str, images: ImageReader) -> list[dict[str, Any]]:
    """Load the images of a content, and join texts that meet, since apart they could spell a control token."""
    parts: list[dict[str, Any]] = []
    texts: list[str] = []

    def end_text() -> None:
        parts.extend([{"type": "text", "text": "".join(texts)}] if texts else [])
        texts.clear()

    for place, part in enumerate(content):
        if part.type == "image_url":
            end_text()
            url = part.image_url.url if part.image_url else ""
            parts.append({"type": "image", "image": images.read(url, f"{param}[{place}].image_url")})
        else:
            texts.append(part.text or part.refusal)
    end_text()
    return parts


def _tool_call(call: ToolCall, param: str) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    try:
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments  # it limits the depth
    except ValueError:
        raise ApiError(f"'{param}.function.arguments' is not valid JSON.", f"{param}.function.arguments") from None
    return {"id": call.id, "function": {"name": call.function.name, "arguments": arguments}}


def _shown_tools(body: Body, codec: Codec) -> list[dict[str, Any]]:
    """Return the schemas that the model gets. One that may call no tool is shown none, so that it does not try."""
    choice, offered = body.tool_choice, {tool.function.name for tool in body.tools}
    allowed = {tool.function.name for tool in choice.tools or body.tools}
    if unknown := sorted(allowed - offered):
        raise ApiError(f"'tool_choice' names {unknown[0]!r:.80}, which is not in 'tools'.", "tool_choice")
    if choice.mode == "required" and not offered:
        raise ApiError("'tool_choice' requires a call, and there are no 'tools'.", "tool_choice")
    if choice.mode == "none" or not offered:
        return []
    if not codec.template.shows_tools:
        raise unsupported("tools", f"For this model, {NO_TOOLS}.")
    # A required call is begun for the model, so its prompt can stay that of the calls before and after.
    return [tool.model_dump() for tool in body.tools if choice.mode == "required" or tool.function.name in allowed]


def _template_kwargs(body: Body, codec: Codec) -> dict[str, Any]:
    """Return the variables that the request sets and that the chat template reads."""
    kwargs: dict[str, Any] = {}
    if effort := body.reasoning_effort:
        switch = reasoning_switch(codec.template, codec.reasoning_marks) if codec.reasoning_marks else None
        kwargs = {"reasoning_effort": effort, switch or "enable_thinking": effort != "none"}
    kwargs |= body.chat_template_kwargs
    return {name: value for name, value in kwargs.items() if codec.template.mentions(name)}
