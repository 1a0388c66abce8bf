"""Python functions as tools, through transformers' schemas."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from grouptune.core.errors import InputError, first_line
from grouptune.core.fields import callable_name
from grouptune.rollouts.environments.protocol import replace_surrogates

Tool = Callable[..., Any]
Message = dict[str, Any]


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.schemas = [_schema(tool) for tool in tools]
        self._tools = {schema["function"]["name"]: tool for schema, tool in zip(self.schemas, tools, strict=True)}
        self.names = tuple(self._tools)
        if len(self._tools) < len(tools):
            raise InputError(f"two tools have one name, among {', '.join(map(callable_name, tools))}")

    def __contains__(self, name: str) -> bool:
        return name in self._tools

    def __bool__(self) -> bool:
        return bool(self._tools)

    def run(self, call: Any) -> Any:
        """Run a tool call and return its result. A malformed call raises ValueError, with a message for the policy."""
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(arguments := function.get("arguments") or {}, Mapping):
            raise ValueError("A tool call needs a name, and an object of arguments.")
        if name_of(call) not in self._tools:
            raise ValueError(f"Tool {name_of(call)} not found.")
        return self._tools[name_of(call)](**arguments)


def toolbox_of(environment: Any, shared: Sequence[Tool], may_be_empty: bool = False) -> Toolbox:
    """The `shared` tools, and those of an environment that has been reset."""
    if not isinstance(own := getattr(environment, "tools", ()), list | tuple):
        raise InputError(f"the environment's 'tools' must be a list of functions, not {own!r:.60}")
    if not (shared or own or hasattr(environment, "step") or may_be_empty):
        raise InputError(f"the environment {type(environment).__name__} has no step method, and no tools")
    return Toolbox([*shared, *own])


def name_of(call: Any) -> str:
    function = call.get("function") if isinstance(call, Mapping) else None
    return str(function.get("name", "unknown")) if isinstance(function, Mapping) else "unknown"


def reply(name: str, result: Any) -> Message:
    """The tool message for a result or an exception, worded as in TRL so that a policy works in both."""
    content = {"error": str(result) or type(result).__name__} if isinstance(result, Exception) else result
    return {"role": "tool", "name": name, "content": replace_surrogates(str(content))}


def _schema(tool: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError, TypeError) as error:
        raise InputError(
            f"the tool {callable_name(tool)} needs type hints, and a docstring with an 'Args:' section: "
            + first_line(error)
        ) from None
