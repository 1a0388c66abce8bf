"""Turn a row of any known layout into one kind of example, for every method and for rewards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from grouptune.core.episodes import Chat, Episode, Row, is_missing, label_text
from grouptune.core.errors import InputError
from grouptune.data.chat.messages import (
    LOSS_FLAGS,
    holds_messages,
    parse_written,
    parse_written_chat,
    read_messages,
    read_objects,
    read_template_kwargs,
    with_loss_flag,
)
from grouptune.data.layouts import columns as names
from grouptune.data.layouts.template import CompletionTemplate, prompt_templates, template_fields
from grouptune.data.layouts.token_rows import MASK_COLUMNS, read_token_ids, read_token_row
from grouptune.data.settings import DataSettings, RowKind
from grouptune.data.sources.column_names import folded, with_wanted_names
from grouptune.data.sources.table import Table

VERDICTS = dict.fromkeys(["true", "1", "good"], True) | dict.fromkeys(["false", "0", "bad"], False)
Content = str | Chat


@dataclass
class Example:
    """A row in a form that is the same for all layouts: a prompt, the answers to it, and how they were judged."""

    prompt: Content | None = None  # text is tokenized as it stands. None if the answers are whole texts
    answers: dict[str, Content] = field(default_factory=dict)  # by their columns' names, the best first
    is_whole_chat: bool = False  # the row did not say where its prompt ends
    is_good: bool = True
    tools: Sequence[dict[str, Any]] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tokenized: Sequence[Episode] = ()  # in place of all the above
    columns: set[str] = field(default_factory=set)  # the row's columns that were read


class Layout:
    """Finds which columns of a table hold the prompt and the answers, and reads each row as an `Example`.

    `kind` says what the method needs of a row, and other columns are not looked at. Without a chat template a prompt
    that is built from columns stays plain text, and `escape` keeps their values from forging its special tokens.
    """

    def __init__(
        self,
        table: Table,
        settings: DataSettings,
        kind: RowKind,
        has_chat_template: bool = True,
        escape: Callable[[str], str] = str,
    ) -> None:
        self._table, self._settings, self._kind = table, settings, kind
        self._has_chat_template, self._escape = has_chat_template, escape
        self._infers = settings.layout != "literal"
        self._ignored_flags = settings.ignore if self._infers and kind != "prompts" else LOSS_FLAGS
        self.templates = prompt_templates(settings)
        self._fields = template_fields(settings)
        has_completion = settings.completion and kind in ("answers", "labels")
        self._completion = CompletionTemplate(settings.completion or "") if has_completion else None

        self._prompts, self._chats = self._find("prompt"), self._find(*names.CHATS)
        self._questions = self._find(*names.QUESTIONS) * self._infers
        self._inputs = self._find(*names.INSTRUCTION_INPUTS)
        self._systems, self._histories = self._find(*names.SYSTEM), self._find("history")
        self._pair = [self._find(*names.CHOSEN), self._find(*names.REJECTED)]
        self._labels, self._tools = self._find(*names.LABELS), self._find(*names.TOOLS[: 1 + self._infers])
        self._text = settings.text_column if kind == "answers" and settings.text_column in table.columns else None
        if self._text and "messages" not in self._chats:  # the text is the chat, as its author rendered it
            self._chats = []
        completions = self._find(*names.COMPLETIONS)
        is_clear = len(completions) == 1 and not self._text and not self._chats
        self._answer = completions[0] if is_clear else "completion" if "completion" in completions else None
        has_ids = kind == "answers" and "input_ids" in table.columns and not (settings.prompt or settings.completion)
        self._is_tokenized = has_ids or (kind == "rankings" and {*names.TOKENIZED_PAIR} <= {*table.columns})

        self._prompt_columns = [*self._prompts, *self._chats, *self._questions]
        self.has_prompts = bool(self.templates or self._prompt_columns)
        wholes = [*self._pair[0], *self._find(names.RANKED, "input_ids", settings.text_column)]
        first = [*self._prompt_columns, *wholes][:1]
        first += self._inputs * (first == self._find("instruction"))
        # These say which question a row asks, so that equal questions can be found in other files.
        self.question_columns = [name for _, own in self.templates for name in own.columns] if self.templates else first
        single = [self._answer] if self._answer and kind != "prompts" and not self._completion else []
        self.answer_columns = [*self._pair[0], *self._pair[1]] if kind == "rankings" else single

    def _find(self, *known: str) -> list[str]:
        """Return the table's columns that have one of these names, in any letter case, and are not ignored."""
        own = [column for column in self._table.columns if column not in self._settings.ignore]
        return [column for name in known for column in own if folded(str(column)) == folded(name)]

    def require_columns(self, needs_prompt: bool = True) -> None:
        """Raise InputError if the table lacks a column that the templates or the method need."""
        table, kind, settings = self._table, self._kind, self._settings
        for template in filter(None, [*(template for _, template in self.templates), self._completion]):
            for column in template.columns:
                table.require(column, template.key)
        if self._is_tokenized:
            return
        has_answer = self._completion or self._answer or (self._chats and not settings.prompt)
        if kind == "rankings" and names.RANKED not in table.columns and not all(self._pair):
            names.require_column(table, kind, names.PAIR[self._pair.index([])], f"a table without {names.RANKED!r}")
        elif kind in ("answers", "labels") and not has_answer:
            if kind == "labels" or settings.prompt:
                names.require_column(table, kind, "completion", "a recipe without data.completion")
            elif not self._text:
                purpose = f"SFT without data.completion or a {settings.text_column!r} column"
                names.require_column(table, kind, "messages", purpose)
            return
        if kind == "labels" and not self._labels:
            names.require_column(table, kind, "label", "KTO")
        if needs_prompt and kind != "rankings" and not self.has_prompts:
            names.require_column(table, kind, "prompt", "a recipe without data.prompt")

    def example_at(self, index: int) -> Example:
        """Return the example of the table's row with this index, or raise RowError with the row's file and line."""
        with self._table.blaming(index):
            return self.example(self._table[index])

    def example(self, row: Row, needs_prompt: bool = True) -> Example:
        """Return what the row says. Raise InputError if it is malformed."""
        if self._is_tokenized and self._kind == "answers":
            episode = read_token_row(row, drops_padding=self._infers)
            return Example(tokenized=[episode], columns={"input_ids", "labels", "attention_mask", *MASK_COLUMNS})
        example = Example(columns={*self._fields})
        if self._is_tokenized:
            example.tokenized = [Episode(read_token_ids(row, column), ()) for column in names.TOKENIZED_PAIR]
            example.columns |= {*names.TOKENIZED_PAIR}
        elif self._kind == "rankings":
            self._read_ranking(row, example)
        elif self._kind != "prompts":
            self._read_answer(row, example)
        elif needs_prompt:
            self._read_prompt(row, example)
        if self._kind == "labels":
            column = _first_filled(row, self._labels) or self._labels[0]
            if (is_good := VERDICTS.get(label_text(row.get(column)))) is None:
                raise InputError(f"{column!r} must be true or false, or 1 or 0, not {row.get(column)!r:.60}")
            example.is_good = is_good
            example.columns.add(column)
        if example.prompt is not None or not needs_prompt:
            self._read_template_inputs(row, example)
        return example

    def _read_answer(self, row: Row, example: Example) -> None:
        """Read a row with one answer: a prompt and a completion, a whole chat, or a plain text."""
        chat, column = _first_filled(row, self._chats), self._answer
        if self._completion:
            example.answers["completion"] = ""
            self._read_prompt(row, example)
            escape = self._escape if isinstance(example.prompt, str) else str
            example.answers["completion"] = self._completion.fill(row, escape)
        elif column and not (chat and is_blank(row.get(column))):
            example.answers[column] = self._content(row.get(column), column)
            example.columns.add(column)
            self._read_prompt(row, example)
        elif self._chats:
            self._read_whole_chat(row, chat or self._chats[0], example)
        elif self._text:
            text = row.get(self._text)
            example.answers[self._text] = text if text == "" else require_text(text, repr(self._text))
            example.columns.add(self._text)

    def _read_ranking(self, row: Row, example: Example) -> None:
        """Read a row with several ranked answers, which either follow a separate prompt or each include it."""
        pair = [_first_filled(row, own) or own[0] for own in self._pair if own]
        cells = {column: row.get(column) for column in pair}
        if len(pair) < 2 or not is_blank(row.get(names.RANKED)):
            if not all(map(is_blank, cells.values())):
                raise InputError(f"give either {names.RANKED!r}, or 'chosen' and 'rejected'")
            ranked = parse_written_chat(row.get(names.RANKED), names.RANKED)
            if not isinstance(ranked, list) or len(ranked) < 2:
                raise InputError(f"'ranked' must be a list of at least two answers, the best first, not {ranked!r:.60}")
            cells = {f"{names.RANKED}[{place}]": answer for place, answer in enumerate(ranked)}
        example.answers = {column: self._content(cell, column) for column, cell in cells.items()}
        example.columns |= {*pair, names.RANKED}
        answers = list(example.answers.values())
        chats = [answer for answer in answers if isinstance(answer, list)]
        # Answers that open with the assistant's message may only begin alike.
        opens = len(chats) == len(answers) and chats[0][0]["role"]
        if opens and (opens != "assistant" or (shared_start(chats) and not self.has_prompts)):
            self._split_whole_chats(row, chats, example)
        elif self.has_prompts and not self._all_hold_question(row, answers):
            self._read_prompt(row, example)
        elif chats or not all(answers):
            raise InputError("there is no 'prompt', so each answer must be a whole text or chat that starts with it")

    def _all_hold_question(self, row: Row, answers: list[Content]) -> bool:
        """Return True if the answers are whole texts, and a column such as `question` only repeats a part of them."""
        question = not self.templates and not self._prompts and row.get(_first_filled(row, self._questions) or "")
        return isinstance(question, str) and all(isinstance(text, str) and question in text for text in answers)

    def _split_whole_chats(self, row: Row, chats: list[Chat], example: Example) -> None:
        """Take the messages that all the answers start with as the prompt."""
        if self.templates:
            raise InputError("the answers are whole chats, which leave no place for data.prompt")
        length = shared_start(chats)
        example.prompt, example.is_whole_chat = chats[0][:length], True
        example.answers = {column: chat[length:] for column, chat in zip(example.answers, chats, strict=True)}
        if isinstance(given := row.get("prompt"), list) and given:
            if (own := self._chat(given, "prompt")) != example.prompt[: len(own)]:
                raise InputError("after 'prompt', each answer must go on with the assistant's message")
            example.columns.add("prompt")
        self._add_earlier_messages(row, example, is_standard=True)

    def _read_whole_chat(self, row: Row, column: str, example: Example) -> None:
        """Split a chat into the assistant's last answer and the prompt before it."""
        chat = self._chat(row.get(column), column)
        start = len(chat) - (chat[-1]["role"] == "assistant")
        if self._kind == "labels":  # the label judges all that followed the user's last message, with any tool calls
            start = max((place + 1 for place, message in enumerate(chat) if message["role"] == "user"), default=0)
            if not 0 < start < len(chat):
                raise InputError(f"{column!r} must end in the assistant's answer to a user's message")
        if self._kind == "prompts" and not start:
            raise InputError(f"{column!r} has no message before the assistant's answer")
        if example.answers and chat[start:]:
            if chat[start:] not in map(as_answer, example.answers.values()):
                raise InputError(f"{column!r} ends in an answer of its own, so it cannot be the prompt of another")
        elif not example.answers:
            example.answers, example.is_whole_chat = {column: chat[start:]} if chat[start:] else {}, True
        example.prompt = chat[:start]
        example.columns.add(column)
        first = cell[0] if isinstance(cell := row[column], list) else {}
        self._add_earlier_messages(row, example, is_standard=column == "messages" and not first.get("from"))

    def _read_prompt(self, row: Row, example: Example) -> None:
        """Read the prompt from `data.prompt` or else from the first column that holds one."""
        if self.templates:
            example.prompt = self._filled_prompt(row)
        elif (column := _first_filled(row, self._prompt_columns) or self._prompt_columns[0]) in self._chats:
            self._read_whole_chat(row, column, example)
        else:
            cell = row.get(column)
            request = parse_written(cell) if column == "input" and self._kind == "rankings" else cell
            if isinstance(request, Mapping) and "messages" in request:  # as in OpenAI's pairs
                example.tools, cell = read_objects(request, "tools"), request["messages"]
            prompt = "" if is_missing(cell) else self._content(cell, column)
            example.columns.add(column)
            if isinstance(prompt, str) and column not in self._prompts:
                if folded(column) == "instruction" and (more := _first_filled(row, self._inputs)):
                    prompt += "\n\n" + require_text(row[more], repr(more))
                    example.columns.add(more)
                prompt = (as_prompt if self._has_chat_template else self._escape)(require_text(prompt, repr(column)))
            example.prompt = prompt
            self._add_earlier_messages(row, example, is_standard=column in self._prompts)
        if isinstance(example.prompt, str) and any(isinstance(answer, list) for answer in example.answers.values()):
            example.prompt = as_prompt(example.prompt)

    def _filled_prompt(self, row: Row) -> Content:
        if not isinstance(self._settings.prompt, str):
            messages = [{"role": role, "content": template.fill(row)} for role, template in self.templates]
            return read_messages(messages, "data.prompt")
        [(_, template)] = self.templates
        if self._infers and self._settings.prompt == f"{{{''.join(template.columns)}}}":  # it only names the column
            cell = parse_written_chat(row.get(column := template.columns[0]), column)
            if isinstance(cell, list) and holds_messages(cell):
                return self._chat(cell, column)
        return as_prompt(template.fill(row)) if self._has_chat_template else template.fill(row, self._escape)

    def _add_earlier_messages(self, row: Row, example: Example, is_standard: bool) -> None:
        """Put the system message and the earlier turns that a row has in columns of their own before its prompt."""
        if is_standard and not self._settings.is_strict:  # TRL reads neither beside its own columns
            return
        prompt, before = [] if example.prompt is None else example.prompt, []
        if self._infers and (column := _first_filled(row, self._histories)):
            if (turns := _earlier_turns(parse_written(row[column]), column)) is None:
                return  # the check for unread columns names it
            before += turns
            example.columns.add(column)
        if column := _first_filled(row, self._systems if self._infers else self._find("system")):
            system = row[column]
            if self._infers and isinstance(system, list):  # of parts
                system = read_messages({"role": "system", "content": system}, column)[0]["content"]
            if isinstance(system, str) and not _has_system_message(prompt, system):
                before.insert(0, {"role": "system", "content": system})
                example.columns.add(column)
        if before and isinstance(prompt, str) and not self._has_chat_template:
            example.prompt = "\n\n".join([*(self._escape(message["content"]) for message in before), prompt])
        elif before:
            chat = as_prompt(prompt)
            own = sum(message["role"] == "system" for message in chat[:1])
            example.prompt = [*chat[:own], *before, *chat[own:]]

    def _read_template_inputs(self, row: Row, example: Example) -> None:
        if "chat_template_kwargs" not in self._settings.ignore:
            example.template_kwargs = read_template_kwargs(row)
            example.columns.add("chat_template_kwargs")
        if not (column := _first_filled(row, self._tools)) or column in self._fields:
            return
        try:
            tools = read_objects(row, column)
        except InputError:
            if column == "tools" and self._kind != "prompts":  # or else a reward may read a column of this name
                raise
            return
        if self._kind != "prompts" or all("name" in tool.get("function", tool) for tool in tools):
            keys = {"input_schema": "parameters"} if self._settings.is_strict else {}  # Anthropic's name for them
            example.tools = [{keys.get(key, key): value for key, value in tool.items()} for tool in tools]
            example.columns.add(column)

    def _content(self, cell: Any, column: str) -> Content:
        """Read a cell that holds either text or messages."""
        if self._infers:
            cell = parse_written_chat(cell, column)
        if isinstance(cell, str):
            return cell
        if not isinstance(cell, list | Mapping) or not cell:
            raise InputError(f"{column!r} must be text or a list of messages, not {cell!r:.60}")
        return self._chat(cell, column)

    def _chat(self, cell: Any, column: str) -> Chat:
        chat = read_messages(parse_written_chat(cell, column), column)
        return [with_loss_flag(message, self._ignored_flags) for message in chat]


