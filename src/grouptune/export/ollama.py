"""Writes an Ollama Modelfile, with a Go template that is built from what the model's chat template writes."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from grouptune.core.episodes import Chat
from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec
from grouptune.export.usage import Usage

log = logging.getLogger(__name__)

PLAIN_TEMPLATE = "{{ .Prompt }}"
CHAT_TEMPLATE = """\
{{{{- if .System }}}}{before_system}{{{{ .System }}}}{after_system}
{{{{- else }}}}{opening}
{{{{- end }}}}
{{{{- $open := false }}}}
{{{{- range $place, $message := .Messages }}}}
{{{{- if eq .Role "user" }}}}
{{{{- if $open }}}}{{{{ "\\n\\n" }}}}{{{{ end }}}}{{{{ .Content }}}}{{{{ $open = true }}}}
{{{{- else if eq .Role "assistant" }}}}{{{{ $open = false }}}}
{{{{- if eq (len (slice $.Messages $place)) 1 }}}}{before_answer}{{{{ .Content }}}}
{{{{- else }}}}{before_earlier_answer}{{{{ .Content }}}}{after_earlier_answer}
{{{{- end }}}}
{{{{- end }}}}
{{{{- end }}}}
{{{{- if $open }}}}{before_answer}{{{{ end }}}}"""


@dataclass(frozen=True)
class Frames:
    """Holds the fixed texts that a chat template writes before, between and after the messages of a chat."""

    opening: str  # of a chat without a system message
    before_system: str
    after_system: str
    before_answer: str  # before the answer that is to be generated
    before_earlier_answer: str
    after_earlier_answer: str

    def prompt(self, chat: Chat) -> str:
        """Render a chat that ends with the user's turn, in the way that Ollama will with these texts."""
        around = {
            "system": (self.before_system, self.after_system),
            "user": ("", ""),
            "assistant": (self.before_earlier_answer, self.after_earlier_answer),
        }
        texts = (message["content"].join(around[message["role"]]) for message in chat)
        return self.opening * (chat[0]["role"] != "system") + "".join(texts) + self.before_answer


def modelfile(gguf_name: str, codec: Codec, usage: Usage) -> str:
    """Return an Ollama Modelfile that prompts and stops the model as training did.

    Ollama 0.30 and later ignore a Modelfile's template if the one in the GGUF file mentions tools or reasoning.
    """
    template, system = PLAIN_TEMPLATE, usage.system and _quoted(usage.system)
    if usage.is_chat:
        frames = vars(find_frames(codec))
        template = CHAT_TEMPLATE.format(**{name: f"{{{{ {_go_string(text)} }}}}" for name, text in frames.items()})
    ends = codec.tokenizer.batch_decode([[token] for token in sorted(codec.stop_ids)])
    stops = {text: _quoted(text) for text in (*ends, *codec.stop_strings, *usage.stop)}
    if lost := [text for text, quoted in stops.items() if not quoted]:
        log.warning(f"A Modelfile cannot hold the stop text {lost[0]!r}. Give it to Ollama as the option 'stop'.")
    lines = [
        f"FROM ./{gguf_name}",
        f'TEMPLATE """{template}"""',
        *([f"SYSTEM {system}"] if system else []),  # both templates also have it as their default
        *(f"PARAMETER stop {quoted}" for quoted in stops.values() if quoted),
        "# Greedy and without a penalty, as the model was evaluated.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
    ]
    return "\n".join(lines) + "\n"


def find_frames(codec: Codec) -> Frames:
    """Find the fixed texts that a chat template writes around messages, by rendering sample chats.

    Raises InputError if those texts do not reproduce the template's prompts for other chats.
    """
    added = codec.show(codec.encode(""))  # the BOS token, if Ollama puts one first by itself

    def render(chat: Chat) -> str:
        return codec.template.attempt(chat, open_turn=True).removeprefix(added)

    def between(*roles: str) -> list[str] | None:
        text = render(_chat(roles, "qzx{}z"))
        in_order = re.findall(r"qzx(\d)z", text) == [str(place) for place in range(len(roles))]
        return re.split(r"qzx\dz", text) if in_order else None

    alone, instructed, longer = between("user"), between("system", "user"), between("user", "assistant", "user")
    if not alone or not longer:
        raise InputError(_refusal("it does not write each message once, in order"))
    before_system, after_system = instructed[:2] if instructed else (alone[0], "\n\n")  # it may know no such role
    frames = Frames(alone[0], before_system, after_system, alone[1], longer[1], longer[2])

    def agrees(*roles: str) -> bool:
        chat = _chat(roles, "Text {},\nin two lines.")
        return frames.prompt(chat) == render(chat)

    starts = [(), ("system",)] if instructed else [()]
    if not all(agrees(*start, "user") for start in starts):
        raise InputError(_refusal("what it writes around a message depends on the message"))
    if not all(agrees(*start, *["user", "assistant"] * 2, "user") for start in starts):
        log.warning("The Modelfile is exact for a first answer. The chat template lays out later turns differently.")
    return frames


def _chat(roles: Sequence[str], text: str) -> Chat:
    return [{"role": role, "content": text.format(place)} for place, role in enumerate(roles)]


def _refusal(cause: str) -> str:
    return f"the chat template cannot be written for Ollama: {cause}. Export the model without --gguf."


def _go_string(text: str) -> str:
    """Write text as a Go string literal, which cannot act as template code or end the Modelfile's value."""
    short = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}
    return '"' + "".join(short.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'


def _quoted(text: str) -> str | None:
    """Quote text as a Modelfile's value, or return None if the format, which has no escapes, cannot hold it."""
    if '"""' in text or not re.sub("[\n\t]", "", text).isprintable():
        return None
    return f'"""{text}"""' if '"' in text else f'"{text}"'
