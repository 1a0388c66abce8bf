"""The keys of [data]."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grouptune.core.fields import (
    Count,
    DataSource,
    Encoding,
    MessageText,
    Section,
    TemplateText,
    Text,
    is_generated,
)


class MessageTemplate(Section):
    role: Text
    content: MessageText


class DataSettings(Section):
    train: DataSource = None
    eval: DataSource = None
    source_kwargs: dict[str, Any] = {}
    subset: Text | None = None
    train_split: Text = "train"
    eval_split: Text = "test"
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    encoding: Encoding | None = None
    hold_out: Count | None = None
    train_rows: Count | None = None
    eval_rows: Count | None = None
    prompt: TemplateText | Annotated[list[MessageTemplate], Field(min_length=1)] | None = None
    completion: TemplateText | None = None
    chat_template_kwargs: dict[str, Any] = {}
    max_length: Count | None = None
    cut_prompts: bool = False
    balance: Text | None = None
    shuffle: bool = True
    seed: Annotated[int, Field(ge=0)] | None = None
    drop_last: bool = False
    text_column: Text = "text"
    train_on: Literal["auto", "all", "completion", "assistant"] = "auto"
    packing: bool = False

    @model_validator(mode="after")
    def _check_packing(self) -> Self:
        if self.packing and (self.balance or not self.max_length):
            raise ValueError("packing needs max_length, and cannot be combined with balance")
        return self

    @model_validator(mode="after")
    def _check_source_kwargs(self) -> Self:
        if self.source_kwargs and not is_generated(self.train) and not is_generated(self.eval):
            raise ValueError("source_kwargs is for rows from a function or from reasoning-gym")
        return self
