"""Declares the body of a chat completion request. A field that is not declared here is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError, from_json

from grouptune.server import limits
from grouptune.server.errors import ApiError, unsupported

# These concern only OpenAI's own billing, storage or speed, or are hints that no model is bound by.
WITHOUT_EFFECT = frozenset(
    {
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "prediction",
        "verbosity",
    }
)
# These are accepted only with the value that asks for nothing.
NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "functions": [],
}
INSTEAD = {
    **dict.fromkeys(["frequency_penalty", "presence_penalty"], "Use 'repetition_penalty'."),
    **dict.fromkeys(["functions", "function_call"], "Use 'tools' and 'tool_choice'."),
    "response_format": "Answers are not held to a format. Ask for it in the prompt, or name a tool in 'tool_choice'.",
}
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARACTERS)]
StopString = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]


class _Object(BaseModel):
    """A JSON object in which null is the same as a missing field."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class ImageUrl(_Object):
    url: str


class Part(_Object):
    type: Literal["text", "refusal", "image_url"]
    text: str = ""
    refusal: str = ""
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _require_text(self) -> Self:
        if self.type == "text" and "text" not in self.model_fields_set:
            raise PydanticCustomError("missing", "A part of the type 'text' needs a 'text'")
        return self


class CalledFunction(_Object):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Object):
    """One message of the chat. Clients send back answers with fields of their own, which are left out."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = []
    refusal: str = ""
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[list[ToolCall], Field(max_length=limits.CALLS_IN_MESSAGE)] = []
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise PydanticCustomError("content_type", "Input should be a string, or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise PydanticCustomError("missing", "A message of this role needs a 'content'")
        return self


class Function(_Object):
    """A tool's schema. `strict` is left out, since arguments are not held to the schema."""

    name: Name
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(_Object):
    type: Literal["function"] = "function"
    function: Function


class ToolChoice(_Object):
    """Says whether the model may or must call a tool, and which. Each of the protocol's forms is read into this one."""

    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[list[Tool] | None, Field(max_length=limits.TOOLS)] = None

    @model_validator(mode="before")
    @classmethod
    def _from_any_form(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {"mode": given}
        return given.get("allowed_tools", {"mode": "required", "tools": [given]})


class StreamOptions(_Object):
    include_usage: bool = False


class Body(_Object):
    """The fields of a request. A sampling setting that the client leaves out is None."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice.model_construct()
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None
    stop: Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS)] = []
    seed: int | None = None
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    top_p: Annotated[float | None, Field(ge=0, le=1)] = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)] = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # vLLM's additions to the protocol.
    top_k: Annotated[int | None, Field(ge=-1, lt=2**31)] = None
    min_p: Annotated[float | None, Field(ge=0, le=1)] = None
    repetition_penalty: Annotated[float | None, Field(ge=0.1, le=10)] = None
    chat_template_kwargs: Annotated[dict[Name, str | bool | int | float], Field(max_length=limits.TEMPLATE_KWARGS)] = {}
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


def require_few_values(value: Any) -> None:
    """Refuse parsed JSON with more values than the limit, without visiting them all."""
    values = [value]
    for own in values:
        if isinstance(own, dict | list):
            if len(values) + len(own) > limits.VALUES:
                raise ApiError(f"A request may hold {limits.VALUES:,} JSON values.", None, "request_too_large")
            values += own.values() if isinstance(own, dict) else own


def read_body(sent: bytes) -> Body:
    """Parse and check the JSON text of a request, or raise the ApiError that names its first fault."""
    try:
        require_few_values(fields := from_json(sent))
        body = Body.model_validate(fields)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"])[1:200]
        where = f"'{param}'" if param else "request body"
        raise ApiError(f"Invalid {where}: {fault['msg']}.", param or None, "invalid_value") from None
    except ValueError as error:
        raise ApiError(f"The request's body is not valid JSON: {error}.") from None
    for name, value in (body.model_extra or {}).items():
        if name not in WITHOUT_EFFECT and value != NEUTRAL.get(name):
            raise unsupported(name[:200], INSTEAD.get(name, "This server cannot honour it."))
    return body