def with_chats_split(table: Table, settings: DataSettings) -> Table:
    """Give rows that are whole chats a `prompt` and a `completion` column, so that a model can answer them itself."""
    chat = next((column for column in names.CHATS if column in table.columns), None)
    if chat is None or settings.prompt or settings.completion or "completion" in table.columns:
        return table
    layout = Layout(table, settings.model_copy(update={"ignore": [*settings.ignore, "prompt"]}), "prompts")

    def split(record: Any) -> Row:
        row = with_wanted_names(table.decode(record), table.wanted)
        example = layout.example(row)
        answer: Any = example.answers.get(chat)
        merged = dict.fromkeys(example.columns & {"history"})  # it is in the prompt now
        return {**row, **merged, "prompt": example.prompt, "completion": answer and answer[0]["content"]}

    return replace(table, decode=split)


def first_plain_text(table: Table, settings: DataSettings, kind: RowKind) -> str | None:
    """Return the text that a table's first row starts with if no chat template is applied to it, or else None."""
    (layout := Layout(table, settings, kind)).require_columns()
    example = layout.example_at(0)
    text = next(iter(example.answers.values()), None) if example.prompt is None else example.prompt
    return text if isinstance(text, str) else None


def shared_start(answers: Sequence[Sequence[Any]]) -> int:
    """Return the length of the answers' common prefix, but leave at least one item of each answer outside it."""
    shortest = min(map(len, answers)) - 1
    return next((n for n in range(shortest) if any(each[n] != answers[0][n] for each in answers)), shortest)


