"""A recipe with its data read and checked. No weights are loaded yet, so bad input is refused early."""

import logging
import math
from functools import cached_property

from grouptune.data.codec import Codec
from grouptune.data.examples import Examples
from grouptune.data.files import load_table
from grouptune.data.order import RowOrder
from grouptune.data.supervised import SupervisedExamples
from grouptune.data.table import Table
from grouptune.errors import InputError
from grouptune.model.loading import ModelInfo
from grouptune.recipe.settings import Recipe
from grouptune.runlog.state import TrainerState
from grouptune.training.grpo import Grpo
from grouptune.training.method import Method
from grouptune.training.sft import Sft

log = logging.getLogger(__name__)


class Job:
    def __init__(self, recipe: Recipe, info: ModelInfo, for_training: bool = True) -> None:
        self.recipe, data = recipe, recipe.data
        self.tables: dict[str, Table] = {}
        if for_training:
            table = load_table(data.train, data.train_split, data.subset, data.delimiter)
            self.tables["data.train"] = table.sample(data.train_rows, data.balance)
        if data.eval is not None:
            table = load_table(data.eval, data.eval_split, data.subset, data.delimiter)
            self.tables["data.eval"] = table.sample(data.eval_rows, data.balance)
        self.has_held_out = data.eval is not None
        self.codec = Codec(info.tokenizer, info.stop_ids, data.chat_template_kwargs, info.embedded)

        tables = [self.tables.get(key) for key in ("data.train", "data.eval")]
        self.method: Method
        if recipe.method == "grpo":
            prompts = [Examples(table, data, self.codec) if table else None for table in tables]
            self.method = Grpo(recipe, self.codec, info.context_length, prompts[0], prompts[1])
        else:
            if unused := sorted({"sampling", "rewards", "objective"} & recipe.model_fields_set):
                log.warning(f"SFT does not use the recipe's {' or '.join(unused)}.")
            examples = [SupervisedExamples(table, data, self.codec) if table else None for table in tables]
            self.method = Sft(recipe, info.context_length, examples[0], examples[1])

    @cached_property
    def order(self) -> RowOrder:
        data, rows, per_step = self.recipe.data, self.method.rows, self.recipe.run.prompts_per_step
        if data.drop_last and len(rows) < per_step:
            raise InputError(f"a step takes {per_step} rows, and there are only {len(rows)}")
        classes = self.tables["data.train"].classes(data.balance) if data.balance else None
        seed = self.recipe.seed if data.seed is None else data.seed
        return RowOrder(rows, per_step, seed, data.shuffle, classes, data.drop_last)

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch * self.method.updates

    @property
    def steps(self) -> int:
        by_epochs = math.ceil(round((self.recipe.run.epochs or 1) * self.steps_per_epoch, 9))
        return self.recipe.run.steps or by_epochs

    def fresh_state(self) -> TrainerState:
        run = self.recipe.run
        return TrainerState(
            max_steps=self.steps,
            num_train_epochs=math.ceil(self.steps / self.steps_per_epoch),
            train_batch_size=run.prompts_per_step,
            save_steps=self.steps_per_epoch if run.save_every == "epoch" else run.save_every,
            eval_steps=self.steps_per_epoch if run.eval_every == "epoch" else run.eval_every or self.steps,
            logging_steps=run.log_every,
        )
