"""Describe Python functions to a model as tools, and run the calls that it writes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from grouptune.core.errors import InputError, first_line
from grouptune.core.fields import callable_name
from grouptune.rollouts.environments.content import result_content

Tool = Callable[..., Any] | Mapping[str, Any]  # a function, or {"use": function, "schema": schema}
Message = dict[str, Any]


class Toolbox:
    """The tools that one episode may call, with the schemas that its prompt shows.

    A tool's schema is the row's, if that has one of its name, or else the one that it was given with, or else one made
    from its docstring. `as_trl` keeps the "return" key of such a schema, as TRL does.
    """

    def __init__(self, tools: Sequence[Tool], row_schemas: Sequence[Any] = (), as_trl: bool = False) -> None:
        of_row = {} if as_trl else {name_of(schema): schema for schema in map(_with_type, row_schemas)}
        self.schemas: list[dict[str, Any]] = []
        self._tools: dict[str, Callable[..., Any]] = {}
        for tool in tools:
            function, given = _function_and_schema(tool)
            name = name_of(given) if given else callable_name(function)
            schema = of_row.get(name) or given or _schema_from_docstring(function, as_trl)
            if name_of(schema) in self._tools:
                raise InputError(f"two tools have one name, {name_of(schema)!r}")
            self._tools[name_of(schema)] = function
            self.schemas.append(schema)
        self.names = tuple(self._tools)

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


def tools_of(environment: Any, shared: Sequence[Tool], may_be_empty: bool = False) -> list[Tool]:
    """Return the recipe's tools, which are `shared`, followed by those of an environment that has been reset."""
    if not isinstance(own := getattr(environment, "tools", ()), list | tuple):
        raise InputError(f"the environment's 'tools' must be a list of functions, not {own!r:.60}")
    if not (shared or own or hasattr(environment, "step") or may_be_empty):
        raise InputError(f"the environment {type(environment).__name__} has no step method, and no tools")
    return [*shared, *own]


def name_of(call: Any) -> str:
    """Return the name of the function in a tool call or a tool's schema, or "unknown" if it has none."""
    function = call.get("function") if isinstance(call, Mapping) else None
    return str(function.get("name", "unknown")) if isinstance(function, Mapping) else "unknown"


def reply(name: str, result: Any) -> Message:
    """Return the tool message for a result or an exception, worded as in TRL so that a policy works in both."""
    content = {"error": str(result) or type(result).__name__} if isinstance(result, Exception) else result
    return {"role": "tool", "name": name, "content": result_content(content)}


def _function_and_schema(tool: Tool) -> tuple[Callable[..., Any], dict[str, Any] | None]:
    if callable(tool):
        return tool, None
    if not isinstance(tool, Mapping) or not callable(tool.get("use")):
        raise InputError(f"a tool must be a function, or a dict with the keys 'use' and 'schema', not {tool!r:.60}")
    given = _with_type(tool["schema"]) if isinstance(tool.get("schema"), Mapping) else {}
    if not isinstance(given.get("function"), Mapping) or not isinstance(given["function"].get("name"), str):
        raise InputError(f"the schema of the tool {callable_name(tool['use'])} needs 'name' and 'parameters'")
    return tool["use"], given


def _with_type(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Wrap a bare schema as {"type": "function", "function": ...}, the form that chat templates expect."""
    return dict(schema) if "function" in schema else {"type": "function", "function": dict(schema)}


def _schema_from_docstring(tool: Callable[..., Any], keeps_return: bool) -> dict[str, Any]:
    try:
        schema = get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError, TypeError) as error:
        raise InputError(
            f"the tool {callable_name(tool)} needs type hints and a docstring with an 'Args:' section, or a schema of "
            f"its own: {first_line(error)}"
        ) from None
    if not keeps_return:  # no server sends this key, so the model would not see it once deployed
        schema["function"].pop("return", None)
    return schema
