"""Python functions as tools, through transformers' schemas and its parser of responses."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from grouptune.envs.protocol import replace_surrogates
from grouptune.errors import InputError, first_line
from grouptune.recipe.fields import callable_name

Tool = Callable[..., Any]
Message = dict[str, Any]


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.schemas = [_schema(tool) for tool in tools]
        self._tools = {schema["function"]["name"]: tool for schema, tool in zip(self.schemas, tools, strict=True)}
        if len(self._tools) < len(tools):
            raise InputError(f"two tools have one name, among {', '.join(map(callable_name, tools))}")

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


def name_of(call: Any) -> str:
    function = call.get("function") if isinstance(call, Mapping) else None
    return str(function.get("name", "unknown")) if isinstance(function, Mapping) else "unknown"


def reply(name: str, result: Any) -> Message:
    """The tool message for a result or an exception, worded as in TRL so that a policy works in both."""
    content = {"error": str(result) or type(result).__name__} if isinstance(result, Exception) else result
    return {"role": "tool", "name": name, "content": replace_surrogates(str(content))}


class CallReader:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, family: str, given: Mapping[str, Any] | None) -> None:
        from transformers.cli.serving.utils import get_response_template  # slow to import

        self._tokenizer = tokenizer
        self._template = given or get_response_template(tokenizer, SimpleNamespace(model_type=family))
        if self._template is None:
            raise InputError(
                f"tools need a response_template to read calls with. The tokenizer of {tokenizer.name_or_path} has "
                f"none, and transformers knows none for {family}; give one in environment.response_template, or "
                "in a script set tokenizer.response_template."
            )
        try:
            tokenizer.get_response_parser(self._template, prefix="")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"the response_template is not valid: {first_line(error)}") from None

    def read(self, prompt: Sequence[int], turn: Sequence[int], tools: Toolbox) -> Message:
        """Parse a sampled turn into an assistant message with tool calls. Raises if it does not fit the template."""
        prefix = [token for token in prompt if token >= 0]
        parsed = self._tokenizer.parse_response(list(turn), self._template, prefix=prefix, tools=tools.schemas)
        return {"role": "assistant", **parsed, "content": parsed.get("content") or ""}


def _schema(tool: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError, TypeError) as error:
        raise InputError(
            f"the tool {callable_name(tool)} needs type hints, and a docstring with an 'Args:' section: "
            + first_line(error)
        ) from None