def is_blank(cell: Any) -> bool:
    """Return True if a cell is missing, an empty list, or nothing but white space."""
    return not cell.strip() if isinstance(cell, str) else is_missing(cell) or (isinstance(cell, list) and not cell)


def require_text(value: Any, what: str) -> str:
    """Return the value, or raise InputError if it is empty or is not text."""
    if value is None or value == "":
        raise InputError(f"{what} is empty")
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, not {value!r:.60}")
    return value


def _first_filled(row: Row, columns: Sequence[str]) -> str | None:
    return next((column for column in columns if not is_blank(row.get(column))), None)


def as_prompt(prompt: Content) -> Chat:
    """Return a prompt as a list of messages, in which a text is the user's."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def as_answer(answer: Content) -> Chat:
    """Return an answer as a list of messages, in which a text is the assistant's."""
    return [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer


def _earlier_turns(history: Any, column: str) -> Chat | None:
    """Read a history of messages, or of question and answer pairs. Return None if it is neither."""
    if holds_messages(history):
        return read_messages(history, column)
    if isinstance(history, list) and all(isinstance(own, list) and [*map(type, own)] == [str, str] for own in history):
        return [message for question, answer in history for message in (*as_prompt(question), *as_answer(answer))]
    return None


def _has_system_message(prompt: Content, text: str) -> bool:
    if isinstance(prompt, str):  # one that its author has rendered already
        return text in prompt
    return any(message["role"] in ("system", "developer") or message["content"] == text for message in prompt)
