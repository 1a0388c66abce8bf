"""A recipe with its data read and checked. No weights are loaded yet, so bad input is refused early."""

import logging
from dataclasses import dataclass

from grouptune.data.codec import Codec
from grouptune.data.examples import Examples
from grouptune.data.files import load_table
from grouptune.data.order import RowOrder
from grouptune.model.hardware import choose_device, choose_dtype, keep_freed_memory
from grouptune.model.loading import load_info, load_model
from grouptune.model.policy import Policy
from grouptune.model.probe import choose_policy
from grouptune.model.weights import MasterWeights
from grouptune.recipe.settings import Recipe
from grouptune.training.grpo import Grpo
from grouptune.training.method import Method
from grouptune.training.sft import Sft

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    codec: Codec
    method: Method
    train: Examples | None
    held_out: Examples | None

    @classmethod
    def prepare(cls, recipe: Recipe, model_name: str, for_training: bool = True) -> "Job":
        data = recipe.data
        train_table = eval_table = None
        if for_training:
            train_table = load_table(data.train, data.train_split, data.subset, data.delimiter)
            train_table = train_table.sample(data.train_rows, data.balance)
        if data.eval is not None:
            eval_table = load_table(data.eval, data.eval_split, data.subset, data.delimiter)
            eval_table = eval_table.sample(data.eval_rows, data.balance)
        info = load_info(model_name, recipe.model.chat_template)
        codec = Codec(info.tokenizer, info.stop_ids, data.chat_template_kwargs, info.embedded)
        train, held_out = (Examples(table, data, codec) if table else None for table in (train_table, eval_table))
        method: Method
        if recipe.method == "grpo":
            method = Grpo(recipe, codec, info.context_length, train, held_out)
        else:
            if unused := sorted({"sampling", "rewards", "objective"} & recipe.model_fields_set):
                log.warning(f"SFT does not use the recipe's {' or '.join(unused)}.")
            method = Sft(recipe, info.context_length, train, held_out)
        return cls(recipe, codec, method, train, held_out)

    def row_order(self) -> RowOrder:
        assert self.train is not None
        recipe = self.recipe
        classes = self.train.table.classes(recipe.data.balance) if recipe.data.balance else None
        return RowOrder(self.method.rows, recipe.run.prompts_per_step, recipe.seed, recipe.data.shuffle, classes)

    def load_policy(self, model_name: str) -> tuple[Policy, MasterWeights]:
        device = choose_device()
        if device.type == "cpu":
            keep_freed_memory()
        model = load_model(model_name, device)
        policy = choose_policy(model, self.method.vocabulary)
        return policy, MasterWeights(model, choose_dtype(self.recipe.model.dtype, device))
