"""Find the tool calls in a sampled turn, with transformers' parser of responses."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from grouptune.core.episodes import THINK_TAGS
from grouptune.core.errors import InputError, first_line, suggestion
from grouptune.data.chat.assistant_turns import TurnWriter
from grouptune.data.chat.call_formats import CALL_FORMATS, response_template
from grouptune.data.chat.chat_template import ASKING, CALL, CALLING
from grouptune.data.chat.codec import NO_INPUTS, Codec
from grouptune.data.chat.dropped_fields import NO_TOOLS

Format = str | Mapping[str, Any]  # a name in CALL_FORMATS, or a response template
PROMPT_END = 32  # tokens: enough to hold a reasoning tag at the end of a prompt


class CallReader:
    """Parses the tool calls in sampled turns, in the format that is given or that the chat template writes."""

    def __init__(self, codec: Codec, family: str, given: Format | None) -> None:
        if not codec.template.shows_tools:
            raise InputError(NO_TOOLS)
        self._codec = codec
        self.format = given or getattr(codec.tokenizer, "response_template", None) or self._detect(family)
        if isinstance(self.format, str) and self.format not in CALL_FORMATS:
            hint = suggestion(self.format, CALL_FORMATS)
            raise InputError(f"response_template: there is no format {self.format!r:.60}. {hint}")
        try:
            codec.tokenizer.get_response_parser(self._template(self.format), prefix="")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"the response_template is not valid: {first_line(error)}") from None

    @property
    def call_start(self) -> dict[str, Any]:
        """The part of the format that tells where a call begins, as a field of a response template."""
        start = {key: value for key, value in self._calls_field.items() if key in ("open", "open_pattern")}
        return start and start | {"transform": "{content}"}  # the parser demands one if a pattern has named groups

    @property
    def call_ends(self) -> tuple[str, ...]:
        """The strings that end a call. There are none if the format has a pattern for that, or no end."""
        ends = self._calls_field.get("close", ())
        return (ends,) if isinstance(ends, str) else tuple(ends)

    @property
    def _calls_field(self) -> Mapping[str, Any]:
        return self._template(self.format)["fields"].get("tool_calls", {})

    def read(self, prompt: Sequence[int], turn: Sequence[int], schemas: Sequence[Any]) -> dict[str, Any]:
        """Parse a sampled turn into an assistant message with tool calls. Raises if it does not fit the format."""
        return self._parse(self.format, [token for token in prompt if token >= 0], turn, schemas)

    def _parse(self, form: Format, prompt: Sequence[int], turn: Sequence[int], schemas: Sequence[Any]) -> Any:
        codec, template = self._codec, self._template(form)
        if not isinstance(form, str):
            parsed = codec.tokenizer.parse_response(list(turn), template, prefix=list(prompt), tools=schemas)
            return {"role": "assistant", **parsed, "content": parsed.get("content") or ""}
        marks, text = codec.reasoning_marks or THINK_TAGS, codec.decode(turn)
        for spelt_out_end in codec.stop_strings:
            text = text.partition(spelt_out_end)[0]
        lead_in = marks.start.strip() if marks.is_opened_by(codec.show(prompt[-PROMPT_END:])) else ""
        parsed = codec.tokenizer.parse_response(lead_in + text, template, prefix="", tools=schemas)
        content = parsed.get("content", "").strip()
        for header in (marks.bridge, marks.answer_start):
            content = content.removeprefix(header.strip()).strip()
        return {"role": "assistant", **parsed, "content": content}

    def _template(self, form: Format) -> Mapping[str, Any]:
        marks = self._codec.reasoning_marks or THINK_TAGS
        return response_template(CALL_FORMATS[form], marks) if isinstance(form, str) else form

    def _detect(self, family: str) -> Format:
        """Return the first format that can parse a tool call as the chat template writes it.

        The model's family alone would mislead: Qwen3-Coder shares Qwen3's, but writes XML where Qwen3 writes JSON.
        """
        from transformers.cli.serving.utils import get_response_template  # slow to import

        codec = self._codec
        usual: Format | None = get_response_template(codec.tokenizer, SimpleNamespace(model_type=family))
        for form in filter(None, (usual, *CALL_FORMATS)):
            with suppress(ValueError, LookupError, TypeError):  # parsers raise any of these
                exchange = TurnWriter(codec, NO_INPUTS).exchange([ASKING], [CALLING])
                turn = codec.encode_after(exchange.prompt, exchange.written)
                [call] = self._parse(form, codec.encode(exchange.prompt), turn, ())["tool_calls"]
                if {key: call["function"][key] for key in ("name", "arguments")} == CALL["function"]:
                    return form
        if usual:
            return usual
        raise InputError(
            f"the chat template of {codec.tokenizer.name_or_path} writes tool calls in no known format. Set "
            f"environment.response_template to one of {', '.join(CALL_FORMATS)}, or to a template for transformers' "
            "parse_response. [agent] has that key too. In a script, set tokenizer.response_template."
        )
