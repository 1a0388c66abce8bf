"""Define the keys of [data], and what a run asks of its rows."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grouptune.core.fields import Count, DataSource, Encoding, MessageText, Section, TemplateText, Text, is_generated
from grouptune.core.image_settings import ImageSettings

RowKind = Literal["prompts", "answers", "rankings", "labels"]


class MessageTemplate(Section):
    """One message of `data.prompt`."""

    role: Text
    """Who speaks, such as "system" or "user"."""
    content: MessageText
    """The message's text, in which `{column}` stands for the row's value in that column."""


class DataSettings(Section):
    """The [data] table, which says where the rows come from and how they become prompts and answers."""

    train: DataSource = None
    """The training rows: a file, a list of files, a Hub id, `file.py:function` or `reasoning-gym:TASK`."""
    eval: DataSource = None
    """The held-out rows, in any form that `train` takes."""
    source_kwargs: dict[str, Any] = {}
    """Arguments for the function or the reasoning-gym task that makes the rows."""
    subset: Text | None = None
    """The configuration of a Hub data set, such as "main"."""
    train_split: Text = "train"
    """The split of a Hub data set, the sheet of a workbook or the key of a JSON object that has the training rows."""
    eval_split: Text = "test"
    """The split, sheet or key that has the held-out rows."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The character between the cells of a CSV file. Commas, semicolons, tabs and bars are found without it."""
    encoding: Encoding | None = None
    """The encoding of the text files if it is not UTF-8, such as "cp1252"."""
    keep_summary_rows: bool = False
    """Use every row of a spreadsheet as data, even one that looks like totals or units."""
    hold_out: Count | None = None
    """Set this many rows of `train` apart as the held-out rows. They are the same under any seed."""
    train_rows: Count | None = None
    """Train on only this many rows, picked at random."""
    eval_rows: Count | None = None
    """Evaluate on only this many rows, picked at random."""
    eval_trained_rows: bool = False
    """Evaluate even on rows that the model is trained on. The scores then say nothing about new rows."""
    layout: Literal["auto", "trl", "literal"] = "auto"
    """How rows are understood. "auto" reads every known layout and refuses to lose a part of a row, "trl" gives rows
    the meaning that they have in TRL, and "literal" takes the standard columns as they stand and infers nothing."""
    ignore: list[Text] = []
    """Parts of the rows that the model may go without: columns, fields or roles of messages, or "reasoning"."""
    prompt: TemplateText | Annotated[list[MessageTemplate], Field(min_length=1)] | None = None
    """Builds the prompt from a row: the text of a user's message, or a list of messages, with `{column}` fields."""
    completion: TemplateText | None = None
    """Builds the answer to train on from a row, with `{column}` fields."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `{ enable_thinking = false }`."""
    max_length: Count | None = None
    """The most tokens in a training example or, for a method that samples its answers, in a prompt."""
    cut_prompts: bool = False
    """Keep the end of a prompt that is over `max_length`, instead of refusing the row."""
    balance: Text | None = None
    """A column whose values take turns in the order of the rows, so that rare values are seen as often as others."""
    shuffle: bool = True
    """Take the rows in a new random order in each epoch."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """The seed for the order of the rows, generated rows and image augmentation, if it is not the recipe's `seed`."""
    drop_last: bool = False
    """Skip the last step of an epoch if it would have fewer rows than the others."""
    text_column: Text = "text"
    """The column of plain text to train on, in rows that have no chat and no completion."""
    train_on: Literal["auto", "all", "completion", "assistant"] = "auto"
    """Which tokens SFT trains: all of them, the last answer, or each of the assistant's turns. "auto" trains the
    completion of a row that has one, and all of a whole chat or text."""
    packing: bool = False
    """Fill each step with packs of up to `max_length` tokens instead of single rows, which evens out the steps."""

    @property
    def is_strict(self) -> bool:
        """Return True if a row that would lose a part is refused, and False if it only gets a warning."""
        return self.layout == "auto"

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.packing and (self.balance or not self.max_length):
            raise ValueError("packing needs max_length, and cannot be combined with balance")
        if self.source_kwargs and not is_generated(self.train) and not is_generated(self.eval):
            raise ValueError("source_kwargs is for rows from a function or from reasoning-gym")
        return self


@dataclass(frozen=True)
class DataRequest:
    """The data settings of a run, together with what its method, rewards and environment need from the rows."""

    data: DataSettings
    images: ImageSettings
    seed: int
    kind: RowKind
    reward_columns: tuple[str, ...] = ()  # which built-in rewards read
    has_own_code: bool = False  # a user's reward or environment, which may read any column
    has_environment: bool = False  # one that makes its own prompts
    has_rewards: bool = False
    has_score_head: bool = False  # the model is a reward model
    episodes: tuple[int, int] = (0, 0)  # for training and evaluation, if an environment runs without rows
