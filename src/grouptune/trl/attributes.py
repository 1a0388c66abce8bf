"""What scripts read and set on any trainer, beside training, evaluating and saving."""

from typing import Any

from torch.utils.data import DataLoader
from transformers import TrainerCallback, trainer_pt_utils
from transformers.trainer_callback import CallbackHandler

from grouptune.models.lora.adapters import Model
from grouptune.trl.configs import Config


class ScriptAttributes:
    args: Config
    model: Model
    processing_class: Any
    callback_handler: CallbackHandler
    _train_rows: Any  # as the script gave them
    _eval_rows: Any
    _shown_train_rows: Any
    _shown_eval_rows: Any

    is_deepspeed_enabled = is_fsdp_xla_enabled = False
    deepspeed = None
    ref_model: Any = None  # unless one is given, the reference is a copy of the trainable values
    compute_metrics: Any = None
    data_collator: Any = list

    @property
    def train_dataset(self) -> Any:
        if self._shown_train_rows is None:
            self._shown_train_rows = self._shown(self._train_rows, "train_dataset")
        return self._shown_train_rows

    @train_dataset.setter
    def train_dataset(self, dataset: Any) -> None:
        self._train_rows, self._shown_train_rows = dataset, None

    @property
    def eval_dataset(self) -> Any:
        if self._shown_eval_rows is None:
            self._shown_eval_rows = self._shown(self._eval_rows, "eval_dataset")
        return self._shown_eval_rows

    @eval_dataset.setter
    def eval_dataset(self, dataset: Any) -> None:
        self._eval_rows, self._shown_eval_rows = dataset, None

    def _shown(self, dataset: Any, name: str) -> Any:
        """A data set that the script gave, in the form in which it reads it back. Made only if it does."""
        return dataset

    def get_train_dataloader(self) -> DataLoader[Any]:
        """For a look at the batches. Training takes its rows from the data set itself."""
        return DataLoader(self.train_dataset, self.args.per_device_train_batch_size, collate_fn=self.data_collator)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        if isinstance(eval_dataset, str):
            rows = self.eval_dataset[eval_dataset]
        else:
            rows = self.eval_dataset if eval_dataset is None else self._shown(eval_dataset, "eval_dataset")
        return DataLoader(rows, self.args.per_device_eval_batch_size, collate_fn=self.data_collator)

    @property
    def optimizer(self) -> Any:
        """That of the present or last run, or None before the first."""
        return self.callback_handler.optimizer

    @property
    def lr_scheduler(self) -> Any:
        return self.callback_handler.lr_scheduler

    @property
    def model_wrapped(self) -> Model:
        return self.model

    @property
    def tokenizer(self) -> Any:
        """The name of `processing_class` in earlier versions of transformers."""
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.processing_class = tokenizer

    @property
    def _tokenizer(self) -> Any:
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.remove_callback(callback)

    def pop_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> TrainerCallback | None:
        return self.callback_handler.pop_callback(callback)

    def is_local_process_zero(self) -> bool:
        return self.args.local_process_index == 0

    log_metrics = trainer_pt_utils.log_metrics
    save_metrics = trainer_pt_utils.save_metrics
    save_state = trainer_pt_utils.save_state
    get_learning_rates = trainer_pt_utils.get_learning_rates
    get_num_trainable_parameters = trainer_pt_utils.get_num_trainable_parameters
    get_optimizer_group = trainer_pt_utils.get_optimizer_group
